"""One source tree on its way to a wheel: from the store if it is there, else from its builder."""

import errno
import functools
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from archfit.adopting.builder import Builder
from archfit.adopting.claim import Claim
from archfit.adopting.fitting_builder import FittingBuilder
from archfit.adopting.recipe import differences, recipe_of
from archfit.adopting.wheel_store import Entry, Shelf
from archfit.support.console import say
from archfit.support.errors import ArchfitError
from archfit.support.files import digest_of

_POLL_SECONDS = 0.5
_START_SECONDS = 20.0
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class Package:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._wheel: Path | None = None
        self._is_prepared = False

    def _prepare(self) -> None:
        if not self._is_prepared:
            self.builder.prepare()
            self._is_prepared = True

    def metadata(self, directory: Path) -> str:
        """Writes the .dist-info folder there, and returns its name."""
        if self._wheel is None:
            self._prepare()
            if name := self.builder.metadata(directory):
                return name
        with zipfile.ZipFile(self.wheel()) as archive:
            members = [n for n in archive.namelist() if n.split("/")[0].endswith(".dist-info")]
            archive.extractall(directory, members)
        return members[0].split("/")[0]

    def wheel(self) -> Path:
        if self._wheel is None:
            self._prepare()
            self._wheel = self.builder.build()
        return self._wheel


class SharedPackage(Package):
    """With a wheel store."""

    builder: FittingBuilder

    def __init__(self, builder: FittingBuilder, store: Path, source_digest: str) -> None:
        super().__init__(builder)
        node, torch = builder.node, builder.node.machine.torch
        self._store = store
        self._shelf = self._destination = Shelf(store, source_digest)
        # Nodes that want different wheels need not wait for each other.
        kind = digest_of(node.interpreter.abi, torch and torch.version, str(node.asked.value))
        self.claim = Claim(self._shelf.folder / f"{kind[:12]}.building")
        self._refusals: dict[str, str] = {}
        self._may_write = True

    def _why_not(self, entry: Entry) -> str | None:
        key = str(entry)
        if key not in self._refusals:
            if not (reason := next(differences(entry.recipe, self.builder), None)):
                return None
            self._refusals[key] = reason
        return self._refusals[key]

    def take_from_store(self) -> bool:
        for entry in self._shelf.entries():
            if self._why_not(entry) is None:
                self._wheel = self._shelf.fetch(entry, self.builder.folder)
                if self._wheel:
                    say(f"{self.builder.name}: using {entry.wheel} from the store")
                    return True
        return False

    def _try_to_claim(self) -> bool:
        try:
            return self.claim.try_to_take()
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
            say(f"warning: cannot write to {self._shelf.folder}; this build will not be shared")
            self._may_write = False
            return True

    def _has_compiler(self) -> bool:
        try:
            return bool(self.builder.node.machine.compiler)
        except ArchfitError:
            return False

    def _wait_for_any_builder(self) -> bool:
        """Of nodes that start together, one with no compiler must not be the one to build."""
        say(f"{self.builder.name}: there is no compiler here; waiting for another node")
        deadline, claim_at = time.monotonic() + _START_SECONDS, functools.cache(Claim)
        while not self.take_from_store():
            claims = map(claim_at, self._shelf.folder.glob("*.building"))
            if not any(claim.is_alive() for claim in claims) and time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def find_or_claim(self, before_waiting: Callable[[], None]) -> None:
        """Returns once the store has supplied the wheel, or this node is the one to build it."""
        name, has_waited = self.builder.name, False
        if self.take_from_store() or (not self._has_compiler() and self._wait_for_any_builder()):
            return
        while not self.take_from_store():
            if self._try_to_claim():
                if self.take_from_store():  # published since the first look
                    self.claim.release()
                    return
                reasons = {self._why_not(entry) or "is damaged" for entry in self._shelf.entries()}
                for reason in sorted(reasons):
                    say(f"{name}: a stored wheel {reason}")
                return
            if not has_waited:
                before_waiting()
                say(f"{name}: waiting for {self.claim.holder}, which is building it")
                has_waited = True
            time.sleep(_POLL_SECONDS)

    def _prepare(self) -> None:
        if not self._is_prepared:
            # The copy is what gets built, and a checkout may have changed since it was hashed.
            copied = self.builder.tree.digest(self.builder.node.environ)
            self._destination = Shelf(self._store, copied)
        super()._prepare()

    def wheel(self) -> Path:
        if self._wheel is None:
            wheel = super().wheel()
            if self._may_write:
                self._destination.publish(wheel, recipe_of(self.builder, wheel))
                say(f"{self.builder.name}: added {wheel.name} to the store")
            self.claim.release()
        return super().wheel()
