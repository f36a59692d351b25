"""A period is found only where the whole state recurs."""

import pytest

from simdist.engine.ops import MAIN
from simdist.engine.recurrence import find_period, repeated
from simdist.engine.simulation import simulate
from tests.support.workloads import blocks, channel, send, work, workload

LINK = channel([0], {0: 1.0})


def sending(turns, size_bytes):
    """Each turn works for a second, and sends behind the next."""
    one = work(1.0).block
    main = [work(1.0, signal=turn, turn=turn) for turn in range(turns)]
    for op in main:
        op.block = one
    sends = [send(LINK, size_bytes, after=[turn], signal=("sent", turn)) for turn in range(turns)]
    return simulate(workload([{MAIN: [*main, work(0.5, after=[sends[-1].signal])], "out": sends}], [1.0]))


def launching(turns, launch_s, first_s, last_launch_s):
    """A long first op lets the host get ahead."""
    main = [blocks((1.0,), launch_s=launch_s, turn=turn) for turn in range(turns)]
    for op in main:
        op.block = main[0].block
    return simulate(workload([[work(first_s), *main, blocks((0.1,), launch_s=last_launch_s)]]))


def test_a_period_stands_for_the_turns_that_were_not_run():
    short = sending(8, 0.75)
    period = find_period(short, 8)
    assert (period.turns, period.seconds) == (1, pytest.approx(1.0))
    long = repeated(short, period, 92)
    assert long.end == pytest.approx(100 + 0.75 + 0.5)
    assert long.link_busy_s == {0: pytest.approx(75)}


def test_a_queue_that_grows_is_no_period_even_if_its_times_repeat():
    assert find_period(sending(12, 2.0), 12) is None


@pytest.mark.parametrize(
    ("launch_s", "first_s", "last_launch_s", "recurs"),
    [
        (0.5, 0.0, 0.0, True),
        (1.5, 0.0, 0.0, True),
        (1.1, 5.0, 0.0, False),  # the host's lead would run out
        (0.5, 0.0, 20.0, False),  # a longer lead would shorten the last op
    ],
)
def test_the_hosts_lead_is_part_of_the_state(launch_s, first_s, last_launch_s, recurs):
    assert bool(find_period(launching(8, launch_s, first_s, last_launch_s), 8)) == recurs
