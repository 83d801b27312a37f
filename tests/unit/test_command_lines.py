"""Commands that CMake or a script has written, and sources with GPUs of their own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from archfit.gpu.compatibility import reach_of_any
from archfit.gpu.targets import join, normalize_targets, parse_targets
from archfit.install.builders.command_lines import read_command
from archfit.install.builders.gencode import codes_for, select_for_each

CAPABILITIES = {75, 80, 86, 89, 90, 100, 120}


def test_files_of_options_are_read_and_the_build_systems_own_flags_are_dropped(tmp_path):
    (tmp_path / "includes.rsp").write_text('-I"/a b" -isystem /c')
    line = (
        "nvcc -DX=a@b --options-file includes.rsp -include p.cu -MD -MT k.o -MF k.d -dc k.cu -o k.o"
    )
    command = read_command(line.split(), tmp_path)
    flags = ("-DX=a@b", "-I/a b", "-isystem", "/c", "-include", "p.cu", "-rdc=true")
    assert (command.tool, command.flags) == (("nvcc",), flags)
    assert (command.source, command.output, command.dependency_file) == ("k.cu", "k.o", "k.d")


@pytest.mark.parametrize(
    "line", ["c++ -E a.cpp -o a.i", "c++ -c a.cpp b.cpp", "c++ a.o -o a.so", ""]
)
def test_what_is_not_one_compile_is_left_alone(tmp_path, line):
    assert read_command(line.split(), tmp_path) is None


def chosen_for(offered, targets):
    codes = {name: codes_for(parse_targets(text, "test")) for name, text in enumerate(offered)}
    return select_for_each(codes, parse_targets(targets, "test"), CAPABILITIES)


@pytest.mark.parametrize(
    ("targets", "built"),
    [
        ("9.0", ["8.0", "9.0a", "9.0a"]),
        ("8.6", ["8.0", "9.0a", "8.0"]),
        ("12.0", ["12.0", "9.0a", "12.0"]),
    ],
)
def test_a_target_that_one_source_serves_is_added_to_no_other(targets, built):
    each = chosen_for(["8.0", "9.0a", "8.0 9.0a"], targets).by_source.values()
    assert [join(normalize_targets(code.as_target for code in codes)) for codes in each] == built


NAMED = st.lists(st.sampled_from(["7.0", "8.0", "8.6+PTX", "9.0a", "10.0a"]), min_size=1).map(
    " ".join
)


@given(st.lists(NAMED, min_size=1, max_size=3), st.sampled_from(["7.5", "8.9", "9.0", "12.0"]))
def test_every_source_is_compiled_and_a_target_is_served_or_named(offered, target):
    selection = chosen_for(offered, target)
    assert all(selection.by_source.values())
    (wanted,) = parse_targets(target, "test")
    assert (wanted.number in reach_of_any(selection.targets)) != bool(selection.unserved)
