"""`simdist.explore`: a scaling curve or a job's memory in Jupyter, under a slider for each question."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from html import escape
from typing import TYPE_CHECKING, NamedTuple

import plotly.graph_objects as go
from rich.console import Group, RenderableType

from simdist.errors import ScenarioError, SimulationError, require
from simdist.job.resolve import resolve
from simdist.prediction.arguments import checked_sizes, opened
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.scenario.loading import Source, to_mapping
from simdist.scenario.schema import Scenario
from simdist.studies.explain.case import Case
from simdist.studies.explain.explanation import explain_case
from simdist.studies.grid import Grid, Variant, questions_of
from simdist.studies.scaling import Curve, predict_curves
from simdist.views.curves import curve_notes, curve_view
from simdist.views.explanation import fixes_view
from simdist.views.figures.curves import curves_figure
from simdist.views.figures.memory import memory_timeline_figure
from simdist.views.prediction import brief_notes, fit_lines, prediction_notes
from simdist.views.quantities import step_with_interval
from simdist.views.results import html_of
from simdist.views.terminal import Paragraphs, labelled, text

if TYPE_CHECKING:
    import ipywidgets

_SIZE = {"width": 860, "height": 420, "margin_t": 40}  # a widget's figure does not stretch to its cell
_AS_WRITTEN = "as written"
_QUESTION_WIDTH, _ANSWERS_WIDTH = 90, 760
# Makes buttons look like the labels of a slider's ticks.
_STYLE = """<style>
.simdist-question { display: block; padding-top: 6px; line-height: 1.25 }
.simdist-slider .slider-container { margin: 0 }
.simdist-answers > div { display: flex; flex: 1; align-items: start }
.simdist-answers button.widget-toggle-button.jupyter-button {
    flex: 1; width: 0; height: auto; margin: 0; padding: 0 3px; line-height: 1.25; white-space: normal;
    overflow-wrap: anywhere; background: none; box-shadow: none; outline: none; cursor: pointer }
.simdist-answers button::before { content: ""; display: block; width: 0; height: 5px; margin: 0 auto 2px;
    border-left: 1px solid }
.simdist-answers button.widget-toggle-button.jupyter-button.mod-active {
    font-weight: 700; color: var(--jp-brand-color1, #1976d2) }
</style>"""


class _Shown(NamedTuple):
    figure: go.Figure | None
    paragraphs: Paragraphs  # without a figure, the reasons
    in_full: Callable[[], Paragraphs] | None = None  # takes their place, and is too slow to wait for


def explore(scenario: Source, gpus: Iterable[int] | None = None) -> "ipywidgets.VBox":
    """A widget with a slider for each question of the `compare` block, over the curve that they pick.

    Without `gpus` it shows the job's memory over a step, and if that does not fit, what would make it.
    The sliders start from the job as written.
    """
    require("notebooks")
    with opened(scenario) as written:
        own = {question: _own_answer(written, question) for question in questions_of(written)}
        compare = {
            question: answers if own[question] in answers else {_AS_WRITTEN: {}, **answers}
            for question, answers in written.compare.items()
        }
        job, fit = written.model_copy(update={"compare": compare}), fit_baselines(written)
        show = partial(_memory, job, fit) if gpus is None else partial(_curve, job, fit, checked_sizes(gpus))
        return _Explorer(compare, own, show).widget


def _own_answer(scenario: Scenario, question: str) -> str:
    """The answer that leaves the job as it is, if there is one."""
    answers = scenario.compare[question]
    try:
        own = to_mapping(resolve(scenario).scenario)
    except ScenarioError:  # it may work at another size, or under another answer
        return next((answer for answer, changes in answers.items() if not changes), _AS_WRITTEN)
    for answer in answers:
        with suppress(ScenarioError):
            if to_mapping(resolve(Variant({question: answer}).scenario(scenario)).scenario) == own:
                return answer
    return _AS_WRITTEN


def _curve(scenario: Scenario, fit: BaselineFit, sizes: list[int], variant: Variant) -> _Shown:
    curve = Curve({}, predict_curves(Grid(scenario, [variant], sizes), fit)[0].sizes)
    if not curve.points:
        return _Shown(None, [labelled(curve_notes([curve]))])
    return _Shown(curves_figure([curve]), curve_view(curve))


def _memory(scenario: Scenario, fit: BaselineFit, variant: Variant) -> _Shown:
    case = Case(variant.scenario(scenario), fit)
    own = case.prediction
    speed = text(f"A step takes {step_with_interval(own)}.")
    notes = brief_notes(prediction_notes(own))
    figure, verdict = memory_timeline_figure(own), Group(*fit_lines(own))
    if not own.is_too_large:
        return _Shown(figure, [verdict, speed, notes])
    # A new case, since each keeps all the variants that were tried.
    in_full = cache(lambda: [verdict, _ways_to_fit(replace(case)), notes])
    return _Shown(figure, [verdict, text("Looking for what would make it fit...", "dim")], in_full)


def _ways_to_fit(case: Case) -> RenderableType:
    explanation = explain_case(case)
    if not explanation.fixes:
        return text("Nothing that simdist tried makes it fit.", "bold")
    return Group(text("What would make it fit", "bold"), *filter(None, fixes_view(explanation)))


class _Explorer:
    def __init__(
        self,
        questions: Mapping[str, Iterable[str]],
        first: Mapping[str, str],
        show: Callable[[Variant], _Shown],
    ) -> None:
        import ipywidgets

        self._shown = cache(lambda answers: show(Variant(dict(zip(questions, answers, strict=True)))))
        self._sliders = [_slider(questions[question], first[question]) for question in questions]
        self._figure, self._words = go.FigureWidget(), ipywidgets.HTML()
        self._frame = ipywidgets.VBox([self._figure])  # to hide it by, since its own `layout` is plotly's
        style = ipywidgets.HTML(_STYLE, layout={"display": "none"})
        rows = map(_labelled, questions, self._sliders)
        self.widget = ipywidgets.VBox([style, *rows, self._frame, self._words])
        for slider in self._sliders:
            slider.observe(self._redraw, "value")
        self._redraw()

    def _redraw(self, _change: object = None) -> None:
        # Jupyter only logs an error that is raised here, so the last figure must not pass for the new one.
        self._say(text("Simulating...", "dim"))
        try:
            self._draw(self._shown(tuple(slider.value for slider in self._sliders)))
        except (ScenarioError, SimulationError) as error:
            self._refuse(*map(text, str(error).splitlines()))
        except BaseException:
            self._refuse(text("The simulation was stopped or failed; Jupyter's log has the error."))
            raise

    def _draw(self, shown: _Shown) -> None:
        if shown.figure is None:
            self._refuse(*shown.paragraphs)
            return
        self._frame.layout.display = None
        _copy_into(self._figure, shown.figure.update_layout(**_SIZE))
        self._say(*shown.paragraphs)
        if shown.in_full:
            self._say(*shown.in_full())

    def _refuse(self, *reasons: RenderableType | None) -> None:
        self._frame.layout.display, self._figure.data = "none", ()
        _store_state(self._figure)
        self._say(text("There is no figure for this setting.", "bold red"), *reasons)

    def _say(self, *paragraphs: RenderableType | None) -> None:
        self._words.value = html_of(*paragraphs)


def _copy_into(widget: go.FigureWidget, figure: go.Figure) -> None:
    """In one update if they have as many traces, since the browser plots everything again after each."""
    if len(widget.data) != len(figure.data):
        widget.data = ()
        widget.add_traces(figure.data)
    with widget.batch_update():
        for part, wanted in zip([widget.layout, *widget.data], [figure.layout, *figure.data], strict=True):
            old, new = part.to_plotly_json(), wanted.to_plotly_json()
            for key in (old.keys() | new.keys()) - {"uid"}:
                if old.get(key) != new.get(key):
                    part[key] = new.get(key)
    _store_state(widget)


def _store_state(widget: go.FigureWidget) -> None:
    """Plotly sends a change only as a message, and leaves stale the state that a reloaded page draws from."""
    whole = widget.to_plotly_json()
    with widget.hold_sync():
        widget._widget_data, widget._widget_layout = whole["data"], whole["layout"]


def _slider(answers: Iterable[str], first: str) -> "ipywidgets.SelectionSlider":
    import ipywidgets

    return ipywidgets.SelectionSlider(
        options=list(answers), value=first, readout=False, continuous_update=False
    )


def _labelled(question: str, slider: "ipywidgets.SelectionSlider") -> "ipywidgets.HBox":
    """The slider with its question beside it, and under each stop its answer, which can be clicked."""
    import ipywidgets

    answers = ipywidgets.ToggleButtons(options=slider.options, layout={"margin": "-6px 0 8px"})
    ipywidgets.link((slider, "index"), (answers, "index"))
    inset = _ANSWERS_WIDTH / len(slider.options) / 2  # to the middle of an outer answer
    slider.layout = {"width": "auto", "margin": f"0 {inset:.0f}px", "overflow": "visible"}
    scale = ipywidgets.VBox(
        [slider.add_class("simdist-slider"), answers.add_class("simdist-answers")],
        layout={"width": f"{_ANSWERS_WIDTH}px", "flex": "none", "overflow": "visible"},
    )
    name = ipywidgets.HTML(
        f'<b class="simdist-question">{escape(question)}</b>', layout={"flex": f"0 0 {_QUESTION_WIDTH}px"}
    )
    return ipywidgets.HBox([name, scale])
