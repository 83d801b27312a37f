"""Reports submodules that are not checked out, before a compiler fails on a missing header."""

from archfit.config.flags import header_folders
from archfit.config.project import Project
from archfit.config.submodules import empty_submodule_around, is_empty, not_checked_out
from archfit.planning.blueprint import Blueprint


def require_submodules(project: Project, blueprint: Blueprint | None = None) -> None:
    """Raises if a declared submodule that this build needs is empty.

    Without `blueprint`, as for an sdist, every declared submodule is needed.
    """
    if (project.root / "PKG-INFO").is_file():  # an sdist has only the parts that builds read
        return
    for submodule in project.config.submodules:
        is_needed = blueprint is None or not blueprint.circumstances.why_not(submodule.when)
        if is_needed and is_empty(project.root / submodule.path):
            raise not_checked_out(project.root, project.root / submodule.path)


def check_submodules(blueprint: Blueprint) -> list[str]:
    """Raises for an empty declared submodule, and returns warnings about undeclared ones.

    An undeclared submodule only gets a warning, since the build may not need its headers.
    """
    root = blueprint.project.root
    require_submodules(blueprint.project, blueprint)
    folders = {
        folder
        for extension, _ in blueprint.built_sources()
        for folder in (
            *extension.include_dirs,
            *header_folders([*extension.cxx_flags, *extension.nvcc_flags]),
        )
    }
    empty = set(filter(None, (empty_submodule_around(root / folder) for folder in folders)))
    return [f"warning: {not_checked_out(root, submodule)}" for submodule in sorted(empty)]
