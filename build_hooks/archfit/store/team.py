"""Divides a build's sources among the nodes that are running it at the same time.

There is no leader. Every node goes through the whole build, but claims each source before it
compiles it, and then leaves the object in the store. The other nodes copy the object into their
caches, whose keys decide whether it is used. So nothing that another node does, or fails to do, can
change this node's binaries: at worst this node compiles the source itself.
"""

import contextlib
import copy
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from archfit.compiling.cache.context import Context
from archfit.compiling.runner import Runner
from archfit.compiling.schedule import Team, Work
from archfit.compiling.step import Outcome, Step
from archfit.store.cache_entries import names_of, packed, unpack
from archfit.store.claim import Claim
from archfit.store.entries import READ_ERRORS, PackageFolder
from archfit.support.console import say
from archfit.support.files import digest_of

_MEMBER, _CLAIMED, _FINISHED = ".member", ".compiling", ".objects"
# The timeout is short, since taking over from a node that only seems dead costs one extra compile.
_ABANDONED_AFTER = 20.0
_ASK_AGAIN_AFTER = 1.0


class StoreTeam(Team):
    def __init__(self, runner: Runner, folder: PackageFolder, key: str) -> None:
        """Nodes with the same `key` form one team."""
        super().__init__()
        self._runner, self._folder, self._key = runner, folder, key
        self._member = folder.claim(f"{key}-{uuid.uuid4().hex}{_MEMBER}")
        self._stems: dict[str, str] = {}  # each step's file stem in the store, by its output
        self._listed: set[str] = set()
        self._claims: dict[str, Claim] = {}  # this and the next two are keyed by stem
        self._asked_at: dict[str, float] = {}
        self._finished: set[str] = set()
        self._has_announced = False

    def __enter__(self) -> "StoreTeam":
        with contextlib.suppress(OSError):  # publishing the build fails too, and reports why
            self._member.try_to_take()
        return self

    def __exit__(self, *_: object) -> None:
        """Releases this node's claims. The last node to leave removes the team's files."""
        for claim in (*self._claims.values(), self._member):
            claim.release()
        names = [name for name in self._folder.names("") if name.startswith(self._key)]
        if not any(self._folder.claim(n).is_alive() for n in names if n.endswith(_MEMBER)):
            for name in names:
                with contextlib.suppress(OSError):
                    (self._folder.path / name).unlink()

    def _stem_of(self, step: Step) -> str:
        if step.output not in self._stems:
            runner = self._runner
            sources = [runner.digests.of(runner.view.path(name)) for name in step.inputs]
            command = runner.repair_tracker.applied_to(step).command
            self._stems[step.output] = f"{self._key}-{digest_of(command, sources)[:24]}"
        return self._stems[step.output]

    def _announce(self) -> None:
        if not self._has_announced:
            self._has_announced = True
            say(f"{self._runner.plan.project.name}: dividing its sources with other nodes")

    def _fetch(self, stem: str) -> None:
        self._finished.add(stem)
        with contextlib.suppress(*READ_ERRORS):
            unpack(self._folder.path / f"{stem}{_FINISHED}", self._runner.cache)
        self._announce()

    def refresh(self, waiting: Sequence[Step]) -> None:
        stems = set(map(self._stem_of, waiting)) - self._finished
        self._listed = set(self._folder.names("")) if stems else set()
        for stem in stems:
            if f"{stem}{_FINISHED}" in self._listed:
                self._fetch(stem)

    def is_finished_elsewhere(self, step: Step) -> bool:
        return self._stem_of(step) in self._finished

    def is_running_elsewhere(self, step: Step) -> bool:
        return (
            not self.is_finished_elsewhere(step)
            and f"{self._stem_of(step)}{_CLAIMED}" in self._listed
        )

    def take(self, step: Step) -> bool:
        stem, now = self._stem_of(step), time.monotonic()
        if stem in self._finished:
            return True
        if (
            self.is_running_elsewhere(step)
            and now < self._asked_at.setdefault(stem, now) + _ASK_AGAIN_AFTER
        ):
            return False
        self._asked_at[stem] = now
        claim = self._claims.setdefault(
            stem, self._folder.claim(f"{stem}{_CLAIMED}", _ABANDONED_AFTER)
        )
        try:
            if not claim.try_to_take():
                self._announce()
                return False
        except OSError:  # a node that cannot write to the store compiles without a claim
            return True
        if f"{stem}{_FINISHED}" in self._folder.names(
            _FINISHED
        ):  # another node has just finished it
            claim.release()
            self._fetch(stem)
        return True

    def perform(self, work: Work, context: Context, step: Step) -> Outcome:
        """Runs a step, and shares its object if this node compiled it.

        A failure is not shared, so each node runs into it and reports it itself.
        """
        # The stem is forgotten: a step is only retried with other repairs, which change its stem.
        stem, cache = self._stems.pop(step.output), copy.copy(context.cache)
        cache.used = set()  # to collect only this step's entries
        try:
            outcome = work(replace(context, cache=cache), step)
            if stem in self._finished:
                self.taken.extend([step.output] if outcome.reused else [])
            elif not outcome.status:
                with contextlib.suppress(OSError):  # the others then compile it themselves
                    self._folder.write(
                        f"{stem}{_FINISHED}", packed(cache, names_of(cache, cache.used))
                    )
            return outcome
        finally:
            if claim := self._claims.pop(stem, None):
                claim.release()
