"""Tests the text parsers on seeded random inputs."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from archfit.compiling.cache.preprocessed import take_depfile
from archfit.config.declarations import Config, Option
from archfit.config.project import Project
from archfit.config.settings import KEYS, resolve_settings, variable_of
from archfit.gpu.targets import Target, parse_targets
from archfit.support.errors import ArchfitError
from archfit.support.versions import ComparableVersion, parse_version, satisfies

targets = st.builds(
    Target, st.integers(10, 14), st.integers(0, 9), st.sampled_from(["", "a", "f"]), st.booleans()
)
releases = st.tuples(st.integers(1, 3), st.integers(0, 20), st.integers(0, 3))
PROJECT = Project(
    Path("/project"), config=Config(options={"title": Option(""), "sizes": Option([1])})
)


def covered(some):
    """Returns the machine code and the PTX that the targets ask for."""
    return {(t.capability, t.suffix, ptx) for t in some for ptx in {False, t.ptx}}


@given(st.lists(targets, max_size=20), st.sampled_from([";", " ", ",", " ; ", "\n"]), st.booleans())
def test_a_target_list_keeps_what_it_covers(some, separator, packed):
    words = (f"sm_{str(t).replace('.', '')}" if packed else str(t) for t in some)
    parsed = parse_targets(separator.join(words), "test")
    assert covered(parsed) == covered(some)
    assert parse_targets(" ".join(map(str, parsed)), "test") == parsed


@given(st.text("0123456789.af+PTXsm_; x٣") | st.text())
def test_any_target_text_parses_stably_or_is_refused(text):
    with contextlib.suppress(ArchfitError):
        parsed = parse_targets(text, "test")
        assert all(1 <= target.major < 30 and target.minor < 10 for target in parsed)


@given(releases, releases, st.sampled_from(["", "+cu128", ".dev20250902+cu128", "a0+git1", "rc1"]))
def test_versions_compare_by_release(ours, theirs, suffix):
    version, bound = ".".join(map(str, ours)) + suffix, ".".join(map(str, theirs))
    assert (
        satisfies(version, f">={bound}")
        == (ComparableVersion(version) >= bound)
        == (ours >= theirs)
    )
    assert (ComparableVersion(version) > bound, ComparableVersion(version) <= bound) == (
        ours > theirs,
        ours <= theirs,
    )


@given(st.text())
def test_any_version_text_parses_or_is_refused(text):
    with contextlib.suppress(ArchfitError):
        assert parse_version(text).release


@given(st.sampled_from([*KEYS, "title", "sizes"]), st.text() | st.text("~0123456789.,-einf/"))
def test_a_setting_means_the_same_by_either_door(key, text):
    def outcome(given, environ):
        try:
            values = vars(resolve_settings(PROJECT, given, environ, Path("/cwd")))
        except ArchfitError:
            return "refused"
        return repr({**values, "origins": None})

    assert outcome({key: text}, {}) == outcome({}, {variable_of(key): text})


@given(st.lists(st.text("ab /.#$:é-", min_size=1)), st.sampled_from([" ", " \\\n  "]))
def test_a_compilers_list_of_files(tmp_path_factory, names, separator):
    escaped = [n.replace("$", "$$").replace(" ", "\\ ").replace("#", "\\#") for n in names]
    path = tmp_path_factory.getbasetemp() / "listing"
    path.write_text(separator.join(["object:", *escaped]) + "\n\nphony.h:\n")
    context = SimpleNamespace(view=SimpleNamespace(path=str))
    assert take_depfile(context, str(path)) == set(names)
