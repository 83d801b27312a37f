"""The hash that ties a measurement to the kernel sources it was made on. It needs no compiler."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from archfit.config.declarations import Extension, Source
from archfit.config.flags import forced_headers, header_folders
from archfit.config.project import Project
from archfit.support.files import digest_bytes, digest_of

DEVICE_CONFIG_TEMPLATE = "templates/device_config.h.j2"
_INCLUDE = re.compile(r"""#\s*include\s*["<]([^">\n]+)[">]""")
_JINJA_INCLUDE = re.compile(r"""\{%-?\s*(?:include|extends|import|from)\s+["']([^"']+)["']""")


def home_of(project: Project, name: str) -> tuple[Extension, Source]:
    """The extension whose flags a tunable's candidates are compiled with."""
    template = project.config.tunables[name].template
    listed = [
        (extension, source)
        for extension in project.config.extensions
        for source in extension.sources
        if source.for_each == name or source.path == template
    ]
    extension, source = listed[0] if listed else (Extension(name, ()), Source(template))
    return extension, replace(source, path=template, torch=False)


def included_files(project: Project, extension: Extension, starts: Iterable[str]) -> set[Path]:
    """The project's files that these reach, under any preprocessor or template condition."""
    root = project.root
    rendered = {
        Path(path).name.removesuffix(".j2"): root / path
        for path in (DEVICE_CONFIG_TEMPLATE, *(s.path for s in extension.sources if s.is_template))
    }
    flags = (*extension.cxx_flags, *extension.nvcc_flags)
    # Only the project's own: a folder such as /usr/include differs from machine to machine.
    in_flags = [root / d for d in header_folders(flags) if (root / d).is_relative_to(root)]
    search = [*(root / d for d in extension.include_dirs), *in_flags]
    seen: set[Path] = set()
    pending = [root / start for start in starts]
    forced = (d / name for name in forced_headers(flags) for d in (root, *search))
    pending += [path for path in forced if path.is_relative_to(root)]
    while pending:
        path = Path(os.path.normpath(pending.pop()))
        if path in seen or not path.is_file():
            continue
        seen.add(path)
        text = path.read_text(errors="replace")
        for name in _INCLUDE.findall(text):
            places = (path.parent / name, rendered.get(name), *(d / name for d in search))
            pending += filter(None, places)  # every namesake: the order depends on the compiler
        pending += [root / name for name in _JINJA_INCLUDE.findall(text)]
    return seen


def source_hash(project: Project, name: str, options: Mapping[str, Any]) -> str:
    extension, source = home_of(project, name)
    texts = {
        path: path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        for path in included_files(project, extension, [source.path])
    }
    flags = extension.nvcc_flags if project.config.tunables[name].on_gpu else extension.cxx_flags
    reads_options = any(p.suffix == ".j2" and b"options" in text for p, text in texts.items())
    contents = sorted(map(digest_bytes, texts.values()))
    # Locks hold this hash, so what a project does not use must add nothing to it.
    extras = (reads_options and options, extension.cuda_macros, extension.openmp and "openmp")
    return digest_of(contents, flags, extension.define_macros, *filter(None, extras))[:32]
