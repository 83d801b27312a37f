"""Links through the cache.

GNU ld's `--verbose` names every file that it tried to open. A cached link is reused while the files
that ld found have the same content, and those that it did not find are still absent.
"""

import os
import re
from dataclasses import replace

from archfit.compiling.cache.context import CannotKeyError, Context
from archfit.compiling.cache.file_digests import Watch
from archfit.compiling.cache.identity import Identity
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import BUILD
from archfit.support.files import digest_of

_VARIABLES = ("LD_RUN_PATH", "LDEMULATION", "GNUTARGET")  # ld reads these itself
_TRIED = re.compile(
    r"^(?:attempt to open (.+) (?:succeeded|failed)|(?:opened|cannot find) script file (.+))$", re.M
)
_FOUND = re.compile(r"^attempt to open (.+) succeeded$", re.M)
_THIN_ARCHIVE = b"!<thin>\n"


def identify_link(context: Context, step: Step) -> Identity:
    """Returns the identity of a link's command and programs. It supports only GNU ld."""
    identity = Identity(context)
    arguments = [*step.flags, "-o", os.devnull, os.devnull]
    identity.add_driver(step.tool, arguments)
    identity.add_words(step.command[1:], ignoring=[step.output])
    identity.add_words([context.environ.get(name, "") for name in _VARIABLES])
    answer = context.run([*step.tool, *arguments, "-Wl,--version"])
    if not answer.stdout.startswith("GNU ld "):
        raise CannotKeyError("only GNU ld says which files it looked for")
    # `gcc -###` names only collect2, but collect2 prints the real linker for --version.
    for linker in re.findall(r"^collect2 version .*\n(.+?) -", answer.stderr, re.M):
        identity.add_program(linker)
    return identity


def _files_tried(context: Context, trace: str, started: int) -> dict[str, str | None]:
    """Returns the digest of each file that ld's trace names, or None for one that is absent.

    Raises CannotKeyError if these digests may not describe what ld read.
    """
    names = sorted({first or second for first, second in _TRIED.findall(trace)})
    tried = {name: context.digest(name) for name in names}
    for name in _FOUND.findall(trace):
        if tried[name] is None:
            raise CannotKeyError(f"it read a temporary file, as LTO does: {name}")
        with open(context.view.path(name), "rb") as file:
            if file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE:
                raise CannotKeyError(f"{name} is a thin archive, whose members lie elsewhere")
    others = (context.view.path(name) for name in names if not name.startswith(BUILD))
    if not names or Watch(others).last_change() > started:
        raise CannotKeyError("a library changed while it ran")
    return tried


def link(context: Context, step: Step) -> Outcome:
    try:
        identity = identify_link(context, step)
    except CannotKeyError as reason:
        done = context.run(step.command)
        return Outcome(step, done.status, done.stdout + done.stderr, not_cached=str(reason))
    key, cache = identity.key, context.cache
    for entry in cache.entries("objects", key):
        tried = entry.header.get("tried")
        is_same = tried and all(context.digest(name) == tried[name] for name in tried)
        if is_same and (restored := context.restore(step, key, digest_of(tried))):
            context.observed.add(tried)
            return restored

    done = context.run([*step.command, "-Wl,--verbose"])
    outcome = Outcome(step, done.status, done.stderr)
    try:
        if not done.status:
            tried = _files_tried(context, done.stdout, context.start_of(step))
            identity.require_unchanged()
            context.observed.add(tried)
            context.publish(outcome, key, digest_of(tried), tried=tried)
    except CannotKeyError as reason:
        return replace(outcome, not_cached=str(reason))
    return outcome
