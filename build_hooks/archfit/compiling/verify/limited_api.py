"""Checks that a module with `py-limited-api` uses only Python's stable ABI."""

import importlib
import re

from archfit.compiling.verify.elf import Linkage
from archfit.config.declarations import Extension
from archfit.planning.plan import Plan
from archfit.planning.requirements import STABLE_ABI_LIST
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import read_text
from archfit.support.versions import major_minor

_PYTHON_SYMBOL = re.compile(r"_?(Py[A-Z_]|PY_)")
_VERSION_SPECIFIC_LIBRARY = re.compile(r"libpython3\.\d|libtorch_python\.")
_SINGLETONS = {"_Py_NoneStruct", "_Py_TrueStruct", "_Py_FalseStruct", "_Py_NotImplementedStruct"}
_FIRST_WITH_IMMORTALS = (3, 12)


def stable_symbols() -> dict[str, tuple[int, int]]:
    """Returns each symbol of the stable ABI, with the Python release that added it.

    Python's headers cannot supply this, because some declarations have no version guard.
    """
    try:
        listed = importlib.import_module(STABLE_ABI_LIST)
    except ImportError as error:
        raise ArchfitError(
            f"checking an abi3 module needs {STABLE_ABI_LIST}, which this environment lacks",
            f"add it to requires in [build-system], or without build isolation: "
            f"pip install {STABLE_ABI_LIST}",
        ) from error
    members = (*listed.FUNCTIONS.values(), *listed.DATAS.values())
    return {member.symbol.name: (member.added.major, member.added.minor) for member in members}


def _warn_of_lost_references(plan: Plan, extension: Extension, oldest: str) -> None:
    """Warns if this Python's Py_RETURN_NONE takes no reference.

    Some releases' headers treat None, True and False as immortal even when targeting an older
    Python.
    """
    header = read_text(plan.tools.python_include / "object.h")
    if not re.search(r"define\s+Py_RETURN_NONE\b.*(NewRef|INCREF)", header):
        say(
            f"warning: this Python's Py_RETURN_NONE and similar macros take no reference, which "
            f"can crash Python before 3.12; if {extension.name} uses them, build it with "
            f"Python {oldest}"
        )


def check_limited_api(plan: Plan, extension: Extension, oldest: str, linkage: Linkage) -> None:
    promise = f"{extension.name} is an abi3 module for Python {oldest} and later, but"
    if library := min(filter(_VERSION_SPECIFIC_LIBRARY.match, linkage.libraries), default=None):
        raise ArchfitError(
            f"{promise} links {library}, which is made for one Python",
            "take that out of libraries and link-flags, or drop py-limited-api",
        )
    added, used = stable_symbols(), sorted(filter(_PYTHON_SYMBOL.match, linkage.imports))
    if outside := [name for name in used if name not in added]:
        raise ArchfitError(
            f"{promise} uses symbols outside Python's stable ABI: {', '.join(outside[:5])}",
            "use only the limited API, in static libraries too, or drop py-limited-api",
        )
    if newer := [name for name in used if added[name] > major_minor(oldest)]:
        major, minor = max(added[name] for name in newer)
        raise ArchfitError(
            f"{promise} uses symbols that its stable ABI gained later: {', '.join(newer[:5])}",
            f'do without them, or set py-limited-api = "{major}.{minor}"; newer headers may bring '
            f"them in by themselves, so building with Python {oldest} can help too",
        )
    if major_minor(oldest) < _FIRST_WITH_IMMORTALS and _SINGLETONS & linkage.imports:
        _warn_of_lost_references(plan, extension, oldest)
