"""Records a source's input just before it is compiled, and checks later that it is unchanged."""

import os
import re

from archfit.compiling.cache.context import Context
from archfit.compiling.cache.file_digests import Watch
from archfit.compiling.cache.preprocessed import Preprocessed, needs_expanding
from archfit.compiling.step import Step
from archfit.support.files import digest_of

# This flag follows every #include and #if but expands no other macro, in a third of the time.
DIRECTIVES_ONLY = "-fdirectives-only"
_SEARCH_LIST = re.compile(r'^#include "\.\.\." search.*?^End of search list', re.M | re.S)
_IGNORED_FOLDER = re.compile(r'^ignoring (?:nonexistent|duplicate) directory "(.*)"$', re.M)


def search_folders(printed: str) -> set[str]:
    """Returns the include folders, ignored ones too, that a preprocessor printed with -v."""
    lists = "\n".join(_SEARCH_LIST.findall(printed))
    return {*re.findall(r"^ (.+)", lists, re.M), *_IGNORED_FOLDER.findall(printed)}


class Snapshot:
    def __init__(
        self, context: Context, step: Step, text: Preprocessed, files: set[str], printed: str
    ) -> None:
        """Takes the text, listed files and messages of a preprocessor that has just run with -v."""
        self.files = files
        self._context, self._step, self._started = context, step, context.start_of(step)
        searched = search_folders(printed)
        # Skip the folder of the generated macro header: it holds objects, so every step changes it.
        folders = {*(os.path.dirname(f) for f in files if f not in step.side_files), *searched}
        self._folders = Watch(map(context.view.path, folders))
        self._watch = Watch(map(context.view.path, sorted(files)))
        self._contents = {
            p: context.digests.of(p, stamp) for p, stamp in self._watch.stamps.items()
        }
        context.observed.add({name: self._contents[context.view.path(name)] for name in files})
        context.observed.headers.update(files)
        context.observed.search_folders.update(searched)
        # The files count too, because the text omits details such as columns and macros in pragmas.
        self.digest = digest_of(text.digest, *self._contents.values())
        context.observed.texts[step.output] = text.digest

    def needs_expanding(self) -> bool:
        """Returns whether the key needs fully preprocessed text, not that of DIRECTIVES_ONLY."""
        known = self._context.needs_expanding
        for path, digest in self._contents.items():
            if digest and digest not in known:
                with open(path, "rb") as file:
                    known[digest] = needs_expanding(file.read())
        in_flags = needs_expanding(os.fsencode(" ".join(self._step.command)))
        return in_flags or any(known.get(digest or "", True) for digest in self._contents.values())

    def is_unchanged(self) -> bool:
        """Returns whether no file has changed, and no include folder has gained or lost a file."""
        changed_early = self._folders.last_change() > self._started
        return not (changed_early or self._folders.was_written() or self._watch.was_written())
