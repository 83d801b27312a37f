"""What goes from preprocessed text, and what the rest looks like. test_lean_headers.py compiles."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from archfit.compiling.lean.folders import prunable_folders
from archfit.compiling.lean.pruning import prune
from archfit.compiling.lean.splitting import CannotPruneError
from archfit.config.flags import without_preprocessor_flags
from archfit.probes.compiler import Compiler
from support import fakes

FOLDERS = ("torch/",)


def text_of(header, source="", name="torch/all.h"):
    return f'# 1 "own.cpp"\n# 1 "{name}" 1 3\n{header}\n# 2 "own.cpp" 2\n{source}\n'


def pruned(header, source=""):
    return prune([text_of(header, source)], FOLDERS)[0]


@pytest.mark.parametrize(
    "declaration",
    [
        "inline int it(int a = {}) { return marker; }",
        '__attribute__((visibility("default"))) Tensor it(const marker &self);',
        "Tensor &it(marker &self);",
        "template <class T, enable_if_t<is<T>::value, int> = 0> auto it(T) -> marker { return 1; }",
        "struct it final : Base<int> { marker m; };",
        "template <class T> struct it<T *> { marker m; };",
        "template <> struct hash<at::it> { marker m; }; namespace at { struct it; }",
        "enum class it : char { marker };",
        "using it = marker<int>;",
        "typedef marker *it;",
        "using marker::it;",
        "constexpr Symbol it(marker);",
        "extern marker it;",
        "struct hash { public: int it() const { return marker; } };",
        "struct hash { struct In { int it(); }; }; inline int hash::In::it() { return marker; }",
        "namespace it { inline bool operator==(marker, marker) { return true; } }",
    ],
)
def test_a_declaration_stays_only_if_it_is_named(declaration):
    assert "marker" not in pruned(declaration, "hash h;")
    assert "marker" in pruned(declaration, "hash h; at::it x;")


def test_a_constraint_does_not_join_two_declarations():
    header = "template <class T> requires is<T> void a(T) {} inline void b(bool requires_grad) {}"
    assert "void" not in pruned(f"{header} {header}")


def test_only_torchs_headers_are_pruned():
    text = text_of("inline int unused() { return 1; }", "inline int own() { return 1; }", "lib/a.h")
    assert prune([text], FOLDERS) == [text]


def test_the_host_and_the_targets_lose_the_same():
    header = "inline void launch() { kernel<int><<<1, 1>>>(); } inline void unused() {}"
    _, device = prune([text_of(header, "void f() { launch(); }"), text_of(header)], FOLDERS)
    assert "kernel" in device and "unused" not in device


@pytest.mark.parametrize(
    ("header", "source"),
    [
        ("template <class T> struct Enrolled { static inline int id = enrol(); };", ""),
        ("template <class T> int Enrolled<T>::id = enrol();", ""),
        ("template <class T> Enrol enrolled;", ""),
        ("", "Task f() { co_return; }"),
        ("", "void f() {"),
        ("namespace at {", ""),
    ],
)
def test_what_names_cannot_account_for_is_refused(header, source):
    with pytest.raises(CannotPruneError):
        pruned(header, source)


@given(st.data())
def test_exactly_what_is_reached_stays_and_on_its_own_line(data):
    some = st.sets(st.integers(0, 7), max_size=2)
    calls, roots = data.draw(st.lists(some, min_size=8, max_size=8)), data.draw(some)
    gaps = st.sampled_from([" ", "\n", "\n\n", '\n# 70 "torch/b.h" 3\n'])
    words = (
        word
        for n, callees in enumerate(calls)
        for word in ("inline", "void", f"f{n}()", "{", *(f"f{c}(in{n});" for c in callees), "}")
    )
    header = "".join(word + data.draw(gaps) for word in words)
    source = "".join(f"int r{n} = f{n}();" for n in roots)
    reached = list(roots)
    for n in reached:
        reached += calls[n] - set(reached)

    before, after = text_of(header, source).split("\n"), pruned(header, source).split("\n")
    assert set(re.findall(r"(?:f|in)(\d)", "".join(after))) == set(map(str, reached))
    for old, new in zip(before, after, strict=True):
        assert new == old if old.startswith("#") else set(new.split()) <= set(old.split())


@pytest.mark.parametrize(
    ("kind", "flags", "changes"),
    [
        ("c++", [], {"given": {"lean-headers": "off"}}),
        ("c++", [], {"given": {"launcher": "env"}}),
        ("c++", [], {"compiler": Compiler(("clang++",), "clang 17.0.0")}),
        ("c++", [], {"compiler": Compiler(("g++",), "gcc 11.4.0")}),
        ("c++", ["-Wall", "-Werror"], {}),
        ("cuda", ["-Xcompiler=-fkeep-inline-functions"], {}),
        ("c", [], {}),
    ],
)
def test_when_nothing_is_pruned(project, kind, flags, changes):
    assert ".archfit/torch/include/ATen/" in prunable_folders(fakes.plan(project), "c++", [])
    assert prunable_folders(fakes.plan(project, **changes), kind, flags) == ()


def test_flags_for_preprocessed_text():
    flags = ["-O2", "-DA=1", "-I", "a", "-isystem", "b", "-MD", "-MF", "c", "-include", "d.h"]
    others = ["-Xassembler", "-Ie", "-fopenmp"]
    assert without_preprocessor_flags([*flags, *others]) == ["-O2", *others]
