"""The view of each result of the library, as text or as HTML. They are the commands' own views."""

from functools import singledispatch

from rich.console import RenderableType

from simdist.analysis.explaining.explanation import Explanation
from simdist.analysis.importing.imported import Imported
from simdist.analysis.planning.plan import Plan
from simdist.analysis.predict import Prediction
from simdist.analysis.search.results import Search
from simdist.scenario.words import capitalised, count_gpus, format_duration, printable
from simdist.views.explanation import explanation_view
from simdist.views.importing import imported_view
from simdist.views.markup import html_of
from simdist.views.plan import plan_view
from simdist.views.prediction import name_of, prediction_view
from simdist.views.search import search_view
from simdist.views.terminal import plain, text

Paragraphs = list[RenderableType | None]


def as_text(result: object) -> str:
    return plain(*view_of(result))


def as_html(result: object) -> str:
    return html_of(*view_of(result))


@singledispatch
def view_of(result: object) -> Paragraphs:
    # A validation is not registered, or printing any other result would wait for pandas to load.
    from simdist.analysis.validating.validation import Validation
    from simdist.views.validation import validation_view

    if isinstance(result, Validation):
        return validation_view(result)
    raise NotImplementedError(f"{type(result).__name__} has no view")


view_of.register(Prediction, prediction_view)
view_of.register(Explanation, explanation_view)
view_of.register(Imported, imported_view)
view_of.register(Plan, lambda plan: plan_view(plan, everything=True))
view_of.register(
    Search, lambda found: [text(_sentence(found.reason))] if found.reason else search_view(found)
)


def headline(result: object) -> str:
    match result:
        case Prediction():
            words = f"{name_of(result)} on {count_gpus(result.gpus)}, {format_duration(result.step_s)} a step"
        case Explanation():
            words = headline(result.prediction)
        case Search():
            words = result.reason or headline(result.winner.prediction)
        case Plan():
            words = result.summary[0]
        case Imported():
            words = ", ".join(path.name for path in result.files)
        case _:
            words = as_text(result).partition("\n")[0]
    return printable(words)


def _sentence(words: str) -> str:
    return f"{capitalised(words)}."
