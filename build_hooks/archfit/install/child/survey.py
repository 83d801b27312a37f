"""For `archfit init`: runs setup.py in one scenario after another, and builds nothing.

Each run is a fork, so torch is imported once, and no run sees what another did to its modules.
"""

import ast
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import setuptools
import torch

from . import capture, planned_machine
from .channel import ask
from .setuptools_internals import base_build_ext
from .watching import ScriptWatcher

_SCRIPT = "setup.py"
_NOTE_BRANCH = "__archfit_branch__"
_METADATA = (
    "name description long_description long_description_content_type author author_email "
    "maintainer maintainer_email url download_url project_urls license license_expression "
    "license_files keywords classifiers platforms"
)
_CONTENTS = (
    "python_requires install_requires extras_require setup_requires entry_points packages "
    "py_modules package_dir package_data exclude_package_data include_package_data scripts "
    "data_files"
)
_EXTENSION_FIELDS = (
    "sources include_dirs define_macros undef_macros library_dirs libraries "
    "runtime_library_dirs extra_objects extra_link_args py_limited_api depends optional"
)
_COMPILER_FIELDS = "include_dirs library_dirs libraries runtime_library_dirs"
_SETUP_METHODS = ("__init__", "initialize_options", "finalize_options")


class _BranchRecorder(ast.NodeTransformer):
    """Wraps the test of each `if` in a call that records which way it went."""

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        place = [ast.Constant(node.test.lineno), ast.Constant(node.test.col_offset)]
        call = ast.Call(ast.Name(_NOTE_BRANCH, ast.Load()), [*place, node.test], [])
        node.test = ast.copy_location(call, node.test)
        return node

    visit_IfExp = visit_If  # noqa: N815 - the name that ast looks for


def _values(owner: object, names: str) -> dict[str, Any]:
    values = {name: getattr(owner, name, None) for name in names.split()}
    return {name: _jsonable(value) for name, value in values.items()}


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_jsonable(item) for item in (sorted(value) if isinstance(value, set) else value)]
    return value if value is None or isinstance(value, bool | int) else str(value)


def _for_every_extension(compiler: Any) -> dict[str, list[Any]]:
    """Returns what the script or setup.cfg set on `build_ext` or its compiler, beyond defaults."""
    untouched = base_build_ext(setuptools.Distribution())
    untouched.ensure_finalized()
    pythons = [*untouched.include_dirs, *untouched.library_dirs]
    lists = _values(compiler, _COMPILER_FIELDS)
    return {
        **{name: [item for item in items if item not in pythons] for name, items in lists.items()},
        "define_macros": _jsonable([macro for macro in compiler.macros if len(macro) == 2]),
        "undef_macros": [macro[0] for macro in compiler.macros if len(macro) == 1],
        "extra_objects": _jsonable(compiler.objects),
        "extra_link_args": capture.added_to_command(compiler, "linker"),
    }


def _describe(command: Any, extension: Any) -> dict[str, Any]:
    extra, own = extension.extra_compile_args, _values(extension, _EXTENSION_FIELDS)
    shared = _for_every_extension(command.compiler)
    for_host = capture.added_to_command(command.compiler, "compiler")
    return {
        **own,
        **{name: [*own[name], *items] for name, items in shared.items()},
        "name": command.get_ext_fullname(extension.name),
        "for_torch": "c10" in extension.libraries or capture.is_for_torch(type(command), extension),
        "cxx_flags": [*for_host, *capture.extra_flags(extension, "cxx")],
        "nvcc_flags": capture.extra_flags(extension, "nvcc"),
        "dlink": isinstance(extra, dict) and "nvcc_dlink" in extra,
        "abi_suffix": not getattr(command, "no_python_abi_suffix", False),
        "compiles_c_as_cxx": bool(getattr(command, "use_ninja", False)),
    }


def _split_scm(settings: Any) -> tuple[Any, list[str]]:
    """Returns the part of `use_scm_version` that TOML can hold, and the names of the rest."""
    settings = settings() if callable(settings) else settings
    if not isinstance(settings, dict):
        return _jsonable(settings), []
    plain = {key: _jsonable(value) for key, value in settings.items() if not callable(value)}
    return plain or True, [f"use_scm_version's {key}" for key in settings if key not in plain]


def _other_options(options: dict[str, Any]) -> list[str]:
    """Names the entries of `setup(options=...)` that `[tool.archfit]` cannot express."""
    pairs = ((name, key) for name in options if name != "build_ext" for key in options[name])
    return [f"{name}'s {key}" for name, key in pairs if key != "py_limited_api"]


def _overridden_methods(name: str, command: type) -> Iterator[str]:
    """Yields the methods of a setuptools command that the package overrides."""
    # What these methods set is captured with the extensions.
    skipped = _SETUP_METHODS if name == "build_ext" else ()
    for method in (method for method in dir(command) if method not in skipped):
        own = capture.own_overrides(command, method)
        replaces = sum(method in vars(base) for base in command.__mro__) > len(own)
        if (replaces or method == "run") and inspect.isfunction(getattr(command, method, None)):
            yield from (f"{owner.__name__}.{method}" for owner in own if owner is not object)


class _Run:
    """Runs setup.py once in a forked process, reports what it did to archfit, and exits."""

    def __init__(self) -> None:
        self._watcher, self._environ = ScriptWatcher(), dict(os.environ)
        self._branches: set[tuple[int, int, bool]] = set()
        self._arguments: dict[str, Any] = {}

    def _note_branch(self, line: int, column: int, test: object) -> bool:
        self._branches.add((line, column, holds := bool(test)))
        return holds

    def _end(self, **found: Any) -> NoReturn:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
        paths = [Path(file) for file in files if isinstance(file, str) and os.path.isabs(file)]
        ask(
            "ran",
            branches=sorted(self._branches),
            reads=self._watcher.reads(),
            exported={k: v for k, v in os.environ.items() if self._environ.get(k) != v},
            helpers=[p.relative_to(Path.cwd()) for p in paths if p.is_relative_to(Path.cwd())],
            **found,
        )
        os._exit(0)

    def _report(self, distribution: Any) -> NoReturn:
        """Reports the distribution once the package's `build_ext` and torch's have added flags."""
        distribution.set_defaults()
        commands = {name: distribution.get_command_class(name) for name in distribution.cmdclass}
        wheel_options = distribution.get_option_dict("bdist_wheel")
        scm, of_scm = _split_scm(self._arguments.get("use_scm_version"))
        options = _other_options(self._arguments.get("options") or {})

        def end(command: Any = None) -> NoReturn:
            self._end(
                extensions=[_describe(command, e) for e in command.extensions] if command else [],
                metadata={
                    **_values(distribution.metadata, _METADATA),
                    **_values(distribution, _CONTENTS),
                    "version": distribution.get_version(),
                    "use_scm_version": scm,
                    "py_limited_api": _jsonable(wheel_options.get("py_limited_api", ("", ""))[1]),
                },
                arguments=[*self._arguments, *of_scm, *options],
                own_steps=[
                    step for pair in commands.items() for step in _overridden_methods(*pair)
                ],
            )

        base_build_ext.build_extensions = end
        if distribution.ext_modules:
            base_build_ext.run(distribution.get_command_obj("build_ext", create=True))
        end()

    def start(self) -> NoReturn:
        setup, distribution_class = setuptools.setup, setuptools.Distribution

        def noting_setup(**arguments: Any) -> Any:
            self._arguments = arguments
            return setup(**arguments)

        def report(distribution: Any) -> NoReturn:
            if distribution.ext_modules:
                distribution.get_command_obj("build_ext").ensure_finalized()
            self._report(distribution)

        vars(setuptools)["setup"] = noting_setup
        setattr(distribution_class, "run_commands", report)  # noqa: B010 - mypy forbids assigning
        path = os.path.abspath(_SCRIPT)
        sys.argv[:], sys.path[:0] = [_SCRIPT, "bdist_wheel"], [os.getcwd()]
        try:
            tree = _BranchRecorder().visit(ast.parse(Path(path).read_bytes(), path))
            names = {"__name__": "__main__", "__file__": path, _NOTE_BRANCH: self._note_branch}
            exec(compile(ast.fix_missing_locations(tree), path, "exec"), names)
        except BaseException as error:  # a script can do anything, and may exit
            lines = [
                f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path
            ]
            where = f"line {lines[-1]}: " if lines else ""
            self._end(error=f"{where}{type(error).__name__}: {error}")
        self._end(error="it never calls setup()")


def _apply_scenario(
    variables: dict[str, str | None], machine: dict[str, Any], version: str, cuda: str | None
) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    planned_machine.show_to_torch(machine)
    vars(torch)["__version__"] = type(torch.__version__)(version)
    vars(torch.version).update(__version__=version, cuda=cuda)


def survey(config_settings: object = None) -> None:
    """Acts as the backend's hook: runs each scenario that archfit sends, until none is left."""
    while (scenario := ask("next")) is not None:
        if (child := os.fork()) == 0:
            try:
                _apply_scenario(**scenario)
                _Run().start()
            finally:
                traceback.print_exc()
                os._exit(1)
        os.waitpid(child, 0)
