"""Renders a project's templates. Files are written only when they change."""

import math
import traceback
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import jinja2

from archfit.gpu.targets import Target
from archfit.planning.dispatch import tables_of
from archfit.planning.render_plan import RenderPlan
from archfit.planning.source_files import DEVICE_CONFIG_TEMPLATE
from archfit.planning.units import Unit
from archfit.planning.views import target_view, target_views, toolkit_view, torch_view
from archfit.support.console import describe
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text, write_if_changed

DEVICE_CONFIG = "device_config.h"
_OWN_DEVICE_CONFIG = f"archfit/{DEVICE_CONFIG}.j2"
_OWN_TEMPLATES = Path(__file__).with_name("templates")


def cpp_literal(value: object) -> str:
    """Returns a value as a C++ literal. Unsafe characters in a string become octal escapes."""
    if value is None:
        return "nullptr"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} cannot be written as a C++ literal")
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(cpp_literal, value)) + "}"
    data = str(value).encode(errors="surrogateescape")
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data)
    return '"' + "".join(escaped) + '"'


def _fail(problem: str, fix: str = "") -> NoReturn:
    raise ArchfitError(problem, fix)


class Renderer:
    def __init__(self, render_plan: RenderPlan) -> None:
        self._render_plan = render_plan
        self._jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(self._load),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        self._jinja.filters.update(cpp=cpp_literal, describe=describe)

    def _load(self, name: str) -> tuple[str, str, None] | None:
        own = _OWN_TEMPLATES / name.removeprefix("archfit/")
        path = own if name.startswith("archfit/") else self._render_plan.project.root / name
        return (read_text(path), str(path), None) if path.is_file() else None

    def _view(self, target: Target) -> SimpleNamespace:
        return target_view(self._render_plan.project.config, self._render_plan.targets, target)

    @cached_property
    def _device_context(self) -> dict[str, Any]:
        """The variables that device_config.h may use.

        They are few, since any change in that header recompiles every kernel.
        """
        toolkit = self._render_plan.expected_toolkit
        return {
            "targets": target_views(self._render_plan.project.config, self._render_plan.targets),
            "toolkit": toolkit and toolkit_view(toolkit),
            "cuda": self._render_plan.cuda,
            "options": self._render_plan.options,
            "fail": _fail,
        }

    @cached_property
    def context(self) -> dict[str, Any]:
        render_plan, torch = self._render_plan, self._render_plan.torch
        built = render_plan.built_sources()
        return {
            **self._device_context,
            "archs": list(map(str, render_plan.targets)),
            "torch": torch and torch_view(torch),
            "extensions": list(dict.fromkeys(extension.name for extension, _ in built)),
            "sources": [source.path for _, source in built],
            "tunables": render_plan.project.config.tunables,
            "tuning": {
                name: tables_of(render_plan, name) for name in render_plan.project.config.tunables
            },
        }

    def text_of(self, template: str, context: Mapping[str, Any]) -> str:
        try:
            return self._jinja.get_template(template).render(context)
        except ArchfitError:
            raise
        except Exception as error:  # a template may raise any exception
            frames = traceback.extract_tb(error.__traceback__)
            places = [f"{f.filename}:{f.lineno}" for f in frames if f.filename.endswith(".j2")]
            what = f"no template {error}" if isinstance(error, jinja2.TemplateNotFound) else error
            raise ArchfitError(
                f"cannot render {places[-1] if places else template}: {what}",
                f"correct the template; it can use {', '.join(sorted(context))}",
            ) from error

    def added_to_device_config(self) -> list[str]:
        """Returns the lines that the project's device_config.h.j2 adds to archfit's own."""
        own = set(self.text_of(_OWN_DEVICE_CONFIG, self._device_context).splitlines())
        return [line for line in self.texts(())[DEVICE_CONFIG].splitlines() if line not in own]

    def render(self, units: Iterable[Unit], directory: Path) -> list[Path]:
        texts = self.texts(units)
        for name, text in texts.items():
            write_if_changed(directory / name, text)
        return [directory / name for name in texts]

    def texts(self, units: Iterable[Unit]) -> dict[str, str]:
        """Returns the text of device_config.h and of each template unit, by file name."""
        is_extended = (self._render_plan.project.root / DEVICE_CONFIG_TEMPLATE).is_file()
        header = DEVICE_CONFIG_TEMPLATE if is_extended else _OWN_DEVICE_CONFIG
        texts = {DEVICE_CONFIG: self.text_of(header, self._device_context)}
        for unit in units:
            if not unit.source.is_template or unit.source.path == header:
                continue
            context = {**self.context, **unit.context}
            if context.get("target"):
                context["target"] = self._view(context["target"])
            text = self.text_of(unit.source.path, context)
            if texts.setdefault(unit.name, text) != text:
                raise ArchfitError(
                    f"{unit.source.path} and another template both render to {unit.name}",
                    "rename one of them",
                )
        return texts
