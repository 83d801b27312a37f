"""Builds `[project]` and `[tool.setuptools]` from the arguments that setup.py gave `setup()`."""

import configparser
import email.utils
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import setuptools
from packaging.requirements import Requirement

Table = dict[str, Any]

_README_TYPES = {".md": "text/markdown", ".rst": "text/x-rst"}
_EMAIL = re.compile(r"[^@\s<>]+@[^@\s<>]+")
_FOUND_AS_LICENSE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE|AUTHORS)[^/]*")


def _lines(value: str | list[str] | None) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value or ()
    return [line.strip() for line in lines if line.strip()[:1] not in ("", "#")]


def _people(names: str | None, emails: str | None) -> list[Table]:
    addresses = _EMAIL.findall((emails or "").replace(",", " "))
    listed = [name.strip() for name in (names or "").split(",") if name.strip()]
    named = {address: name for name, address in email.utils.getaddresses([emails or ""]) if name}
    if len(listed) == len(addresses) and not named:
        return [{"name": n, "email": a} for n, a in zip(listed, addresses, strict=True)]
    reachable = ({"name": named[a], "email": a} if a in named else {"email": a} for a in addresses)
    return [*({"name": name} for name in listed), *reachable]


def _readme(root: Path, text: str | None, content_type: str | None) -> str | Table | None:
    """Returns the `readme` value: a file that has the long description, or else the text itself."""
    if not (text or "").strip():
        return None
    files = (
        path for path in sorted(root.iterdir()) if path.is_file() and path.stat().st_size < 1e6
    )
    for path in files:
        if path.read_text("utf-8", "replace").strip() == (text or "").strip():
            if _README_TYPES.get(path.suffix) == (
                content_type or _README_TYPES.get(path.suffix, "")
            ):
                return path.name
            return {"file": path.name, "content-type": content_type or "text/plain"}
    return {"text": text, "content-type": content_type or "text/x-rst"}


def _entry_points(declared: str | Mapping[str, Any] | None) -> dict[str, dict[str, str]]:
    if isinstance(declared, str):
        parser = configparser.ConfigParser(delimiters="=", interpolation=None)
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        parser.read_string("\n".join(_lines(declared)))
        return {group: dict(parser[group]) for group in parser.sections()}
    return {
        group: {k.strip(): v.strip() for k, _, v in (x.partition("=") for x in _lines(lines))}
        for group, lines in (declared or {}).items()
    }


def folder_of(package: str, metadata: Mapping[str, Any]) -> Path:
    folders = metadata["package_dir"] or {}
    return Path(folders.get(package) or Path(folders.get("", ""), package))


def top_packages(metadata: Mapping[str, Any]) -> list[str]:
    return [name for name in metadata["packages"] or () if "." not in name]


def version_attribute(
    root: Path, metadata: Mapping[str, Any], generated: Container[str]
) -> str | None:
    """Returns the dotted name of a `__version__` that equals the project's version, if any.

    pyproject.toml can then refer to it, so that the version is stated in one place.
    """
    stated = re.compile(
        rf"""^__version__(: *str)? *= *["']{re.escape(metadata["version"])}["'] *(#|$)""", re.M
    )
    for package in top_packages(metadata):
        for module in ("__init__", "version", "_version"):
            name = str(folder_of(package, metadata) / f"{module}.py")
            is_source = (root / name).is_file() and name not in generated
            if is_source and stated.search((root / name).read_text("utf-8", "replace")):
                return f"{package}.{module}".removesuffix(".__init__") + ".__version__"
    return None


def file_holding(value: str | list[str] | None, root: Path, read: Sequence[str]) -> str | None:
    """Returns the file among `read` whose lines equal `value`, for pyproject.toml to refer to."""
    for name in read if value else ():
        if _lines((root / name).read_text("utf-8", "replace")) == _lines(value):
            return name
    return None


def is_torch(line: str) -> bool:
    return Requirement(line).name.lower() == "torch"


def requirements(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields (extra, requirement) pairs. The extra is "" for a dependency that is in no extra."""
    yield from (("", line) for line in _lines(metadata["install_requires"]))
    for section, lines in (metadata["extras_require"] or {}).items():
        extra, _, marker = section.partition(":")
        for line in _lines(lines):
            text, _, own = line.partition(";")
            both = f"({own.strip()}) and ({marker})" if own and marker else own.strip() or marker
            yield extra, f"{text.strip()} ; {both}" if both else line


def _license_files(metadata: Mapping[str, Any]) -> list[str]:
    """Returns the license files, or [] if setuptools would find them all by itself."""
    files = metadata["license_files"] or []
    return [] if all(map(_FOUND_AS_LICENSE.fullmatch, files)) else files


def project_table(root: Path, metadata: Mapping[str, Any]) -> Table:
    """Returns the keys of `[project]`, except the name, version and dependencies."""
    points = _entry_points(metadata["entry_points"])
    extras: dict[str, list[str]] = {k: [] for k in metadata["extras_require"] or () if ":" not in k}
    for extra, line in requirements(metadata):
        if extra:
            extras.setdefault(extra, []).append(line)
    urls = {"Homepage": metadata["url"], "Download": metadata["download_url"]}
    license_text = {"text": metadata["license"]} if metadata["license"] else None
    return {
        "description": " ".join((metadata["description"] or "").split()),
        "readme": _readme(
            root, metadata["long_description"], metadata["long_description_content_type"]
        ),
        "requires-python": metadata["python_requires"],
        "license": metadata["license_expression"] or license_text,
        "license-files": _license_files(metadata) if metadata["license_expression"] else None,
        "authors": _people(metadata["author"], metadata["author_email"]),
        "maintainers": _people(metadata["maintainer"], metadata["maintainer_email"]),
        "keywords": metadata["keywords"],
        "classifiers": metadata["classifiers"],
        "urls": {**{k: v for k, v in urls.items() if v}, **(metadata["project_urls"] or {})},
        "optional-dependencies": extras,
        "scripts": points.pop("console_scripts", None),
        "gui-scripts": points.pop("gui_scripts", None),
        "entry-points": points,
    }


def _packages(root: Path, metadata: Mapping[str, Any]) -> list[str] | Table:
    """Returns a `find` rule if it gives the same packages as setup.py, or else their list.

    A rule is preferred because it also finds subpackages that are added later.
    """
    listed, folders = sorted(metadata["packages"] or ()), metadata["package_dir"] or {}
    patterns = [pattern for top in top_packages(metadata) for pattern in (top, f"{top}.*")]
    where = folders.get("", ".")
    found = setuptools.find_packages(str(root / where), include=patterns) if patterns else None
    if set(folders) - {""} or found is None or sorted(found) != listed:
        return listed
    place = {} if where == "." else {"where": [where]}
    return {"find": {**place, "include": patterns, "namespaces": False}}


def setuptools_table(root: Path, metadata: Mapping[str, Any]) -> Table:
    def by_package(name: str) -> Table:
        return {package or "*": globs for package, globs in (metadata[name] or {}).items()}

    data_files: dict[str, list[str]] = {}
    for entry in metadata["data_files"] or ():
        folder, files = (".", [entry]) if isinstance(entry, str) else entry
        data_files.setdefault(folder or ".", []).extend(files)
    return {
        # This defaults to false in setup.py, but to true in pyproject.toml.
        "include-package-data": None if metadata["include_package_data"] else False,
        "py-modules": metadata["py_modules"],
        "script-files": metadata["scripts"],
        "platforms": metadata["platforms"],
        # [project] accepts license-files only together with an SPDX license expression.
        "license-files": None if metadata["license_expression"] else _license_files(metadata),
        "package-dir": metadata["package_dir"],
        "packages": _packages(root, metadata),
        "package-data": by_package("package_data"),
        "exclude-package-data": by_package("exclude_package_data"),
        "data-files": data_files,
    }
