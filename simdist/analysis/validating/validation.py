"""Scores predictions against measured runs: the shipped, published ones, or the user's own."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from simdist.analysis.pooling.workers import Progress, Scheduler
from simdist.analysis.shown import Shown
from simdist.analysis.validating.runs import Run, read_runs
from simdist.analysis.validating.trials import Outcome, Trial, blind_trials, run_trials, scaling_trials
from simdist.scenario.words import counted

SHIPPED = Path(__file__).parent / "data"
FEWEST_LAYOUTS = 4  # in a series that regret is scored on

# No constant was fitted to these sources.
HELD_OUT = frozenset(
    {
        "horovod-2017",
        "pollux",
        "lambda-tf",
        "megatron-2020",
        "megatron-bridge",
        "bigscience-v100",
        "ds3lab-gpipe",
    }
)


@dataclass(frozen=True, repr=False)
class Validation(Shown):
    """`runs` has a row for each run in each mode. `error` is predicted over measured step time, less 1."""

    runs: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Validation: {counted(len(self.runs), 'prediction')}>"

    def by_source(self) -> pd.DataFrame:
        """Median absolute and signed errors, and the share of runs inside their intervals."""
        return (
            self._timed.groupby(["mode", "held_out", "source"])
            .agg(
                runs=("miss", "size"),
                error=("miss", "median"),
                bias=("error", "median"),
                inside=("inside", "mean"),
            )
            .reset_index()
        )

    def by_mode(self) -> pd.DataFrame:
        """Typical error: the mean of the sources' medians, so that a large one cannot drown the rest."""
        sources, modes = self.by_source(), self._timed.groupby("mode")
        table = pd.DataFrame({"runs": modes.size(), "error": sources.groupby("mode")["error"].mean()})
        for column, held_out in (("fitted", False), ("held_out", True)):
            table[column] = sources[sources["held_out"] == held_out].groupby("mode")["error"].mean()
        return table.assign(inside=modes["inside"].mean()).reset_index()

    def regrets(self) -> pd.DataFrame:
        """For each series of layouts, how much slower the predicted best really is than the best."""
        rows = [(*names, len(runs), _regret(runs)) for names, runs in self._layout_series()]
        return pd.DataFrame(rows, columns=["source", "series", "runs", "regret"])

    def orderings(self) -> pd.DataFrame:
        """For each pair of layouts in a series: their predicted `gap`, and whether their order is `right`."""
        rows = []
        for _, runs in self._layout_series():
            ranked = runs.dropna(subset="samples_per_s").sort_values("samples_per_s", kind="stable")
            rates = zip(ranked["samples_per_s"], ranked["samples_per_s"] * (ranked["error"] + 1), strict=True)
            rows += [(fast[0] / slow[0] - 1, fast[1] > slow[1]) for slow, fast in combinations(rates, 2)]
        return pd.DataFrame(rows, columns=["gap", "right"])

    def _layout_series(self) -> list[tuple[Any, pd.DataFrame]]:
        blind = self._timed.query("mode == 'blind' and series != ''")
        return [
            (names, runs)
            for names, runs in blind.groupby(["source", "series"])
            if len(runs) >= FEWEST_LAYOUTS and len(set(runs["gpus"]) - {0}) <= 1
        ]

    def worst(self, count: int = 10) -> pd.DataFrame:
        return self._timed.sort_values("miss", ascending=False, kind="stable").head(count)

    def scores(self) -> dict[str, Any]:
        """The headline figures; None where the tables have nothing to score."""
        blind = self.runs.query("mode == 'blind'")
        finished, failed = blind.query("not out_of_memory"), blind.query("out_of_memory")
        figures = {mode: float("nan") for mode in ("anchored", "pilot", "blind")}
        figures |= dict(self.by_mode()[["mode", "error"]].itertuples(index=False))
        figures |= {
            "regret": self.regrets()["regret"].mean(),
            "memory": blind.query("has_memory")["memory_error"].abs().fillna(1.0).median(),
            "finished_said_to_fit": finished["fits"].mean(),
            "failed_said_not_to_fit": (~failed["fits"] & (failed["refusal"] == "")).mean(),
            "inside_interval": self._timed["inside"].mean(),
        }
        known = {name: None if pd.isna(figure) else float(figure) for name, figure in figures.items()}
        return known | {"refused": int((self.runs["refusal"] != "").sum())}

    def to_frame(self) -> pd.DataFrame:
        """A row for each run in each mode."""
        return self.runs.drop(columns=["timed", "has_memory"])

    def to_dict(self) -> dict[str, Any]:
        """The scores, and each table as a list of rows, with None for what is missing."""
        tables = {
            "modes": self.by_mode(),
            "sources": self.by_source(),
            "regrets": self.regrets(),
            "runs": self.to_frame(),
        }
        rows = {
            name: table.astype(object).where(table.notna(), None).to_dict("records")
            for name, table in tables.items()
        }
        return self.scores() | rows

    @property
    def _timed(self) -> pd.DataFrame:
        """A refused run counts as an error of 100%."""
        timed = self.runs[self.runs["timed"]]
        return timed.assign(miss=timed["error"].abs().fillna(1.0))


def validate(
    table: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Validation:
    """Predicts every run of a table, or of the shipped ones: on all cores, `workers`, or a `scheduler`."""
    return scored(run_trials(trials_for(table), workers, scheduler, progress), shipped=table is None)


def scored(outcomes: Iterable[Outcome], *, shipped: bool) -> Validation:
    """Of runs that are not `shipped`, every one counts as held out."""
    return Validation(pd.DataFrame([_row(outcome, shipped=shipped) for outcome in outcomes]))


def trials_for(table: str | os.PathLike[str] | None) -> list[Trial]:
    if table is None:
        return [*scaling_trials(shipped_runs("scaling")), *blind_trials(shipped_runs("transformers"))]
    runs = read_runs(Path(table))
    return [*scaling_trials(runs), *blind_trials(runs)]


def shipped_runs(name: str) -> list[Run]:
    return read_runs(SHIPPED / f"{name}.csv")


def _row(outcome: Outcome, shipped: bool) -> dict[str, Any]:
    run = outcome.run
    return {
        "mode": outcome.mode,
        "source": run.source,
        "held_out": run.source in HELD_OUT or not shipped,
        "series": run.series,
        "name": run.name,
        "where": Path(run.where).name,
        "gpus": outcome.gpus,
        "timed": run.is_timed,
        "measured_s": outcome.measured_s,
        "predicted_s": outcome.predicted_s,
        "low_s": outcome.low_s,
        "high_s": outcome.high_s,
        "error": outcome.predicted_s / outcome.measured_s - 1,
        "inside": outcome.low_s <= outcome.measured_s <= outcome.high_s,
        "samples_per_s": outcome.samples_per_s,
        "has_memory": run.allocated_bytes is not None,
        "memory_error": outcome.memory_bytes / (run.allocated_bytes or float("nan")) - 1,
        "fits": outcome.fits,
        "out_of_memory": run.out_of_memory,
        "refusal": outcome.refusal,
    }


def _regret(runs: pd.DataFrame) -> float:
    if runs["samples_per_s"].isna().any():  # a refused layout may have been the best
        return 1.0
    measured = runs["samples_per_s"] * (runs["error"] + 1)
    return float(measured.max() / measured.iloc[int(runs["samples_per_s"].argmax())] - 1)
