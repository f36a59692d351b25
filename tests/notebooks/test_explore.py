"""`simdist.explore`."""

import sys

import pytest

import simdist
from simdist.views import sliders

pytest.importorskip("ipywidgets")
pytest.importorskip("anywidget")

JOB = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
ANSWERS = {
    "plain": {},
    "<b>slow</b>": {"cluster.network": {"kind": "ethernet", "bandwidth": "1 Gb/s"}},
    "at no size": {"parallel.pipeline": 3},
    "refused": {"model": {"profile": "no-such-profile.csv"}},
}


class Explored:
    def __init__(self):
        row, self.frame, self.words = simdist.explore(JOB | {"compare": {"try": ANSWERS}}, [1, 2]).children
        (self.slider, self.answer), (self.figure,) = row.children, self.frame.children

    @property
    def has_figure(self):
        return self.frame.layout.display != "none" and bool(self.figure.data)


def test_a_slider_draws_its_answers_curve():
    explored = Explored()
    explored.slider.value = "<b>slow</b>"
    curve = simdist.scaling_curve(JOB | ANSWERS["<b>slow</b>"], [1, 2])
    _band, line, _ideal = explored.figure.data
    assert list(line.y) == list(curve["samples_per_s"])
    assert curve.attrs["verdict"] in explored.words.value
    assert explored.answer.value == "<b>slow</b>"  # a label shows it as text


@pytest.mark.parametrize(
    ("answer", "reason"), [("at no size", "parallel"), ("refused", "model.profile: cannot be read")]
)
def test_a_setting_that_cannot_work_shows_its_reason_in_place_of_the_plot(answer, reason):
    explored = Explored()
    explored.slider.value = answer
    assert not explored.has_figure
    assert reason in explored.words.value and "samples/s" not in explored.words.value
    explored.slider.value = "plain"
    assert explored.has_figure and "samples/s" in explored.words.value


def test_a_fault_leaves_no_stale_curve(monkeypatch):
    explored = Explored()
    monkeypatch.setattr(sliders, "predict_curves", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        explored.slider.value = "<b>slow</b>"
    assert not explored.has_figure and "failed" in explored.words.value


def test_it_needs_a_comparison_and_the_extra(monkeypatch):
    with pytest.raises(simdist.ScenarioError, match="compare: missing"):
        simdist.explore(JOB, [1, 2])
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(simdist.ScenarioError, match=r"pip install '\.\[notebooks\]'"):
        simdist.explore("vgg16-links", [1, 2])


def test_without_sizes_the_sliders_start_from_the_job_and_draw_its_memory():
    batches = {str(size): {"training.micro_batch": size} for size in (16, 64, 4096)}
    compare = {"batch": batches, "precision": {"16 bits": {"training.precision": "fp16"}}}
    job = JOB | {"training.micro_batch": 64}
    *rows, frame, words = simdist.explore(job | {"compare": compare}).children
    (batch, precision), (figure,) = (row.children[0] for row in rows), frame.children
    assert (batch.value, precision.value, len(precision.options)) == ("64", "as written", 2)
    assert figure.layout.annotations[0].y * 2**30 == pytest.approx(simdist.predict(job).memory_bytes)
    assert "--set" not in words.value

    batch.value = "4096"
    why = simdist.explain(job | batches["4096"])
    assert why.prediction.fits is False and why.fixes[0].action in words.value
    (mark,) = figure.layout.annotations
    assert mark.y * 2**30 == pytest.approx(why.prediction.memory_bytes)


def test_a_moved_slider_leaves_nothing_of_the_figure_before():
    methods = {
        "whole": {},
        "stages": {"cluster.gpus_per_node": 2, "parallel.pipeline": 2},
        "sharded": {"cluster.gpus_per_node": 2, "sync.sharding": "zero3"},
        "plain SGD": {"training.optimizer": "sgd"},
    }
    row, frame, _ = simdist.explore(JOB | {"compare": {"method": methods}}).children
    for method in [*list(methods)[1:], "whole"]:
        row.children[0].value = method
        drawn = frame.children[0].to_dict()
        fresh = simdist.plot(simdist.predict(JOB | methods[method]), "memory-timeline").to_dict()
        assert [trace | {"uid": None} for trace in drawn["data"]] == [
            trace | {"uid": None} for trace in fresh["data"]
        ]
        for key in ("xaxis", "yaxis", "shapes", "annotations"):
            assert drawn["layout"][key] == fresh["layout"][key]


def test_the_figure_does_not_wait_for_the_ways_to_fit(monkeypatch):
    compare = {"batch": {"huge": {"training.micro_batch": 4096}}}
    row, frame, words = simdist.explore(JOB | {"compare": compare}).children
    (figure,), peaks_gib = frame.children, []

    def advise(_case):
        peaks_gib.append(figure.layout.annotations[0].y)
        return sliders.text("advice")

    monkeypatch.setattr(sliders, "_ways_to_fit", advise)
    row.children[0].value = "huge"
    assert peaks_gib == [pytest.approx(simdist.predict(JOB | compare["batch"]["huge"]).memory_bytes / 2**30)]
    assert "advice" in words.value
