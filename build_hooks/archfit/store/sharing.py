"""Takes a plan's binaries from the store, or builds them and adds them to it."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from archfit.compiling.repairs.lessons import names_of
from archfit.compiling.runner import Runner
from archfit.compiling.verify.load_check import Binary, check_loading
from archfit.compiling.view import OBJECTS
from archfit.store.entries import DAMAGE, Entry, PackageFolder
from archfit.store.inputs import Inputs
from archfit.store.recipe import differences, recipe_of
from archfit.store.stand_ins import STAND_INS, describe_toolchain
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of

POLL_SECONDS = 0.5
_MOST_REASONS = 3
_DAMAGED = "is damaged"
_UNRELATED = ""  # a script may build its extensions one by one, and each is stored apart
_INPUTS, _RECORD = "inputs.json", "record.py"


@dataclass(frozen=True)
class Built:
    binaries: dict[str, bytes]  # by extension name; those left out are absent
    record: str
    repairs: dict[str, list[str]]  # of each step that has any, by its output


class SharedBuild:
    def __init__(self, runner: Runner, store: Path) -> None:
        self._runner, self._plan, self._name = runner, runner.plan, runner.plan.project.name
        self._folder, self._inputs = PackageFolder(store, self._name), Inputs(runner)
        self._recipe = recipe_of(self._plan)
        self._key = digest_of(self._recipe)[:16]
        self._refusals: dict[Path, str] = {}

    def _load(self, entry: Entry, repairs: dict[str, list[str]]) -> Built:
        """Raises unless the binaries load on this node."""
        binaries = {name: entry.read(f"{name}.so") for name in entry.extensions}
        on_disk = []
        for index, extension in enumerate(self._plan.project.config.extensions):
            if extension.name in binaries:
                path = self._runner.real_path(f"{OBJECTS}/extension{index}.so")
                path.write_bytes(binaries[extension.name])
                on_disk.append(Binary(extension, path))
        for notice in check_loading(self._plan, on_disk):
            say(notice)
        return Built(binaries, entry.read(_RECORD).decode(), repairs)

    def _try(self, entry: Entry) -> Built | str:
        """Returns the build, or why it will not do."""
        names = {extension.name for extension in self._plan.project.config.extensions}
        if names and entry.extensions and names.isdisjoint(entry.extensions):
            return _UNRELATED
        if entry.recipe != self._recipe:
            return next(differences(entry.recipe, self._recipe), "has other extensions or options")
        try:
            stored = json.loads(entry.read(_INPUTS))
            return self._inputs.difference(stored) or self._load(entry, stored["repairs"])
        except ArchfitError as error:
            return f"does not load here: {error.problem}"
        except DAMAGE:
            return _DAMAGED

    def _find(self) -> Built | None:
        files = self._folder.files()
        for entry in self._folder.entries():
            if entry.path not in self._refusals and not self._plan.settings.retune:
                if isinstance(result := self._try(entry), Built):
                    entry.mark_used()
                    say(f"{self._name}: took {', '.join(result.binaries) or 'it'} from the store")
                    if result.repairs:
                        say(f"{self._name}: repaired with {', '.join(names_of(result.repairs))}")
                    return result
                self._refusals[entry.path] = result
        unread = "is passed over, as retune asks" if self._plan.settings.retune else _DAMAGED
        self._refusals = dict.fromkeys(files, unread) | self._refusals
        return None

    def _reasons(self) -> list[str]:
        """Those of the builds with the same recipe come first, as they came closest."""
        paths = sorted(self._refusals, key=lambda path: not path.name.startswith(self._key))
        reasons = dict.fromkeys(self._refusals[path] for path in paths)
        return [f"a stored build {r}" for r in reasons if r != _UNRELATED][:_MOST_REASONS]

    def _publish(self, built: Built) -> None:
        try:
            inputs = {**self._inputs.describe(), "repairs": built.repairs}
            if doubts := self._runner.observed.doubts:
                say(f"warning: {self._name} is not added to the store: {doubts[0]}")
                return
            header = {"recipe": self._recipe, "extensions": list(built.binaries)}
            members = {f"{name}.so": binary for name, binary in built.binaries.items()}
            members |= {_INPUTS: json.dumps(inputs).encode(), _RECORD: built.record.encode()}
            toolchain = describe_toolchain(self._plan)
            for path, reason in self._refusals.items():
                if reason == _DAMAGED and path.name.startswith(self._key):
                    path.unlink(missing_ok=True)
            self._folder.publish(self._key, {**header, "toolchain": toolchain}, members)
            say(f"{self._name}: added {', '.join(built.binaries) or 'it'} to the store")
        except OSError as error:
            say(f"warning: cannot add {self._name} to {self._folder.path}: {error.strerror}")

    def take_or_build(self, build: Callable[[Runner], Built]) -> Built:
        claim, has_waited = self._folder.claim(f"{self._key}.claim"), False
        try:
            while not (found := self._find()):
                if STAND_INS in self._plan.environ:
                    raise ArchfitError("\n  ".join(self._reasons()) or "the store has no build")
                try:
                    is_ours = claim.try_to_take()
                except OSError:  # publishing will fail too, and say why
                    is_ours = True
                if is_ours and self._refusals.keys() >= set(self._folder.files()):
                    for reason in self._reasons():
                        say(f"{self._name}: {reason}")
                    self._publish(built := build(self._runner))
                    return built
                claim.release()  # if it was ours, another node has just added a build
                if not (is_ours or has_waited):
                    say(f"{self._name}: waiting for {claim.holder}, which is building it")
                    has_waited = True
                time.sleep(POLL_SECONDS)
        finally:
            claim.release()
        return found
