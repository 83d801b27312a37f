"""Tests what the pruner removes from a text. test_lean_headers.py compiles the results."""

import contextlib
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archfit.compiling.lean.folders import pruning_for
from archfit.config.flags import without_preprocessor_flags
from archfit.probes.compiler import Compiler
from support import fakes
from support.pruning import RefusedError, prune

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")

STUB = ".archfit_stub"
NESTED_HEADER = '\n# 1 "torch/c.h" 1 3\ninline void idle() {}\n# 9 "torch/all.h" 2 3\n'
RANDOM_TOKENS = re.findall(
    r"\S+",
    """A b template < > :: ~ operator () (A&) (,) {} {b();} [] [[b]] ; : , = * & -> ... using enum
    namespace struct class typedef friend inline static virtual extern "C" requires decltype""",
)


def text_of(header, source="", name="torch/all.h"):
    return f'# 1 "own.cpp"\n# 1 "{name}" 1 3\n{header}\n# 2 "own.cpp" 2\n{source}\n'


def pruned(header, source="", *options):
    return prune([text_of(header, source)], *options)[0]


def places_of_words(text):
    """Returns each word with its include stack and line number, according to the line markers."""
    places, stack, number = [], [""], 0
    for line in text.splitlines():
        if marker := re.fullmatch(r'# (\d+) "(.*)"( [12])?( 3)?', line):
            stack = {" 1": stack, " 2": stack[:-2], None: stack[:-1]}[marker[3]] + [marker[2]]
            number = int(marker[1])
        else:
            places += [(word, tuple(stack), number) for word in line.split()]
            number += 1
    return places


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
        "enum marker { it };",
        "using it = marker<int>;",
        "typedef marker *it;",
        "using marker::it;",
        "constexpr Symbol it(marker);",
        "extern marker it;",
        "template <class T> struct V {}; template <class T> V<T> inline it(V<marker> from, T to);",
        "struct hash { public: int it() const { return marker; } };",
        "struct hash { struct In { int it(); }; }; inline int hash::In::it() { return marker; }",
        "namespace it { inline bool operator==(marker, marker) { return true; } }",
    ],
)
def test_a_declaration_stays_only_if_it_is_named(declaration):
    assert "marker" not in pruned(declaration, "hash h;", "--no-stubs")
    assert "marker" in pruned(declaration, "hash h; at::it x; it::y z;", "--no-stubs")


def test_a_source_that_asks_for_torchs_type_ids_is_not_pruned():
    header = "template <class T> int get_type_index(); inline int id() { return get_type_index(); }"
    assert "get_type_index" in pruned(header, "int mine = id();")
    with pytest.raises(RefusedError, match="printed names: get_type_index"):
        pruned(header, "int mine = get_type_index<V>();")


def test_a_library_keeps_a_class_that_has_a_static_initializer():
    header = """struct Self { static inline int id = enrol(); }; struct Idle {};
        template <class T> struct Each { static inline int id = enrol(); };"""
    (lean,) = prune([text_of(header, name="std/all.h")])
    assert "Self" in lean and "Idle" not in lean and "Each" not in lean


@pytest.mark.parametrize(
    ("declarations", "is_kept"),
    [
        ("struct A { explicit A(int); }; bool operator!(const A &marker);", False),
        ("struct A { A(int, int); }; bool operator!(const A &marker);", False),
        ("struct A { A(int, int = 0); }; bool operator!(const A &marker);", True),
        ("struct A : B { using B::B; }; bool operator!(const A &marker);", True),
        ("struct A {}; void operator+=(B &, const A &marker);", True),
        (
            "template <class T> struct A { A(T); }; template <class T> int operator!(A<T> marker);",
            False,
        ),
        ("template <class T> struct A { A(T); }; int operator!(A<int> marker);", True),
    ],
)
def test_an_operator_is_dropped_only_if_nothing_converts_to_its_operand(declarations, is_kept):
    assert ("marker" in pruned(declarations)) == is_kept


@pytest.mark.parametrize(
    ("members", "is_stubbed"),
    [
        ("Idle() { marker(); }", True),
        ("int operator-() { return marker(); }", True),
        ("constexpr int operator-() { return marker(); }", False),
        ("auto operator-() { return marker(); }", False),
        ("auto operator-() -> decltype(auto) { return marker(); }", False),
        ("__attribute__((device)) int operator-() { return marker(); }", False),
    ],
)
def test_a_body_that_cannot_run_becomes_a_stub_unless_more_depends_on_it(members, is_stubbed):
    header = f"struct Idle {{ Idle(int); {members} }}; int operator!(Idle);"
    assert (STUB in pruned(header), "marker" in pruned(header)) == (is_stubbed, not is_stubbed)
    assert "marker" in pruned(header, "Idle idle;") and "marker" in pruned(header, "", "--no-stubs")


def test_what_a_library_may_have_compiled_keeps_its_body():
    header = "template <class T> struct A { A(int) { marker(); } }; int operator!(A<int>);"
    assert STUB in pruned(header)
    assert STUB not in pruned(f"{header} extern template struct A<int>;")
    assert STUB not in prune([text_of(header, name="std/a")])[0]


def test_a_constraint_does_not_join_two_declarations():
    header = "template <class T> requires is<T> void a(T) {} inline void b(bool requires_grad) {}"
    assert "void" not in pruned(f"{header} {header}")


@pytest.mark.parametrize(("name", "stays"), [("lib/a.h", True), ("std/a", False)])
def test_only_known_headers_are_pruned(name, stays):
    (text,) = prune([text_of("inline int unused() {}", "inline int own() {}", name)])
    assert "own()" in text and ("unused" in text) == stays


def test_the_host_and_the_targets_lose_the_same_declarations():
    header = "inline void launch() { kernel<int><<<1, 1>>>(); } inline void unused() {}"
    _, device = prune([text_of(header, "void f() { launch(); }"), text_of(header)])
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
        ("", 'auto text = R"x(no end)";'),
    ],
)
def test_text_that_cannot_be_pruned_safely_is_refused(header, source):
    with pytest.raises(RefusedError):
        pruned(header, source)


@settings(max_examples=50, deadline=None)
@given(st.data())
def test_exactly_what_is_reached_stays_and_on_its_own_line(data):
    some = st.sets(st.integers(0, 7), max_size=2)
    calls, roots = data.draw(st.lists(some, min_size=8, max_size=8)), data.draw(some)
    gaps = st.sampled_from([" ", "\n", "\n\n", '\n# 70 "torch/b.h" 3\n', "\n" * 20])
    words = (
        word
        for n, callees in enumerate(calls)
        for word in ("inline", "void", f"f{n}()", "{", *(f"f{c}(in{n});" for c in callees), "}")
    )
    header = "".join(word + data.draw(gaps) for word in words)
    header = NESTED_HEADER + header + NESTED_HEADER
    source = "".join(f"int r{n} = f{n}();" for n in roots)
    reached = list(roots)
    for n in reached:
        reached += calls[n] - set(reached)

    after = pruned(header, source)
    assert set(re.findall(r"\b(?:f|in)(\d)", after)) == set(map(str, reached))
    assert set(places_of_words(after)) <= set(places_of_words(text_of(header, source)))


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(RANDOM_TOKENS), max_size=30), st.booleans())
def test_random_tokens_neither_crash_the_pruner_nor_drop_the_source(tokens, is_in_a_class):
    code = " ".join(tokens)
    header = f"struct A {{ {code} }};" if is_in_a_class else code
    with contextlib.suppress(RefusedError):
        assert "A own;" in pruned(header, "; A own;")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("c++", {"given": {"lean-headers": "off"}}),
        ("c++", {"given": {"launcher": "env"}}),
        ("c++", {"compiler": Compiler(("clang++",), "clang 17.0.0")}),
        ("c++", {"compiler": Compiler(("g++",), "gcc 11.4.0")}),
        ("c", {}),
    ],
)
def test_when_nothing_is_pruned(project, kind, changes):
    assert ".archfit/torch/include/ATen/" in pruning_for(fakes.plan(project), "c++").torch_prefixes
    assert pruning_for(fakes.plan(project, **changes), kind) is None


def test_flags_for_preprocessed_text():
    flags = ["-O2", "-DA=1", "-I", "a", "-isystem", "b", "-MD", "-MF", "c", "-include", "d.h"]
    others = ["-Xassembler", "-Ie", "-fopenmp"]
    assert without_preprocessor_flags([*flags, *others]) == ["-O2", *others]
