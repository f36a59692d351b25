"""The audit is trusted elsewhere, so it has to catch a forged timeline."""

import pytest

from simdist.engine.ops import MAIN
from simdist.engine.simulation import simulate
from tests.support.audit import audit
from tests.support.workloads import channel, send, work, workload


def finished_run():
    """Two transfers share a link from 1 s to 3 s, between two pieces of work."""
    own = channel([0], {0: 1})
    program = {name: [send(own, 10, after=["made"], signal=name)] for name in "ab"}
    job = workload([program | {MAIN: [work(1, signal="made"), work(1, after=["a", "b"])]}], [10])
    timeline = simulate(job, exact=True)
    audit(job, timeline)
    return job, timeline


@pytest.mark.parametrize(
    ("streams", "field", "value", "complaint"),
    [
        ([MAIN], "start", 0.5, "overlaps"),
        (["a"], "start", 0.5, "too soon"),
        (["a", "b"], "end", 2.9, "over capacity"),
        ([MAIN], "stalled_s", 0.5, "does not sum"),
    ],
)
def test_a_forged_span_is_caught(streams, field, value, complaint):
    job, timeline = finished_run()
    for stream in streams:
        setattr(timeline.actors[0].streams[stream][-1], field, value)
    with pytest.raises(AssertionError, match=complaint):
        audit(job, timeline)


def test_lost_bytes_are_caught():
    job, timeline = finished_run()
    timeline.link_busy_s[0] *= 0.99
    with pytest.raises(AssertionError, match="lost or made"):
        audit(job, timeline)
