"""Hashes the large files that cache keys will need, in the background on otherwise idle cores."""

import threading

from archfit.compiling.cache.entries import Cache
from archfit.compiling.cache.file_digests import FileDigests
from archfit.compiling.linking import torch_libraries
from archfit.planning.plan import Plan

_NVCC_PROGRAMS = ("bin/nvcc", "bin/cudafe++", "bin/ptxas", "nvvm/bin/cicc")


def read_ahead(plan: Plan) -> None:
    """Starts hashing and returns at once. Later builds in this process reuse the hashes."""
    cache = Cache(plan.cache_dir)
    cache.make_directory()
    programs = [plan.toolkit.root / name for name in _NVCC_PROGRAMS] if plan.toolkit else []
    for path in (*programs, *torch_libraries(plan)):
        threading.Thread(target=FileDigests(cache).of, args=(str(path),), daemon=True).start()
