"""Scores predictions against measured runs, given nothing, one small run, or a pilot."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from simdist.cost.constants import Key, trying
from simdist.errors import ScenarioError, SimulationError, in_one_line
from simdist.formatting import counted
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import resolve
from simdist.prediction.baselines.fit import BaselineFit, fit_runs
from simdist.prediction.baselines.runs import TimedRun
from simdist.prediction.display import Displayed
from simdist.prediction.exposure import Exposure
from simdist.prediction.predict import FittedScenario
from simdist.scenario.loading import cluster_in, load
from simdist.studies.validate.folds import shipped_folds
from simdist.studies.validate.runs import MeasuredRun, read_runs
from simdist.workers import Progress, Scheduler, pool

Mode = Literal["anchored", "pilot", "blind"]

_PILOT_NODES = 2
_SHIPPED = Path(__file__).parent / "data"
_FEWEST_LAYOUTS = 4  # in a series that regret is scored on

# The shipped tables. The runs of the first are predicted from one another, and the rest blind.
TIMED_TABLES = ("scaling", "transformers", "finetuning", "frontier")
_BLIND_TABLES = (*TIMED_TABLES[1:], "traced")


@dataclass(frozen=True)
class Trial:
    """Runs to predict, and the runs that the prediction may know."""

    mode: Mode
    given: tuple[MeasuredRun, ...]
    scored: tuple[MeasuredRun, ...]
    constants: Mapping[Key, float] = field(default_factory=dict)  # in place of the shipped ones


@dataclass(frozen=True)
class Outcome:
    """A refused run has only its `refusal`."""

    mode: Mode
    run: MeasuredRun
    gpus: int
    refusal: str = ""
    measured_s: float = math.nan
    predicted_s: float = math.nan
    low_s: float = math.nan
    high_s: float = math.nan
    samples_per_s: float = math.nan  # predicted
    memory_bytes: float = math.nan
    fits: bool = False
    exposure: Exposure | None = None


@dataclass(frozen=True, repr=False)
class Validation(Displayed):
    """`runs` has a row for each run in each mode. `error` is predicted over measured step time, less 1.

    Tables are never pooled. `scores` and `by_mode` take each mode from the first table that has it, so that
    of the published runs they describe `scaling` and `transformers`. `tables` gives every table alone.
    """

    runs: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Validation: {counted(len(self.runs), 'prediction')}>"

    def tables(self) -> dict[str, "Validation"]:
        """Each table's runs alone, by its name."""
        return {str(name): Validation(runs) for name, runs in self.runs.groupby("table", sort=False)}

    def by_source(self) -> pd.DataFrame:
        """Median absolute and signed errors in step time, and the share of runs inside their intervals."""
        return (
            self._timed.groupby(["mode", "held_out", "source", "table"])
            .agg(
                runs=("miss", "size"),
                error=("miss", "median"),
                bias=("error", "median"),
                inside=("inside", "mean"),
            )
            .reset_index()
        )

    def memory_by_source(self) -> pd.DataFrame:
        """Median absolute and signed errors in allocated memory, and the largest."""
        return (
            self._weighed.groupby(["table", "source"], sort=False)
            .agg(
                runs=("miss", "size"),
                error=("miss", "median"),
                bias=("memory_error", "median"),
                worst=("miss", "max"),
            )
            .reset_index()
        )

    def by_mode(self) -> pd.DataFrame:
        """Typical error: the mean of the sources' medians, so that a large one cannot drown the rest."""
        sources, modes = self._leading.by_source(), self._leading._timed.groupby("mode")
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

    def worst(self, count: int = 10) -> pd.DataFrame:
        """The timed runs with the largest absolute errors, the worst first."""
        return self._timed.sort_values("miss", ascending=False, kind="stable").head(count)

    def scores(self) -> dict[str, Any]:
        """The headline figures; None where there is nothing to score. `refused` counts every table's."""
        leading = self._leading
        tried = leading.runs.query("mode == 'blind' and ran_on_gpus")
        finished, failed = tried.query("not out_of_memory"), tried.query("out_of_memory")
        figures = {mode: float("nan") for mode in ("anchored", "pilot", "blind")}
        figures |= dict(leading.by_mode()[["mode", "error"]].itertuples(index=False))
        figures |= {
            "regret": leading.regrets()["regret"].mean(),
            "memory": leading.memory_by_source()["error"].mean(),
            "memory_median": leading._weighed["miss"].median(),
            "memory_worst": leading._weighed["miss"].max(),
            "finished_said_to_fit": finished["fits"].mean(),
            "failed_said_not_to_fit": (~failed["fits"] & (failed["refusal"] == "")).mean(),
            "inside_interval": leading._timed["inside"].mean(),
        }
        known = {name: None if pd.isna(figure) else float(figure) for name, figure in figures.items()}
        return known | {"refused": int((self.runs["refusal"] != "").sum())}

    def to_frame(self) -> pd.DataFrame:
        """A row for each run in each mode."""
        return self.runs.drop(columns=["timed", "has_memory", "is_layout", "ran_on_gpus"])

    def to_dict(self) -> dict[str, Any]:
        """The scores, each table's own under `tables`, and lists of rows, with None for what is missing."""
        frames = {
            "modes": self.by_mode(),
            "sources": self.by_source(),
            "memory_sources": self.memory_by_source(),
            "regrets": self.regrets(),
            "runs": self.to_frame(),
        }
        rows = {
            name: frame.astype(object).where(frame.notna(), None).to_dict("records")
            for name, frame in frames.items()
        }
        tables = [{"table": name, **alone.scores()} for name, alone in self.tables().items()]
        return self.scores() | {"tables": tables} | rows

    def _layout_series(self) -> list[tuple[Any, pd.DataFrame]]:
        blind = self._timed.query("mode == 'blind' and is_layout")
        return [
            (names, runs)
            for names, runs in blind.groupby(["source", "series"])
            if len(runs) >= _FEWEST_LAYOUTS and len(set(runs["gpus"]) - {0}) <= 1
        ]

    @property
    def _leading(self) -> "Validation":
        """Of each mode, the runs of the first table that has it."""
        first = self.runs.groupby("mode")["table"].transform("first")
        return Validation(self.runs[self.runs["table"] == first])

    @property
    def _timed(self) -> pd.DataFrame:
        return _with_misses(self.runs[self.runs["timed"]], "error")

    @property
    def _weighed(self) -> pd.DataFrame:
        return _with_misses(self.runs.query("mode == 'blind' and has_memory"), "memory_error")


def validate(
    table: str | os.PathLike[str] | None = None,
    *,
    as_fitted: bool = False,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Validation:
    """Predicts every run of a table, or of the shipped ones: on all cores, `workers`, or a `scheduler`.

    Each shipped source is predicted by a fit that has not seen it, or if `as_fitted`, by the one that has.
    """
    outcomes = run_trials(trials_for(table, as_fitted=as_fitted), workers, scheduler, progress)
    return scored(outcomes, shipped=table is None, as_fitted=as_fitted)


def trials_for(table: str | os.PathLike[str] | None, *, as_fitted: bool = False) -> list[Trial]:
    """All the trials of a table, or for None, of the published runs, each with the constants of its fold."""
    if table is not None:
        runs = read_runs(Path(table))
        return [*scaling_trials(runs), *blind_trials(runs)]
    blind = [run for name in _BLIND_TABLES for run in shipped_runs(name)]
    folds = [] if as_fitted else shipped_folds()
    unseen = {source: fold.constants for fold in folds for source in fold.sources}
    return [
        replace(trial, constants=unseen.get(trial.scored[0].source, {}))
        for trial in (*scaling_trials(shipped_runs("scaling")), *blind_trials(blind))
    ]


def shipped_runs(name: str) -> list[MeasuredRun]:
    """The published runs of one table: `scaling`, `transformers`, `finetuning`, `frontier` or `traced`."""
    return read_runs(_SHIPPED / f"{name}.csv")


def blind_trials(runs: Sequence[MeasuredRun]) -> list[Trial]:
    """A trial for each run, which is given no other."""
    return [Trial("blind", (), (run,)) for run in runs]


def scaling_trials(runs: Sequence[MeasuredRun]) -> Iterator[Trial]:
    """Anchored and pilot trials, for each series whose runs differ in their number of GPUs."""
    series: dict[tuple[str, str], list[tuple[MeasuredRun, int, int]]] = defaultdict(list)
    for run in runs:
        if run.series and run.is_timed:
            series[run.source, run.series].append((run, *size_of(run)))
    for members in series.values():
        if len({gpus for _, gpus, _ in members} - {0}) <= 1:
            continue
        smallest, *others = (run for run, *_ in sorted(members, key=lambda member: member[1] or math.inf))
        yield Trial("anchored", (smallest,), tuple(others))
        larger = tuple(run for run, _, nodes in members if nodes > _PILOT_NODES)
        if larger and any(nodes == _PILOT_NODES for *_, nodes in members):
            yield Trial("pilot", tuple(run for run, _, nodes in members if nodes <= _PILOT_NODES), larger)


def run_trials(
    trials: Sequence[Trial],
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> list[Outcome]:
    """An outcome for each run that the trials score, in order. A refusal is an outcome, not an error."""
    with pool(workers, scheduler) as running:
        return list(chain.from_iterable(running.map(_run_trial, trials, progress)))


def scored(outcomes: Iterable[Outcome], *, shipped: bool, as_fitted: bool = False) -> Validation:
    """The outcomes of `trials_for`, as a `Validation`."""
    held_out = not (shipped and as_fitted)
    return Validation(pd.DataFrame([_row(outcome, shipped, held_out) for outcome in outcomes]))


def size_of(run: MeasuredRun) -> tuple[int, int]:
    """Its GPUs and its nodes; no GPUs where its cluster is refused."""
    try:
        keys = {key: value for key, value in run.values.items() if key.startswith("cluster")}
        cluster, _ = fill_cluster(cluster_in(keys), Notes())
    except ScenarioError:
        nodes = run.values.get("cluster.nodes")
        return 0, int(nodes) if isinstance(nodes, float) else 1
    return cluster.gpus, cluster.nodes


def _run_trial(trial: Trial) -> list[Outcome]:
    with trying(trial.constants):
        return _outcomes(trial)


def _outcomes(trial: Trial) -> list[Outcome]:
    try:
        timed = [TimedRun.of(resolve(load(run.values)), run.step_s, run.samples_per_s) for run in trial.given]
        fit = fit_runs(timed)
    except ScenarioError as error:
        return [
            _refused(trial.mode, run, f"its baseline is refused: {in_one_line(error.problems)}")
            for run in trial.scored
        ]
    return [_outcome(trial.mode, run, fit) for run in trial.scored]


def _outcome(mode: Mode, run: MeasuredRun, fit: BaselineFit) -> Outcome:
    try:
        fitted = FittedScenario(load(run.values), fit)
        resolved, prediction, exposure = fitted.resolved, fitted.prediction, fitted.exposure
        measured_s = TimedRun.of(resolved, run.step_s, run.samples_per_s).step_s if run.is_timed else math.nan
    except ScenarioError as error:
        return _refused(mode, run, in_one_line(error.problems))
    except SimulationError as error:
        return _refused(mode, run, str(error))
    return Outcome(
        mode=mode,
        run=run,
        gpus=prediction.gpus,
        measured_s=measured_s,
        predicted_s=prediction.step_s,
        low_s=prediction.step_s_low,
        high_s=prediction.step_s_high,
        samples_per_s=prediction.samples_per_s,
        memory_bytes=prediction.memory_bytes,
        fits=not prediction.is_too_large,
        exposure=exposure,
    )


def _refused(mode: Mode, run: MeasuredRun, why: str) -> Outcome:
    return Outcome(mode, run, size_of(run)[0], why)


def _row(outcome: Outcome, shipped: bool, held_out: bool) -> dict[str, Any]:
    run = outcome.run
    return {
        "mode": outcome.mode,
        "source": run.source,
        "held_out": held_out,
        "series": run.series,
        # The runs of a fine-tuning series differ in their work, so that the fastest is not the best.
        "is_layout": bool(run.series) and not (shipped and run.table == "finetuning"),
        # A trace ends well however much it allocates.
        "ran_on_gpus": not (shipped and run.table == "traced"),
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
        "table": run.table,
        "memory_bytes": outcome.memory_bytes,
    }


def _with_misses(runs: pd.DataFrame, error: str) -> pd.DataFrame:
    """`miss` is the size of the error. A refused run counts as 100%."""
    return runs.assign(miss=runs[error].abs().fillna(1.0))


def _regret(runs: pd.DataFrame) -> float:
    if runs["samples_per_s"].isna().any():  # a refused layout may have been the best
        return 1.0
    measured = runs["samples_per_s"] * (runs["error"] + 1)
    return float(measured.max() / measured.iloc[int(runs["samples_per_s"].argmax())] - 1)
