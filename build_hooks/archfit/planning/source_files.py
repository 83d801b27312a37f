"""Finds the project's files that a build may read, by scanning for includes without a compiler."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from archfit.config.declarations import Extension, Source
from archfit.config.flag_groups import with_flags_of
from archfit.config.flags import forced_headers, header_folders
from archfit.config.project import Project

DEVICE_CONFIG_TEMPLATE = "templates/device_config.h.j2"
_INCLUDE = re.compile(r"""#\s*include\s*["<]([^">\n]+)[">]""")
_JINJA_INCLUDE = re.compile(r"""\{%-?\s*(?:include|extends|import|from)\s+["']([^"']+)["']""")


def tunable_source(project: Project, name: str) -> tuple[Extension, Source]:
    """Returns the extension and source whose flags compile a tunable's candidates."""
    template = project.config.tunables[name].template
    listed = [
        (extension, source)
        for extension in project.config.extensions
        for source in extension.sources
        if source.for_each == name or source.path == template
    ]
    extension, source = listed[0] if listed else (Extension(name, ()), Source(template))
    return with_flags_of(source, extension), replace(source, path=template, torch=False)


def included_files(project: Project, extension: Extension, starts: Iterable[str]) -> set[Path]:
    """Returns `starts` and the project's files that they include, ignoring all conditions."""
    root = project.root
    rendered = {
        Path(path).name.removesuffix(".j2"): root / path
        for path in (DEVICE_CONFIG_TEMPLATE, *(s.path for s in extension.sources if s.is_template))
    }
    flags = (*extension.cxx_flags, *extension.nvcc_flags)
    # Folders outside the project, such as /usr/include, are skipped: they differ between machines.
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
            # Follow every file of that name, since the search order depends on the compiler.
            pending += filter(None, places)
        pending += [root / name for name in _JINJA_INCLUDE.findall(text)]
    return seen


def tuning_modules(project: Project, name: str) -> list[Path]:
    """Returns the Python files of the packages or modules that hold a tunable's functions."""
    paths = project.config.tunables[name].import_paths
    tops = {path.partition(":")[0].partition(".")[0] for path in paths}
    patterns = (pattern for top in tops for pattern in (f"{top}.py", f"{top}/**/*.py"))
    return sorted(file for pattern in patterns for file in project.root.glob(pattern))


def _files_under(folder: Path) -> set[Path]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {folder / path for path in found if not {"__pycache__", ".git"} & set(path.parts)}


def _build_tool_files(project: Project) -> set[Path]:
    """Returns the files of the project's own copy of archfit, and its hand-over script."""
    root, hand_over = project.root, project.config.hand_over
    copies = (Path(os.path.normpath(root / folder / "archfit")) for folder in project.backend_path)
    files = {file for copy in copies for file in _files_under(copy)}
    return files | ({root / hand_over.script} if hand_over else set())


def source_files(project: Project) -> list[str]:
    """Returns the files that a build may read on any machine, so every group of flags counts."""
    project = project.with_flags()
    files = {*project.tunable_files, *_build_tool_files(project)}
    submodules = [project.root / submodule.path for submodule in project.config.submodules]
    for extension in project.config.extensions:
        starts = [DEVICE_CONFIG_TEMPLATE, *(source.path for source in extension.sources)]
        with_all_flags = extension
        for source in extension.sources:
            with_all_flags = with_flags_of(source, with_all_flags)
        files |= included_files(project, with_all_flags, starts)
        for folder in (project.root / name for name in extension.include_dirs):
            if any(map(folder.is_relative_to, submodules)):  # an sdist cannot fetch submodules
                files |= _files_under(folder)
    for name in project.config.tunables:
        extension, source = tunable_source(project, name)
        files |= {
            *included_files(project, extension, [source.path]),
            *tuning_modules(project, name),
        }
    return sorted(str(f.relative_to(project.root)) for f in files if f.is_relative_to(project.root))
