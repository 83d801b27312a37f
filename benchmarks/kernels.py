"""Times the public operators against their baselines: python benchmarks/kernels.py"""

import math
import random
from collections.abc import Callable
from typing import Any

import cutlass_builder
import torch
from torch import Tensor, nn
from torch.nn import functional

from archfit.bench import Suite, UnsupportedError, main, product
from archfit_ops import convert, freeze, int8_conv2d, int8_linear, quantize_int8

Call = Callable[[], Any]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=torch.is_grad_enabled())


def int8_operands(m: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (*quantize_int8(normal(m, k), "row"), *quantize_int8(normal(n, k), "row"))


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles for one shape, after clearing the graphs and guards of earlier shapes."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True, **options)


def linear_int8(m: int, n: int, k: int) -> Call:
    operands = int8_operands(m, n, k)
    return lambda: int8_linear(*operands)


def linear_builder(m: int, n: int, k: int) -> Call:
    operands = int8_operands(m, n, k)
    product = cutlass_builder.Matmul(*operands)
    torch.testing.assert_close(product(), int8_linear(*operands))
    return product


def linear_bf16(m: int, n: int, k: int) -> Call:
    x, weight = normal(m, k), normal(n, k)
    return lambda: functional.linear(x, weight)


def int_mm(m: int, n: int, k: int) -> Call:
    if m <= 16 or n % 8 or k % 8:
        raise UnsupportedError("_int_mm needs M > 16, and N and K in multiples of 8")
    q, _, w_q, _ = int8_operands(m, n, k)
    return lambda: torch._int_mm(q, w_q.T)


def int_mm_autotuned(m: int, n: int, k: int) -> Call:
    def scaled(q: Tensor, scale: Tensor, w_q: Tensor, w_scale: Tensor) -> Tensor:
        return (torch._int_mm(q, w_q.T) * scale[:, None] * w_scale).bfloat16()

    function, operands = compiled(scaled, mode="max-autotune-no-cudagraphs"), int8_operands(m, n, k)
    return lambda: function(*operands)


def linear_fp8(m: int, n: int, k: int) -> Call:
    if torch.cuda.get_device_capability() < (8, 9) or n % 16 or k % 16:
        raise UnsupportedError("fp8 needs Ada or later, and N and K in multiples of 16")
    x, weight = ((normal(rows, k) * 64).to(torch.float8_e4m3fn) for rows in (m, n))
    scales = torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda")
    return lambda: torch._scaled_mm(
        x, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def layer(prepare: Callable[[nn.Linear], nn.Module]) -> Callable[..., Call]:
    def setup(m: int, n: int, k: int) -> Call:
        module = nn.Linear(k, n, device="cuda", dtype=torch.bfloat16)
        nn.init.normal_(module.weight)
        prepared, x = prepare(module).train(torch.is_grad_enabled()), normal(m, k)
        return lambda: prepared(x)

    return setup


def eager_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    absmax = x.abs().max()
    return (x * (127 / absmax)).round().to(torch.int8), absmax / 127


def eager_quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    absmax = x.abs().amax(-1, keepdim=True).float()
    return (x * (127 / absmax)).round().to(torch.int8), absmax / 127


def on_activation(function: Callable[..., Any], compile: bool = False) -> Callable[..., Call]:
    def setup(batch: int) -> Call:
        x, run = (
            normal(batch, 64, 56, 56, dtype=torch.float32),
            compiled(function) if compile else function,
        )
        return lambda: run(x)

    return setup


def on_rows(function: Callable[..., Any], compile: bool = False) -> Callable[..., Call]:
    def setup(rows: int, columns: int) -> Call:
        x, run = normal(rows, columns), compiled(function) if compile else function
        return lambda: run(x)

    return setup


def copy_moving(byte_count: Callable[..., int]) -> Callable[..., Call]:
    """Returns a setup for a device copy that reads and writes this many bytes in all."""

    def setup(**case: int) -> Call:
        source = normal(byte_count(**case) // 4).detach()
        destination = torch.empty_like(source)
        return lambda: destination.copy_(source)

    return setup


def conv_operands(size: int, c: int, k: int, r: int) -> list[Tensor]:
    tensors = normal(128, c, size, size), normal(k, c, r, r)
    return [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]


def conv_int8(size: int, c: int, k: int, r: int) -> Call:
    x, weight = map(quantize_int8, conv_operands(size, c, k, r))
    return lambda: int8_conv2d(*x, *weight, padding=r // 2)


def conv_cudnn(size: int, c: int, k: int, r: int) -> Call:
    x, weight = conv_operands(size, c, k, r)
    return lambda: functional.conv2d(x, weight, padding=r // 2)


def conv_layer(prepare: Callable[[nn.Conv2d], nn.Module]) -> Callable[..., Call]:
    def setup(size: int, c: int, k: int, r: int, gradient: int) -> Call:
        module = nn.Conv2d(c, k, r, padding=r // 2, device="cuda", dtype=torch.bfloat16)
        module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        x = normal(8, c, size, size).contiguous(memory_format=torch.channels_last)
        prepared = prepare(module)

        def call() -> Any:
            with torch.set_grad_enabled(bool(gradient)):
                return prepared(x)

        return call

    return setup


def shapes(names: str, *rows: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def random_shapes(seed: int, min_rows: int, min_width: int) -> list[dict[str, int]]:
    """Returns twenty random matmul shapes, with sizes that are log-uniform up to 16,384."""
    draw = random.Random(seed)

    def size(least: int, multiple: int) -> int:
        return int(least * (16384 / least) ** draw.random()) // multiple * multiple

    drawn = [(size(min_rows, 1), size(min_width, 128), size(min_width, 128)) for _ in range(20)]
    return shapes("m n k", *sorted(drawn))


def matmul_operations(m: int, n: int, k: int) -> int:
    return 2 * m * n * k


def conv_operations(size: int, c: int, k: int, r: int) -> int:
    return 2 * 128 * size * size * c * k * r * r


def activation_bytes(batch: int) -> int:
    return 9 * math.prod((batch, 64, 56, 56))


def row_bytes(rows: int, columns: int) -> int:
    return 3 * rows * columns


SMALL = shapes("m n k", (32, 4096, 4096), (256, 4096, 4096), (4096, 768, 768), (4096, 3072, 768))
LARGE = shapes("m n k", (4096, 4096, 4096), (4096, 14336, 4096), (8192, 8192, 8192))
# The tuner's cases include none of these shapes.
OTHERS = shapes(
    "m n k",
    (16, 11008, 4096),
    (100, 5120, 5120),
    (700, 2560, 10240),
    (3000, 6144, 1536),
    (12000, 1280, 5120),
    (50000, 384, 384),
    (48, 3584, 18944),
    (1500, 7168, 2048),
    (6000, 2304, 9216),
)
# These are real models' widths, then one that is not a multiple of 32, and an odd one.
ROTATED_WIDTHS = (576, 768, 2560, 4096, 8192, 11008, 14336, 18944, 28672, 4304, 4099)
INT8, BF16 = {"int8": linear_int8}, {"bf16": linear_bf16}
PEERS = {**BF16, "_int_mm": int_mm, "autotuned": int_mm_autotuned, "fp8": linear_fp8}
LAYERS = {"frozen": layer(freeze), "int8": layer(convert)}
CONV = {"int8": conv_int8}, {"cudnn": conv_cudnn}, conv_operations

SUITES = [
    Suite("linear", SMALL + LARGE, INT8, PEERS, matmul_operations, graph=True),
    Suite(
        "decode",
        product(m=[1, 8, 16, 32], n=[8192], k=[8192]),
        INT8,
        BF16,
        matmul_operations,
        graph=True,
    ),
    Suite("other-shapes", OTHERS, INT8, {**BF16, "fp8": linear_fp8}, matmul_operations, graph=True),
    Suite(
        "large-odd",
        random_shapes(0, 1024, 2048),
        INT8,
        {"fp8": linear_fp8},
        matmul_operations,
        graph=True,
    ),
    Suite(
        "builder",
        random_shapes(0, 8, 512),
        INT8,
        {"builder": linear_builder},
        matmul_operations,
        graph=True,
    ),
    Suite(
        "layer",
        LARGE,
        {**LAYERS, "int8-backward": layer(lambda m: convert(m, int8_backward=True))},
        {"bf16": layer(lambda module: module)},
    ),
    Suite("small-layer", SMALL, LAYERS, {"bf16": layer(lambda m: m)}, graph=True),
    Suite(
        "quantize-tensor",
        product(batch=[64, 128, 192, 256, 320]),
        {"int8": on_activation(quantize_int8)},
        {
            "eager": on_activation(eager_quantize),
            "compiled": on_activation(eager_quantize, compile=True),
            "copy": copy_moving(activation_bytes),
        },
        activation_bytes,
        "TB/s",
        graph=True,
    ),
    Suite(
        "quantize-row",
        product(rows=[8192], columns=[8192]),
        {"int8": on_rows(lambda x: quantize_int8(x, "row"))},
        {"copy": copy_moving(row_bytes), "compiled": on_rows(eager_quantize_rows, compile=True)},
        row_bytes,
        "TB/s",
        graph=True,
    ),
    Suite(
        "quantize-rotated",
        shapes("rows columns", *((2**26 // k, k) for k in ROTATED_WIDTHS)),
        {
            "rotated": on_rows(lambda x: quantize_int8(x, "row", rotate=True)),
            "unrotated": on_rows(lambda x: quantize_int8(x, "row")),
        },
        # One copy size, within 0.1% of each case's, serves all: in a graph, copies of odd sizes are
        # much slower.
        {"copy": copy_moving(lambda rows, columns: 3 * 2**26)},
        row_bytes,
        "TB/s",
        graph=True,
    ),
    Suite(
        "conv3x3", shapes("size c k r", *((56 >> i, 64 << i, 64 << i, 3) for i in range(4))), *CONV
    ),
    Suite("conv1x1", shapes("size c k r", (14, 1024, 256, 1), (56, 64, 256, 1)), *CONV),
    Suite("host-time", product(m=[32], n=[256], k=[256]), INT8, BF16, clock="host"),
    Suite(
        "layer-host-time",
        product(m=[32], n=[256], k=[256]),
        LAYERS,
        {"bf16": layer(lambda module: module)},
        clock="host",
    ),
    Suite(
        "conv-host-time",
        product(size=[14], c=[64], k=[64], r=[3], gradient=[0, 1]),
        {"converted": conv_layer(convert), "frozen": conv_layer(freeze)},
        {"bf16": conv_layer(lambda module: module)},
        clock="host",
    ),
]

if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    main(SUITES)
