"""Shares the objects of a package that runs its own build system, such as CMake.

Only that system knows how to link and pack them, so every node runs it. The store fills each node's
object cache, and the cache's keys decide which objects are reused.
"""

import contextlib
import time

from archfit.compiling.cache.entries import Cache
from archfit.planning.plan import Plan
from archfit.store.cache_entries import names_of, packed, unpack
from archfit.store.entries import READ_ERRORS, Entry, PackageFolder
from archfit.store.recipe import node_recipe_of
from archfit.store.sharing import POLL_SECONDS, WAITING
from archfit.store.stand_ins import describe_toolchain
from archfit.support.activity import phase
from archfit.support.console import say
from archfit.support.files import digest_of


class SharedObjects:
    def __init__(self, plan: Plan, folder: PackageFolder, release: str) -> None:
        self._plan, self._folder, self._name = plan, folder, plan.project.name
        self._recipe = {**node_recipe_of(plan), "build system or release": digest_of(release)[:32]}
        self._key = digest_of(self._recipe)[:16]
        self._claim, self._is_claimed = folder.claim(f"{self._key}.claim"), False
        self._taken: set[str] = set()

    def _entries(self) -> list[Entry]:
        return [entry for entry in self._folder.entries() if entry.recipe == self._recipe]

    def take(self, cache: Cache) -> None:
        """Copies the stored objects into the cache.

        If there are none yet, this node claims the build, or waits for the node that has claimed
        it.
        """
        has_waited = False
        # If the store cannot be written, `add` fails too, and reports why.
        with contextlib.suppress(OSError), phase(WAITING):
            while not self._entries() and not self._is_claimed:
                self._is_claimed = self._claim.try_to_take()
                if not (self._is_claimed or has_waited):
                    say(f"{self._name}: waiting for {self._claim.holder}, which is building it")
                    has_waited = True
                time.sleep(0 if self._is_claimed else POLL_SECONDS)
        for entry in self._entries():
            with contextlib.suppress(*READ_ERRORS):
                self._taken |= unpack(entry.path, cache)
                entry.mark_used()
        if self._taken:
            say(f"{self._name}: took objects from the store")

    def add(self, cache: Cache) -> None:
        """Stores the objects that the build used, unless all of them came from the store."""
        used = names_of(cache, cache.used)
        try:
            if used - self._taken and (self._is_claimed or self._claim.try_to_take()):
                toolchain = describe_toolchain(self._plan)
                header = {"recipe": self._recipe, "extensions": [], "toolchain": toolchain}
                self._folder.publish(self._key, header, packed(cache, used))
                say(f"{self._name}: added its objects to the store")
        except OSError as error:
            say(f"warning: cannot add {self._name} to {self._folder.path}: {error.strerror}")

    def close(self) -> None:
        self._claim.release()
