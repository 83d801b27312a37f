"""Implements the operators in plain torch, as the definition of their arithmetic.

The kernels give the same bits, except that a fused norm or activation, or BatchNorm in training,
may be one rounding step away.

This file imports nothing from its package, so that the tuner can load it before a build.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

SMALLEST_ABSMAX = 2.0**-120
ROTATION_BLOCK = 64
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
IMAGE_ACTIVATIONS = {"identity": (-math.inf, math.inf), "relu": (0, math.inf), "relu6": (0, 6)}
NORMS = ("layer", "rms", "rms_rounded", "rms_offset", "layer_offset")
GROUP_NORM_ACTIVATIONS = ("identity", "relu", "silu")
# SiLU has its minimum at this input.
_SILU_ARGMIN = -1.2784645


def quantize(x: Tensor, per_row: bool) -> tuple[Tensor, Tensor]:
    values = x.contiguous().float()
    if x.numel() == 0:
        return _quantize_by(values, values.new_zeros(x.shape[:-1] if per_row else ()))
    return _quantize_by(values, values.abs().amax(-1) if per_row else values.abs().max())


def _quantize_by(values: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    # The limit is a tensor because torch may turn division by a Python number into a
    # multiplication.
    limit = torch.full_like(absmax, 127.0)
    finite = absmax.isfinite()
    usable = finite & (absmax >= SMALLEST_ABSMAX)
    scale = torch.where(usable, absmax / limit, torch.where(finite, 0.0, torch.nan).float())
    factor = torch.where(usable, limit / absmax, 0.0)
    scaled = values * _along_rows(factor)
    return scaled.nan_to_num_(0.0).round_().to(torch.int8), scale


def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (q.contiguous().float() * _along_rows(scale)).to(dtype).contiguous()


def dequantize_samples(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (q.float() * scale.reshape(scale.numel(), 1, 1, 1)).to(dtype)


def quantize_rotated(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(rotate(x), per_row=True)


def dequantize_rotated(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return unrotate(dequantize(q, scale, torch.float32)).to(dtype)


def quantize_columns(x: Tensor, row_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rotates and quantizes the rows of `x.T`, after padding them with zeros to whole blocks.

    If `row_scale` is given, `x` is int8 with those scales.
    """
    values = x if row_scale is None else dequantize(x, row_scale, torch.float32)
    return quantize_rotated(functional.pad(values.T, (0, -len(x) % ROTATION_BLOCK)))


def _quantize_rows(x: Tensor, rotate: bool) -> tuple[Tensor, Tensor]:
    return quantize_rotated(x) if rotate else quantize(x, per_row=True)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, kind: str
) -> Tensor:
    return _normalize(x if residual is None else x + residual, weight, bias, eps, kind)


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, kind: str
) -> Tensor:
    """Applies the norm `kind` over the last dimension.

    The RMS norms differ in how they apply the weight: "rms" as torch does, "rms_rounded" as Llama
    does, and "rms_offset" as Gemma does. An "offset" norm multiplies by `1 + weight`.
    """
    x, width = x.contiguous(), x.shape[-1:]
    has_vectors = all(each is None or each.dim() == 1 for each in (weight, bias))
    if kind == "layer" and has_vectors:
        return functional.layer_norm(x, width, weight, bias, eps)
    if kind == "rms" and has_vectors:
        return functional.rms_norm(x, list(width), weight, eps)
    if kind.startswith("layer"):
        y = functional.layer_norm(x.float(), width, eps=eps)
    else:
        y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    if weight is not None:
        if kind == "rms_rounded":
            return weight * y.to(x.dtype)
        y = y * (1.0 + weight.float() if kind.endswith("offset") else weight.float())
    return (y if bias is None else y + bias).to(x.dtype)


def norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: str,
    rotate: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm's result (empty unless `keep`), and that result's integers and scales."""
    y = norm(x, residual, weight, bias, eps, kind)
    return y if keep else y.new_empty(0), *_quantize_rows(y, rotate)


def add_norm_quantize(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    kind: str,
    rotate: bool,
    keep_sum: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `x + branch * gate` and its norm, each empty unless kept, and the norm quantized."""
    if branch is not None:
        x = x + (branch if gate is None else branch * gate)
    y, nothing = _normalize(x, weight, bias, eps, kind), x.new_empty(0)
    return x if keep_sum else nothing, y if keep else nothing, *_quantize_rows(y, rotate)


def activation_quantize(
    x: Tensor,
    multiplier: Tensor | None,
    activation: str,
    rotate: bool,
    leading: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes the rows of `activation(x) * multiplier`, with `leading` as their first columns."""
    y = ACTIVATIONS[activation](x)
    y = y if multiplier is None else y * multiplier
    return _quantize_rows(y if leading is None else torch.cat([leading, y], -1), rotate)


def group_norm_quantize(
    x: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """Quantizes `activation(group_norm(x + shift))`, in float32, with a scale for each sample.

    The scale covers every value that the activation takes between each channel's least and greatest
    input. For SiLU, that may include the function's minimum.
    """
    values = x.float() if shift is None else x.float() + shift[:, :, None, None]
    gain, offset = (None if each is None else each.float() for each in (weight, bias))
    y = torch.group_norm(values.contiguous(), groups, gain, offset, eps).flatten(2)
    least, most = y.aminmax(dim=2)
    peaks = torch.cat([least, most, least.clamp_min(_SILU_ARGMIN).minimum(most)], 1)
    function = ACTIVATIONS[activation]
    q, scale = _quantize_by(function(y).flatten(1), function(peaks).abs().amax(1))
    return q.view(x.shape), scale


def rotate(x: Tensor) -> Tensor:
    """Applies the block Hadamard rotation to the last dimension, in float32.

    The rotation is orthogonal, and spreads an outlier over its block.
    """
    return _blockwise(x.float() * _column_factors(x))


def unrotate(x: Tensor) -> Tensor:
    return _blockwise(x.float()) * _column_factors(x)


def _runs_of_blocks(columns: int) -> list[tuple[int, int]]:
    """Returns (length, block size) pairs: all whole blocks, then the rest in powers of two."""
    rest = columns % ROTATION_BLOCK
    smaller = [(size, size) for size in (32, 16, 8, 4, 2, 1) if rest & size]
    return [(columns - rest, ROTATION_BLOCK), *smaller]


def _column_factors(x: Tensor) -> Tensor:
    """Returns each column's factor: a fixed sign over the square root of its block's size."""
    # Without the signs, a row's mean would pile up in the first column of every block.
    columns = torch.arange(x.shape[-1], device=x.device)
    pairs = columns & (columns >> 1)
    signs = 1 - 2 * ((pairs ^ (pairs >> 2) ^ (pairs >> 4)) & 1)
    runs = _runs_of_blocks(x.shape[-1])
    return signs * torch.cat(
        [x.new_full((length,), size**-0.5, dtype=torch.float32) for length, size in runs]
    )


def _blockwise(x: Tensor) -> Tensor:
    """Multiplies each block by Sylvester's Hadamard matrix, as butterflies of rising stride."""
    runs, parts = _runs_of_blocks(x.shape[-1]), []
    for part, (length, size) in zip(x.split([n for n, _ in runs], -1), runs):  # noqa: B905
        for stride in (1, 2, 4, 8, 16, 32):
            if stride < size:
                a, b = part.unflatten(-1, (length // (2 * stride), 2, stride)).unbind(-2)
                part = torch.stack([a + b, a - b], -2).flatten(-3)
        parts.append(part)
    return torch.cat(parts, -1)


def linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    sums = q.double() @ w_q.double().T
    return _rescale(sums, _along_rows(scale), w_scale, bias, out_dtype).contiguous()


def quantize_linear(
    x: Tensor, w_q: Tensor, w_scale: Tensor, bias: Tensor | None, rotate: bool
) -> Tensor:
    return linear(*_quantize_rows(x, rotate), w_q, w_scale, bias, x.dtype)


def sibling_linears(
    q: Tensor,
    scale: Tensor,
    w_qs: Sequence[Tensor],
    w_scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_dtype: torch.dtype,
) -> list[Tensor]:
    """Multiplies one quantized input by several layers' weights, and returns each product."""
    layers = zip(w_qs, w_scales, biases, strict=True)
    return [linear(q, scale, *layer, out_dtype) for layer in layers]


def finished_linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """Returns `activation(linear(...)) + residual`."""
    y = ACTIVATIONS[activation](linear(q, scale, w_q, w_scale, bias, out_dtype))
    return y if residual is None else y + residual


def grouped_linear(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    boundaries: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:
    """Splits the rows at `boundaries`, and multiplies each part by its own weights."""
    starts = boundaries.tolist()
    parts = zip(q.tensor_split(starts), scale.tensor_split(starts), strict=True)
    products = [
        linear(rows, scales, w_q[i], w_scale[i], None if bias is None else bias[i], out_dtype)
        for i, (rows, scales) in enumerate(parts)
        if len(rows) or i == 0
    ]
    return torch.cat(products)


def sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sorted row's token, each choice's row, and the boundaries between the experts.

    A choice of no valid expert is sorted with the last one's, and its row is given as -1.
    """
    is_valid = (choices >= 0) & (choices < experts)
    groups, order = choices.where(is_valid, experts - 1).flatten().sort(stable=True)
    positions = order.argsort().view(choices.shape).where(is_valid, -1)
    boundaries = torch.searchsorted(groups, torch.arange(1, experts, device=choices.device))
    return (order // max(choices.shape[1], 1)).int(), positions.int(), boundaries.int()


def mix_rows(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's weighted rows in float32, skipping positions that are outside `rows`."""
    sums = rows.new_zeros((len(positions), rows.shape[1]), dtype=torch.float32)
    for places, factors in zip(positions.T, weights.T, strict=True):
        is_valid = (places >= 0) & (places < len(rows))
        sums[is_valid] += rows[places[is_valid]].float() * factors[is_valid, None].float()
    return sums.to(rows.dtype)


def conv2d(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    sums = functional.conv2d(q.double(), w_q.double(), None, stride, padding, dilation)
    pixels = sums.permute(0, 2, 3, 1).contiguous()
    scaled = _rescale(pixels, scale.reshape(scale.numel(), 1, 1, 1), w_scale, bias, out_dtype)
    return scaled.permute(0, 3, 1, 2)


def _quantize_samples(x: Tensor) -> tuple[Tensor, Tensor]:
    q, scale = quantize(x.flatten(1), per_row=True)
    return q.view(x.shape), scale


def quantize_conv2d(
    x: Tensor,
    scale: Tensor | None,
    weight: Tensor,
    w_scale: Tensor | None,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes and convolves. An operand that comes with its scale is int8 already.

    Returns the result, then `x`'s integers and scales, which are empty if `x` was int8 already.
    """
    left = _quantize_samples(x) if scale is None else (x, scale)
    right = _quantize_samples(weight) if w_scale is None else (weight, w_scale)
    y = conv2d(*left, *right, bias, stride, padding, dilation, out_dtype)
    return (y, *left) if scale is None else (y, x.new_empty(0), scale.new_empty(0))


def _channel_terms(
    gain: Tensor, bias: Tensor | None, norm: Sequence[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    """Returns each channel's gain and shift, with a BatchNorm folded into `gain` and `bias`.

    `norm` is [], [mean, variance] or [mean, variance, weight, bias].
    """
    shift = gain.new_full((), -0.0) if bias is None else bias.float()
    if norm:
        mean, variance, *affine = (vector.float() for vector in norm)
        weight, offset = affine or (torch.ones_like(mean), 0.0)
        # The root is taken in float64, since the CPU's float32 root is not always correctly
        # rounded.
        factor = weight / (variance + eps).double().sqrt().float()
        gain, shift = gain * factor, (shift - mean) * factor + offset
    return gain.reshape(-1, 1, 1), shift.reshape(-1, 1, 1)


def _saturate(values: Tensor, activation: str, inverse_scale: Tensor) -> Tensor:
    """Applies the activation to `values`, which are in units of the scale, and rounds to int8.

    NaN becomes the lowest integer of the activation's range.
    """
    lowest = -127.0 if activation == "identity" else 0.0
    values = values.nan_to_num(lowest).clamp_(lowest, 127.0)
    if activation == "relu6":
        values = values.minimum(6.0 * inverse_scale)
    return values.round_().to(torch.int8)


def static_conv2d(
    q: Tensor,
    scale: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    norm: Sequence[Tensor],
    eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor,
) -> Tensor:
    """Returns `activation(norm(conv2d(...)) + residual * residual_scale) / out_scale` as int8."""
    sums = functional.conv2d(q.double(), w_q.double(), None, stride, padding, dilation)
    gain, shift = _channel_terms(scale * w_scale.reshape(-1), bias, norm, eps)
    inverse = out_scale.reciprocal()
    values = sums.round_().float() * (gain * inverse) + shift * inverse
    if residual is not None and residual_scale is not None:
        values += residual.float() * (residual_scale * inverse)
    return _saturate(values, activation, inverse)


def finish_image(
    x: Tensor,
    bias: Tensor | None,
    norm: Sequence[Tensor],
    eps: float,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    activation: str,
    out_scale: Tensor | None,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """Returns `activation(norm(x + bias) + residual)` in float and in int8.

    The float result is empty unless `keep`, and the int8 one is empty without `out_scale`.
    """
    gain, shift = _channel_terms(x.new_ones((), dtype=torch.float32), bias, norm, eps)
    values = x.float() * gain + shift
    if residual is not None:
        values += residual if residual_scale is None else residual.float() * residual_scale
    y = values.clamp(*IMAGE_ACTIVATIONS[activation]).to(x.dtype) if keep else x.new_empty(0)
    if out_scale is None:
        return y, x.new_empty(0, dtype=torch.int8)
    inverse = out_scale.reciprocal()
    return y, _saturate(values * inverse, activation, inverse)


def max_pool(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    y = torch.max_pool2d(x.float(), [*size], [*stride], [*padding], [*dilation], ceil_mode)
    return y.to(x.dtype) if x.is_floating_point() else y.clamp_(min=-128).to(x.dtype)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    rectify: bool,
    quantized: bool,
) -> tuple[Tensor, ...]:
    """Runs a BatchNorm in training mode, and then a ReLU if `rectify`.

    Returns:
        1. The result.
        2. The normalized input as int8.
        3. A `[2, C]` tensor with that input's scales, and the gains `weight / std`.
        4. The ReLU's bit mask, which is empty unless `rectify`.
        5. The result as int8, which is empty unless `quantized`.
        6. That result's scale for each sample, which is empty unless `quantized`.
    """
    pixels = x.permute(0, 2, 3, 1).float().contiguous()
    variance, mean = torch.var_mean(pixels, (0, 1, 2), correction=0)
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        unbiased = variance * (count / (count - 1))
        for average, value in ((running_mean, mean), (running_var, unbiased)):
            average.copy_((1 - momentum) * average.float() + momentum * value)
    centred, inverse_deviation = pixels - mean, (variance + eps).rsqrt()
    reach = centred.abs().amax((0, 1, 2)).clamp_(min=2.0**-100)
    normalized = (centred * (127 / reach)).nan_to_num_(0.0).round_().to(torch.int8)
    gain = inverse_deviation if weight is None else weight * inverse_deviation
    y = (centred * gain if bias is None else centred * gain + bias).to(x.dtype)
    y, mask = relu(y) if rectify else (y, x.new_empty(0, dtype=torch.uint8))
    y, normalized = y.permute(0, 3, 1, 2), normalized.permute(0, 3, 1, 2)
    q, scale = _quantize_samples(y) if quantized else (normalized.new_empty(0), mean.new_empty(0))
    return y, normalized, torch.stack([reach * inverse_deviation / 127, gain]), mask, q, scale


def batch_norm_gradients(
    grad: Tensor,
    normalized: Tensor,
    saved: Tensor,
    mask: Tensor | None,
    parameter_dtype: torch.dtype,
    input_wanted: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the input, weight and bias, from the tensors `batch_norm` saved."""
    upstream = grad.permute(0, 2, 3, 1).float()
    upstream = upstream if mask is None else relu_backward(upstream, mask)
    unit, count = normalized.permute(0, 2, 3, 1) * saved[0], grad.numel() // grad.shape[1]
    grad_weight, grad_bias = (upstream * unit).sum((0, 1, 2)), upstream.sum((0, 1, 2))
    grad_x = saved[1] * (upstream - (grad_bias + unit * grad_weight) / count)
    grad_x = grad_x.permute(0, 3, 1, 2).to(grad.dtype) if input_wanted else grad.new_empty(0)
    return grad_x, grad_weight.to(parameter_dtype), grad_bias.to(parameter_dtype)


def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the result, and a mask with one bit for each element that says whether it passed."""
    x = x.contiguous()
    passed = ~(x <= 0)  # NaN passes
    bits = functional.pad(passed.flatten().to(torch.uint8), (0, -x.numel() % 8)).view(-1, 8)
    return torch.where(passed, x, 0.0), (bits << _bit_positions(x)).sum(-1, dtype=torch.uint8)


def relu_in_place(x: Tensor) -> Tensor:
    y, mask = relu(x)
    x.copy_(y)
    return mask


def relu_backward(grad: Tensor, mask: Tensor) -> Tensor:
    bits = (mask.unsqueeze(-1) >> _bit_positions(mask)) & 1
    passed = bits.flatten()[: grad.numel()].view(grad.shape).bool()
    return torch.where(passed, grad.contiguous(), 0.0)


def _bit_positions(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def _along_rows(scale: Tensor) -> Tensor:
    return scale.unsqueeze(-1) if scale.dim() else scale


def _rescale(
    sums: Tensor, scale: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    # float64 holds the int32 sums exactly; rounding undoes a library's FFT or Winograd noise.
    y = sums.round_().to(torch.int32).float() * scale * w_scale.reshape(-1)
    return (y if bias is None else y + bias.float()).to(dtype)
