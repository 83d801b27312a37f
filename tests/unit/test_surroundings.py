"""Which folders hold all that a source could have included."""

import pytest

from archfit.compiling.view import View
from archfit.store import surroundings
from support.projects import write_files


def test_only_the_outermost_folders_are_listed():
    headers = ["a.cpp", "inc/sub/a.h", "csrc/cuda/../../far/b.h", ".archfit/build/rendered/c.h"]
    found = surroundings.folders_around(headers, {"inc", "inc/sub", "include", "csrc"})
    assert found == [".", "csrc", "csrc/cuda/../../far", "inc", "include"]
    assert surroundings.folders_around(["inc/../up.h"], {"first/deep", "inc"}) is None


@pytest.mark.parametrize(
    ("directive", "leaves"),
    [
        ('#if HAS("../a")', True),
        ("#if __has_include(</opt/a>)", True),
        ('#define SITE "/opt/site.h"', True),
        ('#define P_tmpdir "/tmp"', False),
        ('#include "../a.h"', False),
        ("#if __has_include(<a/b.h>)", False),
    ],
)
def test_a_question_about_another_folder_is_noticed(directive, leaves):
    assert surroundings.may_ask_elsewhere(f"#include <a.h>\n{directive}") == leaves


def test_a_listing_follows_links_and_leaves_out_the_build(tmp_path, monkeypatch):
    def listing():
        return surroundings.listing_of(View(tmp_path, {}), "inc", tmp_path / "inc/build")

    write_files(tmp_path, {"inc/a.h": "", "far/b.h": ""})
    (tmp_path / "inc/far").symlink_to("../far")
    (tmp_path / "far/back").symlink_to("../inc")
    before = listing()
    write_files(tmp_path, {"inc/build/a.o": "", "inc/a.h": "changed"})
    assert listing() == before
    write_files(tmp_path, {"far/deep/c.h": ""})
    assert listing() not in (before, None)
    monkeypatch.setattr(surroundings, "_MOST_FILES", 2)
    assert listing() is None
