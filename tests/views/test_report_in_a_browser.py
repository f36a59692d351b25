import socket

import plotly.graph_objects as go
import pytest

import simdist
from simdist.views.page import page
from tests.support.browser import needs_chromium, visit

pytestmark = needs_chromium

MARKUP = """</script><b>R&D</b> &amp; "it's" <a href="x">{{ 7 * 7 }}</a><!--"""
JOB = {
    "name": MARKUP,
    "model": "alexnet",
    "cluster": {"gpu": "t4", "gpus_per_node": 2},
    "run": {"samples": "100M"},
    "price": {"gpu_hour": 1, "currency": MARKUP},
}
PLAN = {"gpus": [1, 2], "layout": "written", "deadline": "9 days", "machines": {MARKUP: {}}}


@pytest.mark.parametrize("scenario", [JOB, JOB | {"plan": PLAN}], ids=["job", "plan"])
def test_a_report_draws_every_plot_offline_and_keeps_text_as_text(scenario, tmp_path):
    seen = visit(simdist.report(scenario, workers=1).html, tmp_path)
    assert list(seen.marks) == ["scaling", "breakdown", "memory", "timeline", "cost"]
    assert all(seen.marks.values()), seen.marks
    assert seen.console == []
    assert seen.requests == []
    assert MARKUP in seen.text.splitlines()
    assert f"cost of the run, {MARKUP}" in seen.labels["cost"]
    assert (f"{MARKUP}, rented" in seen.labels["cost"]) == ("plan" in scenario)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening


def test_each_of_those_checks_can_fail_and_no_request_is_sent(listener, tmp_path):
    address = "{}:{}".format(*listener.getsockname())
    fetched, image, opened = f"http://{address}/fetched", f"http://{address}/image", f"ws://{address}/socket"
    faults = f"""
        <div class="plot" id="undrawn"></div>
        <div class="plot" id="empty"></div>
        <script>draw("empty", {{data: [], layout: {{}}}}, null, false)</script>
        <script>console.error("logged"); fetch("{fetched}"); new WebSocket("{opened}"); missing()</script>
        <img src="{image}">"""
    seen = visit(page("", "", go.Figure(go.Bar(y=[1, 2])), "drawn", faults), tmp_path)
    assert seen.marks == {"drawn": 2, "undrawn": 0, "empty": 0}
    assert "logged" in seen.console and any("missing" in line for line in seen.console)
    assert sorted(seen.requests) == [fetched, image, opened]
    with pytest.raises(BlockingIOError):
        listener.accept()
