"""Reports submodules that are not checked out, before a compiler fails on a missing header."""

from archfit.config.flags import header_folders
from archfit.config.project import Project
from archfit.config.submodules import empty_submodule_containing, is_empty, not_checked_out
from archfit.planning.render_plan import RenderPlan


def require_submodules(project: Project, render_plan: RenderPlan | None = None) -> None:
    """Raises if a declared submodule that this build needs is empty.

    Without `render_plan`, as for an sdist, every declared submodule is needed.
    """
    if (project.root / "PKG-INFO").is_file():  # an sdist has only the parts that builds read
        return
    for submodule in project.config.submodules:
        is_needed = render_plan is None or not render_plan.condition_context.why_not(submodule.when)
        if is_needed and is_empty(project.root / submodule.path):
            raise not_checked_out(project.root, project.root / submodule.path)


def check_submodules(render_plan: RenderPlan) -> list[str]:
    """Raises for an empty declared submodule, and returns warnings about undeclared ones.

    An undeclared submodule only gets a warning, since the build may not need its headers.
    """
    root = render_plan.project.root
    require_submodules(render_plan.project, render_plan)
    folders = {
        folder
        for extension, _ in render_plan.built_sources()
        for folder in (
            *extension.include_dirs,
            *header_folders([*extension.cxx_flags, *extension.nvcc_flags]),
        )
    }
    empty = set(filter(None, (empty_submodule_containing(root / folder) for folder in folders)))
    return [f"warning: {not_checked_out(root, submodule)}" for submodule in sorted(empty)]
