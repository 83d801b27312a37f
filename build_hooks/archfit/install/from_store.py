"""Lets a node take a build from the store that it cannot make, or would make for other targets.

The node runs the package's script as usual, with stand-ins for the tools that it lacks, and with
the stored build's targets if its own GPUs are among them.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

from archfit.gpu.targets import parse_targets
from archfit.install.node import Node
from archfit.planning.choose_toolkit import choose_toolkit, names_a_toolkit, toolkit_wheels
from archfit.planning.requirements import build_requirements
from archfit.store.entries import Entry, PackageFolder
from archfit.store.recipe import differences
from archfit.store.sharing import POLL_SECONDS, WAITING
from archfit.store.stand_ins import STAND_INS, place_compiler, place_toolkit
from archfit.support.activity import phase
from archfit.support.console import say
from archfit.support.errors import ArchfitError

# A node that can compile keeps refreshing a file with this suffix, so that the others wait for it.
CLAIM_SUFFIX = ".building"
_START_SECONDS = 20.0


def _has_compiler(node: Node) -> bool:
    try:
        return bool(node.machine.compiler) and not node.machine.tools.missing_headers()
    except ArchfitError:
        return False


def _has_toolkit(node: Node) -> bool:
    try:
        toolkit = choose_toolkit(node.inputs, node.machine.torch).value
        return bool(toolkit) and not (node.machine.torch and build_requirements(node.inputs))
    except ArchfitError:
        return False


def can_build(node: Node) -> bool:
    """Returns whether the node has a compiler, and has or can fetch any toolkit that it needs."""
    return _has_compiler(node) and bool(
        not node.asked_targets.value
        or _has_toolkit(node)
        or toolkit_wheels(node.inputs, node.machine.torch)
    )


def _mismatch(node: Node, entry: Entry) -> str | None:
    """Returns why a stored build cannot serve this node, as far as is known without the script."""
    known = {"Python": node.user.abi}
    if node.machine.torch and entry.recipe["torch"]:
        known["torch"] = str(node.machine.torch)
    if node.lock and node.lock.toolkit and entry.recipe["toolkit"]:
        known["toolkit"] = node.lock.toolkit
    stored = {target.plain for target in parse_targets(entry.recipe["targets"], "the store")}
    asked = set(node.asked_gpus)
    # A project may leave out some of the targets that are named.
    if asked and not (stored <= asked or (node.asked_targets.origin == "gpus" and asked <= stored)):
        known["targets"] = ", ".join(map(str, node.asked_targets.value))
    return next(differences(entry.recipe, known), None)


def _overrides_for(node: Node, entry: Entry) -> dict[str, Any]:
    """Returns the compiler, toolkit and targets that the node must take from a stored build."""
    overrides: dict[str, Any] = {}
    if not _has_compiler(node):
        overrides["compiler"] = entry.toolchain
    is_own_toolkit_used = "compiler" not in overrides or names_a_toolkit(node.inputs)
    if entry.recipe["toolkit"] and not (is_own_toolkit_used and _has_toolkit(node)):
        overrides["toolkit"] = entry.toolchain, entry.recipe["toolkit"]
    stored = parse_targets(entry.recipe["targets"], "the store")
    if node.asked_targets.origin == "gpus" and stored and stored != node.asked_targets.value:
        overrides["archs"] = entry.recipe["targets"]
    return overrides


def _with_overrides(node: Node, overrides: dict[str, Any]) -> Node:
    """Returns a copy of the node with stand-ins for those tools, and with those targets."""
    folder = node.new_folder()
    variables, settings = {STAND_INS: str(folder)}, {}
    if "compiler" in overrides:
        variables |= place_compiler(overrides["compiler"], folder, node.environ)
    if "toolkit" in overrides:
        toolchain, version = overrides["toolkit"]
        settings["cuda_home"] = str(place_toolkit(toolchain, version, folder))
    if "archs" in overrides:
        settings["archs"] = overrides["archs"]
    return node.changed(variables, **settings)


def nodes_to_try(node: Node, name: str, folder: PackageFolder) -> Iterator[Node]:
    """Yields a variant of the node for each stored build that may match, and last the node itself.

    A node that cannot compile first waits for other nodes to add their builds.
    """
    deadline, claim_on = time.monotonic() + _START_SECONDS, functools.cache(folder.claim)
    seen: list[Entry] = []
    may_wait = not (can_build(node) or node.pip.options.dry_run)
    has_waited = False
    while True:
        is_awaited = any(claim_on(claim).is_alive() for claim in folder.names(CLAIM_SUFFIX))
        new, tried = [entry for entry in folder.entries() if entry not in seen], []
        seen += new
        for entry in sorted(new, key=lambda entry: len(entry.recipe["targets"])):
            if reason := _mismatch(node, entry):
                if not can_build(node):
                    say(f"{name}: a stored build {reason}")
            elif not (overrides := _overrides_for(node, entry)):
                yield node
            elif overrides not in tried:
                tried.append(overrides)
                yield _with_overrides(node, overrides)
        if not may_wait or not (new or is_awaited or time.monotonic() < deadline):
            break
        if not has_waited:
            say(f"{name}: this node cannot compile it; waiting for another node")
            has_waited = True
        with phase(WAITING):
            time.sleep(POLL_SECONDS)
    yield node
