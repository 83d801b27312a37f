"""Tests the order in which steps start, and the limits on cores and memory."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archfit.compiling.repairs.tracker import RepairTracker
from archfit.compiling.schedule import Schedule, Team, seconds_left, weight_of
from archfit.compiling.step import Outcome, Step
from archfit.compiling.view import View
from archfit.probes.limits import Limits
from archfit.support.activity import Batch
from support import fakes
from support.projects import answer_project, write_files

CONTEXT = SimpleNamespace(lifeline=SimpleNamespace(cut=lambda: None))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return fakes.plan(answer_project(tmp_path_factory.mktemp("project")))


def step(name, memory=1.0, threads=1):
    return Step(name, "c++", (), (), (name,), name, memory=memory, threads=threads)


def starts(plan, steps, cpus, gigabytes):
    """Returns the running steps just after each start. Earlier steps get larger weights."""
    running, seen = [], []

    class Watching(Team):
        def take(self, step):
            running.append(step)
            seen.append(list(running))
            return True

    plan = replace(plan, limits=Limits(cpus, int((gigabytes + 0.5) * 1e9)))
    weights = {each.output: 1 / (1 + index) for index, each in enumerate(steps)}
    schedule = Schedule(plan, weights, Watching(), Batch("", len(steps)))
    for outcome in schedule.outcomes(lambda _, s: Outcome(s, 0, ""), CONTEXT, steps[::-1], 99):
        running.remove(outcome.step)
    return seen


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3)), max_size=12),
    st.integers(1, 8),
    st.integers(1, 20),
)
def test_each_step_runs_once_and_within_the_limits_unless_alone(plan, demands, cpus, gigabytes):
    steps = [step(str(index), *demand) for index, demand in enumerate(demands)]
    seen = starts(plan, steps, cpus, gigabytes)
    assert sorted(int(running[-1].label) for running in seen) == list(range(len(steps)))
    for running in (running for running in seen if len(running) > 1):
        assert sum(each.threads for each in running) <= cpus
        assert sum(each.threads * each.memory for each in running) <= gigabytes


def test_the_longest_start_first_and_small_ones_fill_the_memory_that_is_left(plan):
    steps = [step("large", 6), step("large too", 6), step("a"), step("b"), step("c")]
    assert [running[-1] for running in starts(plan, steps, 1, 100)] == steps
    assert [each.label for each in starts(plan, steps, 8, 9)[3]] == ["large", "a", "b", "c"]


def test_a_source_of_two_extensions_is_not_compiled_twice_at_once_while_others_wait(plan):
    steps = [step("a"), replace(step("a"), output="duplicate"), step("b")]
    assert [each.output for each in starts(plan, steps, 2, 100)[1]] == ["a", "b"]
    assert len(starts(plan, steps, 3, 100)[2]) == 3


def test_a_line_that_includes_a_large_header_outweighs_a_longer_source(tmp_path):
    files = {"thin.cpp": '#include "all.h"', "all.h": ";" * 9000, "plain.cpp": ";" * 3000}
    view = View(write_files(tmp_path, files), {})
    thin, plain, absent, with_torch = (
        weight_of(each, RepairTracker(view, True), view)
        for each in (step("thin.cpp"), step("plain.cpp"), step("absent.cpp"), step("plain.cpp", 3))
    )
    assert with_torch > thin > plain > absent


def test_the_time_left_is_shared_out_but_never_less_than_one_step():
    assert seconds_left([2, 4], [5, 5], parallel=2) == 8
    assert seconds_left([1, 30], [2], parallel=2) == 30
    assert seconds_left([], [], parallel=0) == 0
