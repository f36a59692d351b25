"""The timeline, as tracks, as a Chrome trace and as a figure."""

import json
from itertools import pairwise

import pytest

from simdist import explain, plot
from simdist.views.chrome_trace import chrome_trace

CLUSTER = {"preset": "aws-p3.16xlarge", "nodes": 2}
JOBS = {
    "all-reduce": {"model": "resnet50", "cluster": CLUSTER},
    "FSDP": {"model": "gpt2", "cluster": CLUSTER, "sync.sharding": "zero3"},
    "tensor": {"model": "gpt2", "cluster": CLUSTER, "parallel": {"tensor": 4, "tensor_overlap": True}},
}


@pytest.fixture(scope="module", params=JOBS)
def explanation(request):
    return explain(JOBS[request.param])


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_holistic_trace_analysis_agrees_on_the_overlap(explanation, tmp_path):
    analysis = pytest.importorskip("hta.trace_analysis")
    (tmp_path / "trace.json").write_text(chrome_trace(explanation.timeline))
    theirs = analysis.TraceAnalysis(trace_dir=str(tmp_path)).get_comm_comp_overlap(visualize=False)
    assert 0.05 < explanation.timeline.overlap(0) < 0.98
    assert theirs.comp_comm_overlap_pctg[0] / 100 == pytest.approx(explanation.timeline.overlap(0), abs=0.01)


def test_the_collectives_that_no_kernel_hides_are_the_breakdowns_exposed_traffic(explanation):
    tracks = explanation.timeline
    idle_s = tracks.end_s - sum(e.end_s - e.start_s for e in tracks.events if e.kind in ("kernel", "host"))
    exposed_s = sum(
        part.seconds
        for part in explanation.parts
        if part.cause in ("gradient_sync", "model_traffic") and "kernels" not in part.resource
    )
    assert (tracks.end_s, idle_s) == pytest.approx((explanation.prediction.step_s, exposed_s), rel=1e-6)


def test_a_links_track_holds_its_utilisation(explanation):
    (name, _), levels = next(iter(explanation.timeline.links.items()))
    busy_s = sum(level * (until - since) for (since, level), (until, _) in pairwise(levels))
    busiest = explanation.prediction.busiest_link
    assert (name, busy_s / explanation.prediction.step_s) == (
        busiest.name,
        pytest.approx(busiest.utilisation, rel=0.01),
    )


def test_every_stream_and_link_has_a_track_in_which_nothing_overlaps(explanation):
    events = json.loads(chrome_trace(explanation.timeline))["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"compute", "host"} < set(threads.values())
    assert len({event["name"] for event in events if event["ph"] == "C"}) == len(explanation.timeline.links)
    for thread in threads:
        slices = sorted((e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == thread)
        assert all(start + length <= following + 1e-3 for (start, length), (following, _) in pairwise(slices))


def test_overlapping_steps_and_servers_are_drawn_by_stream():
    sync = {"kind": "ps", "mode": "async", "servers": 2, "colocated": False, "placement": "balanced"}
    explanation = explain(
        {"model": "alexnet", "cluster": {"gpu": "t4", "nodes": 2, "gpus_per_node": 1}, "sync": sync}
    )
    assert 3 <= explanation.timeline.end_s / explanation.prediction.step_s < 4.5
    rows = [title.strip() for title in plot(explanation).layout.yaxis.ticktext]
    assert rows[:5] == [f"rank 0: {s}" for s in ("compute", "from the host", "pull", "push", "to the host")]


def test_the_figure_has_as_much_ink_as_the_traffic_has_time(explanation):
    bars = next(trace for trace in plot(explanation).data if trace.name == "gradient sync")
    ink_ms = sum(length * width / 0.8 for length, width in zip(bars.x, bars.width, strict=True))
    sync_s = sum(e.end_s - e.start_s for e in explanation.timeline.events if e.cause == "gradient_sync")
    assert ink_ms == pytest.approx(sync_s * 1e3, rel=0.02)
