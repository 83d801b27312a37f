"""Compiles CUDA sources through the cache.

nvcc runs the preprocessor itself. It is told to keep the preprocessed files, and the object is
stored under their hash, so the key covers exactly what was compiled.

Producing those files for a lookup costs a tenth of a compile, mostly to expand macros. So the
lookup first tries a shortcut: an entry that maps a cheaper `Snapshot` of the input to that hash.
"""

import os
from dataclasses import replace

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.lean_compile import compile_lean_cuda, decide_pruning
from archfit.compiling.cache.nvcc_stages import Stages, identify, stages_of
from archfit.compiling.cache.snapshot import DIRECTIVES_ONLY, Snapshot
from archfit.compiling.step import Outcome, Step


def cuda_snapshot(context: Context, step: Step, stages: Stages) -> tuple[Snapshot | None, bool]:
    """Returns a snapshot of the source's input, and whether it can serve as the shortcut's key.

    The snapshot is None if the source cannot be preprocessed.
    """
    for quick in ((DIRECTIVES_ONLY,), ()):
        if not (done := stages.preprocess(context, "-v", *quick)).status:
            text = stages.take_preprocessed(context)
            snapshot = Snapshot(context, step, text, stages.take_depfiles(context), done.stderr)
            return snapshot, bool(quick) and not snapshot.needs_expanding()
    return None, False


def cuda_headers(context: Context, step: Step) -> set[str] | Outcome:
    """Returns the files that the source reads, or the preprocessor's failure."""
    stages = stages_of(context, step)
    for flags in ((DIRECTIVES_ONLY,), ()):
        if not (done := stages.preprocess(context, *flags)).status:
            return stages.take_depfiles(context)
    return Outcome(step, done.status, done.stderr)


def compile_cuda(context: Context, step: Step) -> Outcome:
    outcome = None
    try:
        stages = stages_of(context, step)
        identity = identify(context, step, stages)
        snapshot, is_shortcut = cuda_snapshot(context, step, stages)
        headers = snapshot.files if snapshot else set()
        with_pruning = replace(step, pruning=decide_pruning(identity, step, headers))
        key, cache = identity.key, context.cache
        shortcut = snapshot if is_shortcut else None
        known = shortcut and cache.get("objects", key, shortcut.digest)
        if known and (outcome := context.restore(step, key, known.header["same as"])):
            return outcome
        if shortcut and (failure := context.known_failure(step, key, shortcut.digest)):
            return failure
        if cache.has("objects", key) and not stages.preprocess(context).status:
            text = stages.take_preprocessed(context)
            outcome = context.restore(step, key, text.digest)
        if outcome is None:
            outcome = replace(compile_lean_cuda(context, with_pruning, stages, headers), step=step)
            if outcome.status:
                if shortcut and shortcut.is_unchanged():
                    context.publish_failure(outcome, key, shortcut.digest)
                return outcome
            text = stages.take_preprocessed(context)
            text.require_self_contained()
            identity.require_unchanged()
            context.publish(outcome, key, text.digest)
        listed = set(map(os.path.normpath, headers))
        if not (snapshot and text.headers() <= listed and snapshot.is_unchanged()):
            context.observed.doubts.append(f"the headers of {step.label} changed as it compiled")
        elif shortcut:
            cache.put("objects", key, shortcut.digest, {"same as": text.digest})
        return outcome
    except CannotKeyError as reason:
        return replace(outcome or context.compile(step), not_cached=str(reason))
