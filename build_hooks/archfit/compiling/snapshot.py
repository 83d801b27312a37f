"""A source's input just before it is compiled, and whether it stayed so."""

import os
import re

from archfit.compiling.context import Context
from archfit.compiling.file_digests import Watch
from archfit.compiling.preprocessed import Preprocessed
from archfit.compiling.step import Step
from archfit.support.files import digest_of

# Follows every #include and #if but expands no other macro, in a third of the time.
DIRECTIVES_ONLY = "-fdirectives-only"
_SEARCH_LIST = re.compile(r'^#include "\.\.\." search.*?^End of search list', re.M | re.S)
_ABSENT_FOLDER = re.compile(r'^ignoring nonexistent directory "(.*)"$', re.M)


def search_folders(printed: str) -> set[str]:
    """Where a preprocessor that ran with -v looks for headers."""
    lists = "\n".join(_SEARCH_LIST.findall(printed))
    return {*re.findall(r"^ (.+)", lists, re.M), *_ABSENT_FOLDER.findall(printed)}


class Snapshot:
    def __init__(self, context: Context, step: Step, text: Preprocessed, printed: str) -> None:
        """`text` and `printed` come from a preprocessor that has just run, with -v."""
        self.headers = text.headers()
        files = sorted({*step.inputs, *self.headers})
        folders = {*map(os.path.dirname, files), *search_folders(printed)}
        self._files = Watch(map(context.view.path, files))
        self._folders = Watch(map(context.view.path, folders))
        self._started = context.start_of(step)
        # The text lacks some things that count, such as columns and macros in pragmas.
        self.digest = digest_of(text.digest(), *map(context.digest, files))

    def still_holds(self) -> bool:
        """Whether no file has changed, and none has come or gone where headers are looked for."""
        changed_early = self._folders.last_change() > self._started
        return not (changed_early or self._folders.was_written() or self._files.was_written())
