"""A baseline GEMM from CUTLASS's collective builder, with the tile that vLLM picks for each shape.

It needs Hopper, nvcc and the nvidia-cutlass package. A tile takes about a minute to compile, so
the libraries are kept in build/benchmarks/. Run this file to compile them all ahead.
"""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from archfit.bench import UnsupportedError

SOURCE = Path(__file__).with_suffix(".cu")
LIBRARIES = SOURCE.parents[1] / "build" / "benchmarks"


class Tiling(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    pingpong: bool


# Each tiling maps to the largest M and N that it serves. The first match wins.
TILINGS = {
    Tiling(64, 64, 256, 1, 8, False): (32, 8191),
    Tiling(64, 128, 256, 1, 4, False): (32, 2**31),
    Tiling(64, 64, 256, 1, 1, False): (64, 2**31),
    Tiling(64, 128, 128, 2, 1, True): (128, 2**31),
    Tiling(128, 128, 128, 2, 1, True): (2**31, 2**31),
}


def library_for(tiling: Tiling) -> Path:
    flags = [f"-DPEER_{name.upper()}={int(value)}" for name, value in tiling._asdict().items()]
    flags += ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-shared"]
    flags += ["-Xcompiler=-fPIC", "-gencode=arch=compute_90a,code=sm_90a"]
    key = hashlib.sha256(SOURCE.read_bytes() + " ".join(flags).encode()).hexdigest()[:16]
    library = LIBRARIES / f"cutlass_builder_{key}.so"
    if not library.exists():
        cutlass, nvcc = importlib.util.find_spec("cutlass_library"), shutil.which("nvcc")
        if not (cutlass and cutlass.origin and nvcc):
            raise UnsupportedError("it needs nvcc on PATH, and pip install nvidia-cutlass")
        headers = Path(cutlass.origin).parent / "source" / "include"
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(".partial")
        subprocess.run([nvcc, *flags, f"-I{headers}", SOURCE, "-o", partial], check=True)
        partial.rename(library)
    return library


class Matmul:
    """A callable that multiplies the same operands on every call."""

    def __init__(self, q: Tensor, scale: Tensor, w_q: Tensor, w_scale: Tensor) -> None:
        (m, k), n = q.shape, len(w_q)
        if torch.cuda.get_device_capability() != (9, 0) or n % 16 or k % 16:
            raise UnsupportedError("it needs Hopper, and N and K in multiples of 16")
        tiling = next(t for t, (rows, columns) in TILINGS.items() if m <= rows and n <= columns)
        self._multiply = ctypes.CDLL(str(library_for(tiling))).multiply
        self._operands, self._extents = (q, scale, w_q, w_scale), (m, n, k)

    def __call__(self) -> Tensor:
        y = torch.empty(self._extents[:2], device="cuda", dtype=torch.bfloat16)
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (*self._operands, y))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if status := self._multiply(*pointers, *self._extents, stream):
            raise RuntimeError(f"CUTLASS returned status {status}")
        return y


if __name__ == "__main__":
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", len(TILINGS)))) as pool:
        print(*pool.map(library_for, TILINGS), sep="\n")
