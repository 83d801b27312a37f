"""Notes what a package's build code looks at: variables, modules, files and programs."""

import builtins
import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

# What these read is either in the plan or does not shape a wheel.
_TOOLS = {"_archfit_child", "archfit", "torch", "setuptools", "distutils", "_distutils_hack"}
_TOOLS |= {"pkg_resources", "wheel", "packaging", "jinja2", "ninja", "pip", "pybind11"}
# These act for whoever called them.
_FOR_VARIABLES = {__name__, "os", "collections.abc", "posixpath"}
_FOR_FILES = {
    *_FOR_VARIABLES,
    "subprocess",
    "pathlib",
    "pathlib._local",
    "codecs",
    "shutil",
    "glob",
}
_READING = ("open", "os.listdir", "os.scandir")
_RUNNING = ("subprocess.Popen", "os.system")
_PATH_TESTS = ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir")))
_MODULE_TESTS = (
    (importlib, "import_module"),
    (importlib.util, "find_spec"),
    (importlib.metadata, "version"),
    (importlib.metadata, "distribution"),
)


def _is_called_by_package(go_betweens: set[str]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in go_betweens:
        frame = frame.f_back
    if frame is None:
        return False
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_ours = frame.f_globals.get("__package__") == __package__
    return not (is_ours or top in _TOOLS or top in sys.stdlib_module_names)


class Watcher:
    def __init__(self) -> None:
        self._variables: set[str] = set()
        self._lists_variables = False
        self._modules: set[str] = set()
        self._files: set[str] = set()
        self._looked_for: set[str] = set()
        self._programs: set[str] = set()
        self._tree = os.getcwd() + os.sep
        self._watch_variables()
        self._watch_imports()
        self._watch_lookups()
        sys.addaudithook(self._note_event)

    def reads(self) -> dict[str, Any]:
        return {
            "variables": sorted(self._variables),
            "lists_variables": self._lists_variables,
            "modules": sorted(self._modules - {"", "torch", "archfit", *sys.stdlib_module_names}),
            "files": sorted(self._files),
            "looked_for": sorted(self._looked_for),
            "programs": sorted(self._programs),
        }

    def _watch_variables(self) -> None:
        environ: Any = type(os.environ)
        get, iterate = environ.__getitem__, environ.__iter__

        def noting_get(mapping: object, name: str | bytes) -> object:
            if _is_called_by_package(_FOR_VARIABLES):
                self._variables.add(os.fsdecode(name))
            return get(mapping, name)

        def noting_iterate(mapping: object) -> object:
            self._lists_variables |= _is_called_by_package(_FOR_VARIABLES)
            return iterate(mapping)

        environ.__getitem__, environ.__iter__ = noting_get, noting_iterate

    def _is_in_tree(self, frame: FrameType) -> bool:
        """What a library imports follows from its version."""
        return str(frame.f_globals.get("__file__")).startswith(self._tree)

    def _watch_imports(self) -> None:
        original = builtins.__import__

        def noting_import(name: str, *args: Any, **kwargs: Any) -> Any:
            is_relative = args[3] if len(args) > 3 else kwargs.get("level")
            is_direct = self._is_in_tree(sys._getframe(1)) and not is_relative
            if is_direct and _is_called_by_package({__name__}):
                self._modules.add(name.partition(".")[0])
            return original(name, *args, **kwargs)

        vars(builtins)["__import__"] = noting_import

    def _watch_lookups(self) -> None:
        """These raise no audit event."""

        def watch(owner: object, name: str, note: Callable[[Any], None]) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def noting(*args: Any, **kwargs: Any) -> Any:
                is_named = args and isinstance(args[0], str | os.PathLike)
                if (
                    is_named
                    and self._is_in_tree(sys._getframe(1))
                    and _is_called_by_package({__name__})
                ):
                    note(args[0])
                return original(*args, **kwargs)

            setattr(owner, name, noting)

        for owner, names in _PATH_TESTS:
            for name in names:
                watch(owner, name, lambda path: self._looked_for.add(os.path.abspath(path)))
        for owner, name in _MODULE_TESTS:
            watch(owner, name, lambda module: self._modules.add(module.partition(".")[0]))

    def _note_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in (*_READING, *_RUNNING) or not isinstance(
            details[0], str | bytes | os.PathLike
        ):
            return
        path, is_packages = os.fsdecode(details[0]), _is_called_by_package(_FOR_FILES)
        # From the tree, setuptools too may be led outside it, by a link or by `../`.
        starts_in_tree = os.path.join(self._tree, path).startswith(self._tree)
        writes = event == "open" and details[2] & os.O_ACCMODE != os.O_RDONLY
        if event in _RUNNING and is_packages:
            self._programs.add(path)
        elif event in _READING and not writes and (is_packages or starts_in_tree):
            self._files.add(os.path.abspath(path))
