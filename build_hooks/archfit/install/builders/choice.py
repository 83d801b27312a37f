"""Tells from a source tree's files which builder it needs."""

from packaging.utils import canonicalize_name

from archfit.config.loading import is_project
from archfit.install.build_environment import parse_requirement
from archfit.install.builders.plain import AsIsBuilder, Builder
from archfit.install.builders.project import ProjectBuilder
from archfit.install.builders.review import cannot_take_over
from archfit.install.builders.script import ScriptBuilder
from archfit.install.source_tree import SourceTree


def builder_for(tree: SourceTree, is_as_is: bool) -> type[Builder]:
    if is_as_is:
        return AsIsBuilder
    if is_project(tree.root):
        return ProjectBuilder
    system = tree.build_system
    required = {canonicalize_name(parse_requirement(text).name) for text in system.requires}
    is_setuptools = system.build_backend.startswith("setuptools.") or bool(
        system.backend_path and tree.setup_script  # such a backend wraps setuptools' own
    )
    uses_torch = "torch" in required or tree.script_uses_torch
    if is_setuptools and "scikit-build" not in required:
        if uses_torch or (tree.setup_script and tree.cmake_uses_torch_or_cuda):
            return ScriptBuilder
    elif tree.may_compile and (
        uses_torch or tree.has_cuda_sources or tree.cmake_uses_torch_or_cuda
    ):
        tool = "CMake, through scikit-build" if is_setuptools else system.build_backend
        raise cannot_take_over(f"it is built by {tool}, not by torch's builder")
    return AsIsBuilder if uses_torch else Builder
