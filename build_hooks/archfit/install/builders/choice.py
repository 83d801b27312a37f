"""Tells from a source tree's files which builder it needs."""

from archfit.config.loading import is_project
from archfit.install.builders.plain import Builder
from archfit.install.builders.planned import AsIsBuilder, PlannedBuilder
from archfit.install.builders.project import ProjectBuilder
from archfit.install.builders.script import ScriptBuilder
from archfit.install.node import Node
from archfit.install.source_tree import SourceTree
from archfit.support.console import say
from archfit.support.errors import ArchfitError


def _has_plan(tree: SourceTree, node: Node) -> bool:
    """Returns whether a build can be planned for a package that does not use torch.

    If not, it only warns: such a package may well build without CUDA, or without a compiler.
    """
    try:
        return bool(node.plan(has_cuda_sources=False, needs_torch=False))
    except ArchfitError as error:
        say(f"warning: {tree.name} may use CUDA, but is built as pip would build it: {error}")
        return False


def builder_for(tree: SourceTree, node: Node, is_as_is: bool) -> type[Builder]:
    if is_as_is:
        return AsIsBuilder
    if is_project(tree.root):
        return ProjectBuilder
    system = tree.build_system
    # An in-tree backend beside a setup.py is taken to wrap setuptools' backend.
    wraps_setuptools = bool(system.backend_path and tree.setup_script)
    if tree.uses_torch and ("setuptools" in system.build_backend or wraps_setuptools):
        return ScriptBuilder
    if tree.may_compile and (tree.uses_torch or (tree.may_use_cuda and _has_plan(tree, node))):
        return PlannedBuilder
    return AsIsBuilder if tree.uses_torch else Builder
