"""Checks a binary's symbols against what its wheel's tag and requirements promise."""

import re
from collections.abc import Sequence

from archfit.compiling.verify.elf import read_linkage
from archfit.compiling.verify.limited_api import check_limited_api
from archfit.compiling.verify.load_check import Binary
from archfit.compiling.verify.stable_torch import check_stable_abi, check_without_bindings
from archfit.planning.plan import Plan
from archfit.rendering.record import CudaNeeds

# Each comes with a CUDA build of torch, in a release that follows torch's CUDA.
_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas|dnn|fft|rand|solver|sparse)|nvrtc|nvJitLink|nccl)")
_CUDA_FUNCTION = re.compile(r"(cu(da|blas|dnn|fft|rand|solver|sparse)|nvrtc|nccl)[A-Z]")


def check_promises(plan: Plan, binary: Binary) -> None:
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
    """What binaries for the stable ABI still ask of the CUDA in the torch that loads them."""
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
