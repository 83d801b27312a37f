"""Tests the scan for `__has_include` that serves a node with no preprocessor."""

import pytest

from archfit.store import includes

WRAPPER = "#define HAS(x) __has_include(x)\n"


def directives(tmp_path, code):
    (tmp_path / "a.h").write_text(code)
    return includes.directives_in(tmp_path / "a.h")


@pytest.mark.parametrize(
    ("code", "is_computed"),
    [
        ("#if __has_include(<a.h>) && defined(__has_include) // or __has_include", False),
        ("#ifndef __has_include\n#define __has_include(x) 0\n#endif", False),
        ("#define FMT_HAS_INCLUDE(x) \\\n __has_include(x)\n#define FMT_HAS_INCLUDE(x) 0", False),
        (WRAPPER + '#if HAS("a.cfg") || HAS(<b>)', False),
        ("#define HAS_A __has_include(<a.h>)", False),
        ("#if __has_include(NAME)", True),
        (WRAPPER + "#if HAS(NAME(a))", True),
        (WRAPPER + "#define OUTER(x) HAS(x)\n#if OUTER(NAME)", True),
        ("#define HAS(x) __has_include(<x.h>)\n#if HAS(a)", True),
        ("#define HAS(x) __has_include(#x)\n#if HAS(a)", True),
        ("#define HAS __has_include\n#if HAS(NAME)", True),
    ],
)
def test_only_a_name_that_is_written_out_is_known(tmp_path, code, is_computed):
    text = directives(tmp_path, code)
    assert includes.computes_a_name(text, includes.has_include_pattern([text])) == is_computed


def test_a_name_of_any_suffix_counts(tmp_path):
    text = directives(tmp_path, WRAPPER + '#if HAS("site.cfg") && 1 < 2 && HAS(<version>)')
    assert {"site.cfg", "version"} <= set(includes.possible_names_in(text))


@pytest.mark.parametrize("start", ["", "\ufeff", "/* a comment */ "])
def test_a_name_counts_however_its_line_starts(tmp_path, start):
    text = directives(tmp_path, f'{start}#if 1 < 2 && __has_include("my site/local")')
    assert "my site/local" in includes.possible_names_in(text)
