"""Holds the uses of `torch.utils.cpp_extension`'s private interfaces. `builder` is that module.

A package that compiles at first import gets a copy of this file, beside that of `jit_hook.py`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# A script can replace either of these to write the compilers' commands itself.
NINJA_WRITERS = ("_write_ninja_file", "_write_ninja_file_and_compile_objects")
CUDA_VERSION_CHECKS = ("_check_cuda_version",)
PRECOMPILED_HEADER_STEPS = (
    "_check_and_build_extension_h_precompiler_headers",
    "remove_extension_h_precompiler_headers",
)


def common_nvcc_flags(builder: Any) -> list[str]:
    """Returns the flags that torch gives nvcc for every extension."""
    return [*builder.COMMON_NVCC_FLAGS, "--compiler-options", "-fPIC"]


def disable(builder: Any, functions: tuple[str, ...]) -> None:
    """Makes each of these functions do nothing."""
    for name in functions:
        setattr(builder, name, lambda *_, **__: None)


def intercept_jit(builder: Any, find_binary: Callable[[dict[str, Any]], str | None]) -> None:
    """Makes `load` and `load_inline` import a ready binary, where there is one.

    `find_binary` gets a call's arguments by name. It returns the binary's folder, or None to let
    torch compile.
    """
    original = builder._jit_compile

    @functools.wraps(original)
    def _jit_compile(*args: Any, **kwargs: Any) -> Any:
        try:
            call = inspect.signature(original).bind(*args, **kwargs).arguments
        except TypeError:  # Packages read torch's own message to tell its releases apart.
            call = None
        folder = find_binary(call) if call and not call["is_standalone"] else None
        if not (call and folder):
            return original(*args, **kwargs)
        return builder._import_module_from_library(call["name"], folder, call["is_python_module"])

    builder._jit_compile = _jit_compile
