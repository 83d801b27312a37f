"""Notes what a package's build code looks at: variables, modules, files and programs."""

import builtins
import os
import sys
from types import FrameType
from typing import Any

# What these read is either in the plan or does not shape a wheel.
_TOOLS = {"_archfit_child", "archfit", "torch", "setuptools", "distutils", "_distutils_hack"}
_TOOLS |= {"pkg_resources", "wheel", "packaging", "jinja2", "ninja", "pip", "pybind11"}
# These act for whoever called them.
_FOR_VARIABLES = {__name__, "os", "collections.abc", "posixpath"}
_FOR_FILES = {*_FOR_VARIABLES, "subprocess", "pathlib", "pathlib._local", "codecs", "shutil"}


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
        self._programs: set[str] = set()
        self._watch_variables()
        self._watch_imports()
        sys.addaudithook(self._note_event)

    def reads(self) -> dict[str, Any]:
        return {
            "variables": sorted(self._variables),
            "lists_variables": self._lists_variables,
            "modules": sorted(self._modules - {"torch", "archfit", *sys.stdlib_module_names}),
            "files": sorted(self._files),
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

    def _watch_imports(self) -> None:
        """Only those in the source tree: what a library imports follows from its version."""
        original, tree = builtins.__import__, os.getcwd() + os.sep

        def noting_import(name: str, *args: Any, **kwargs: Any) -> Any:
            importer = str(sys._getframe(1).f_globals.get("__file__"))
            is_relative = args[3] if len(args) > 3 else kwargs.get("level")
            if importer.startswith(tree) and not is_relative and _is_called_by_package({__name__}):
                self._modules.add(name.partition(".")[0])
            return original(name, *args, **kwargs)

        vars(builtins)["__import__"] = noting_import

    def _note_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "subprocess.Popen", "os.system"):
            return
        if isinstance(details[0], int) or not _is_called_by_package(_FOR_FILES):
            return
        if event != "open":
            self._programs.add(os.fsdecode(details[0]))
        elif details[2] & os.O_ACCMODE == os.O_RDONLY:
            self._files.add(os.path.abspath(os.fsdecode(details[0])))
