"""Loads a project from its pyproject.toml and, if it declares extensions there, its setup.py."""

import glob
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from archfit.config.declarations import Config, Extension, Source, suffix_of
from archfit.config.from_table import convert, key_of
from archfit.config.settings import KEYS
from archfit.config.validation import validate
from archfit.support.errors import ArchfitError, unknown
from archfit.support.files import read_text, read_toml

_CUDA_LIBRARY = re.compile(
    r"(cu(da|dart|blas(Lt)?|dnn|fft|rand|solver|sparse(Lt)?)|nvrtc|nvJitLink|nccl)(_static)?"
)


@dataclass(frozen=True)
class Project:
    root: Path
    name: str = ""
    config: Config = field(default_factory=Config)
    settings: dict[str, Any] = field(default_factory=dict)
    dynamic_dependencies: bool = False
    lists_packages: bool = False  # pyproject.toml tells setuptools where the Python code is
    tunable_files: tuple[Path, ...] = ()

    @property
    def uses_cuda(self) -> bool:
        return any(map(uses_cuda, self.config.extensions)) or any(
            tunable.on_gpu for tunable in self.config.tunables.values()
        )

    def files_of(self, source: Source) -> list[str]:
        """The files that a source's path or glob names, relative to the root if inside it."""
        path = self.root / source.path
        if path.is_file():
            found = [path]
        else:
            matches = glob.glob(source.path, root_dir=self.root, recursive=True)
            found = sorted(filter(Path.is_file, (self.root / match for match in matches)))
        if not found:
            raise ArchfitError(
                f"the source {source.path!r} matches no file under {self.root}",
                "correct the path in the extension's sources",
            )
        return [str(p.relative_to(self.root) if p.is_relative_to(self.root) else p) for p in found]


def is_cuda_library(name: str) -> bool:
    return bool(_CUDA_LIBRARY.fullmatch(name))


def uses_cuda(extension: Extension) -> bool:
    parts: list[Source | Extension] = [extension, *extension.sources]
    return (
        any(part.when.get("cuda") or part.archs for part in parts)
        or any(suffix_of(source.path) == ".cu" for source in extension.sources)
        or any(
            is_cuda_library(name.removeprefix("-l"))
            for name in (*extension.libraries, *extension.link_flags)
        )
        or bool(extension.cuda_macros)
    )


def load_project(root: Path) -> Project:
    root = root.resolve()
    path = root / "pyproject.toml"
    document = read_toml(path) if path.is_file() else {}
    tools = document.get("tool", {})
    if not isinstance(tools.get("archfit"), dict):
        raise ArchfitError(
            f"{root} has no pyproject.toml with a [tool.archfit] table",
            "run in the project's directory, or name it with --project",
        )
    table = dict(tools["archfit"])
    settings = {key: table.pop(key) for key in KEYS if key in table}
    config_keys = list(map(key_of, vars(Config())))
    for key in table:
        if key not in config_keys:
            raise unknown("key", key, [*config_keys, *KEYS], "tool.archfit")
    tunables = convert(dict[str, Any], table.get("tunables", {}), "tool.archfit.tunables")
    files = {name: root / value for name, value in tunables.items() if isinstance(value, str)}
    table["tunables"] = {**tunables, **{name: read_toml(file) for name, file in files.items()}}
    config = convert(Config, table, "tool.archfit")
    config = replace(config, extensions=config.extensions + _declared_in_setup_py(root))
    metadata = document.get("project", {})
    project = Project(
        root,
        metadata.get("name", config.package or root.name),
        _with_globs_expanded(Project(root, config=config)),
        settings,
        dynamic_dependencies=not metadata or "dependencies" in metadata.get("dynamic", ()),
        lists_packages=bool(
            {"packages", "py-modules", "package-dir"} & set(tools.get("setuptools", ()))
        ),
        tunable_files=tuple(files.values()),
    )
    validate(project.config, project.dynamic_dependencies)
    return project


def _with_globs_expanded(project: Project) -> Config:
    def expand(extension: Extension) -> Extension:
        sources: dict[tuple[str, str | None], Source] = {}
        for source in extension.sources:
            for path in project.files_of(source):
                # An entry that names a file beats a glob that also matches it.
                if path == source.path or (path, source.for_each) not in sources:
                    sources[path, source.for_each] = replace(source, path=path)
        return replace(extension, sources=tuple(sources.values()))

    return replace(project.config, extensions=tuple(map(expand, project.config.extensions)))


def _declared_in_setup_py(root: Path) -> tuple[Extension, ...]:
    script = root / "setup.py"
    if not script.is_file() or "archfit" not in read_text(script):
        return ()
    from archfit.config.setup_script import arguments_of  # imports setuptools, which is slow

    return tuple(
        convert(Extension, module, f"setup.py's extension {module.name}")
        for module in arguments_of(script).get("ext_modules") or ()
        if isinstance(module, Extension)
    )
