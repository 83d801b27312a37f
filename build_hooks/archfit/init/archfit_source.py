"""Lets a project build with archfit, which is on no index, through a pinned URL or a copy."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from archfit.check.installed import direct_source
from archfit.support.console import say
from archfit.support.errors import ArchfitError

COPY = Path("build_hooks", "archfit")
_PLUGIN = Path(__file__).resolve().parents[1]
# archfit's own dependencies, which a project with a copy of it must list itself.
COPY_REQUIREMENTS = (
    "setuptools>=70.1",
    "jinja2>=3.1",
    "packaging>=23",
    "pybind11>=2.12",
    "tomli>=2; python_version < '3.11'",
)


def installed_from_git() -> str | None:
    """Returns the git URL and commit of this archfit, if it came from a remote repository."""
    for installed in metadata.distributions(name="archfit"):
        is_running = Path(str(installed.locate_file("archfit"))).resolve() == _PLUGIN
        line = (direct_source(installed) or [""])[-1] if is_running else ""
        if re.match(r"archfit @ git\+(?!file:)", line):
            return line.removeprefix("archfit @ ")
    return None


def build_system(url: str | None) -> dict[str, Any]:
    """Returns the `[build-system]` table, which uses the project's copy if `url` is None."""
    backend = {"build-backend": "archfit.backend"}
    if url is None:
        return {"requires": COPY_REQUIREMENTS, **backend, "backend-path": [str(COPY.parent)]}
    if not re.fullmatch(r"[\w+]+://\S+", url):
        raise ArchfitError(
            f"--archfit-url is {url!r}, which is not a URL",
            "give git+https://HOST/REPOSITORY@COMMIT, or the URL of a wheel",
        )
    if url.startswith("git+") and "@" not in urlsplit(url).path:
        say(f"warning: {url} names no commit, so builds will change with it; add @COMMIT")
    if url.startswith("git+") and "subdirectory=" not in url:
        url += f"{'&' if '#' in url else '#'}subdirectory=build_hooks"
    return {"requires": [f"archfit @ {url}"], **backend}


def files_to_copy() -> dict[str, bytes]:
    """Returns the content of each of archfit's files, by its path in the project."""
    files = (path for path in sorted(_PLUGIN.rglob("*")) if "__pycache__" not in path.parts)
    return {str(COPY / p.relative_to(_PLUGIN)): p.read_bytes() for p in files if p.is_file()}
