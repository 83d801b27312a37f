"""The project's files that a build may need, as far as that can be told without a compiler."""

import ast
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from archfit.config.declarations import Extension, Source
from archfit.config.flags import forced_headers, header_folders
from archfit.config.project import Project

RECORD_FILE = "_archfit.py"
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


def tuning_modules(project: Project, name: str) -> list[Path]:
    """The Python files of the packages or modules that a tunable's functions lie in."""
    paths = project.config.tunables[name].import_paths
    tops = {path.partition(":")[0].partition(".")[0] for path in paths}
    patterns = (pattern for top in tops for pattern in (f"{top}.py", f"{top}/**/*.py"))
    return sorted(file for pattern in patterns for file in project.root.glob(pattern))


def _imported_by(file: Path, root: Path) -> list[Path]:
    """Where the modules that a Python file imports would lie, if they are the project's."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # the worker that imports it will say so
        return []
    modules = [
        root / a.name.replace(".", "/") for n in nodes if isinstance(n, ast.Import) for a in n.names
    ]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            base = file.parents[node.level - 1] if node.level else root
            modules += [base.joinpath(*(node.module or "").split("."), a.name) for a in node.names]
    inside = {
        path for module in modules for path in (module, *module.parents) if root in path.parents
    }
    return [
        file
        for path in inside
        for file in (path.with_name(f"{path.name}.py"), path / "__init__.py")
    ]


def tuning_code(project: Project, name: str) -> list[Path]:
    """A tunable's modules, and those of the project that they import."""
    found: set[Path] = set()
    pending = tuning_modules(project, name)
    while pending:
        file = pending.pop()
        if file not in found and file.is_file() and file.name != RECORD_FILE:
            found.add(file)
            pending += _imported_by(file, project.root)
    return sorted(found)


def source_files(project: Project) -> list[str]:
    files = set(project.tunable_files)
    for extension in project.config.extensions:
        starts = [DEVICE_CONFIG_TEMPLATE, *(source.path for source in extension.sources)]
        files |= included_files(project, extension, starts)
    for name in project.config.tunables:
        extension, source = home_of(project, name)
        files |= {
            *included_files(project, extension, [source.path]),
            *tuning_code(project, name),
        }
    return sorted(str(f.relative_to(project.root)) for f in files if f.is_relative_to(project.root))
