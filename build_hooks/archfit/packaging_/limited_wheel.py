"""Keeps a wheel's abi3 tag consistent with its extensions, whichever asks for the limited API."""

from dataclasses import replace
from typing import Any

from archfit.config.binary_interface import require_capable_python
from archfit.config.declarations import Extension
from archfit.support.errors import ArchfitError, reporting_errors
from archfit.support.versions import major_minor

_ABI3 = "abi3"


def _release_of(python_tag: str) -> str:
    """Returns the oldest Python release in a tag: "3.10" for cp310, and "3.9" for cp39.cp310."""
    minors = [tag.removeprefix("cp3") for tag in python_tag.split(".")]
    if not all(minor.isdecimal() and int(minor) >= 2 for minor in minors):
        raise ArchfitError(
            f"bdist_wheel's py-limited-api is {python_tag!r:.80}", "write a tag like cp310"
        )
    return f"3.{min(map(int, minors))}"


def bdist_wheel_for(extensions: tuple[Extension, ...], base: Any) -> type:
    """Returns a `bdist_wheel` that tags the wheel abi3 if every extension uses the limited API."""
    declared = {e.name: e.py_limited_api for e in extensions if e.py_limited_api}

    class bdist_wheel(base):  # type: ignore[misc]  # noqa: N801 - setuptools reads the name
        def get_tag(self) -> tuple[str, str, str]:
            with reporting_errors():
                asked = [_release_of(self.py_limited_api)] if self.py_limited_api else []
                for oldest in (*declared.values(), *asked):
                    require_capable_python(oldest)
            python, abi, platform = super().get_tag()
            # An extension that setuptools builds names no Python release, so a wheel with one is
            # tagged abi3 only by bdist_wheel's option. archfit's extensions are added because
            # build_ext removes from `ext_modules` those that it leaves out.
            names = {module.name for module in (*extensions, *self.distribution.ext_modules)}
            if abi != _ABI3 and names == declared.keys():
                newest = max(declared.values(), key=major_minor)
                return "cp" + newest.replace(".", ""), _ABI3, platform
            return python, abi, platform

    return bdist_wheel


def matching_wheel_tag(extensions: tuple[Extension, ...], command: Any) -> tuple[Extension, ...]:
    """Returns the extensions with `py_limited_api` set if the wheel is tagged abi3.

    It raises if an extension cannot meet the tag. The tag comes from the `bdist_wheel` command, so
    that a project's own subclass is respected.
    """
    python, abi, _ = command.get_finalized_command("bdist_wheel").get_tag()
    if abi != _ABI3:
        return extensions
    oldest, ours = _release_of(python), {extension.name for extension in extensions}
    require_capable_python(oldest)
    for module in command.distribution.ext_modules:
        if module.name not in ours and not module.py_limited_api:
            raise ArchfitError(
                f"the wheel is tagged {python}-abi3, but {module.name} is built for one Python",
                "give that extension py_limited_api=True, or drop bdist_wheel's py-limited-api",
            )
    for extension in extensions:
        if (own := extension.py_limited_api) and major_minor(own) > major_minor(oldest):
            raise ArchfitError(
                f"the wheel is tagged {python}-abi3, but {extension.name} needs Python {own}",
                "remove bdist_wheel's py-limited-api, so that the extensions decide the tag",
            )
    return tuple(replace(e, py_limited_api=e.py_limited_api or oldest) for e in extensions)
