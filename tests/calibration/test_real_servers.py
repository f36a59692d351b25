"""The parameter servers of `simdist calibrate check`: their rules, and real runs on loopback."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from simdist.errors import ScenarioError
from simdist.scenario.calibration import Calibration, write_calibration
from tests.calibration.test_check_command import CHECK, torchrun

torch = pytest.importorskip("torch")

from simdist_calibration.check.servers import Shard
from simdist_calibration.check.strategies import chosen_strategies
from simdist_calibration.check.updates import Update, observed_in, settled

SYNCHRONOUS = [
    "ps",
    "ps+fp16",
    "ps+sharded+overlap",
    "ps+sharded+whole",
    "ps+dedicated+overlap",
    "ps+sharded+dedicated",
]
FREER = ["ps+async", "ps+sharded+bounded+overlap"]


def pushed(order, **rules):
    """A shard of three workers after these pushes, each of 10 to the power of its worker, and its answers."""
    rules = SimpleNamespace(**{"synchronous": True, "staleness": None, "backup_workers": 0} | rules)
    answers = []
    shard = Shard(
        torch.zeros(1),
        lambda weights: torch.optim.SGD(weights, lr=1),
        rules,
        3,
        lambda worker, weights: answers.append((worker, -weights.item())),
    )
    for worker in order:
        shard.push(worker, torch.tensor([10.0**worker]))
    return shard, answers


def test_a_synchronous_shard_answers_nobody_until_all_have_pushed():
    assert pushed([0, 2])[1] == []
    assert pushed([0, 2, 1])[1] == [(0, 111), (2, 111), (1, 111)]


def test_a_late_gradient_is_dropped_and_its_worker_gets_the_new_weights():
    _, answers = pushed([0, 1, 2, 2, 0], backup_workers=1)
    assert answers == [(0, 11), (1, 11), (2, 11), (2, 112), (0, 112)]


def test_an_asynchronous_shard_counts_the_updates_since_each_pull():
    shard, answers = pushed([0, 1, 0, 0, 2], synchronous=False)
    assert answers == [(0, 1), (1, 11), (0, 12), (0, 13), (2, 113)]
    assert [one.staleness for one in shard.updates] == [0, 1, 1, 0, 4]


def test_a_bound_holds_the_answer_until_the_slowest_has_pushed_or_left():
    shard, answers = pushed([0, 0, 1], synchronous=False, staleness=1)
    assert answers == [(0, 1), (1, 12)]
    shard.leave(2)
    assert answers[2:] == [(0, 12)]


def test_a_step_is_the_time_for_as_many_updates_as_there_are_workers():
    fast = [Update(at_s, 0, at_s % 2) for at_s in range(1, 13)]
    slow = [Update(at_s, 1, 2) for at_s in range(2, 13, 2)]
    seen = observed_in(settled(fast + slow, [0, 1], warm_up=2))
    assert seen.step_s == pytest.approx(2 / (1 + 1 / 2))
    assert (seen.staleness, seen.staleness_worst) == (1, 2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pss", "'pss' is not one of"),
        ("ps+asink", "no variant 'asink'"),
        ("fsdp+slow", "it has none"),
        ("ps+async+backup", "only one of"),
        ("ps+sharded+dedicated", "needs 3 nodes"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused(name, cause):
    with pytest.raises(ScenarioError, match=cause):
        chosen_strategies([name], nodes=2, per_node=1, on_cpu=True)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("served"), Path(__file__).with_name("served_ranks.py")
    (folder / script.name).write_text(script.read_text())
    torchrun(3, " ".join([script.name, *SYNCHRONOUS, *FREER]), folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_every_worker_ends_with_the_sum_of_all_gradients(ranks, strategy):
    workers = 3 - ("dedicated" in strategy) * (1 + ("sharded" in strategy))
    for rank, seen in enumerate(one[strategy] for one in ranks):
        assert seen["passes"] == 6 * (rank < workers)
        assert seen["moved"] == [seen["passes"] * sum(4**worker for worker in range(workers))] * 13


def test_the_last_asynchronous_worker_to_pull_has_every_gradient(ranks):
    seen = [one["ps+async"] for one in ranks]
    everything = sum(one["passes"] * 4**rank for rank, one in enumerate(seen))
    assert max(one["moved"] for one in seen) == [everything] * 13


def test_no_worker_runs_further_ahead_than_the_bound(ranks):
    workers = ranks[0]["ps+sharded+bounded+overlap"]["workers"]
    leads = [
        max(counts) - min(counts)
        for n in range(len(workers) + 1)
        for counts in [list(map(workers[:n].count, range(3)))]
    ]
    assert len(workers) >= 6 and max(leads) <= 2  # the bound, and the push whose answer is then held


def test_a_stand_in_never_beats_its_waits_and_a_backup_escapes_the_slow_one(tmp_path):
    write_calibration(Calibration(), tmp_path / "nothing.json")
    rows = "forward_s,backward_s,param_bytes,output_bytes,batch\n" + "0.01,0.02,4096,64,8\n" * 2
    (tmp_path / "waits.csv").write_text(rows)
    names = "ddp+fp16+slow,local-sgd+slow,ps+slow,ps+slow+backup,ps+bounded+slow,ps+async+uneven"
    printed = torchrun(
        2,
        f"-m simdist {CHECK} --models waits.csv --strategies {names} --json --set cluster.jitter=0",
        tmp_path,
    )
    runs = {run["strategy"]: run for run in json.loads(printed)["runs"]}
    assert ",".join(runs) == names
    for name in "ddp+fp16+slow", "local-sgd+slow", "ps+slow":
        assert runs[name]["measured"]["step_s"] > 0.9 * 0.06 / 0.4
        assert runs[name]["from_kernels"]["step_s"] == pytest.approx(0.06 / 0.4, rel=0.1)
    assert runs["ps+slow+backup"]["from_kernels"]["step_s"] == pytest.approx(0.06, rel=0.1)
    assert runs["ps+slow+backup"]["samples_per_step"] == runs["ps+slow"]["samples_per_step"] / 2
    assert (
        0
        < runs["ps+bounded+slow"]["measured"]["staleness"]
        <= runs["ps+bounded+slow"]["measured"]["staleness_worst"]
    )
