"""What `archfit install`, `archfit wheel` and `archfit check` do."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from archfit.adopting.fit import Misfit, misfits, rebuild_command
from archfit.adopting.interpreter import needed_by
from archfit.adopting.node import Node
from archfit.adopting.records import came_from_wheel_file, is_prebuilt
from archfit.adopting.reinstalling import same_release, to_rebuild
from archfit.adopting.requests import Request
from archfit.adopting.workshop import Workshop
from archfit.config.lock import Lock, read_lock
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, resolve_settings
from archfit.gpu.targets import Target, tidy
from archfit.planning.replay import lock_of
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError
from archfit.support.processes import Lifeline, remove_when_cut


@contextlib.contextmanager
def open_node(
    given: Given, index_options: Sequence[str] = (), with_lock: bool = True
) -> Iterator[Node]:
    known = {key: value for key, value in given.items() if key in FIELDS}
    settings = resolve_settings(Project(Path.cwd()), known, os.environ, Path.cwd())
    settings = settings if with_lock else replace(settings, lock=None)
    scratch = Path(tempfile.mkdtemp(prefix="archfit-")).resolve()
    with Lifeline() as lifeline, remove_when_cut(scratch, lifeline):
        try:
            yield Node(settings, os.environ, scratch, index_options)
        finally:
            lifeline.cut()


@contextlib.contextmanager
def _open_workshop(
    request: Request, given: Given, output: Path | None = None, dry_run: bool = False
) -> Iterator[tuple[Node, Workshop]]:
    with open_node(given, request.all_index_options()) as node:
        options = {key: value for key, value in given.items() if key not in FIELDS}
        workshop = Workshop(node, options, request.as_is, output, dry_run)
        try:
            yield node, workshop
        finally:
            workshop.release_claims()
        for key in workshop.unused_options():
            say(f"warning: -C {key} had no effect: nothing that was built has that option")


def _visible_gpus(node: Node) -> tuple[Target, ...]:
    return tidy(gpu.target for gpu in node.machine.driver.gpus)


def _asked_gpus(node: Node) -> tuple[Target, ...]:
    return tidy(target.plain for target in node.asked.value)


def _as_file(node: Node, lines: Iterable[str]) -> str:
    """Only in a file can each requirement have options of its own."""
    path = node.new_folder() / "requirements.txt"
    path.write_text("\n".join(lines), "utf-8")
    return f"--requirement={path}"


def install(request: Request, given: Given, reinstall: bool = False, dry_run: bool = False) -> None:
    with _open_workshop(request, given, dry_run=dry_run) as (node, workshop):
        run_pip = functools.partial(node.pip.run_with_backend, hooks=workshop.hooks)
        again, before = to_rebuild(node, request, reinstall), node.interpreter.installed()
        if dry_run:
            run_pip("install", ["--dry-run", *request.arguments])
            return
        lines = {named.name: same_release(named, before[named.name]) for named in again}
        versions = {name: before[name].version for name in lines}
        if again:  # first, so that a failure leaves the environment as it was
            upgrades = "--upgrade" in request.pip_options
            first = _as_file(node, (named.line for named in again) if upgrades else lines.values())
            run_pip("wheel", ["--no-deps", f"--wheel-dir={node.new_folder()}", first])
        run_pip("install", request.arguments)
        after = node.interpreter.installed()
        if still := [line for name, line in lines.items() if after[name].version == versions[name]]:
            run_pip("install", ["--no-deps", "--force-reinstall", _as_file(node, still)])
        _warn_of_misfits(node, {*workshop.seen, *(named.name for named in request.named(after))})


def _warn_of_misfits(node: Node, names: Collection[str]) -> None:
    """Among them and their dependencies. No error: an image may be built for other GPUs."""
    gpus: tuple[Target, ...] = ()
    with contextlib.suppress(ArchfitError):  # naming the targets is the way around a broken driver
        gpus = _visible_gpus(node)
    installed, gpus = node.interpreter.installed(), gpus or _asked_gpus(node)
    needed = (canonicalize_name(requirement.name) for requirement in needed_by(names, installed))
    built_here = (name for name in needed if not is_prebuilt(installed[name]))
    for misfit in misfits(node, gpus, {*names, *built_here}):
        say(f"warning: {misfit.distribution.name} does not fit: {misfit.reason}; see archfit check")


def build_wheels(request: Request, given: Given, directory: Path) -> None:
    with _open_workshop(request, given, directory.resolve()) as (node, workshop):
        arguments = ["--no-deps", f"--wheel-dir={directory}", *request.arguments]
        node.pip.run_with_backend("wheel", arguments, workshop.hooks)


def check(given: Given) -> list[Misfit]:
    with open_node(given) as node:
        is_told = given.get("archs") or given.get("lock")
        gpus = (() if is_told else _visible_gpus(node)) or _asked_gpus(node)
        found = misfits(node, gpus, None)
        if not gpus:
            say(f"{node.machine.driver.absence}, so only torch is compared; --archs names GPUs")
        if not found:
            print("Every installed extension fits.")
            return found
        rows = [(m.distribution.name, m.distribution.version, m.reason) for m in found]
        show_table("These no longer fit:", ("package", "version", "why"), rows, sys.stdout)
        _show_how_to_rebuild(found, node, gpus)
        return found


def _show_how_to_rebuild(found: Sequence[Misfit], node: Node, gpus: Sequence[Target]) -> None:
    """A source that may not exist gets its own command, so that it cannot hold up the others."""
    from_files = [misfit for misfit in found if came_from_wheel_file(misfit.distribution)]
    for misfit in from_files:
        print(
            f"{misfit.distribution.name} came from a wheel file, and rebuilding it needs its "
            "source. If no index has that, put its folder or URL in place of the last word of:\n"
            f"  {rebuild_command([misfit], node, gpus)}"
        )
    if rest := [misfit for misfit in found if misfit not in from_files]:
        which = "the others" if from_files else "them"
        print(f"Rebuild {which} with:\n  {rebuild_command(rest, node, gpus)}")


def lock_of_machine(given: Given, updated: Path | None) -> Lock:
    """It keeps the targets of the lock that is `updated`."""
    kept = {}
    if updated:
        old = read_lock(updated)
        if old.options or old.tuning or old.cutlass:
            raise ArchfitError(f"{updated} belongs to a project", "name its folder with --project")
        kept = {"archs": ",".join(old.targets)} if old.targets else {"cuda": "off"}
    with open_node({**kept, **given}, with_lock=False) as node:
        return lock_of(node.plan(has_cuda_sources=True))
