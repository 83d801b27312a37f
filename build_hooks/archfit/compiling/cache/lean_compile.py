"""Compiles a source from pruned text, and falls back to the usual command if that fails.

The preprocessor still reads the full headers, so macros keep their meaning and the cache key covers
the same input. Every error that the user sees comes from the usual command.
"""

import os
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import replace

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity
from archfit.compiling.cache.nvcc_stages import Stages
from archfit.compiling.cache.preprocessed import Preprocessed
from archfit.compiling.cache.pruner import STUB_MARK, prune, pruner_digest
from archfit.compiling.diagnostics import first_error, ran_out_of_resources
from archfit.compiling.step import Outcome, Pruning, Step
from archfit.config.flags import without_preprocessor_flags
from archfit.support.processes import ProcessResult

# A source with fewer of torch's headers is not worth pruning. ATen/ATen.h includes over 5,000.
FEWEST_HEADERS = 100
# These flags rule out pruning: they emit unused code, or leave macros unexpanded.
_PREVENTS_PRUNING = re.compile(r"-f(keep-(inline|static)|directives-only|no-toplevel-reorder)")
_CHANGES_CODE = re.compile(r"-([fmOg]|std=)")
# The preprocessor has converted the text to UTF-8, and gcc must not convert it again.
_AS_PREPROCESSED = ("-x", "c++-cpp-output", "-finput-charset=UTF-8")
# gcc first collects garbage at twice this size (in KiB), which is about the memory that the plan
# allows for a pruned source.
_LARGE_HEAP = "--param=ggc-min-heapsize=524288"

_compiling: dict[str, threading.Lock] = {}  # one lock for each pruned text's key


def decide_pruning(identity: Identity, step: Step, headers: Collection[str]) -> Pruning | None:
    """Returns how to prune the step, or None, and adds that decision to `identity`.

    It decides from the arguments that the compiler really gets and the headers that it reads.
    """
    pruning, arguments = step.pruning, " ".join(identity.words)
    if (
        not pruning
        or sum(name.startswith(pruning.torch_prefixes) for name in headers) < FEWEST_HEADERS
    ):
        return None
    # gcc's warnings differ for preprocessed text, so `-Werror` could pass or fail differently.
    if _PREVENTS_PRUNING.search(arguments) or (step.kind != "cuda" and "-Werror" in identity.words):
        return None
    # Pruning keeps the program's behaviour, but can change the object's bytes.
    identity.add_words([pruner_digest(), *pruning.torch_prefixes, *pruning.library_prefixes])
    # With link-time optimization the assembler runs only at the link, too late to catch a stub.
    return replace(pruning, may_stub="-flto" not in arguments)


def _outcome(step: Step, *stages: ProcessResult) -> Outcome:
    return Outcome(step, stages[-1].status, "".join(done.stdout + done.stderr for done in stages))


def _with_fallback(context: Context, step: Step, attempt: Callable[[Pruning], Outcome]) -> Outcome:
    """Tries a pruned compile, again without stubs if one is reached, then with the full headers."""
    if not (pruning := step.pruning):
        return context.compile(step)
    how = "with lean headers"
    try:
        pruned = attempt(pruning)
        if pruned.status and STUB_MARK in pruned.printed:
            stub = next(line for line in pruned.printed.splitlines() if STUB_MARK in line)
            how += f", but no stubs, since it needs the function at {stub.partition(': ')[0]}"
            pruned = attempt(replace(pruning, may_stub=False))
    except CannotKeyError as reason:
        pruned = Outcome(step, 1, str(reason))
    if not pruned.status:
        return replace(pruned, printed=f"# {how}\n{pruned.printed}")
    # Do not fall back: a wheel's bytes must not depend on the free memory or disk space.
    if ran_out_of_resources(pruned):
        return pruned
    if (outcome := context.compile(step)).status:
        return outcome
    why = first_error(pruned.printed).partition("\n")[0]
    return replace(outcome, printed=f"# with the full headers, after: {why}\n{outcome.printed}")


def _code_options(context: Context, step: Step, language: str) -> set[str]:
    """Returns the code generation options that the compiler proper gets for this input language."""
    identity, flags = Identity(context), without_preprocessor_flags(step.flags)
    identity.add_driver(step.tool, [*flags, "-x", language, "-c", os.devnull])
    return set(filter(_CHANGES_CODE.match, identity.words))


def _require_same_options(context: Context, step: Step) -> None:
    """Raises if an option would apply to the source but not to its preprocessed text.

    `-Xpreprocessor -fopenmp` is one such option.
    """
    source_options, text_options = (
        _code_options(context, step, x) for x in ("c++", "c++-cpp-output")
    )
    if lost := source_options - text_options:
        raise CannotKeyError(f"{min(lost)} would not apply to preprocessed text")


def compile_lean_host(context: Context, step: Step, headers: Collection[str]) -> Outcome:
    def attempt(pruning: Pruning) -> Outcome:
        _require_same_options(context, step)
        text = f"{step.scratch}/pruned.ii"
        first = context.run([*step.tool, *step.flags, "-E", *step.inputs, "-o", text])
        if (done := first).status or (done := prune(context, pruning, headers, [text])).status:
            return _outcome(step, done)
        flags = (_LARGE_HEAP, *without_preprocessor_flags(step.flags), *_AS_PREPROCESSED)
        outcome = _compile_once(context, replace(step, flags=flags, inputs=(text,)))
        return Outcome(step, outcome.status, first.stderr + outcome.printed)

    return _with_fallback(context, step, attempt)


def _compile_once(context: Context, step: Step) -> Outcome:
    """Compiles pruned text, or reuses the object of an identical text.

    Two extensions often compile the same source with macros that do not affect its text.
    """
    identity, text = Identity(context), Preprocessed(context, step.inputs).digest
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
    """Runs nvcc's stages with pruning after the preprocessor.

    Like `nvcc --keep`, it leaves the full preprocessed files behind, for the cache key.
    """

    def attempt(pruning: Pruning) -> Outcome:
        if (first := stages.run(context, stages.preprocessing)).status:
            return _outcome(step, first)
        if (done := prune(context, pruning, headers, stages.preprocessed_files)).status:
            return _outcome(step, done)
        commands = [
            (f"{line} {_LARGE_HEAP}" if "-c" in words else line, words)
            for line, words in stages.compiling
        ]
        done = stages.compile(context, commands)
        for path in map(context.view.path, stages.preprocessed_files):
            os.replace(f"{path}.full", path)
        return _outcome(step, first, done)

    return _with_fallback(context, step, attempt)
