"""The arithmetic again, in NumPy and int64, independent of the package's own plain code."""

import numpy as np
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def array(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def random_int8(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def random_scale(*shape, device):
    return torch.rand(shape, device=device) * 0.01 + 0.001


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    return float(
        (actual.detach().float() - expected.detach().float()).norm()
        / expected.detach().float().norm()
    )


def quantize(x, per):
    values = array(x)
    absmax = np.abs(values).max(axis=-1 if per == "row" else None, keepdims=True)
    q = np.rint(values * (np.float32(127) / absmax)).astype(np.int8)
    scale = (absmax / np.float32(127)).reshape(x.shape[:-1] if per == "row" else ())
    return torch.from_numpy(q), torch.from_numpy(scale)


def _blocks(columns):
    """(start, size) of each Hadamard block."""
    start = 0
    while start < columns:
        size = min(64, 1 << ((columns - start).bit_length() - 1))
        yield start, size
        start += size


def _sign(column):
    return (-1) ** sum((column >> shift) & 3 == 3 for shift in (0, 2, 4))


def rotate(x):
    """In float32, in the order that docs/int8/ops.md gives."""
    values = array(x).copy()
    for start, size in _blocks(x.shape[-1]):
        block, index = values[..., start : start + size], np.arange(size)
        block *= np.float32([_sign(start + i) / size**0.5 for i in range(size)])
        for stride in (1 << level for level in range(size.bit_length() - 1)):
            other = block[..., index ^ stride]
            block[...] = np.where(index & stride, other - block, block + other)
    return torch.from_numpy(values)


def rotation_matrix(columns):
    """R, in float64, such that a rotated row is x @ R."""
    matrix = torch.zeros(columns, columns, dtype=torch.float64)
    for start, size in _blocks(columns):
        for i in range(size):
            row = [(-1) ** (i & j).bit_count() * _sign(start + i) / size**0.5 for j in range(size)]
            matrix[start + i, start : start + size] = torch.tensor(row, dtype=torch.float64)
    return matrix


def _rescale(sums, scale, w_scale, bias, dtype):
    y = sums.astype(np.float32) * scale * array(w_scale)
    return torch.from_numpy(y if bias is None else y + array(bias)).to(dtype)


def _product(a, w):
    return (
        torch.from_numpy(np.array(a, np.int64)) @ torch.from_numpy(np.array(w, np.int64)).T
    ).numpy()


def linear(q, scale, w_q, w_scale, bias, dtype):
    return _rescale(_product(array(q), array(w_q)), array(scale)[..., None], w_scale, bias, dtype)


def conv2d(q, scale, w_q, w_scale, bias, stride, padding, dilation, dtype):
    x = np.pad(array(q), [(0, 0), (0, 0), *((p, p) for p in padding)])
    spans = [d * (taps - 1) + 1 for d, taps in zip(dilation, w_q.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(2, 3))
    patches = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    patches = patches.transpose(0, 2, 3, 1, 4, 5)
    sums = _product(patches.reshape(*patches.shape[:3], -1), array(w_q.flatten(1)))
    return _rescale(sums, array(scale).reshape(-1, 1, 1, 1), w_scale, bias, dtype).permute(
        0, 3, 1, 2
    )
