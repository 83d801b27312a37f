"""Takes a plan's binaries from the store, or builds them with other nodes and adds them."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from archfit.compiling.repairs.tracker import repair_names
from archfit.compiling.runner import Runner
from archfit.compiling.schedule import Team
from archfit.compiling.verify.load_check import Binary, check_loading
from archfit.compiling.view import OBJECTS
from archfit.store.entries import READ_ERRORS, Entry, PackageFolder
from archfit.store.inputs import Inputs
from archfit.store.recipe import differences, recipe_of
from archfit.store.stand_ins import STAND_INS, describe_toolchain
from archfit.store.team import StoreTeam
from archfit.support.activity import phase
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of

POLL_SECONDS = 0.5
WAITING = "waiting for another node"
_MAX_REASONS = 3
_DAMAGED = "is damaged"
# This is a reason that is not shown. A setup script may build its extensions one by one, and each
# then has its own entry.
_UNRELATED = ""
_INPUTS, _RECORD = "inputs.json", "record.py"


@dataclass(frozen=True)
class BuildResult:
    binaries: dict[str, bytes]  # by extension name; only those that were built
    record: str
    repairs: dict[str, list[str]]  # the repairs applied, by the step's output


Build = Callable[[Runner, Team], BuildResult]


class SharedBuild:
    def __init__(self, runner: Runner, store: Path) -> None:
        self._runner, self._plan, self._name = runner, runner.plan, runner.plan.project.name
        self._folder, self._inputs = PackageFolder(store, self._name), Inputs(runner)
        self._recipe = recipe_of(self._plan)
        self._key = digest_of(self._recipe)[:16]
        self._rejections: dict[Path, str] = {}

    def _load(self, entry: Entry, repairs: dict[str, list[str]]) -> BuildResult:
        """Returns an entry's build. Raises ArchfitError unless its binaries load on this node."""
        binaries = {name: entry.read(f"{name}.so") for name in entry.extensions}
        on_disk = []
        for index, extension in enumerate(self._plan.project.config.extensions):
            if extension.name in binaries:
                path = self._runner.real_path(f"{OBJECTS}/extension{index}.so")
                path.write_bytes(binaries[extension.name])
                on_disk.append(Binary(extension, path))
        for notice in check_loading(self._plan, on_disk):
            say(notice)
        return BuildResult(binaries, entry.read(_RECORD).decode(), repairs)

    def _use_or_reject(self, entry: Entry) -> BuildResult | str:
        """Returns an entry's build, or the reason why this node cannot use it."""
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
        except READ_ERRORS:
            return _DAMAGED

    @phase("looking in the store")
    def _find(self) -> BuildResult | None:
        """Returns the first usable stored build, and notes why each one before it is rejected."""
        files = self._folder.files()
        for entry in self._folder.entries():
            if entry.path not in self._rejections and not self._plan.settings.retune:
                if isinstance(result := self._use_or_reject(entry), BuildResult):
                    entry.mark_used()
                    say(f"{self._name}: took {', '.join(result.binaries) or 'it'} from the store")
                    if result.repairs:
                        say(
                            f"{self._name}: repaired with {', '.join(repair_names(result.repairs))}"
                        )
                    return result
                self._rejections[entry.path] = result
        unread = "is ignored, since retune is on" if self._plan.settings.retune else _DAMAGED
        self._rejections = dict.fromkeys(files, unread) | self._rejections
        return None

    def _reasons(self) -> list[str]:
        """Returns why stored builds were rejected, those with this node's recipe first."""
        paths = sorted(self._rejections, key=lambda path: not path.name.startswith(self._key))
        reasons = dict.fromkeys(self._rejections[path] for path in paths)
        return [f"a stored build {r}" for r in reasons if r != _UNRELATED][:_MAX_REASONS]

    @phase("adding to the store")
    def _publish(self, built: BuildResult) -> None:
        try:
            inputs = {**self._inputs.describe(), "repairs": built.repairs}
            if doubts := self._runner.observed.doubts:
                say(f"warning: {self._name} is not added to the store: {doubts[0]}")
                return
            header = {"recipe": self._recipe, "extensions": list(built.binaries)}
            members = {f"{name}.so": binary for name, binary in built.binaries.items()}
            members |= {_INPUTS: json.dumps(inputs).encode(), _RECORD: built.record.encode()}
            toolchain = describe_toolchain(self._plan)
            for path, reason in self._rejections.items():
                if reason == _DAMAGED and path.name.startswith(self._key):
                    path.unlink(missing_ok=True)
            self._folder.publish(self._key, {**header, "toolchain": toolchain}, members)
            say(f"{self._name}: added {', '.join(built.binaries) or 'it'} to the store")
        except OSError as error:
            say(f"warning: cannot add {self._name} to {self._folder.path}: {error.strerror}")

    @contextlib.contextmanager
    def _holding_claim(self, doing: str, is_needless: Callable[[], bool]) -> Iterator[None]:
        """Holds the claim on the whole build. It stops waiting for the claim if `is_needless()`."""
        claim, has_waited = self._folder.claim(f"{self._key}.claim"), False
        try:
            # If the store cannot be written, publishing fails too, and reports why.
            with contextlib.suppress(OSError), phase(WAITING):
                while not (is_needless() or claim.try_to_take()):
                    if not has_waited:
                        say(f"{self._name}: waiting for {claim.holder}, which is {doing}")
                        has_waited = True
                    time.sleep(POLL_SECONDS)
            yield
        finally:
            claim.release()

    def _team(self) -> StoreTeam:
        """Returns the team of nodes with this recipe and these compilers, whose objects match."""
        toolkit = self._plan.toolkit
        nvcc = toolkit and self._runner.digests.of(str(toolkit.nvcc))
        key = digest_of(self._key, self._inputs.compilers, nvcc)[:16]
        return StoreTeam(self._runner, self._folder, key)

    def _has_new_entries(self) -> bool:
        return not self._rejections.keys() >= set(self._folder.files())

    def _was_just_added(self, built: BuildResult) -> bool:
        """Returns whether another node has stored the same binaries since this one looked."""
        for entry in self._folder.entries():
            if entry.path not in self._rejections and entry.recipe == self._recipe:
                with contextlib.suppress(*READ_ERRORS):
                    if built.binaries == {n: entry.read(f"{n}.so") for n in entry.extensions}:
                        return True
        return False

    def _build(self, build: Build, team: Team) -> BuildResult | None:
        """Runs the build, or returns None if another node has added one since this one looked."""
        if self._has_new_entries():
            return None
        for reason in self._reasons():
            say(f"{self._name}: {reason}")
        return build(self._runner, team)

    def _build_together(self, build: Build) -> BuildResult | None:
        """Divides the sources with other nodes. The first node to finish stores the build."""
        with self._team() as team:
            if built := self._build(build, team):
                is_there = functools.partial(self._was_just_added, built)
                with self._holding_claim("adding it", is_there):
                    if not is_there():
                        self._publish(built)
        return built

    def _build_or_wait(self, build: Build) -> BuildResult | None:
        """Builds on one node while the others wait: two that tuned could pick other winners."""
        with self._holding_claim("building it", self._has_new_entries):
            if built := self._build(build, Team()):
                self._publish(built)
        return built

    def take_or_build(self, build: Build) -> BuildResult:
        make = self._build_together if self._plan.settings.tune == "off" else self._build_or_wait
        while not (built := self._find()):
            if STAND_INS in self._plan.environ:
                raise ArchfitError("\n  ".join(self._reasons()) or "the store has no build")
            if built := make(build):
                break
        return built
