"""Finds the named packages that pip would call satisfied, although they must be built again."""

from collections.abc import Mapping
from importlib.metadata import Distribution

from packaging.utils import canonicalize_name
from packaging.version import Version

from archfit.adopting.fit import misfits
from archfit.adopting.interpreter import is_met
from archfit.adopting.node import Node
from archfit.adopting.records import is_prebuilt, record_of
from archfit.adopting.requests import Named, Request
from archfit.support.console import say


def _was_told_to_leave_cuda_out(distribution: Distribution) -> bool:
    record = record_of(distribution)
    return bool(record and "cuda" in record["settings"] and record.get("lacks_kernels", True))


def _reasons(node: Node, installed: Mapping[str, Distribution]) -> dict[str, str]:
    found = misfits(node, [target.plain for target in node.asked.value], installed)
    reasons = {str(canonicalize_name(m.distribution.name)): m.reason for m in found}
    if node.asked.value and node.asked.origin != "gpus":
        without_cuda = (name for name in installed if _was_told_to_leave_cuda_out(installed[name]))
        reasons |= dict.fromkeys(without_cuda, "built with cuda=off")
    return reasons


def to_rebuild(node: Node, request: Request, reinstall: bool) -> list[Named]:
    installed = node.interpreter.installed()
    satisfied = {
        named.name: named
        for named in request.named(installed)
        if named.name != "torch" and is_met(named.requirement, installed)
    }
    if reinstall or not satisfied:
        return list(satisfied.values())
    # For a package with a wheel on an index, pip would only fetch that again.
    buildable = {
        name: installed[name]
        for name, named in satisfied.items()
        if not is_prebuilt(installed[name])
        or named.requirement.url
        or request.refuses_wheel_of(name)
    }
    reasons = _reasons(node, buildable)
    for name, reason in reasons.items():
        say(f"{name} is installed, but {reason}")
    return [satisfied[name] for name in reasons]


def same_release(named: Named, installed: Distribution) -> str:
    """A line for a requirements file."""
    release = f"{named.name}=={Version(installed.version).public}"
    return named.line if named.requirement.url else f"{release} {named.options}"
