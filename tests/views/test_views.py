import csv
from dataclasses import replace

import pytest

from simdist import predict
from simdist.errors import Problem
from simdist.studies.scaling import Curve, Point, Skipped, to_rows
from simdist.views.curves import comparison_view, curve_notes, curve_view
from simdist.views.figures.curves import curves_figure, plot_page
from simdist.views.prediction import prediction_view
from simdist.views.terminal import as_csv, show

GIB = 2**30
MARKUP = "[/bold]<script>alert(1)</script>:smile:"


@pytest.fixture(scope="module")
def point():
    """Makes points with round numbers: 100 samples/s on each GPU, and 12 GiB of 16 in use."""
    real = predict({"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}})
    breakdown = dict.fromkeys(real.breakdown_s, 0.0) | {"compute": 0.375, "gradient_sync": 0.125}
    timing = {"step_s": 0.5, "breakdown_s": breakdown, "bottleneck": "gradient_sync"}
    timing |= {"step_s_low": 0.4, "step_s_high": 1.0}
    memory = {"memory_by_part": {"weights": 10 * GIB}, "memory_bytes": 10 * GIB, "fits": True}
    memory |= {"memory_needed_bytes": 12 * GIB, "memory_capacity_bytes": 16 * GIB, "memory_peak": "the loss"}
    round_numbers = replace(real, name="job", warnings=(), assumed={}, **timing, **memory)

    def point(gpus, **changes):
        return Point(replace(round_numbers, gpus=gpus, samples_per_s=100.0 * gpus, **changes), gpus, 1.0)

    return point


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def shown(paragraphs, width=80):
        monkeypatch.setenv("COLUMNS", str(width))
        show(*paragraphs)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return shown


def test_a_prediction_shows_time_memory_and_small_print(point, shown):
    changes = {"memory_capacity_bytes": 9 * GIB, "fits": False, "warnings": ("Rough.", "Rough.")}
    lines = shown(prediction_view(point(8, assumed={"sync.bucket": "25 MiB"}, **changes).prediction))
    assert {
        "step 500 ms (80% of real runs: 400 ms to 1 s), if it did fit",
        "assumed sync.bucket: 25 MiB",
    } <= set(lines)
    assert any(line.startswith("throughput 800 samples/s") for line in lines)
    assert any(line.startswith("gradient sync 125 ms 25%") for line in lines)
    assert any("allocator, runtime 2 GiB 17%" in line for line in lines)
    assert lines[1].startswith("Out of memory: needs 12 GiB of 9 GiB")
    assert lines.count("warning Rough.") == 1


@pytest.mark.parametrize("width", [30, 80])
def test_a_curve_keeps_its_numbers_whole_at_any_width(point, shown, width):
    curve = Curve(
        {}, (point(1, fits=False, memory_capacity_bytes=GIB), Skipped(3, (Problem("", "odd"),)), point(1024))
    )
    lines = shown(curve_view(curve), width)
    assert "1 500 ms 100 50–125 1× 100% *12 GiB 25%" in lines
    assert "1,024 500 ms 102,400 51.2k–128k 1,024× 100% 12 GiB 25%" in lines
    assert {"3 skipped", "skipped (on 3 GPUs) odd", "* out of GPU memory"} <= set(lines)


def test_a_remark_is_made_once_with_the_runs_that_it_is_about(point):
    def curve(strategy, link):
        large = ("Always.", "Large pipelines.") if strategy == "pipeline" else ("Always.",)
        sizes = point(1, warnings=("Always.",)), point(8, warnings=large)
        return Curve({"strategy": strategy, "link": link}, sizes)

    curves = [curve(strategy, link) for strategy in ("ring", "pipeline") for link in ("slow", "fast")]
    assert curve_notes(curves) == [
        ("warning", "Always."),
        ("warning", "(pipeline, on 8 GPUs) Large pipelines."),
    ]


def test_a_user_s_text_stays_text(point, shown):
    curves = [Curve({MARKUP: MARKUP, "b": MARKUP}, (point(1, warnings=(MARKUP,)), point(2)))] * 2
    output = "\n".join(shown(comparison_view(curves, f"{MARKUP}\x1b[2J"), width=200))
    assert output.startswith(f"{MARKUP} [2J: samples/s")
    assert "<script>alert" not in plot_page(curves, MARKUP)
    plot = curves_figure(curves)
    assert plot.data[1].name == plot.layout.annotations[0].text
    assert plot.data[0].name == "[/bold]&lt;script&gt;alert(1)&lt;/script&gt;:smile:"


def test_a_spreadsheet_finds_no_formula(point):
    rows = to_rows([Curve({"@q": " =1+1"}, (Skipped(1, (Problem("", "-x"),)), point(2)))])
    skipped, worked = csv.DictReader(as_csv(rows).splitlines())
    assert (skipped["compare.@q"], skipped["skipped"], skipped["step_s"]) == ("'=1+1", "'-x", "")
    assert (worked["samples_per_s"], worked["fits"]) == ("200.0", "true")


def test_a_plot_draws_the_curve_against_ideal_scaling(point):
    slow = Point(replace(point(8).prediction, samples_per_s=500, fits=False), 2.5, 0.625)
    band, predicted, ideal = curves_figure([Curve({}, (point(2), slow))]).data
    assert (predicted.x, predicted.y, ideal.y) == ((2, 8), (200, 500), (200, 800))
    assert (band.x, band.y) == ((2, 8, 8, 2), (100, 250, 625, 250))
    assert predicted.marker.symbol == ("circle", "circle-open")


def test_a_page_loads_nothing_and_is_the_same_every_time(point):
    curves = [Curve({}, (point(1), point(2)))]
    page = plot_page(curves, "job")
    assert "<script src" not in page
    assert page == plot_page(curves, "job")
