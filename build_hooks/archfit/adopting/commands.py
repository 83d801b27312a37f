"""What `archfit install`, `archfit wheel` and `archfit check` do."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from archfit.adopting.fit import Misfit, misfits, rebuild_command
from archfit.adopting.interpreter import is_met
from archfit.adopting.node import Node
from archfit.adopting.records import is_prebuilt
from archfit.adopting.requests import Request
from archfit.adopting.workshop import Workshop
from archfit.config.lock import Lock
from archfit.config.project import Project
from archfit.config.settings import FIELDS, Given, resolve_settings
from archfit.gpu.targets import Target, tidy
from archfit.planning.replay import lock_of
from archfit.support.console import say, show_table
from archfit.support.errors import ArchfitError
from archfit.support.processes import Lifeline, remove_when_cut


@contextlib.contextmanager
def open_node(given: Given, index_options: Sequence[str] = ()) -> Iterator[Node]:
    known = {key: value for key, value in given.items() if key in FIELDS}
    settings = resolve_settings(Project(Path.cwd()), known, os.environ, Path.cwd())
    scratch = Path(tempfile.mkdtemp(prefix="archfit-")).resolve()
    with Lifeline() as lifeline, remove_when_cut(scratch, lifeline):
        try:
            yield Node(settings, os.environ, scratch, index_options)
        finally:
            lifeline.cut()


@contextlib.contextmanager
def _open_workshop(
    request: Request, given: Given, output: Path | None = None
) -> Iterator[tuple[Node, Workshop]]:
    with open_node(given, request.all_index_options()) as node:
        options = {key: value for key, value in given.items() if key not in FIELDS}
        workshop = Workshop(node, options, output)
        try:
            yield node, workshop
        finally:
            workshop.release_claims()
        for key in workshop.unused_options():
            say(f"warning: -C {key} had no effect: nothing that was built has that option")


def _visible_gpus(node: Node) -> tuple[Target, ...]:
    return tidy(gpu.target for gpu in node.machine.driver.gpus)


def _to_rebuild(node: Node, named: Sequence[Requirement], reinstall: bool) -> dict[str, str]:
    """Requirements for what pip would call satisfied, although it must be built again."""
    installed = node.interpreter.installed()
    satisfied = {canonicalize_name(r.name): r for r in named if is_met(r, installed)}
    satisfied.pop(canonicalize_name("torch"), None)
    names: Collection[str] = satisfied.keys()
    if satisfied and not reinstall:
        found = misfits(node, [target.plain for target in node.asked.value], names)
        found = [misfit for misfit in found if not is_prebuilt(misfit.distribution)]
        for misfit in found:
            say(f"{misfit.distribution.name} is installed, but {misfit.reason}")
        names = [canonicalize_name(misfit.distribution.name) for misfit in found]
    return {
        name: f"{name} @ {r.url}" if r.url else f"{name}=={Version(installed[name].version).public}"
        for name, r in satisfied.items()
        if name in names and (r.marker is None or r.marker.evaluate())
    }


def install(request: Request, given: Given, reinstall: bool = False, dry_run: bool = False) -> None:
    with _open_workshop(request, given) as (node, workshop):
        pip, named = node.pip, request.named()
        again = _to_rebuild(node, named, reinstall)
        if dry_run:
            pip.run_with_backend("install", ["--dry-run", *request.arguments], workshop.hooks)
            return
        if again:  # first, so that a failure leaves the environment as it was
            into = f"--wheel-dir={node.new_folder()}"
            newest = [str(r) for r in named if canonicalize_name(r.name) in again]
            first = newest if "--upgrade" in request.pip_options else again.values()
            pip.run_with_backend("wheel", ["--no-deps", into, *first], workshop.hooks)
        before = {name: node.interpreter.installed()[name].version for name in again}
        pip.run_with_backend("install", request.arguments, workshop.hooks)
        after = node.interpreter.installed()
        if still := [again[name] for name in again if after[name].version == before[name]]:
            arguments = ["--no-deps", "--force-reinstall", *still]
            pip.run_with_backend("install", arguments, workshop.hooks)
        _warn_of_misfits(node, {*workshop.fitted, *(canonicalize_name(r.name) for r in named)})


def _warn_of_misfits(node: Node, names: Collection[str]) -> None:
    """No error: an image for other GPUs may be built on any machine."""
    gpus: tuple[Target, ...] = ()
    with contextlib.suppress(ArchfitError):  # naming the targets is the way around a broken driver
        gpus = _visible_gpus(node)
    for misfit in misfits(node, gpus, names):
        say(f"warning: {misfit.distribution.name} will not run here: {misfit.reason}")


def build_wheels(request: Request, given: Given, directory: Path) -> None:
    with _open_workshop(request, given, directory.resolve()) as (node, workshop):
        arguments = ["--no-deps", f"--wheel-dir={directory}", *request.arguments]
        node.pip.run_with_backend("wheel", arguments, workshop.hooks)


def check(given: Given) -> list[Misfit]:
    with open_node(given) as node:
        gpus = tidy(target.plain for target in node.asked.value) if given.get("archs") else ()
        gpus = gpus or _visible_gpus(node)
        found = misfits(node, gpus, None)
        if not gpus:
            say(f"{node.machine.driver.absence}, so only torch is compared; --archs names GPUs")
        if not found:
            print("Every installed extension fits.")
            return found
        rows = [(m.distribution.name, m.distribution.version, m.reason) for m in found]
        show_table("These no longer fit:", ("package", "version", "why"), rows, sys.stdout)
        print(f"Rebuild them with:\n  {rebuild_command(found, node, gpus)}")
        return found


def lock_of_machine(given: Given) -> Lock:
    with open_node({**given, "lock": None}) as node:
        return lock_of(node.plan(has_cuda_sources=True))
