"""`simdist.explore`: a scaling curve in Jupyter, under a slider for each question of a comparison."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import plotly.graph_objects as go
from rich.console import RenderableType

from simdist.analysis.baselines import fit_baselines
from simdist.analysis.scaling import Curve, answered_curve, checked_sizes, questions_of
from simdist.engine.errors import SimulationError
from simdist.job.resolve import NAME_CHECKS
from simdist.scenario.errors import ScenarioError
from simdist.scenario.extras import require
from simdist.scenario.loading import Source, load, located
from simdist.scenario.schema import Scenario
from simdist.views.curves import curve_view
from simdist.views.markup import html_of
from simdist.views.notes import notes
from simdist.views.plot import figure
from simdist.views.terminal import labelled, text

if TYPE_CHECKING:
    import ipywidgets

_HEIGHT = 400


def explore(scenario: Source, gpus: Iterable[int]) -> "ipywidgets.VBox":
    """A widget with a slider for each question of the `compare` block, over the curve that they pick."""
    require("notebooks")
    with located(scenario):
        return _Explorer(load(scenario, checks=NAME_CHECKS), checked_sizes(gpus)).widget


class _Explorer:
    def __init__(self, scenario: Scenario, sizes: list[int]) -> None:
        import ipywidgets

        self._scenario, self._sizes, self._fit = scenario, sizes, fit_baselines(scenario)
        self._curve = cache(self._simulate)
        self._sliders = [
            ipywidgets.SelectionSlider(
                description=question,
                options=list(answers),
                continuous_update=False,
                layout={"width": "40em"},
            )
            for question, answers in questions_of(scenario).items()
        ]
        self._figure, self._words = go.FigureWidget(), ipywidgets.HTML()
        self._frame = ipywidgets.VBox(
            [self._figure]
        )  # a figure's own `layout` is plotly's, and cannot hide it
        self.widget = ipywidgets.VBox([*self._sliders, self._frame, self._words])
        for slider in self._sliders:
            slider.observe(self._redraw, "value")
        self._redraw()

    def _simulate(self, answers: tuple[str, ...]) -> Curve:
        choices = dict(zip(self._scenario.compare, answers, strict=True))
        return answered_curve(self._scenario, choices, self._sizes, self._fit)

    def _redraw(self, _change: object = None) -> None:
        # Jupyter shows no error that is raised here, so the last answer must not stay up meanwhile.
        self._say(text("Simulating...", "dim"))
        try:
            curve = self._curve(tuple(slider.value for slider in self._sliders))
        except (ScenarioError, SimulationError) as error:
            self._refuse(*map(text, str(error).splitlines()))
            return
        if not curve.points:
            self._refuse(labelled(notes([curve])))
            return
        self._draw(figure([Curve({}, curve.sizes)]))
        _title, table, runs, verdict, small_print = curve_view(curve)
        self._say(verdict, table, runs, small_print)

    def _refuse(self, *reasons: RenderableType) -> None:
        self._frame.layout.display, self._figure.data = "none", ()
        self._say(text("This cannot work.", "bold red"), *reasons)

    def _draw(self, drawn: go.Figure) -> None:
        self._frame.layout.display, self._figure.data = None, ()
        self._figure.add_traces(drawn.data)
        self._figure.update_layout(drawn.update_layout(height=_HEIGHT, margin_t=40).layout, overwrite=True)

    def _say(self, *paragraphs: RenderableType | None) -> None:
        self._words.value = html_of(*paragraphs)
