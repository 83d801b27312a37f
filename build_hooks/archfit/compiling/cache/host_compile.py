"""Compiles C and C++ through the cache.

The key comes from a separate preprocessor run that usually leaves macros unexpanded, and the
compiler then reads the source again. So the object is stored only if no input changed in between.
"""

import os
from dataclasses import replace

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity
from archfit.compiling.cache.lean_compile import compile_lean_host, decide_pruning
from archfit.compiling.cache.preprocessed import Preprocessed, depfile_flags, take_depfile
from archfit.compiling.cache.snapshot import DIRECTIVES_ONLY, Snapshot
from archfit.compiling.step import Outcome, Step
from archfit.support.processes import ProcessResult


def _depfile_of(step: Step) -> str:
    """Returns the path of the step's dependency file."""
    return f"{step.scratch}/input.d"


def _preprocess(context: Context, step: Step, *flags: str) -> ProcessResult:
    flags = (*step.flags, *depfile_flags(_depfile_of(step)), *flags)
    return context.run([*step.tool, *flags, *step.inputs, "-o", f"{step.scratch}/input.ii"])


def host_headers(context: Context, step: Step) -> set[str] | Outcome:
    """Returns the files that the source reads, or the preprocessor's failure."""
    if (done := _preprocess(context, step, "-E")).status:
        return Outcome(step, done.status, done.stderr)
    return take_depfile(context, _depfile_of(step))


def host_snapshot(context: Context, step: Step) -> Snapshot:
    """Returns a snapshot of the source's input, expanding macros only if the key needs that."""
    for quick in ((DIRECTIVES_ONLY,), ()):
        if (done := _preprocess(context, step, "-E", "-v", *quick)).status:
            continue
        text = Preprocessed(context, [f"{step.scratch}/input.ii"])
        snapshot = Snapshot(
            context, step, text, take_depfile(context, _depfile_of(step)), done.stderr
        )
        if not quick:
            text.require_self_contained()
        if not (quick and snapshot.needs_expanding()):
            return snapshot
    raise CannotKeyError("it cannot be preprocessed")  # the compiler will report why


def compile_host(context: Context, step: Step) -> Outcome:
    try:
        identity = Identity(context)
        identity.add_driver(step.tool, [*step.flags, "-x", step.kind, "-c", os.devnull])
        identity.add_words(step.command[1:], ignoring=[step.output])
        snapshot = host_snapshot(context, step)
        pruning = decide_pruning(identity, step, snapshot.files)
    except CannotKeyError as reason:
        # Use the output's real path: coverage data is written beside the object, after the view has
        # been deleted.
        outcome = context.compile(replace(step, output=context.view.reveal(step.output)))
        return replace(outcome, step=step, not_cached=str(reason))
    if restored := context.restore(step, identity.key, snapshot.digest):
        return restored
    if failure := context.known_failure(step, identity.key, snapshot.digest):
        return failure
    listing = replace(step, flags=(*step.flags, *depfile_flags(_depfile_of(step))), pruning=pruning)
    outcome = replace(compile_lean_host(context, listing, snapshot.files), step=step)
    try:
        if not outcome.status:
            identity.require_unchanged()
            if not snapshot.is_unchanged():
                raise CannotKeyError("a header, or a folder of them, changed while it compiled")
            if take_depfile(context, _depfile_of(step)) != snapshot.files:
                raise CannotKeyError("the compiler read other files than -E did, such as a .gch")
            context.publish(outcome, identity.key, snapshot.digest)
        elif snapshot.is_unchanged():
            context.publish_failure(outcome, identity.key, snapshot.digest)
    except CannotKeyError as reason:
        return replace(outcome, not_cached=str(reason))
    return outcome
