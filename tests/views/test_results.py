"""The library's results in `print`, in Jupyter and in `simdist.plot`."""

import re
import subprocess
import sys
from functools import cache
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import simdist
from simdist import ScenarioError
from tests.support.link_files import SAMPLES

NAME = "<script>$1</script> [bold]$2"
JOB = {
    "name": NAME,
    "model": "alexnet",
    "cluster": {"gpu": "t4", "gpus_per_node": 1, "nodes": 2},
    "training.global_batch": 8,
}
PLAN = {"run.samples": 8000, "price.gpu_hour": 1, "plan": {"gpus": [1, 2], "layout": "written"}}
TOO_LARGE = {"model": "llama3-70b", "cluster": {"gpu": "t4", "gpus_per_node": 1}, "training.global_batch": 1}
CALLS = ["predict", "explain", "search", "plan"]


@cache
def result(call):
    return getattr(simdist, call)(JOB | PLAN if call == "plan" else JOB)


@cache
def swept():
    return simdist.sweep(JOB, {"sync.overlap": [True, False], "training.micro_batch": [4, 3, 2]}, workers=1)


def letters(words):
    return sorted(re.sub(r"[\s─]", "", words))  # sorted, since a terminal wraps cells side by side


@pytest.mark.parametrize("call", CALLS)
def test_jupyter_shows_what_print_does_as_tables_and_a_name_stays_text(call):
    printed, html = str(result(call)), result(call)._repr_html_()
    assert printed.startswith(NAME) and "\x1b" not in printed
    assert "<table" in html and "<script" not in html and "mathjax_ignore" in html
    assert letters(unescape(re.sub(r"<[^>]+>", "", html))) == letters(printed)


@pytest.mark.parametrize("call", CALLS)
def test_a_repr_is_one_short_line(call):
    assert re.fullmatch(r"<(Prediction|Explanation|Search|Plan): .{20,200}>", repr(result(call)))


def test_an_import_and_a_validation_print_as_their_commands_do(tmp_path):
    imported = simdist.import_files(SAMPLES / "iperf3.txt")
    assert repr(imported) == "<Imported: iperf3.txt>" and "found" in str(imported)
    (table := tmp_path / "runs.csv").write_text("model.name,cluster.gpu,measured.step_s\nalexnet,t4,0.6\n")
    validation = simdist.validate(table, workers=1)
    assert repr(validation) == "<Validation: 1 prediction>" and "typical error" in validation._repr_html_()


def test_printing_a_prediction_does_not_load_pandas():
    script = "import sys, simdist; str(simdist.predict('resnet50')); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_a_layout_saves_a_scenario_that_gives_its_prediction_and_replaces_none(tmp_path):
    winner = result("search").winner
    path = winner.save(tmp_path / "best.yaml")
    assert simdist.predict(path).step_s == winner.prediction.step_s
    path.write_text("mine")
    with pytest.raises(ScenarioError, match=r"best\.yaml"):
        winner.save(path)
    assert path.read_text() == "mine"


def test_a_search_that_found_nothing_says_why():
    found = simdist.search(TOO_LARGE)
    assert "fits in memory" in str(found) and "fits in memory" in found._repr_html_()
    with pytest.raises(ScenarioError, match="fits in memory"):
        simdist.plot(found)


@pytest.mark.parametrize(
    ("call", "kind", "axis"),
    [
        ("predict", None, "share of the step"),
        ("predict", "memory", "GiB"),
        ("explain", None, "time"),
        ("explain", "breakdown", "share of the step"),
        ("explain", "memory", "GiB"),
        ("search", None, "share of the step"),
        ("search", "memory", "GiB"),
        *((call, "memory-timeline", "program order") for call in ("predict", "explain", "search")),
        ("plan", None, "hours"),
    ],
)
def test_each_result_has_its_figures(call, kind, axis):
    figure = simdist.plot(result(call), kind)
    assert figure.data and axis in figure.layout.xaxis.title.text


def test_a_curve_is_plotted_from_its_rows_even_if_filtered():
    job = JOB | {"compare": {"sync": {"ring": {}, "<b>ps": {"sync.kind": "ps"}}}}
    curves = simdist.scaling_curve(job, [1, 2, 3, 4], compare=True)  # the batch does not divide among 3
    assert [trace.name for trace in simdist.plot(curves).data[2:]] == ["ring", "&lt;b&gt;ps", "ideal scaling"]
    ring = curves[curves["compare.sync"] == "ring"]
    band, line, _ideal = simdist.plot(ring).data
    assert (line.x, list(line.y)) == ((1, 2, 4), list(ring["samples_per_s"].dropna()))
    assert (band.y[1], band.y[-2]) == pytest.approx(simdist.predict(JOB).samples_per_s_interval)


def test_a_sweep_is_plotted_along_its_last_key():
    figure = simdist.plot(swept())
    lines = [trace for trace in figure.data if not trace.fill]
    assert [line.name for line in lines] == ["sync.overlap = true", "sync.overlap = false"]
    assert (lines[1].x, list(lines[1].y)) == (("4", "2"), list(swept()["samples_per_s"][[3, 5]]))
    assert figure.layout.xaxis.title.text == "training.micro_batch"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: ["resnet50"], "not a str"),
        (lambda: [result("predict"), "timeline"], "choose from breakdown, memory"),
        (lambda: [result("plan").to_frame()], "lacks samples_per_s"),
        (lambda: [swept()[:0]], "no rows"),
        (lambda: [swept()[1:2]], "no point works"),
        (lambda: [pd.concat([swept(), swept()])], "several rows are of one point"),
    ],
)
def test_what_cannot_be_plotted_is_refused(arguments, cause):
    with pytest.raises(ScenarioError, match=cause):
        simdist.plot(*arguments())


def test_every_public_name_loads_and_a_prediction_needs_no_slow_library():
    assert all(hasattr(simdist, name) for name in simdist.__all__)
    script = "import simdist, sys; simdist.predict('alexnet-starved'); "
    script += "print({'pandas', 'plotly', 'rich', 'simdist_calibration'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
