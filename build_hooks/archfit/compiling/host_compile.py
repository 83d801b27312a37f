"""Compiles C and C++ through the cache.

The source is preprocessed once. That text is both the key and what the compiler is given, so no
edit, at any moment, can make the two differ.
"""

import os
from dataclasses import replace

from archfit.compiling.context import CannotKeyError, Context
from archfit.compiling.identity import Identity
from archfit.compiling.preprocessed import Preprocessed
from archfit.compiling.step import Outcome, Step
from archfit.support.processes import Finished

_ALREADY_PREPROCESSED = {"c": "cpp-output", "c++": "c++-cpp-output"}


def _text_of(step: Step) -> str:
    return f"{step.scratch}/{os.path.basename(step.inputs[0])}.{'i' if step.kind == 'c' else 'ii'}"


def _preprocess(context: Context, step: Step) -> Finished:
    return context.run([*step.tool, *step.flags, "-E", *step.inputs, "-o", _text_of(step)])


def host_headers(context: Context, step: Step) -> set[str] | Outcome:
    """The headers that the source reads now, or else the preprocessor's failure."""
    if (done := _preprocess(context, step)).status:
        return Outcome(step, done.status, done.stderr)
    return Preprocessed(context, [_text_of(step)]).headers()


def compile_host(context: Context, step: Step) -> Outcome:
    try:
        return _through_the_cache(context, step)
    except CannotKeyError as reason:
        return replace(context.compile(step), not_cached=str(reason))


def _through_the_cache(context: Context, step: Step) -> Outcome:
    identity = Identity(context)
    identity.add_driver(step.tool, [*step.flags, "-x", step.kind, "-c", os.devnull])
    identity.add_words(step.command[1:], ignoring=[*step.inputs, step.output])
    if (done := _preprocess(context, step)).status:
        return Outcome(step, done.status, done.stderr)
    text = Preprocessed(context, [_text_of(step)])
    text.require_self_contained()
    variant = text.digest()
    del text  # megabytes that the compiler can use
    if restored := context.restore(step, identity.key, variant):
        return restored
    flags = (*step.flags, "-x", _ALREADY_PREPROCESSED[step.kind])
    compiled = context.compile(replace(step, flags=flags, inputs=(_text_of(step),)))
    if compiled.status and "[-Werror" in compiled.printed:
        # Comments and macros can silence a warning, and preprocessed text has neither.
        raise CannotKeyError("-Werror refuses its preprocessed text")
    outcome = Outcome(step, compiled.status, done.stderr + compiled.printed)
    if not outcome.status:
        identity.require_unchanged()
        context.publish(outcome, identity.key, variant)
    return outcome
