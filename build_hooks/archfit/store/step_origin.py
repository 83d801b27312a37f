"""What one object was made from, so that another node can take it without preprocessing.

Preprocessing costs about a tenth of a compile. If every node paid that for every source, four
nodes could be no more than three times as fast as one. A node is spared it if its preprocessor
would start alike, find the same names in every folder, and read the same bytes.
"""

import functools
import json
from pathlib import Path

from archfit.compiling.cache.context import Context
from archfit.compiling.cache.observed import Observed
from archfit.compiling.runner import Runner
from archfit.compiling.step import Outcome, Step
from archfit.store.includes import directives_in
from archfit.store.surroundings import folders_around, listing_of, may_ask_elsewhere


class Origins:
    def __init__(self, runner: Runner) -> None:
        view = runner.view
        self._listing = functools.partial(listing_of, view, build_dir=runner.plan.build_dir)
        self._asks_elsewhere = functools.cache(
            lambda name, digest: may_ask_elsewhere(directives_in(Path(view.path(name))))
        )
        # Sources share thousands of headers, so others' objects are judged by one look at each.
        self._first_listing = functools.cache(self._listing)
        self._first_digest = functools.cache(lambda name: runner.digests.of(view.path(name)))

    def describe(
        self, observed: Observed, step: Step, start: str, key: tuple[str, str]
    ) -> bytes | None:
        """`observed` is of this step alone, and `key` is that of its object in the cache."""
        headers = {name: observed.files.get(name) for name in observed.headers}
        folders = folders_around(headers, observed.search_folders)
        if (
            folders is None
            or may_ask_elsewhere("\n".join([*step.flags, *step.side_files.values()]))
            or any(self._asks_elsewhere(*header) for header in headers.items())
        ):
            return None
        listings = {folder: self._listing(folder) for folder in folders}
        origin = {
            "start": start,
            "key": key,
            "headers": headers,
            "listings": listings,
            "searched": sorted(observed.search_folders),
            "texts": observed.texts,
        }
        return json.dumps(origin).encode() if all(listings.values()) else None

    def take(self, context: Context, step: Step, start: str, described: bytes) -> Outcome | None:
        """Restores the object from the cache, if this node would have made the same."""
        origin = json.loads(described)
        files = {name: digest for name, digest in origin["headers"].items() if digest}
        is_same = (
            origin["start"] == start
            and all(self._first_digest(name) == digest for name, digest in files.items())
            and all(self._first_listing(f) == names for f, names in origin["listings"].items())
        )
        if not (is_same and (outcome := context.restore(step, *origin["key"]))):
            return None
        headers, searched = set(origin["headers"]), set(origin["searched"])
        context.observed.merge(Observed(files, headers, set(), searched, origin["texts"]))
        return outcome
