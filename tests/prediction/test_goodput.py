"""The closed form for checkpoints and failures, against runs that are played out."""

import math
import random
from statistics import fmean, stdev

import pytest

from simdist.prediction.whole_run import Interruptions


def play(stops, work_s, interval_s, chance):
    """One run's seconds by cause."""
    spent = dict.fromkeys(["kept", "checkpoints", "redone", "restarts"], 0.0)
    while spent["kept"] < work_s:
        stretch_s = min(interval_s, work_s - spent["kept"])
        failure_s = chance.expovariate(stops.failures_per_s)
        if failure_s > stretch_s + stops.checkpoint_s:
            spent["kept"] += stretch_s
            spent["checkpoints"] += stops.checkpoint_s
            continue
        spent["redone"] += failure_s
        while (failure_s := chance.expovariate(stops.failures_per_s)) < stops.restart_s:
            spent["restarts"] += failure_s
        spent["restarts"] += stops.restart_s
    return spent


@pytest.mark.parametrize(
    ("stops", "work_s", "interval_s"),
    [
        (Interruptions(30, 600, 1 / 20_000), 100_000, 1100),
        (Interruptions(200, 500, 1 / 600), 5000, 400),
        (Interruptions(100, 50, 1 / 1000), 2500, 2000),
    ],
    ids=["rare", "frequent", "a short last stretch"],
)
def test_expected_times_match_a_monte_carlo(stops, work_s, interval_s):
    chance = random.Random(0)
    runs = [play(stops, work_s, interval_s, chance) for _ in range(3000)]
    samples = {cause: [run[cause] for run in runs] for cause in runs[0]}
    samples["all"] = [sum(run.values()) for run in runs]
    expected = stops.lost_s(work_s, interval_s) | {"all": stops.total_s(work_s, interval_s)}
    for cause, seconds in expected.items():
        error = stdev(samples[cause]) / math.sqrt(len(runs))
        assert seconds == pytest.approx(fmean(samples[cause]), abs=4 * error + 1e-6), cause
        assert error < 0.02 * seconds


@pytest.mark.parametrize("between_failures_s", [100, 3000, 1e6])
def test_no_other_interval_beats_the_best(between_failures_s):
    stops = Interruptions(120, 60, 1 / between_failures_s)
    best_s = stops.best_interval_s()
    times = {share: stops.total_s(1e6 * best_s, share * best_s) for share in (0.5, 0.97, 1, 1.03, 2)}
    assert min(times, key=times.get) == 1


def test_youngs_interval_holds_only_where_failures_are_rare():
    for rate in (1e-9, 1e-14, 1e-20):
        assert Interruptions(10, 0, rate).best_interval_s() == pytest.approx(math.sqrt(20 / rate), rel=1e-3)
    assert Interruptions(200, 0, 1 / 400).best_interval_s() < 0.75 * math.sqrt(2 * 200 * 400)


def test_without_failures_only_checkpoints_cost():
    stops = Interruptions(10, 600, 0)
    assert stops.total_s(1000, 300) == 1040
    assert stops.lost_s(1000, 250) == {"checkpoints": 40, "redone": 0, "restarts": 0}
    assert stops.best_interval_s() == math.inf
