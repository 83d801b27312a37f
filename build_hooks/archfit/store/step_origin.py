"""What one object was made from, so that another node can take it without preprocessing.

Preprocessing costs about a tenth of a compile. If every node paid that for every source, four
nodes could be no more than three times as fast as one.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from archfit.compiling.cache.context import Context
from archfit.compiling.cache.observed import Observed
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import BUILD
from archfit.store.cache_entries import key_of
from archfit.store.inputs import Inputs
from archfit.support.files import digest_of


def _request_of(step: Step) -> str:
    """A hash, since a macro may be a secret."""
    return digest_of(step.command, step.side_files)


def _has_a_wrapper(context: Context) -> bool:
    """A script may add flags by what it finds on its node, which only running it shows."""
    for name in context.observed.programs:
        if not name.startswith(BUILD):  # archfit's own scripts are in the step's request
            with open(context.view.path(name), "rb") as program:
                if program.read(2) == b"#!":
                    return True
    return False


def origin_of(inputs: Inputs, context: Context, step: Step, entries: Iterable[str]) -> bytes | None:
    """`context` has observed this step alone, and `entries` are those that it used in the cache."""
    observed = context.observed
    key = key_of(context.cache, entries, Path(context.view.path(step.output)).read_bytes())
    if observed.doubts or not key or _has_a_wrapper(context):
        return None
    origin = {
        "request": _request_of(step),
        "key": key,
        "inputs": inputs.describe(observed),
        "headers": sorted(observed.headers),
        "search folders": sorted(observed.search_folders),
    }
    return json.dumps(origin).encode()


def take_by_origin(inputs: Inputs, context: Context, step: Step, text: bytes) -> Outcome | None:
    """Restores the object from the cache, if this node has the same command and files."""
    origin = json.loads(text)
    stored = origin["inputs"]
    if origin["request"] != _request_of(step) or not inputs.are_the_same_files(stored):
        return None
    if outcome := context.restore(step, *origin["key"]):
        headers, folders = set(origin["headers"]), set(origin["search folders"])
        programs = set(stored["programs"])
        context.observed.merge(
            Observed(stored["files"], headers, programs, folders, stored["texts"])
        )
    return outcome
