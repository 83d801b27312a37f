"""Loads a package's extensions and, on a GPU, compares their results with plain torch's.

scripts/real-packages, real-migrations and docker-images run it with the package's name.
"""

import importlib
import sys
from collections.abc import Callable
from importlib import metadata

import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close


def load_extensions(package: str) -> int:
    """Loads the package's shared libraries, and returns how many it has."""
    binaries = [file for file in metadata.files(package) or () if file.suffix == ".so"]
    assert binaries, f"{package} has no extension"
    for file in binaries:
        if b"PyInit_" in file.read_binary():
            importlib.import_module(str(file).partition(".")[0].replace("/", "."))
        elif "_cpu" not in file.name:  # it registers the same operators as its _cuda twin
            torch.ops.load_library(str(file.locate()))
    return len(binaries)


def compare_scatter() -> None:
    import torch_scatter

    values = torch.randn(5000, 16, device="cuda", requires_grad=True)
    index = torch.arange(5000, device="cuda") // 50
    for theirs, ours in (("sum", "sum"), ("mean", "mean"), ("max", "amax"), ("min", "amin")):
        expected = values.new_zeros(100, 16).scatter_reduce(
            0, index[:, None].expand_as(values), values, ours, include_self=False
        )
        pointers = torch.arange(0, 5001, 50, device="cuda")
        for got in (
            torch_scatter.scatter(values, index, dim=0, reduce=theirs),
            torch_scatter.segment_coo(values, index, reduce=theirs),
            torch_scatter.segment_csr(values, pointers, reduce=theirs),
        ):
            assert_close(got, expected, atol=1e-4, rtol=1e-4)
            gradients = (
                torch.autograd.grad(y.sum(), values, retain_graph=True) for y in (got, expected)
            )
            assert_close(*gradients)


def compare_convolution() -> None:
    from causal_conv1d import causal_conv1d_fn

    shapes = ((4, 64, 300), (64, 4), (64,))
    x, weight, bias = inputs = [torch.randn(s, device="cuda", requires_grad=True) for s in shapes]
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = F.silu(F.conv1d(x, weight[:, None], bias, padding=3, groups=64)[..., :300])
        got = causal_conv1d_fn(x, weight, bias, activation="silu")
        assert_close(got, expected, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(y.sum(), inputs) for y in (got, expected))
        assert_close(*gradients, atol=1e-2, rtol=1e-3)


COMPARISONS: dict[str, Callable[[], None]] = {
    "torch-scatter": compare_scatter,
    "causal-conv1d": compare_convolution,
}

if __name__ == "__main__":
    package = sys.argv[1]
    print(f"{package}: {load_extensions(package)} extensions, with torch {torch.__version__}")
    if torch.cuda.is_available() and package in COMPARISONS:
        torch.manual_seed(0)
        COMPARISONS[package]()
        print(f"{package}: results match plain torch's on {torch.cuda.get_device_name()}")
