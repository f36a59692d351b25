"""`simdist.explore`."""

import sys

import pytest

import simdist
from simdist.views import sliders

ipywidgets = pytest.importorskip("ipywidgets")
pytest.importorskip("anywidget")

from tests.support.controls import parts_of  # noqa: E402

JOB = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
ANSWERS = {
    "plain": {},
    "<b>slow</b>": {"cluster.network": {"kind": "ethernet", "bandwidth": "1 Gb/s"}},
    "at no size": {"parallel.pipeline": 3},
    "refused": {"model": {"profile": "no-such-profile.csv"}},
}


class Explored:
    def __init__(self, job=JOB | {"compare": {"try": ANSWERS}}, gpus=(1, 2)):
        widget = simdist.explore(job, gpus)
        *_, self.frame, self.words = widget.children
        (self.figure,) = self.frame.children
        self.sliders = parts_of(widget, ipywidgets.SelectionSlider)
        self.slider, self.labels = self.sliders[0], parts_of(widget, ipywidgets.ToggleButtons)[0]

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


def test_every_answer_has_a_label_that_follows_the_slider_and_moves_it():
    explored = Explored()
    assert explored.labels.options == tuple(ANSWERS)
    explored.slider.value = "<b>slow</b>"
    assert explored.labels.value == "<b>slow</b>"
    explored.labels.value = "refused"
    assert explored.slider.value == "refused" and not explored.has_figure


@pytest.mark.parametrize("job", [JOB, JOB | {"parallel.pipeline": 2}], ids=["works", "needs more GPUs"])
def test_a_curves_sliders_start_from_the_job(job):
    slow = {"slow": ANSWERS["<b>slow</b>"]}
    explored = Explored(job | {"compare": {"link": slow | {"own": {}}, "other link": slow}}, [2, 4])
    assert explored.slider.value == "own" and explored.sliders[1].value != "slow"
    assert list(explored.figure.data[1].y) == list(simdist.scaling_curve(job, [2, 4])["samples_per_s"])


def test_the_state_that_a_reloaded_page_gets_is_the_figure_as_it_is_now():
    explored = Explored()
    for answer in ("plain", "<b>slow</b>", "refused", "plain"):
        explored.slider.value = answer
        state = explored.figure.get_state()
        assert [trace["y"] for trace in state["_widget_data"]] == [
            list(one.y) for one in explored.figure.data
        ]
        assert state["_widget_layout"]["xaxis"]["type"] == "log"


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
    explored = Explored(job | {"compare": compare}, None)
    (batch, precision), figure, words = explored.sliders, explored.figure, explored.words
    assert (batch.value, precision.value, len(precision.options)) == ("64", "as written", 2)
    assert figure.layout.annotations[0].y * 2**30 == pytest.approx(simdist.predict(job).memory_bytes)
    why = simdist.explain(job | batches["4096"])
    assert why.fixes[0].action not in words.value

    batch.value = "4096"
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
    explored = Explored(JOB | {"compare": {"method": methods}}, None)
    for method in [*list(methods)[1:], "whole"]:
        explored.slider.value = method
        drawn = explored.figure.to_dict()
        fresh = simdist.plot(simdist.predict(JOB | methods[method]), "memory-timeline").to_dict()
        assert [trace | {"uid": None} for trace in drawn["data"]] == [
            trace | {"uid": None} for trace in fresh["data"]
        ]
        for key in ("xaxis", "yaxis", "shapes", "annotations"):
            assert drawn["layout"][key] == fresh["layout"][key]


def test_the_figure_does_not_wait_for_the_ways_to_fit(monkeypatch):
    compare = {"batch": {"huge": {"training.micro_batch": 4096}}}
    explored, peaks_gib = Explored(JOB | {"compare": compare}, None), []

    def advise(_case):
        peaks_gib.append(explored.figure.layout.annotations[0].y)
        return sliders.text("advice")

    monkeypatch.setattr(sliders, "_ways_to_fit", advise)
    explored.slider.value = "huge"
    assert peaks_gib == [pytest.approx(simdist.predict(JOB | compare["batch"]["huge"]).memory_bytes / 2**30)]
    assert "advice" in explored.words.value
