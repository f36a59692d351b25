import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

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
def server():
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Empty) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_each_of_those_checks_can_fail(server, tmp_path):
    faults = f"""
        <div class="plot" id="undrawn"></div>
        <div class="plot" id="empty"></div><script>draw("empty", {{data: [], layout: {{}}}}, false)</script>
        <script>console.error("logged"); fetch("{server}/fetched", {{mode: "no-cors"}}); missing()</script>
        <img src="{server}/image">"""
    seen = visit(page("", "", go.Figure(go.Bar(y=[1, 2])), "drawn", faults), tmp_path)
    assert seen.marks == {"drawn": 2, "undrawn": 0, "empty": 0}
    assert [any(words in line for line in seen.console) for words in ("logged", "missing is not")] == [
        True
    ] * 2
    assert sorted(seen.requests) == [f"{server}/fetched", f"{server}/image"]
