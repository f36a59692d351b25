import math
import random

import pytest

from simdist import SimulationError
from simdist.engine.ops import MAIN, Earlier, Message
from simdist.engine.simulation import simulate
from tests.support.audit import assert_same_course, audit
from tests.support.workloads import blocks, channel, ends, send, work, workload

in_both_modes = pytest.mark.parametrize("exact", [False, True])


def contended(seed):
    """Blocks with messages of their own, and transfers that take their links and slow their devices."""
    rng = random.Random(seed)
    actors, links = rng.choice([1, 2, 4]), 3

    def amount():  # round numbers make events coincide
        return rng.choice([0.0, 1.0, 2.0, rng.uniform(0, 3)])

    def any_channel():
        size = rng.choice([1, 1, 2])
        loads = [{rng.randrange(links): rng.choice([1, 2]) for _ in range(2)} for _ in range(0, actors, size)]
        return channel([actor // size for actor in range(actors)], *loads)

    inner = [any_channel(), any_channel()]

    def any_block(signal):
        pieces = [(amount(), Message(rng.choice(inner), amount(), amount()), amount()) for _ in range(3)]
        return blocks(*pieces, (amount(),), signal=signal, launch_s=rng.choice([0, 9]))

    program = {MAIN: [*map(any_block, range(3)), work(1, after=[("a", 1), ("b", 1)])]}
    for name in "ab":
        on, drag = any_channel(), rng.choice([0, 0.5, 1])
        program[name] = [
            send(on, 4 * amount(), amount(), after=[i], signal=(name, i), drag=drag) for i in range(2)
        ]
    pace = [rng.choice([1, 1, 1.5]) for _ in range(actors)]
    return workload([program], [1, 1, 2], program_of=[0] * actors, pace=pace, steps=2)


def test_coasting_equals_running_piece_by_piece():
    for seed in range(100):
        job = contended(seed)
        exact = simulate(job, exact=True)
        audit(job, exact)
        assert_same_course(simulate(job), exact)


@in_both_modes
def test_a_transfer_that_comes_in_mid_block_slows_only_the_message_that_it_meets(exact):
    # The block sends during 1-3 s if alone. The rival takes half the link during 2-3 s, which costs 0.5 s.
    shared = channel([0, 1], {0: 1}, {0: 1})
    block = blocks((1, Message(shared, 20)), (1, Message(shared, 20)))
    timeline = simulate(workload([[block], [work(2), send(shared, 5)]], [10]), exact=exact)
    assert ends(timeline) == pytest.approx([6.5, 3])


@in_both_modes
def test_work_is_dragged_only_while_the_transfer_lasts(exact):
    # In the transfer's 3 s the device does 2 s of work, which leaves 8.
    program = {MAIN: [work(10)], "side": [send(channel([0], {0: 1}), 30, drag=0.5)]}
    (span,) = simulate(workload([program], [10]), exact=exact).actors[0].streams[MAIN]
    assert (span.end, span.dragged_s) == pytest.approx((11, 1))


@in_both_modes
@pytest.mark.parametrize(("beside_s", "expected_s"), [(1, 3), (5, 6)])
def test_work_beside_a_message_hides_behind_it_or_hides_it(exact, beside_s, expected_s):
    block = blocks((1, Message(channel([0], {0: 1}), 20), beside_s))
    assert simulate(workload([[block]], [10]), exact=exact).end == pytest.approx(expected_s)


@in_both_modes
def test_a_disturbance_just_before_an_instant_message_does_not_skip_it(exact):
    meet, own = Message(channel([0, 0], {})), channel([0, 1], {}, {})
    side = [send(own, 0, latency_s=1), send(own, 0, latency_s=1, drag=1)]
    dragged = {"side": side, MAIN: [blocks((1, meet), (0,))]}
    timeline = simulate(workload([dragged, [blocks((5, meet))]]), exact=exact)
    assert ends(timeline) == pytest.approx([5, 5])


@pytest.mark.parametrize(("drains", "expected_s"), [(False, 6), (True, 8)])
def test_the_host_launches_ahead_unless_an_op_drains_the_device(drains, expected_s):
    program = [blocks((5,), launch_s=1), blocks((1,), launch_s=3, drains=drains)]
    assert simulate(workload([program])).end == pytest.approx(expected_s)


def test_an_op_can_wait_for_an_earlier_step():
    side = send(channel([0], {0: 1}), 30, after=["made"], signal="sent")
    program = {MAIN: [work(1, after=[Earlier("sent")], signal="made")], "side": [side]}
    assert simulate(workload([program], [10], steps=3)).actors[0].step_ends == pytest.approx([1, 5, 9])


def test_a_circular_wait_names_its_ops():
    side = send(channel([0], {0: 1}), 1, name="hen", after=["egg"], signal="hen")
    program = {MAIN: [work(1), work(1, "egg", after=["hen"], signal="egg")], "side": [side]}
    with pytest.raises(SimulationError, match=r"deadlock.*'egg' \(rank 0, compute stream\), 'hen'"):
        simulate(workload([program], [1]))


def test_a_member_that_never_comes_is_a_deadlock():
    with pytest.raises(SimulationError, match=r"deadlock.*'lonely' \(rank 1"):
        simulate(workload([[work(1)], [send(channel([0, 0], {0: 1}), 1, name="lonely")]], [1]))


LINKED = channel([0], {0: 1, 1: 1})
COSTS = {
    "work": lambda cost: workload([[work(cost, "culprit")]]),
    "launch": lambda cost: workload([[blocks(name="culprit", launch_s=cost)]]),
    "beside": lambda cost: workload([[blocks((1, Message(LINKED), cost), name="culprit")]], [1, 1]),
    "inner bytes": lambda cost: workload([[blocks((1, Message(LINKED, cost)), name="culprit")]], [1, 1]),
    "pace": lambda cost: workload([[work(1, "culprit")]], pace=[cost]),
    "bytes": lambda cost: workload([[send(LINKED, cost, name="culprit")]], [1, 1]),
    "latency": lambda cost: workload([[send(LINKED, 1, cost, name="culprit")]], [1, 1]),
    "drag": lambda cost: workload([[send(LINKED, 1, name="culprit", drag=cost)]], [1, 1]),
    "capacity": lambda cost: workload([[send(LINKED, 1, name="culprit")]], [1, 1 / cost]),
}


@pytest.mark.parametrize("cost", [math.nan, math.inf, -1.0])
@pytest.mark.parametrize("kind", COSTS)
def test_a_senseless_cost_names_its_op(kind, cost):
    with pytest.raises(SimulationError, match="'culprit'"):
        simulate(COSTS[kind](cost))
