"""`simdist.explore`: a scaling curve in Jupyter, under a slider for each question of a comparison."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import plotly.graph_objects as go
from rich.console import RenderableType

from simdist.errors import ScenarioError, SimulationError, require
from simdist.prediction.arguments import checked_sizes, opened
from simdist.prediction.baselines.fit import fit_baselines
from simdist.scenario.loading import Source
from simdist.scenario.schema import Scenario
from simdist.studies.grid import Grid, Variant, questions_of
from simdist.studies.scaling import Curve, predict_curves
from simdist.views.curves import curve_notes, curve_view
from simdist.views.figures.curves import curves_figure
from simdist.views.results import html_of
from simdist.views.terminal import labelled, text

if TYPE_CHECKING:
    import ipywidgets

_SIZE = {"width": 860, "height": 420, "margin_t": 40}  # a widget's figure does not stretch to its cell


def explore(scenario: Source, gpus: Iterable[int]) -> "ipywidgets.VBox":
    """A widget with a slider for each question of the `compare` block, over the curve that they pick."""
    require("notebooks")
    with opened(scenario) as written:
        return _Explorer(written, checked_sizes(gpus)).widget


class _Explorer:
    def __init__(self, scenario: Scenario, sizes: list[int]) -> None:
        import ipywidgets

        self._scenario, self._sizes, self._fit = scenario, sizes, fit_baselines(scenario)
        self._curve = cache(self._simulate)
        self._sliders = [_slider(question, answers) for question, answers in questions_of(scenario).items()]
        self._figure, self._words = go.FigureWidget(), ipywidgets.HTML()
        self._frame = ipywidgets.VBox([self._figure])  # to hide it by, since its own `layout` is plotly's
        self.widget = ipywidgets.VBox([*map(_with_answer, self._sliders), self._frame, self._words])
        for slider in self._sliders:
            slider.observe(self._redraw, "value")
        self._redraw()

    def _simulate(self, answers: tuple[str, ...]) -> Curve:
        choices = dict(zip(self._scenario.compare, answers, strict=True))
        return predict_curves(Grid(self._scenario, [Variant(choices)], self._sizes), self._fit)[0]

    def _redraw(self, _change: object = None) -> None:
        # Jupyter only logs an error that is raised here, so the last curve must not pass for the new one.
        self._say(text("Simulating...", "dim"))
        try:
            curve = self._curve(tuple(slider.value for slider in self._sliders))
            self._draw(Curve({}, curve.sizes))
        except (ScenarioError, SimulationError) as error:
            self._refuse(*map(text, str(error).splitlines()))
        except BaseException:
            self._refuse(text("The simulation was stopped or failed; Jupyter's log has the error."))
            raise

    def _draw(self, curve: Curve) -> None:
        if not curve.points:
            self._refuse(labelled(curve_notes([curve])))
            return
        drawn = curves_figure([curve]).update_layout(**_SIZE)
        self._frame.layout.display, self._figure.data = None, ()
        self._figure.add_traces(drawn.data)
        self._figure.update_layout(drawn.layout, overwrite=True)
        _title, table, runs, verdict, small_print = curve_view(curve)
        self._say(verdict, table, runs, small_print)

    def _refuse(self, *reasons: RenderableType) -> None:
        self._frame.layout.display, self._figure.data = "none", ()
        self._say(text("There is no curve for this setting.", "bold red"), *reasons)

    def _say(self, *paragraphs: RenderableType | None) -> None:
        self._words.value = html_of(*paragraphs)


def _slider(question: str, answers: Iterable[str]) -> "ipywidgets.SelectionSlider":
    import ipywidgets

    return ipywidgets.SelectionSlider(
        description=question,
        options=list(answers),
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
