"""Patches setuptools so that archfit compiles the extensions, and all else runs as usual.

It replaces `build_extensions` and `build_extension` in distutils' `build_ext`, which every subclass
calls last. So the package's own `build_ext` and torch's `BuildExtension` still run, and have added
their flags by the time an extension is captured.
"""

import contextlib
import importlib
import os
import shlex
import shutil
from collections.abc import Iterable
from typing import Any

import setuptools
from torch.utils import cpp_extension

from . import own_commands, plugins, setuptools_internals
from .batches import Batches
from .channel import ask
from .setuptools_internals import base_build_ext, ccompiler
from .torch_internals import common_nvcc_flags

_MAY_CATCH = ("run", "build_extensions", "build_extension")
_READY_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu")


def own_overrides(command: type, method: str) -> list[type]:
    """Returns the package's own classes, among the command and its bases, that define `method`."""
    classes = (base for base in command.__mro__ if method in vars(base))
    return [base for base in classes if own_commands.is_package_code(base)]


def is_for_torch(command: type, extension: Any) -> bool:
    return issubclass(command, cpp_extension.BuildExtension) or "c10" in extension.libraries


def extra_flags(extension: Any, tool: str) -> list[str]:
    extra = extension.extra_compile_args or []
    flags = extra.get(tool, ()) if isinstance(extra, dict) else extra
    return [os.fspath(flag) for flag in flags if flag != ""]


def _describe_declared(command: type, extension: Any) -> dict[str, Any]:
    """Returns what is known of an extension before `build_ext` runs."""
    return {
        "name": extension.name,
        "sources": sorted(map(os.fspath, extension.sources)),
        "for_torch": is_for_torch(command, extension),
        "nvcc_flags": extra_flags(extension, "nvcc"),
    }


def added_to_command(compiler: Any, tool: str) -> list[str]:
    """Returns the flags that the package added directly to a distutils compiler's command.

    `tool` is "compiler" or "linker".
    """
    usual = setuptools_internals.default_compiler()
    for name in (f"{tool}_so_cxx", f"{tool}_so"):
        words = list(getattr(compiler, name, None) or ())[1:]
        for word in list(getattr(usual, name, None) or ())[1:]:
            with contextlib.suppress(ValueError):
                words.remove(word)
        if words:
            return words
    return []


def _describe(command: Any, extension: Any) -> dict[str, Any]:
    """Describes an extension with the flags that torch's builder would pass, in the same order."""
    compiler, extra = command.compiler, extension.extra_compile_args
    macros = [*extension.define_macros, *((name,) for name in extension.undef_macros)]
    folders = list(map(os.fspath, [*extension.include_dirs, *compiler.include_dirs]))
    common = ccompiler.gen_preprocess_options([*map(tuple, macros), *compiler.macros], folders)
    for_nvcc = common_nvcc_flags(cpp_extension)
    libraries = ccompiler.gen_lib_options(
        compiler,
        list(map(os.fspath, [*extension.library_dirs, *compiler.library_dirs])),
        list(map(os.fspath, [*extension.runtime_library_dirs, *compiler.runtime_library_dirs])),
        [*command.get_libraries(extension), *compiler.libraries],
    )
    has_dlink = isinstance(extra, dict) and "nvcc_dlink" in extra
    return {
        **_describe_declared(type(command), extension),
        "python_flags": compiler.compiler_so[1:],
        "cxx_flags": [*common, *extra_flags(extension, "cxx")],
        "nvcc_flags": [*common, *for_nvcc, *extra_flags(extension, "nvcc")],
        "dlink_flags": [*for_nvcc, *extra_flags(extension, "nvcc_dlink")] if has_dlink else None,
        "link_flags": [
            *added_to_command(compiler, "linker"),
            *map(os.fspath, [*extension.extra_objects, *compiler.objects]),
            *libraries,
            *map(os.fspath, extension.extra_link_args),
        ],
        "compiles_c_as_cxx": bool(getattr(command, "use_ninja", False)),
        "commands": own_commands.commands_by_source(command, extension, macros),
    }


def _can_start_early(command: Any, extension: Any) -> bool:
    """Returns whether the extension can be compiled before setuptools reaches it.

    It cannot if one of the package's steps, or an earlier extension, may still create its inputs.
    """
    folders = [
        *extension.library_dirs,
        *(f[2:] for f in extension.extra_link_args if f[:2] == "-L"),
    ]
    return (
        not own_overrides(type(command), "build_extension")
        and all(os.fspath(source).endswith(_READY_SOURCES) for source in extension.sources)
        and all(map(os.path.exists, extension.extra_objects))
        and not any(os.path.abspath(folder).startswith(os.getcwd()) for folder in folders)
    )


def _intercept_compiling() -> None:
    build_all, build_one = base_build_ext.build_extensions, base_build_ext.build_extension

    def is_ours(command: Any, extension: Any) -> bool:
        return bool(extension.sources) and is_for_torch(type(command), extension)

    def batches_of(command: Any) -> Batches:
        if "archfit_batches" not in vars(command):
            may_catch = any(own_overrides(type(command), method) for method in _MAY_CATCH)
            may_catch |= any(extension.optional for extension in command.extensions)
            command.archfit_batches = Batches(may_catch)
        batches: Batches = command.archfit_batches
        return batches

    def build_extensions(self: Any) -> None:
        ours, batches = [e for e in self.extensions if is_ours(self, e)], batches_of(self)
        early = [extension for extension in ours if _can_start_early(self, extension)]
        batches.compile([_describe(self, extension) for extension in early])
        # A script that builds in parallel shows that its extensions are independent of each other.
        self.parallel = len(self.extensions) if self.parallel and not early else None
        batches.expected = len(ours) if self.parallel else 1
        build_all(self)

    def build_extension(self: Any, extension: Any) -> None:
        if not is_ours(self, extension):
            build_one(self, extension)
            return
        binary = batches_of(self).binary_of(extension.name, lambda: _describe(self, extension))
        path = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        shutil.move(binary, path)

    base_build_ext.build_extensions, base_build_ext.build_extension = (
        build_extensions,
        build_extension,
    )


def _skip_compression(bdist_wheel: Any) -> None:
    """Turns off compression: archfit repacks the wheel, and compresses it then if it is kept."""
    if getattr(bdist_wheel, "compression", None) == "deflated":
        bdist_wheel.compression = "stored"


def _watch_distribution() -> None:
    """Patches `Distribution` to report its extensions and its `setup_requires` to archfit."""
    run_commands = setuptools.Distribution.run_commands

    def report_and_run(self: Any) -> None:
        # Packages override this method to download a prebuilt wheel, which may not fit this
        # machine.
        downloaders = own_overrides(self.get_command_class("bdist_wheel"), "run")
        for command in downloaders:
            delattr(command, "run")
        command = self.get_command_class("build_ext")
        is_dry_run = ask(
            "distribution",
            extensions=[
                _describe_declared(command, extension) for extension in self.ext_modules or ()
            ],
            skipped=[downloader.__name__ for downloader in downloaders],
            arch_list=os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
            has_own_commands=own_commands.replaces_ninja_writer(),
        )
        if "bdist_wheel" in self.commands:
            _skip_compression(self.get_command_obj("bdist_wheel"))
        run_commands(self)
        if is_dry_run and self.ext_modules:
            # A dry run's binaries are empty, which may fail one of the package's steps.
            with contextlib.suppress(Exception):
                self.run_command("build_ext")

    def fetch_build_eggs(self: Any, requirements: str | Iterable[str]) -> list[object]:
        lines = requirements.splitlines() if isinstance(requirements, str) else requirements
        stripped = (str(line).strip() for line in lines)
        wanted = [line for line in stripped if line[:1] not in ("", "#")]
        plugins.allowed.update(ask("require", requirements=wanted))
        importlib.invalidate_caches()
        return []

    distribution: Any = setuptools.Distribution
    distribution.run_commands, distribution.fetch_build_eggs = report_and_run, fetch_build_eggs
    # Asking for setup_requires beforehand would cost one more run of the script.
    setuptools_internals.let_scripts_fetch_setup_requires()


def _show_build_options(options: list[str]) -> None:
    """Puts the --build-option values on the script's command line in hooks other than the wheel's.

    setuptools passes them only when it builds the wheel, but a script may read them in every run.
    """
    distribution: Any = setuptools.Distribution
    parse_command_line = distribution.parse_command_line

    def parse_without_them(self: Any) -> Any:
        # Options that the script did not consume are for bdist_wheel, and must go.
        for option in reversed(options):
            if self.script_args[-1:] == [option]:
                self.script_args.pop()
        return parse_command_line(self)

    setuptools_internals.add_script_arguments(options)
    distribution.parse_command_line = parse_without_them


def _map_folders_of_extensions() -> None:
    """Adds each extension's parent package to `packages`.

    An editable install finds only listed packages, and a script need not list an extension's.
    """
    distribution: Any = setuptools.Distribution
    run_commands = distribution.run_commands

    def list_and_run(self: Any) -> None:
        self.set_defaults()
        building = self.get_command_obj("build_py")
        building.ensure_finalized()
        for extension in self.ext_modules or ():
            package = ".".join(filter(None, [self.ext_package, extension.name])).rpartition(".")[0]
            if package and package not in (self.packages or ()):
                os.makedirs(building.get_package_dir(package), exist_ok=True)
                self.packages = building.packages = [*(self.packages or ()), package]
        run_commands(self)

    distribution.run_commands = list_and_run


def take_over(hook: str, config: dict[str, Any]) -> None:
    """Applies the patches for one hook. `config` holds its --config-settings."""
    _intercept_compiling()
    _watch_distribution()
    if hook == "build_editable":
        _map_folders_of_extensions()
    if hook != "build_wheel" and (options := config.get("--build-option")):
        _show_build_options(shlex.split(options) if isinstance(options, str) else options)
