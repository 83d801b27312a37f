"""Compiles CUDA sources through the cache.

nvcc preprocesses by itself, so it is told to keep those files, and the object is stored under
their hash: the key is what it really compiled.

Making the same files for a lookup costs a tenth of a compile, mostly to expand macros. So a
shortcut comes first. `-fdirectives-only` follows every #include and #if but expands nothing else,
and its hash leads to the object that the same files gave before.
"""

import os
from dataclasses import dataclass, replace

from archfit.compiling.context import CannotKeyError, Context
from archfit.compiling.file_digests import Watch
from archfit.compiling.nvcc_stages import Stages, identify, stages_of
from archfit.compiling.preprocessed import Preprocessed
from archfit.compiling.step import Outcome, Step
from archfit.config.flags import header_folders
from archfit.support.files import digest_of

_DIRECTIVES_ONLY = "-fdirectives-only"


@dataclass(frozen=True)
class _Shortcut:
    variant: str
    headers: set[str]
    watch: Watch

    def stands_for(self, text: Preprocessed) -> bool:
        """Whether this later text was made from the same files, with nothing new beside them."""
        return text.headers() == self.headers and not self.watch.was_written()


def _shortcut(context: Context, step: Step, stages: Stages) -> _Shortcut | None:
    if stages.preprocess(context, _DIRECTIVES_ONLY).status:
        return None
    text = stages.take_preprocessed(context)
    if text.mentions_the_clock():
        return None
    headers = text.headers()
    files = sorted({*step.inputs, *headers})
    folders = {*map(os.path.dirname, files), *header_folders(stages.preprocessing[0][1])}
    watch = Watch(map(context.view.path, (*files, *folders)))
    # The text lacks a few pragmas that change macros, so the files' own contents count too.
    return _Shortcut(digest_of(text.digest(), *map(context.digest, files)), headers, watch)


def cuda_headers(context: Context, step: Step) -> set[str] | Outcome:
    """The headers that the source reads now, or else the preprocessor's failure."""
    stages = stages_of(context, step)
    for flags in (_DIRECTIVES_ONLY, ""):
        if not (done := stages.preprocess(context, flags)).status:
            return stages.take_preprocessed(context).headers()
    return Outcome(step, done.status, done.stderr)


def compile_cuda(context: Context, step: Step) -> Outcome:
    outcome = None
    try:
        stages = stages_of(context, step)
        identity = identify(context, step, stages)
        key, store = identity.key, context.store
        shortcut = _shortcut(context, step, stages)
        known = shortcut and store.get("objects", key, shortcut.variant)
        if known and (outcome := context.restore(step, key, known.header["same as"])):
            return outcome
        if store.has("objects", key) and not stages.preprocess(context).status:
            text = stages.take_preprocessed(context)
            outcome = context.restore(step, key, text.digest())
        if outcome is None:
            if (outcome := context.compile(step)).status:
                return outcome
            text = stages.take_preprocessed(context)
            text.require_self_contained()
            identity.require_unchanged()
            context.publish(outcome, key, text.digest())
        if shortcut and shortcut.stands_for(text):
            store.put("objects", key, shortcut.variant, {"same as": text.digest()})
        return outcome
    except CannotKeyError as reason:
        return replace(outcome or context.compile(step), not_cached=str(reason))
