"""Checks that a binary's symbols keep to the stable ABIs that its wheel declares."""

import re
from collections.abc import Sequence

from archfit.compiling.verify.elf import read_linkage
from archfit.compiling.verify.limited_api import check_limited_api
from archfit.compiling.verify.load_check import Binary
from archfit.compiling.verify.stable_torch import check_stable_abi, check_without_bindings
from archfit.planning.plan import Plan
from archfit.rendering.record import CudaNeeds

# These libraries come with a CUDA build of torch, and their versions follow torch's CUDA.
_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas|dnn|fft|rand|solver|sparse)|nvrtc|nvJitLink|nccl)")
_CUDA_FUNCTION = re.compile(r"(cu(da|blas|dnn|fft|rand|solver|sparse)|nvrtc|nccl)[A-Z]")


def check_declared_abis(plan: Plan, binary: Binary) -> None:
    """Raises if the binary uses more than `torch-stable-abi` or `py-limited-api` allows."""
    extension, oldest_torch = binary.extension, plan.project.config.torch_stable_abi
    if not (oldest_torch or extension.py_limited_api):
        return
    linkage = read_linkage(binary.path)
    if oldest_torch:
        check_stable_abi(plan, extension, oldest_torch, linkage)
    if extension.py_limited_api:
        check_without_bindings(plan, extension, linkage)
        check_limited_api(plan, extension, extension.py_limited_api, linkage)


def cuda_needs(binaries: Sequence[Binary]) -> CudaNeeds:
    """Returns what stable-ABI binaries require of the CUDA build of the torch that loads them."""
    linkages = [read_linkage(binary.path) for binary in binaries]
    shares_libraries = [
        any(map(_CUDA_LIBRARY.match, linkage.libraries))
        or any(map(_CUDA_FUNCTION.match, linkage.imports))
        for linkage in linkages
    ]
    loads_without_cuda = [
        not shares and "libtorch_cuda.so" not in linkage.libraries
        for shares, linkage in zip(shares_libraries, linkages, strict=True)
    ]
    return CudaNeeds(
        cuda_torch=bool(binaries) and not any(loads_without_cuda), same_major=any(shares_libraries)
    )
