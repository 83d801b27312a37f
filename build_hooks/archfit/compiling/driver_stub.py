"""Builds a stub libcuda.so to link against, for machines with no driver and no stub of it."""

import re
from pathlib import Path

from archfit.planning.plan import Plan
from archfit.support.errors import ArchfitError
from archfit.support.processes import run

_DECLARED = re.compile(r"(?:\bCUDAAPI\s+|^\s*#\s*define\s+cu\w+\s+(?:\w+\()?)(cu[A-Z]\w*)", re.M)
_SUFFIXES = ("", "_ptds", "_ptsz")  # cuda.h adds these for per-thread default streams
_STUB_WAS_CALLED = 34  # CUDA_ERROR_STUB_LIBRARY


def make_driver_stub(plan: Plan, folder: Path) -> None:
    """Writes a stub `libcuda.so` into `folder`.

    A binary records only the stub's soname, so at run time it loads the real driver.
    """
    assert plan.toolkit and plan.toolkit.include, "only a build with CUDA links the driver"
    texts = (header.read_text("latin-1") for header in plan.toolkit.include.glob("cuda*.h"))
    names = {name + end for text in texts for name in _DECLARED.findall(text) for end in _SUFFIXES}
    lines = [f"static int stub(void) {{ return {_STUB_WAS_CALLED}; }}"]
    lines += [f'int {name}(void) __attribute__((alias("stub")));' for name in sorted(names)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "stub.c").write_text("\n".join(lines))
    flags = ("-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so")
    done = run([*plan.compiler.command, "-x", "c", "stub.c", *flags], plan.environ, cwd=folder)
    if done.failure:
        raise ArchfitError(
            f"cannot make a stub of the driver to link with: {done.stderr.strip():.400}",
            "install the toolkit's stub (cuda-driver-dev, from NVIDIA or conda-forge)",
        )
