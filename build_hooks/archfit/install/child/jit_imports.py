"""Imports a package's modules, and turns their calls to torch's JIT into ordinary extensions.

`capture.py` then hands those to archfit, as it does a setup.py's.
"""

import importlib
import json
import os
import re
import shlex
import shutil
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import setuptools
import torch
from torch.utils import cpp_extension

from . import jit_hook, torch_internals

_HEADER = re.compile(r"\.(hh?|cuh?|cc?|[chit](pp|xx)|tcc|in[cl]|def)")


class _BuildError(RuntimeError):
    """Reports a failed compile as a RuntimeError, which is what packages expect from torch."""


def _words(flags: list[str] | None) -> list[str]:
    """Splits flags as a shell would, since torch's JIT joins them into a shell command."""
    return shlex.split(" ".join(flags or ()))


def _build(call: dict[str, Any], package: str, root: Path) -> Path:
    """Builds the extension for one JIT call, and returns the path of its binary."""
    sources = list(map(os.path.abspath, call["sources"]))
    with_cuda = call["with_cuda"] or any(source.endswith(".cu") for source in sources)
    kind: Any = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    undone = ["-O0", "-UNDEBUG"]  # These undo Python's own flags, which the JIT does not use.
    extension = kind(
        f"{package}.{call['name']}",
        sources,
        include_dirs=[os.path.abspath(folder) for folder in call["extra_include_paths"] or ()],
        extra_compile_args={
            "cxx": [*undone, *_words(call["extra_cflags"])],
            "nvcc": _words(call["extra_cuda_cflags"]),
        },
        extra_link_args=_words(call["extra_ldflags"]),
    )
    distribution = setuptools.Distribution(
        {"ext_modules": [extension], "cmdclass": {"build_ext": cpp_extension.BuildExtension}}
    )
    distribution.commands, distribution.packages, distribution.py_modules = ["build_ext"], [], []
    command = distribution.get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(root / ".archfit-jit")
    try:
        distribution.run_commands()
    except setuptools.errors.CompileError as error:
        raise _BuildError(str(error)) from None
    return Path(command.get_ext_fullpath(extension.name))


def _is_called_from(root: Path) -> bool:
    """Returns whether the module that is being imported lies under `root`.

    A dependency may also compile at import, but its binaries belong in its own wheel.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return bool(frame and Path(frame.f_code.co_filename).is_relative_to(root))


def import_modules(modules: list[str], hook: str, _config: object) -> dict[str, str]:
    """Imports the modules, and fills the folder `hook` with their binaries and `jit_hook.py`.

    Returns the error of each import that failed. It raises instead if a compile fails, or if an
    import fails and nothing was compiled.
    """
    root, names = Path.cwd(), set[str]()
    tops = sorted(os.listdir(root))
    files = (file for file in root.rglob("*") if _HEADER.fullmatch(file.suffix) and file.is_file())
    headers = {str(file.relative_to(root)): jit_hook.digest_of(str(file)) for file in files}

    def answer(call: dict[str, Any]) -> str | None:
        if not _is_called_from(root):
            return None
        folder = root / hook / jit_hook.key_of(call, str(root), tops)
        if not folder.exists():
            binary = _build(call, f"{hook}.{folder.name}", root)
            folder.mkdir(parents=True)
            shutil.move(binary, folder / f"{call['name']}.so")
            names.add(call["name"])
        return str(folder)

    os.environ["TORCH_EXTENSIONS_DIR"] = str(root / ".archfit-jit")
    sys.path.insert(0, str(root))
    torch_internals.intercept_jit(cpp_extension, answer)
    # These steps would write into torch's own folder.
    torch_internals.disable(cpp_extension, torch_internals.PRECOMPILED_HEADER_STEPS)
    failures: dict[str, BaseException] = {}
    for module in modules:
        try:
            importlib.import_module(module)
        except _BuildError:
            raise
        except (Exception, SystemExit) as error:
            failures[module] = error
    if failures and not names:
        raise next(iter(failures.values()))
    if names:
        built = {"torch": str(torch.__version__), "names": sorted(names), "tops": tops}
        text = json.dumps({**built, "headers": headers}, indent=1, sort_keys=True)
        (root / hook / jit_hook.MANIFEST).write_text(text)
        shutil.copy(jit_hook.__file__, root / hook / "__init__.py")
        shutil.copy(torch_internals.__file__, root / hook)
    return {name: traceback.format_exception_only(e)[-1].strip() for name, e in failures.items()}
