"""Scores against measured runs, for the terminal."""

from typing import Any

import pandas as pd
from rich.console import Group, RenderableType

from simdist.formatting import format_duration
from simdist.studies.validate.validation import Validation
from simdist.views.terminal import Figures, Paragraphs, labelled, text

_MOST_REFUSALS = 10
_MODES = {
    "blind": "without any timed run",
    "anchored": "from the smallest run of their series",
    "pilot": "from its runs on one and two nodes",
}
_OTHER_SCORES = {
    "regret": "regret of the layout predicted fastest",
    "memory": "allocated memory: typical error",
    "memory_median": "allocated memory: median over runs",
    "finished_said_to_fit": "finished, and said to fit",
    "failed_said_not_to_fit": "ran out of memory, and said not to fit",
}


def validation_view(validation: Validation) -> Paragraphs:
    """What `simdist validate` prints: each table's scores, errors by source, the worst runs, and refusals."""
    tables, worst = validation.tables(), validation.worst()
    header, *scores = other_scores(validation)
    return [
        Group(_modes(tables), _modes_explained(validation)) if len(worst) else None,
        Figures(header, scores, labels=1) if scores else None,
        *(
            _sources(f"{name} ({mode})", sources)
            for name, table in tables.items()
            for mode, sources in table.by_source().groupby("mode")
        ),
        _memory(validation.memory_by_source()),
        Group(text("The worst runs", "bold"), _worst(worst, is_own=len(tables) == 1)) if len(worst) else None,
        _refusals(validation.runs),
    ]


def other_scores(validation: Validation) -> list[list[str]]:
    """Regret and the scores of memory: a header, then a row for each, with a column for each table."""
    scores = pd.DataFrame({name: table.scores() for name, table in validation.tables().items()})
    known = scores.loc[list(_OTHER_SCORES)].dropna(how="all").dropna(how="all", axis="columns")
    rows = [[_OTHER_SCORES[str(key)], *map(_share, row)] for key, row in known.iterrows()]
    return [["", *known.columns], *rows]


def _modes(tables: dict[str, Validation]) -> Figures:
    columns = {"error": "typical error", "inside": "in interval"}
    rows = [
        [name, row["mode"], f"{row['runs']:,}", *(_share(row[column]) for column in columns)]
        for name, table in tables.items()
        for row in table.by_mode().to_dict("records")
    ]
    return Figures(["step time", "mode", "runs", *columns.values()], rows, labels=2)


def _modes_explained(validation: Validation) -> RenderableType:
    modes = "; ".join(f"{mode}: {_MODES[mode]}" for mode in validation.by_mode()["mode"])
    return text(f"How runs were predicted. {modes}.", "dim")


def _sources(title: str, sources: pd.DataFrame) -> Figures:
    rows = [
        [
            row["source"],
            f"{row['runs']:,}",
            _share(row["error"]),
            _share(row["bias"], "+"),
            f"{row['inside']:.0%}",
        ]
        for row in sources.to_dict("records")
    ]
    return Figures([title, "runs", "median error", "bias (+: too slow)", "in interval"], rows, labels=1)


def _memory(sources: pd.DataFrame) -> Figures | None:
    rows = [
        [
            *(row["table"], row["source"], f"{row['runs']:,}"),
            *(_share(row["error"]), _share(row["bias"], "+"), _share(row["worst"])),
        ]
        for row in sources.to_dict("records")
    ]
    headers = ["memory", "source", "runs", "median error", "bias (+: too large)", "worst"]
    return Figures(headers, rows, labels=2) if rows else None


def _worst(runs: pd.DataFrame, *, is_own: bool) -> Figures:
    """The published runs' names would make it too wide."""
    rows = [
        [
            row["where"] + f" {row['name']}" * bool(row["name"] and is_own),
            *(str(row[column]) for column in ("source", "mode", "gpus")),
            *(
                "-" if pd.isna(row[column]) else format_duration(row[column])
                for column in ("measured_s", "predicted_s")
            ),
            "refused" if row["refusal"] else f"{row['error']:+z.0%}",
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
    return "-" if pd.isna(share) else f"{share:{sign}z.1%}"
