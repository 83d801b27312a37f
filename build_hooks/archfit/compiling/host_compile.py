"""Compiles C and C++ through the cache.

The compiler is given the source itself, since preprocessed text loses what some pragmas and
warnings need. So the object is stored only if its input stayed as the key's preprocessor saw it.
"""

import os
from dataclasses import replace
from pathlib import Path

from archfit.compiling.context import CannotKeyError, Context
from archfit.compiling.identity import Identity
from archfit.compiling.preprocessed import Preprocessed
from archfit.compiling.snapshot import DIRECTIVES_ONLY, Snapshot
from archfit.compiling.step import Outcome, Step
from archfit.support.processes import Finished


def _listing_headers(step: Step) -> Step:
    return replace(step, flags=(*step.flags, "-MD", "-MF", f"{step.scratch}/read", "-MT", "object"))


def _take_header_list(context: Context, step: Step) -> list[bytes]:
    path = Path(context.view.path(f"{step.scratch}/read"))
    listed = path.read_bytes().split() if path.exists() else []
    path.unlink(missing_ok=True)
    return listed


def _preprocess(context: Context, step: Step, *flags: str) -> tuple[Finished, Preprocessed | None]:
    name = f"{step.scratch}/input.ii"
    done = context.run([*step.tool, *step.flags, *flags, "-E", *step.inputs, "-o", name])
    return done, None if done.status else Preprocessed(context, [name])


def host_headers(context: Context, step: Step) -> set[str] | Outcome:
    """The headers that the source reads now, or else the preprocessor's failure."""
    done, text = _preprocess(context, step)
    return text.headers() if text else Outcome(step, done.status, done.stderr)


def _snapshot(context: Context, step: Step) -> Snapshot:
    done, text = _preprocess(context, _listing_headers(step), "-v", DIRECTIVES_ONLY)
    if text is None or text.needs_expanding():
        done, text = _preprocess(context, _listing_headers(step), "-v")
        if text is None:  # the compiler will say why
            raise CannotKeyError("it cannot be preprocessed")
        text.require_self_contained()
    return Snapshot(context, step, text, done.stderr)


def compile_host(context: Context, step: Step) -> Outcome:
    try:
        identity = Identity(context)
        identity.add_driver(step.tool, [*step.flags, "-x", step.kind, "-c", os.devnull])
        identity.add_words(step.command[1:], ignoring=[step.output])
        snapshot, headers = _snapshot(context, step), _take_header_list(context, step)
    except CannotKeyError as reason:
        # By its real name: coverage data is written beside the object, long after the build.
        outcome = context.compile(replace(step, output=context.view.reveal(step.output)))
        return replace(outcome, step=step, not_cached=str(reason))
    if restored := context.restore(step, identity.key, snapshot.digest):
        return restored
    outcome = replace(context.compile(_listing_headers(step)), step=step)
    try:
        if not outcome.status:
            identity.require_unchanged()
            if not snapshot.still_holds():
                raise CannotKeyError("a header, or a folder of them, changed while it compiled")
            if _take_header_list(context, step) != headers:
                raise CannotKeyError("it read other files than its preprocessor, as with a .gch")
            context.publish(outcome, identity.key, snapshot.digest)
    except CannotKeyError as reason:
        return replace(outcome, not_cached=str(reason))
    return outcome
