"""Tells whether a package, installed or in a wheel, compiles its extensions with torch's JIT."""

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path

from archfit.check.installed import LIBRARY, listed_names
from archfit.check.jit_calls import modules_that_build

_SOURCE = re.compile(r"\.(cu|cpp|cc|cxx)$")
_MODULE = re.compile(r"(\w+/)*\w+\.py")
_NOT_LIBRARY_CODE = re.compile(
    r"(^|/)(tests?|testing|examples?|benchmarks?|docs?|test_\w+|\w+_test|conftest|setup|__main__)"
    r"(/|\.py$)"
)
_REQUIRES_TORCH = re.compile(rb"^Requires-Dist: *torch(?![\w.-])(?!.*extra *==)", re.M | re.I)
_FEW_MODULES = 50


@dataclass(frozen=True)
class JitUse:
    """Says when a package calls torch's JIT. The default value means that it does not."""

    at_import: Sequence[str] = ()  # the modules that compile when they are imported
    at_first_call: bool = False  # true if only a later call compiles, and no import


def _jit_use(
    names: Sequence[str], read: Callable[[str], bytes], environ: Mapping[str, str]
) -> JitUse:
    """Inspects the package whose files are `names`. `read` returns the content of one file.

    A package that ships a binary linked to torch counts as already compiled.
    """
    modules = [n for n in names if _MODULE.fullmatch(n) and not _NOT_LIBRARY_CODE.search(n)]
    # Sources may also be strings in Python code. To save time, a package with no source files is
    # searched for those only if it is small or requires torch.
    has_sources = any(map(_SOURCE.search, names))
    metadata = (read(name) for name in names if name.endswith(".dist-info/METADATA"))
    is_small = len(modules) <= _FEW_MODULES
    if not (has_sources or is_small or any(map(_REQUIRES_TORCH.search, metadata))):
        return JitUse()
    at_import, is_called = modules_that_build({name: read(name) for name in modules}, environ)
    binaries = (read(name) for name in names if re.search(LIBRARY, name))
    if not is_called or any(b"\0libc10.so\0" in b or b"\0libtorch_cpu.so\0" in b for b in binaries):
        return JitUse()
    return JitUse(at_import, not at_import)


def jit_use_of_wheel(path: Path, environ: Mapping[str, str]) -> JitUse:
    """Returns when the wheel's package calls torch's JIT. A wheel that archfit built never does.

    `environ` supplies the variables that a module tests before it compiles.
    """
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        is_done = any(name.endswith(".dist-info/archfit.json") for name in names)
        return JitUse() if is_done else _jit_use(names, wheel.read, environ)


def jit_use_of_installed(distribution: Distribution, environ: Mapping[str, str]) -> JitUse:
    def read(name: str) -> bytes:
        try:
            return Path(str(distribution.locate_file(name))).read_bytes()
        except OSError:
            return b""

    return _jit_use(listed_names(distribution), read, environ)
