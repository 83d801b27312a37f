"""Evaluates the `when` conditions of a source, an extension, a group of flags or a submodule."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from archfit.support.versions import is_in_range

VERSIONED = ("toolkit", "torch")  # A condition on one of these is a range of versions.


@dataclass(frozen=True)
class ConditionContext:
    """The values that `when` conditions are tested against in one build."""

    options: Mapping[str, Any]
    cuda: bool
    toolkit: str | None
    torch: str | None

    def why_not(self, when: Mapping[str, Any]) -> str | None:
        """Returns why the first failing condition fails, or None if they all hold."""
        reasons = (self._why_not(key, wanted) for key, wanted in when.items())
        return next(filter(None, reasons), None)

    def options_allow(self, when: Mapping[str, Any]) -> bool:
        """Returns whether the conditions on options hold, ignoring cuda, toolkit and torch."""
        return not self.why_not({key: when[key] for key in when if key in self.options})

    def _why_not(self, key: str, wanted: Any) -> str | None:
        if key in self.options:
            value = self.options[key]
            # Either side may be a list. One item in common is enough.
            if any(item in _listed(value) for item in _listed(wanted)):
                return None
            return f"it needs {key} = {json.dumps(wanted)}, not {json.dumps(value)}"
        if key == "cuda":
            if self.cuda in _listed(wanted):
                return None
            return "it is for builds without CUDA" if self.cuda else "this build has no CUDA"
        version = self.toolkit if key == "toolkit" else self.torch
        if version and any(is_in_range(version, text) for text in _listed(wanted)):
            return None
        return f"it needs {key} {' or '.join(_listed(wanted))}; this build has {version or 'none'}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
