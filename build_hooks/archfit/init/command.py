"""Runs `archfit init`: surveys setup.py, then checks and prints or writes the new file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from archfit.config.from_table import convert
from archfit.config.settings import Given
from archfit.init import archfit_source
from archfit.init.generated import Content, changed_files, ignored_by_git
from archfit.init.notes import notes_on
from archfit.init.pyproject import OLD_SCRIPT, pyproject_text
from archfit.init.runs import Surveyor
from archfit.init.survey import take_survey
from archfit.init.table import TableWriter
from archfit.init.toml_text import as_comments
from archfit.install.builds import Builds
from archfit.install.node import open_node
from archfit.install.source_tree import SourceTree
from archfit.planning.inputs import gather_inputs
from archfit.planning.planner import make_plan
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import write_atomically
from archfit.support.setuptools_internals import validate_pyproject

_PYPROJECT = "pyproject.toml"
_DEFAULT_GPU = "9.0"  # fixed, so that the result does not depend on this machine's GPU


def _require_script(tree: SourceTree) -> None:
    """Raises unless the project has a setup.py to convert, and is not converted already."""
    convert(dict[str, Any], tree.pyproject.get("project", {}), "project")
    tools = convert(dict[str, dict[str, Any]], tree.pyproject.get("tool", {}), "tool")
    if tools.get("archfit", {}).get("extensions"):
        raise ArchfitError(
            f"{tree.root / _PYPROJECT} has archfit's extensions already",
            "`archfit plan` shows them; to convert again, remove them and restore setup.py",
        )
    if not tree.setup_script:
        raise ArchfitError(
            f"{tree.root} has no setup.py",
            "run in the project's directory, or name it with --project",
        )


def _require_free(root: Path, *names: str | Path) -> None:
    for name in names:
        if os.path.lexists(root / name):
            raise ArchfitError(
                f"{root / name} is in the way", "move it, and run archfit init again"
            )


def _backup_names(root: Path, files: Mapping[str, Content]) -> dict[str, str]:
    """Returns a backup name for setup.py, and for each existing file that `files` would replace."""
    moved = {"setup.py": OLD_SCRIPT}
    moved |= {name: f"{name}.orig" for name in files if os.path.lexists(root / name)}
    _require_free(root, *moved.values())
    return moved


def _write(root: Path, files: Mapping[str, Content]) -> list[str]:
    """Writes `files`, after renaming those that exist. Returns a message for each rename."""
    moved = _backup_names(root, files)
    for name, data in files.items():
        if name in moved:
            (root / name).rename(root / moved[name])
        if isinstance(data, Path):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(data)
        else:
            write_atomically(root / name, data)
    (root / "setup.py").rename(root / OLD_SCRIPT)
    return [f"the old {name} is now {new}" for name, new in moved.items()]


def _check_in_copy(surveyor: Surveyor, files: Mapping[str, Content], given: Given) -> None:
    """Writes and plans the result in a copy, so that a failure leaves the project unchanged."""
    _backup_names(surveyor.original.root, files)
    root = surveyor.original.copy_under(surveyor.folder / "check").root
    _write(root, files)
    try:
        validate_pyproject(root / _PYPROJECT)
        make_plan(gather_inputs(root, given))
    except ValueError as error:
        raise ArchfitError(
            f"setuptools refuses the script's metadata in pyproject.toml: {error}",
            "correct that value in setup.py",
        ) from error
    except ArchfitError as error:
        problem = error.problem.replace(str(root), str(surveyor.original.root))
        raise ArchfitError(
            f"the new pyproject.toml would not build: {problem}", error.fix
        ) from error


def init(root: Path, given: Given, write: bool, url: str | None, copy: bool) -> None:
    tree, given = SourceTree(root.resolve(), ()), {"archs": _DEFAULT_GPU, **given}
    _require_script(tree)
    url = url or (None if copy else archfit_source.installed_from_git())
    build_system = archfit_source.build_system(url)
    needs_copy = url is None and tree.build_system.build_backend != "archfit.backend"
    _require_free(tree.root, OLD_SCRIPT, *([archfit_source.COPY] if needs_copy else []))
    for_cuda = tree.has_cuda_sources or b"CUDAExtension" in tree.setup_script
    if for_cuda and given.get("cuda") == "off":
        say("warning: with --cuda off, the result will lack what setup.py builds for CUDA")
        for_cuda = False
    if not for_cuda:
        given = {"cuda": "off", **given}
    with open_node(given, with_lock=False) as node:
        # This attaches itself to `node`, to build any requirement of setup.py that has no wheel.
        Builds(node, {})
        torch = node.machine.torch
        if for_cuda and torch and not torch.cuda:
            raise ArchfitError(
                f"torch {torch.version} is CPU-only, so setup.py would not show its CUDA build",
                "install a CUDA build of torch, or name one with --python; no GPU is needed",
            )
        surveyor = Surveyor(tree, node, editable=False, config={})
        plan = surveyor.plan
        assert plan.torch, "a script's plan has a torch"
        say(f"running setup.py with torch {plan.torch}, then on simulated machines")
        survey = take_survey(surveyor)
        capabilities = plan.toolkit.capabilities if plan.toolkit else frozenset()
        writer = TableWriter(survey, tree.root, capabilities)
        if not writer.modules:
            raise ArchfitError(
                "\n  ".join(["setup.py has no extension that archfit can compile", *writer.notes]),
                "if a variable or a file turns its extensions on, provide that and run this again",
            )
        text = pyproject_text(tree, survey, writer, plan.torch, build_system)
        notes = [*writer.notes, *notes_on(tree, survey, writer.variants, text)]
        if notes:
            text += "\n" + as_comments(
                f"Not carried over from setup.py (renamed to {OLD_SCRIPT}):", notes
            )
        files = {**changed_files(tree.root, survey.generated), _PYPROJECT: text.encode()}
        _check_in_copy(surveyor, files, given)

    for note in notes:
        say(f"not carried over: {note}")
    if not write:
        print(text, end="")
        copying = f", copies archfit to {archfit_source.COPY}" if needs_copy else ""
        say(f"--write saves this{copying}, and renames setup.py to {OLD_SCRIPT}")
        return
    files |= archfit_source.files_to_copy() if needs_copy else {}
    moved = _write(tree.root, files)
    copied = [f"{archfit_source.COPY} is the project's copy of archfit"] if needs_copy else []
    say("; ".join([f"wrote {tree.root / _PYPROJECT}", *moved, *copied]))
    needed = (*files, *survey.generated, *writer.paths(), OLD_SCRIPT)
    if ignored := ignored_by_git(tree.root, needed):
        say(
            f"warning: git ignores {', '.join(ignored)}, which a clone needs to build; "
            "change .gitignore, or use git add --force"
        )
    say("next: archfit plan, then pip install .")
