"""`simdist.explore`: a scaling curve or a job's memory in Jupyter, under a slider for each question."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import plotly.graph_objects as go
from rich.console import Group, RenderableType

from simdist.errors import ScenarioError, SimulationError, require
from simdist.formatting import format_duration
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
from simdist.views.results import html_of
from simdist.views.terminal import Paragraphs, labelled, text

if TYPE_CHECKING:
    import ipywidgets

_SIZE = {"width": 860, "height": 420, "margin_t": 40}  # a widget's figure does not stretch to its cell
_AS_WRITTEN = "as written"


class _Shown(NamedTuple):
    figure: go.Figure | None
    paragraphs: Paragraphs  # without a figure, the reasons
    in_full: Callable[[], Paragraphs] | None = None  # takes their place, and is too slow to wait for


def explore(scenario: Source, gpus: Iterable[int] | None = None) -> "ipywidgets.VBox":
    """A widget with a slider for each question of the `compare` block, over the curve that they pick.

    Without `gpus` it shows the job's memory over a step, and if that does not fit, what would make it.
    Those sliders start from the job as written.
    """
    require("notebooks")
    with opened(scenario) as written:
        questions, fit = questions_of(written), fit_baselines(written)
        if gpus is not None:
            first = {question: next(iter(answers)) for question, answers in questions.items()}
            return _Explorer(questions, first, partial(_curve, written, fit, checked_sizes(gpus))).widget
        own = {question: _own_answer(written, question) for question in questions}
        compare = {
            question: answers if own[question] in answers else {_AS_WRITTEN: {}, **answers}
            for question, answers in written.compare.items()
        }
        return _Explorer(
            compare, own, partial(_memory, written.model_copy(update={"compare": compare}), fit)
        ).widget


def _own_answer(scenario: Scenario, question: str) -> str:
    """The answer that leaves the job as it is, if there is one."""
    own = to_mapping(resolve(scenario).scenario)
    for answer in scenario.compare[question]:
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
    step, low, high = map(format_duration, (own.step_s, own.step_s_low, own.step_s_high))
    speed = text(f"A step takes {step} (80% of real runs: {low} to {high}).")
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
        self._sliders = [_slider(question, questions[question], first[question]) for question in questions]
        self._figure, self._words = go.FigureWidget(), ipywidgets.HTML()
        self._frame = ipywidgets.VBox([self._figure])  # to hide it by, since its own `layout` is plotly's
        self.widget = ipywidgets.VBox([*map(_with_answer, self._sliders), self._frame, self._words])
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


def _slider(question: str, answers: Iterable[str], first: str) -> "ipywidgets.SelectionSlider":
    import ipywidgets

    return ipywidgets.SelectionSlider(
        description=question,
        options=list(answers),
        value=first,
        readout=False,
        continuous_update=False,
        layout={"width": "30em"},
    )


def _with_answer(slider: "ipywidgets.SelectionSlider") -> "ipywidgets.HBox":
    """The slider's own readout would change the track's length with each answer's."""
    import ipywidgets

    answer = ipywidgets.Label(layout={"margin": "0 1.2em"})
    ipywidgets.dlink((slider, "value"), (answer, "value"))
    return ipywidgets.HBox([slider, answer])
