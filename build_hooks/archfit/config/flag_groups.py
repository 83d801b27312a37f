"""Merges groups of flags, and a source's own flags, into an extension. Later flags win."""

from collections.abc import Callable
from dataclasses import fields, replace

from archfit.config.declarations import Config, Extension, Flags, Source

_LIST_FIELDS = tuple(field.name for field in fields(Flags) if field.name not in ("when", "archs"))


def is_for_cuda(part: Source | Extension | Flags) -> bool:
    """Returns whether the part's conditions can hold only in a build with CUDA."""
    return bool(part.when.get("cuda") or part.when.get("toolkit") or part.archs)


def with_groups(config: Config, extension: Extension, holds: Callable[[Flags], bool]) -> Extension:
    """Returns the extension with the groups of flags for which `holds` is true merged into it.

    The project's groups come first, then the extension's own flags, then the extension's groups.
    """
    before, after = (list(filter(holds, groups)) for groups in (config.flags, extension.flags))
    parts: list[Flags | Extension] = [*before, extension, *after]
    merged = {name: sum((getattr(part, name) for part in parts), ()) for name in _LIST_FIELDS}
    # A CUDA-only group's macros or C++ flags may enable C++ code that includes CUDA's headers.
    needs_cuda = any(
        is_for_cuda(group) and (group.define_macros or group.cxx_flags)
        for group in (*before, *after)
    )
    when = {"cuda": True, **extension.when} if needs_cuda else extension.when
    return replace(extension, flags=(), when=when, **merged)  # type: ignore[arg-type]


def with_flags_of(source: Source, extension: Extension) -> Extension:
    return replace(
        extension,
        define_macros=extension.define_macros + source.define_macros,
        cxx_flags=extension.cxx_flags + source.cxx_flags,
        nvcc_flags=extension.nvcc_flags + source.nvcc_flags,
    )
