"""Records the variables, modules, files and programs that a package's build code uses.

The key of a cached or stored build never depends on these records.
"""

import builtins
import functools
import importlib.metadata
import importlib.util
import os
import sys
from types import FrameType
from typing import Any

# Reads by these tools are ignored, because they are not the package's own.
_TOOLS = {"_archfit_child", "archfit", "torch", "setuptools", "distutils", "_distutils_hack"}
_TOOLS |= {"pkg_resources", "wheel", "packaging", "jinja2", "ninja", "pip", "pybind11"}
# A read from one of these modules is attributed to its caller.
_PASS_THROUGH_MODULES = {__name__, "os", "collections.abc", "posixpath"}
_EVENTS = {
    **dict.fromkeys(("open", "os.listdir", "os.scandir"), "files"),
    **dict.fromkeys(("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"), "globs"),
    **dict.fromkeys(("subprocess.Popen", "os.system"), "programs"),
}
_MODULE_TESTS = (
    (importlib, "import_module"),
    (importlib.util, "find_spec"),
    (importlib.metadata, "version"),
    (importlib.metadata, "distribution"),
)


def _top_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_called_by_package() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _PASS_THROUGH_MODULES:
        frame = frame.f_back
    top = _top_module(frame) if frame else "os"
    return top not in _TOOLS and top not in sys.stdlib_module_names


class VariableWatcher:
    """Records the variables that the package reads by name, so that a rebuild can set them."""

    def __init__(self) -> None:
        self.variables: set[str] = set()
        # Copying the environment lists its names and then reads each. Those reads do not count.
        self._listed: list[str] = []
        environ: Any = type(os.environ)
        get, iterate = environ.__getitem__, environ.__iter__

        def noting_get(mapping: object, name: str | bytes) -> object:
            if self._listed[:1] == [os.fsdecode(name)]:
                del self._listed[0]
            elif _is_called_by_package():
                self.variables.add(os.fsdecode(name))
            return get(mapping, name)

        def noting_iterate(mapping: object) -> Any:
            names = list(iterate(mapping))
            self._listed = list(map(os.fsdecode, names))
            return iter(names)

        environ.__getitem__, environ.__iter__ = noting_get, noting_iterate


class ScriptWatcher(VariableWatcher):
    """Also records modules, files and programs, for `archfit init` to warn about."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[str, set[str]] = {
            k: set() for k in ("modules", "files", "globs", "programs")
        }
        self._tree = os.getcwd() + os.sep
        for owner, name in (*_MODULE_TESTS, (builtins, "__import__")):
            self._watch_modules(owner, name)
        sys.addaudithook(self._note_event)

    def reads(self) -> dict[str, list[str]]:
        self._found["modules"] -= {"", "torch", "archfit", *sys.stdlib_module_names}
        return {key: sorted(v) for key, v in {**self._found, "variables": self.variables}.items()}

    def _is_in_tree(self, frame: FrameType | None) -> bool:
        return bool(frame and str(frame.f_globals.get("__file__")).startswith(self._tree))

    def _watch_modules(self, owner: object, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def noting(*args: Any, **kwargs: Any) -> Any:
            is_relative = args[4] if len(args) > 4 else kwargs.get("level")
            if args and not is_relative and self._is_in_tree(sys._getframe(1)):
                self._found["modules"].add(str(args[0]).partition(".")[0])
            return original(*args, **kwargs)

        setattr(owner, name, noting)

    def _note_event(self, event: str, details: tuple[Any, ...]) -> None:
        kind = _EVENTS.get(event)
        if not (kind and isinstance(details[0], str | bytes | os.PathLike)):
            return
        # The standard library acts for its caller, except when it imports a module.
        frame = sys._getframe().f_back
        while frame and _top_module(frame) in sys.stdlib_module_names - {"importlib"}:
            frame = frame.f_back
        if not self._is_in_tree(frame) or (event == "open" and details[2] & os.O_ACCMODE):
            return
        path = os.fsdecode(details[0])
        if event.startswith("pathlib"):
            path = os.path.join(path, "**" if event.endswith("rglob") else "", str(details[1]))
        elif event == "glob.glob" and not details[1]:
            path = path.replace("**", "*")  # as it means without recursive=True
        self._found[kind].add(path if kind == "programs" else os.path.abspath(path))
