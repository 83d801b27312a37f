"""Tests the tuner's search, choice of winners and scheduling, on made-up timings."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from archfit.config.declarations import Config, Default, Space, Tunable, Vote
from archfit.gpu.targets import Target
from archfit.planning.candidates import TunableOnTarget
from archfit.support.errors import ArchfitError
from archfit.support.timing import interleave
from archfit.tuner.libraries import Library
from archfit.tuner.results import WRONG_RESULT, Trial, conclude
from archfit.tuner.scheduler import run_on_slots
from archfit.tuner.slots import SlotLostError
from archfit.tuner.strategy import FINAL_REPEATS, CaseRun, search_set
from archfit.tuner.worker import agrees

CASE = {"size": 8}


def tunable_with(values, target=(8, 6), **changes):
    space = Space({"tile": tuple(values)}, constraints=("tile != 13",), shared_memory="tile * 1024")
    tunable = Tunable("t.cu.j2", "m:i", "m:r", (CASE,), (space,), (Default({"tile": 1}),))
    return TunableOnTarget(
        Config(tunables={"t": replace(tunable, **changes)}), "t", (Target(*target),)
    )


def tiles(candidates):
    return [candidate.params["tile"] for candidate in candidates]


class DriftingSlot:
    """A GPU that slows to half speed during each round of timing, with noise on top."""

    model = "fake"

    def __init__(self, on_target, cost):
        self.costs = {c.symbol: cost(c.params["tile"]) for c in on_target.candidates()}
        self.noise, self.rounds = random.Random(1), []

    def measure(self, works):
        return [
            work() * (1 + i / len(works)) * self.noise.gauss(1, 0.01)
            for i, work in enumerate(works)
        ]

    def call(self, request, timeout):
        if request["do"] != "time":
            return {"seconds": 0} if request["do"] == "check" else {}
        self.rounds.append((len(request["candidates"]), request["repeats"]))
        works = [lambda c=c: self.costs[c["symbol"]] for c in request["candidates"]]
        return {"samples": interleave(self, works, request["repeats"])}


def winner(on_target, cost):
    slot, candidates = DriftingSlot(on_target, cost), search_set(on_target, None, 0)
    trials = CaseRun(
        slot, on_target, CASE, dict.fromkeys(slot.costs, Library(None, "", ()))
    ).measure(candidates)
    return conclude(on_target, "fake", candidates, {}, [(CASE, trials)]).cases[0].chosen.params[
        "tile"
    ], slot.rounds


def test_constraints_and_the_targets_limits_drop_candidates():
    assert tiles(tunable_with([1, 13, 99, 193]).candidates()) == [1, 99]
    assert tiles(tunable_with([1, 13, 99, 193], target=(9, 0)).candidates()) == [1, 99, 193]


def test_a_sample_is_seeded_ignores_order_and_has_the_default():
    sample = tiles(search_set(tunable_with(range(1, 90)), 5, seed=3))
    assert len(sample) == 6 and sample[0] == 1
    assert tiles(search_set(tunable_with(range(89, 0, -1)), 5, seed=3)) == sample
    assert tiles(search_set(tunable_with(range(1, 90)), 5, seed=4)) != sample


def test_limits():
    def wide(count):
        return tunable_with(
            [],
            spaces=(Space({"tile": (1,), "a": (*range(count),), "b": (*range(count),)}),),
            defaults=(),
        )

    with pytest.raises(ArchfitError, match="2500 candidates; the limit is 2000"):
        search_set(wide(50), None, 0)
    with pytest.raises(ArchfitError, match="1000000 combinations"):
        search_set(wide(1000), 10, 0)


def test_halving_finds_the_fastest_on_a_drifting_gpu():
    tile, rounds = winner(tunable_with(range(1, 42)), lambda tile: 60 if tile == 27 else 100 + tile)
    assert tile == 27
    assert [count for count, _ in rounds] == [40, 20, 10, 5] and rounds[-1][1] == FINAL_REPEATS


def test_the_default_stays_unless_the_gain_beats_the_noise():
    assert winner(tunable_with([1, 2]), lambda tile: 100 - tile)[0] == 1


@pytest.mark.parametrize(("wins", "expected"), [(5, 1), (4, 1), (3, 2)])
def test_a_vote_needs_its_share_of_the_cases(wins, expected):
    on_target = tunable_with([1, 2], vote=Vote({"tile": 2}, 0.8))
    ours, baseline = candidates = on_target.candidates()
    measured = [
        (
            {"size": i + 1},
            {
                ours.symbol: Trial(microseconds=9 if i < wins else 11),
                baseline.symbol: Trial(microseconds=10),
            },
        )
        for i in range(5)
    ]
    assert (
        tiles(c.chosen for c in conclude(on_target, "fake", candidates, {}, measured).cases)
        == [expected] * 5
    )
    failures = {ours.symbol: Trial(WRONG_RESULT)}
    assert conclude(on_target, "fake", candidates, failures, measured).cases[0].chosen == baseline


def test_a_lost_slots_jobs_run_elsewhere():
    on_target, done = tunable_with([1]), []
    good, lost = DriftingSlot(on_target, float), DriftingSlot(on_target, float)

    def do(slot, job):
        if slot is lost:
            raise SlotLostError
        done.append(job)

    run_on_slots([lost, good], range(20), do)
    assert sorted(done) == list(range(20))
    with pytest.raises(ArchfitError, match="every worker on fake is lost"):
        run_on_slots([lost], range(2), do)


@pytest.mark.parametrize(
    ("actual", "expected", "verdict"),
    [
        (1.0, math.inf, False),
        (math.inf, math.inf, True),
        (math.nan, math.nan, True),
        (math.nan, 1.0, False),
        (1.05, 1.0, True),
        (np.int8(-128), np.int8(127), False),
    ],
)
def test_comparing_with_a_tolerance(actual, expected, verdict):
    with np.errstate(invalid="ignore"):
        assert agrees(np.array([actual]), np.array([expected]), rtol=0.1, atol=0) == verdict
