"""Scores against measured runs, for the terminal."""

from typing import Any

import pandas as pd
from rich.console import Group, RenderableType

from simdist.formatting import format_duration
from simdist.studies.validate.validation import Validation
from simdist.views.terminal import Figures, Paragraphs, labelled, text

_MOST_REFUSALS = 10
_OTHER_SCORES = {
    "regret": ("regret", "the layout predicted fastest is really {} slower than the best, on average"),
    "memory": ("memory", "allocated memory is off by {} at the median"),
    "finished_said_to_fit": ("fits", "{} of the runs that finished are said to fit"),
    "failed_said_not_to_fit": ("does not fit", "{} of those that ran out of memory are said not to"),
}


def validation_view(validation: Validation) -> Paragraphs:
    """What `simdist validate` prints: errors by mode and by source, the worst runs, and refusals."""
    sources, worst = validation.by_source(), validation.worst()
    apart = sources["held_out"].nunique() > 1
    return [
        _modes(validation.by_mode(), apart) if len(sources) else None,
        labelled(other_scores(validation)),
        *(_sources(str(mode), of_mode, apart) for mode, of_mode in sources.groupby("mode")),
        Group(text("The worst runs", "bold"), _worst(worst)) if len(worst) else None,
        _refusals(validation.runs),
    ]


def other_scores(validation: Validation) -> list[tuple[str, str]]:
    """Regret and the scores of memory, each as a label and a sentence, where there is one."""
    scored = validation.scores()
    scores = ((name, words, scored[key]) for key, (name, words) in _OTHER_SCORES.items())
    return [(name, words.format(_share(score))) for name, words, score in scores if score is not None]


def _modes(modes: pd.DataFrame, apart: bool) -> Figures:
    columns = {
        "error": "typical error",
        "fitted": "fitted sources",
        "held_out": "held out",
        "inside": "in interval",
    }
    if not apart:
        del columns["fitted"], columns["held_out"]
    rows = [
        [row["mode"], f"{row['runs']:,}", *(_share(row[column]) for column in columns)]
        for row in modes.to_dict("records")
    ]
    return Figures(["mode", "runs", *columns.values()], rows, labels=1)


def _sources(mode: str, sources: pd.DataFrame, apart: bool) -> Figures:
    rows = [
        [
            row["source"] + " (held out)" * (apart and row["held_out"]),
            f"{row['runs']:,}",
            _share(row["error"]),
            _share(row["bias"], "+"),
            f"{row['inside']:.0%}",
        ]
        for row in sources.to_dict("records")
    ]
    return Figures(
        [f"{mode}, by source", "runs", "median error", "signed (+ is slow)", "in interval"], rows, labels=1
    )


def _worst(runs: pd.DataFrame) -> Figures:
    rows = [
        [
            *(str(row[column]) for column in ("where", "source", "mode", "gpus")),
            *(
                "-" if pd.isna(row[column]) else format_duration(row[column])
                for column in ("measured_s", "predicted_s")
            ),
            "refused" if row["refusal"] else f"{row['error']:+.0%}",
        ]
        for row in runs.to_dict("records")
    ]
    return Figures(["row", "source", "mode", "GPUs", "measured", "predicted", "error"], rows, labels=3)


def _refusals(runs: pd.DataFrame) -> RenderableType | None:
    refused = runs[runs["refusal"] != ""].sort_values("mode", key=lambda mode: mode != "blind", kind="stable")
    rows = [(row["where"], row["refusal"]) for row in refused.drop_duplicates("where").to_dict("records")]
    if not rows:
        return None
    return Group(
        text(f"Refused, and counted as 100% off: {len(rows):,}", "bold"), labelled(rows[:_MOST_REFUSALS])
    )


def _share(share: Any, sign: str = "") -> str:
    return "-" if pd.isna(share) else f"{share:{sign}.1%}"
