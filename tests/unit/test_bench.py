"""Tests the benchmark runner, with a clock that takes a function's return value as its time."""

import csv
import re

import pytest

from archfit.bench import Suite, UnsupportedError, main, measure, product, saved_runs
from archfit.bench.suite import Result
from archfit.support.errors import ArchfitError
from support.shell import REPOSITORY


class ScriptedClock:
    def measure(self, works):
        return [work() for work in works]


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "_clock", lambda kind: ScriptedClock())

    def run(*argv, cost=1000.25, status=0):
        def ours(size, kind):
            if cost is None:
                raise MemoryError
            return lambda: cost * size

        def peer(size, kind):
            if size == 4:
                raise UnsupportedError("too large")
            return lambda: 2000.5 * size

        cases = product(size=[1, 4], kind=["x"])
        suite = Suite("demo", cases, {"ours": ours}, {"peer": peer}, lambda size, kind: size * 2e9)
        try:
            main([suite], argv)
        except SystemExit as stop:
            assert stop.code == status
        else:
            assert status == 0
        return "".join(capsys.readouterr())

    return run


def saved_file(tmp_path):
    (path,) = tmp_path.glob("benchmark-results/*/*.csv")
    return path


def test_the_table_has_speedups_and_throughput_and_lists_what_was_skipped(bench):
    printed = bench("--markdown")
    assert "| size=1 kind=x | 1000.2 (2.00x) | 2000.5 | 2 |" in printed
    assert "| size=4 kind=x | 4001.0 | skipped | 2 |" in printed
    assert "skipped demo, size=4 kind=x, peer: unsupported: too large" in printed
    assert "[2/2] timed demo" in printed
    assert "ours: out of memory" in bench(cost=None)


def test_choosing_what_runs_and_what_is_printed(bench):
    assert "peer" not in bench("--omit-baselines")
    assert "peer" in bench("--fn", "ours")
    assert "ours" not in bench("--fn", "peer")
    assert bench("--quiet", "--omit-baselines") == ""
    assert "did you mean 'ours'" in bench("--fn", "our", status=2)
    assert "has no backward pass" in bench("--backward")


def test_saved_runs_stand_beside_this_one(bench):
    bench("--label", "a", cost=500)
    bench("--label", "b", cost=4001)
    bench("--label", "b", "--fn", "peer")  # keeps the rows that it does not measure
    printed = bench("--compare", "a,b")
    assert re.search(r"ours \[a\] +ours \[b\]", printed)
    assert re.search(r"500\.0 \(4\.00x\) +4001\.0 \(0\.50x\)", printed)


def test_regressions(bench):
    bench("--label", "old", cost=100)
    check = ("--compare", "old", "--fail-if-regression")
    bench(*check, cost=105)
    assert "400.0 us in old, now 424.0" in bench(*check, cost=106, status=1)
    bench(*check, "--rtol", "0.1", cost=106)
    bench(*check, "--rtol", "0", "--atol", "25", cost=106)
    assert "now out of memory" in bench(*check, cost=None, status=1)


def test_a_function_that_has_gone_is_a_regression(bench, tmp_path):
    bench("--label", "old")
    saved_file(tmp_path).write_text(saved_file(tmp_path).read_text().replace(",ours,", ",gone,", 1))
    assert "gone is in old" in bench("--compare", "old", "--fail-if-regression", status=1)


def test_nothing_to_compare_with_is_a_failure(bench):
    bench("--label", "old", "--fn", "peer")
    assert "add --compare" in bench("--fail-if-regression", status=2)
    assert "unknown saved run 'new'" in bench("--compare", "new", "--fail-if-regression", status=2)
    assert "nothing to compare" in bench("--compare", "old", "--fail-if-regression", status=2)


@pytest.mark.parametrize("label", ["1.10", "2026-01-02", "=1+1"])
def test_a_label_stays_text(bench, tmp_path, label):
    bench("--label", label)
    assert {
        row["label"] for row in csv.DictReader(saved_file(tmp_path).read_text().splitlines())
    } == {"'" + label}
    assert f"ours [{label}]" in bench("--compare", label)


@pytest.mark.parametrize(
    ("delimiter", "style", "encoding"),
    [
        (";", lambda n: f"{n:g}".replace(".", ","), "utf-8-sig"),
        (";", lambda n: f"{n:_.2f}".replace(".", ",").replace("_", "."), "cp1252"),
        (",", lambda n: f"{n:,.2f}", "utf-8"),
        ("\t", lambda n: f"{n:.5E}", "utf-16"),
    ],
)
def test_a_trip_through_a_spreadsheet(bench, tmp_path, delimiter, style, encoding):
    bench("--label", "a")
    path = saved_file(tmp_path)
    times = [result.microseconds for result in saved_runs.load(path)]
    rows = [
        [style(float(c)) if re.fullmatch(r"\d+\.\d+", c) else c for c in row]
        for row in csv.reader(path.read_text().splitlines())
    ]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Übersicht"], *rows, [""] * 12])
    assert [result.microseconds for result in saved_runs.load(path)] == times
    bench("--compare", "a", "--fail-if-regression", cost=2000, status=1)


@pytest.mark.parametrize(
    ("cell", "message"), [("1.234", "decimal mark or a thousands"), ("n/a", "not a measurement")]
)
def test_a_doubtful_number_is_not_guessed(tmp_path, cell, message):
    (tmp_path / "a.csv").write_text(f"suite;mode;case;function;microseconds\ns;m;c;f;{cell}\n")
    with pytest.raises(ArchfitError, match=f"line 2: '{cell}' .*{message}"):
        saved_runs.load(tmp_path / "a.csv")


def test_plot(bench, tmp_path):
    bench("--plot", "out/plot.png")
    assert (tmp_path / "out" / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_format_1_is_read_whole():
    path = REPOSITORY / "tests" / "fixtures" / "format-1.csv"
    results = saved_runs.load(path)
    assert len(results) == len(path.read_text().splitlines()) - 1
    assert results[0] == Result(
        "linear", "forward graph", "m=32 n=4096 k=4096", "int8", 12.736, 84.3076, 0.2621
    )


def test_labels_that_make_one_file_name_are_both_kept(bench):
    bench("--label", "tile<64", cost=500)
    assert "unknown saved run" in bench("--compare", "tile>64", status=2)
    bench("--label", "tile>64", cost=4001)
    printed = bench("--compare", "tile<64,tile>64")
    assert re.search(r"500\.0 \(4\.00x\) +4001\.0 \(0\.50x\)", printed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" kind", "\u00a0kind"),
        (" kind", " \u200b kind"),
        ("peak_mb", "Peak MB"),
        ("demo", "demo\u00a0"),
    ],
)
def test_other_spaces_and_spellings_read_the_same(bench, tmp_path, old, new):
    bench("--label", "a", cost=100)
    path = saved_file(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    assert "100.0 us in a" in bench("--compare", "a", "--fail-if-regression", status=1)
    assert "no longer" not in bench("--compare", "a", "--fail-if-regression", cost=100)


@pytest.mark.parametrize(
    ("new", "message"), [("Memory (MB)", "no column peak_mb"), ("throughput", "two columns")]
)
def test_a_column_that_cannot_be_told_is_named(bench, tmp_path, new, message):
    bench("--label", "a")
    saved_file(tmp_path).write_text(saved_file(tmp_path).read_text().replace("peak_mb", new))
    assert message in bench("--compare", "a", status=2)
