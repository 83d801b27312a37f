"""Compiles a source from pruned text, and as usual if anything goes wrong with that.

The preprocessor reads the full headers. So macros mean what they always do, a key covers the
same input, and every error that the user sees comes from the usual command.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from archfit.compiling import lean
from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity
from archfit.compiling.cache.nvcc_stages import Stages
from archfit.compiling.cache.preprocessed import Preprocessed
from archfit.compiling.diagnostics import first_error, lacked_room
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import LINE_INFO_ROOT
from archfit.config.flags import without_preprocessor_flags
from archfit.support.files import digest_bytes, digest_of
from archfit.support.processes import Finished

# With fewer of torch's headers, pruning costs more than it saves. ATen/ATen.h brings over 5,000.
FEWEST_HEADERS = 1000
_AS_PREPROCESSED = ("-x", "c++-cpp-output", "-finput-charset=UTF-8")  # or gcc would convert twice
# gcc then collects no garbage below 1 GB, which is still less than the full headers take.
_ROOMY_HEAP = "--param=ggc-min-heapsize=1048576"
_PRUNER = Path(lean.__file__).parent

_compiling: dict[str, threading.Lock] = {}  # by the key of a pruned text


@functools.cache
def _pruner_digest() -> str:
    return digest_of([digest_bytes(file.read_bytes()) for file in sorted(_PRUNER.glob("*.py"))])


def _is_worth_pruning(step: Step, headers: Collection[str]) -> bool:
    """`headers` are those that the source reads."""
    return sum(name.startswith(step.prunable) for name in headers) >= FEWEST_HEADERS


def add_pruning(identity: Identity, step: Step, headers: Collection[str]) -> None:
    """The program is the same either way, but not its bytes."""
    if _is_worth_pruning(step, headers):
        identity.add_words([_pruner_digest(), *step.prunable])


def _outcome(step: Step, *stages: Finished) -> Outcome:
    return Outcome(step, stages[-1].status, "".join(done.stdout + done.stderr for done in stages))


def _prune(context: Context, step: Step, files: Sequence[str]) -> Finished:
    folders = (root + folder for folder in step.prunable for root in ("", LINE_INFO_ROOT))
    child = (sys.executable, "-I", "-S", "-B", str(_PRUNER / "child.py"))
    return context.run([*child, *folders, "--", *files])


def _or_else_in_full(
    context: Context, step: Step, headers: Collection[str], attempt: Callable[[], Outcome]
) -> Outcome:
    if not _is_worth_pruning(step, headers):
        return context.compile(step)
    try:
        pruned = attempt()
    except CannotKeyError as reason:
        pruned = Outcome(step, 1, str(reason))
    if not pruned.status:
        return replace(pruned, printed=f"# with lean headers\n{pruned.printed}")
    if lacked_room(pruned):  # the full headers need more
        return pruned
    if (outcome := context.compile(step)).status:
        return outcome
    why = first_error(pruned.printed).partition("\n")[0]
    return replace(outcome, printed=f"# with the full headers, after: {why}\n{outcome.printed}")


def compile_lean_host(context: Context, step: Step, headers: Collection[str]) -> Outcome:
    def attempt() -> Outcome:
        text = f"{step.scratch}/pruned.ii"
        first = context.run([*step.tool, *step.flags, "-E", *step.inputs, "-o", text])
        if (done := first).status or (done := _prune(context, step, [text])).status:
            return _outcome(step, done)
        flags = (_ROOMY_HEAP, *without_preprocessor_flags(step.flags), *_AS_PREPROCESSED)
        outcome = _compile_once(context, replace(step, flags=flags, inputs=(text,)))
        return Outcome(step, outcome.status, first.stderr + outcome.printed)

    return _or_else_in_full(context, step, headers, attempt)


def _compile_once(context: Context, step: Step) -> Outcome:
    """Two extensions often compile one source with macros that make no difference to its text."""
    identity, text = Identity(context), Preprocessed(context, step.inputs).digest()
    identity.add_driver(step.tool, [*step.flags, "-c", os.devnull])
    identity.add_words(step.flags)
    with _compiling.setdefault(identity.key + text, threading.Lock()):
        if restored := context.restore(step, identity.key, text):
            return restored
        if not (outcome := context.compile(step)).status:
            identity.require_unchanged()
            context.publish(outcome, identity.key, text)
        return outcome


def compile_lean_cuda(
    context: Context, step: Step, stages: Stages, headers: Collection[str]
) -> Outcome:
    """Like nvcc, it leaves the full preprocessed texts behind."""

    def attempt() -> Outcome:
        if (first := stages.run(context, stages.preprocessing, step.threads)).status:
            return _outcome(step, first)
        if (done := _prune(context, step, stages.preprocessed_files)).status:
            return _outcome(step, done)
        roomy = [
            (f"{line} {_ROOMY_HEAP}" if "-c" in words else line, words)
            for line, words in stages.compiling
        ]
        done = stages.run(context, roomy, step.threads)
        for path in map(context.view.path, stages.preprocessed_files):
            os.replace(f"{path}.full", path)
        return _outcome(step, first, done)

    return _or_else_in_full(context, step, headers, attempt)
