"""Builds and runs the program in lean/pruner, which is in C++ since it reads 15 MB per source."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from archfit.compiling import lean
from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.identity import Identity
from archfit.compiling.step import Pruning, Step
from archfit.compiling.view import LINE_INFO_ROOT, OBJECTS
from archfit.support.files import digest_bytes, digest_of
from archfit.support.processes import ProcessResult

STUB_MARK = ".archfit_stub"  # the assembler rejects this if the object needs a stubbed body

_SOURCES = Path(lean.__file__).with_name("pruner")
# -lstdc++ is needed because nvcc's host compiler may be `gcc`, which does not link it.
_FLAGS = ("-std=c++17", "-O1", "-w", "-lstdc++")
# The folders of the C++ library and of gcc's intrinsics are recognized by a header in each.
_COMPILERS_FOLDER = re.compile(
    r"(.*/(?:c\+\+|gcc)/(?:.*/)?)(?:initializer_list|bits/c\+\+config\.h|immintrin\.h|arm_neon\.h)"
)
_INCLUDES_LARGE_HEADER = re.compile(
    rb'(?m)^#\s*include\s*[<"](torch/(extension|torch|all|script|types)|ATen/ATen)\.h'
)

_building = threading.Lock()


@functools.cache
def pruner_digest() -> str:
    return digest_of([digest_bytes(file.read_bytes()) for file in sorted(_SOURCES.iterdir())])


def _build_pruner(context: Context, pruning: Pruning) -> str:
    """Compiles the pruner or restores it from the cache, and returns its path in the view."""
    identity = Identity(context)
    identity.add_driver(pruning.compiler, [*_FLAGS, "-x", "c++", "-c", os.devnull])
    output = f"{OBJECTS}/pruner-{digest_of(identity.key, pruner_digest())[:12]}"
    step = Step("pruner", "link", pruning.compiler, _FLAGS, (str(_SOURCES / "main.cpp"),), output)
    with _building:
        is_there = os.path.exists(context.view.path(output))
        if not (is_there or context.restore(step, identity.key, pruner_digest())):
            if (outcome := context.compile(step)).status:
                raise CannotKeyError(outcome.printed)
            context.publish(outcome, identity.key, pruner_digest())
    return output


@contextlib.contextmanager
def building_pruner_for(context: Context, step: Step) -> Iterator[None]:
    """Builds the pruner in the background, if the source includes a large header of torch's."""
    with ThreadPoolExecutor(1) as pool:
        with contextlib.suppress(OSError):  # the compiler will report the unreadable source
            path = context.view.path
            if step.pruning and _INCLUDES_LARGE_HEADER.search(
                Path(path(step.inputs[0])).read_bytes()
            ):
                pool.submit(_build_pruner, context, step.pruning)
        yield


def prune(
    context: Context, pruning: Pruning, headers: Collection[str], files: Sequence[str]
) -> ProcessResult:
    """Prunes the preprocessed `files` in place, and keeps each original as FILE.full.

    `headers` are the files that the source includes.
    """
    compiler_folders = {found[1] for found in map(_COMPILERS_FOLDER.fullmatch, headers) if found}
    command = [_build_pruner(context, pruning), *([] if pruning.may_stub else ["--no-stubs"])]
    for option, prefixes in [
        ("--torch", pruning.torch_prefixes),
        ("--library", (*pruning.library_prefixes, *sorted(compiler_folders))),
        ("--runtime", pruning.runtime_prefixes),
    ]:
        command += [f"{option}={root}{name}" for name in prefixes for root in ("", LINE_INFO_ROOT)]
    return context.run([*command, *files])
