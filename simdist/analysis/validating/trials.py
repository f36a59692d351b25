"""Predicts measured runs in each mode of scoring: given nothing, one small run, or a pilot."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from simdist.analysis.baselines import BaselineFit, TimedRun, fit_runs
from simdist.analysis.interval import Exposure
from simdist.analysis.pooling.workers import Progress, Scheduler, pool
from simdist.analysis.predict import predict_resolved
from simdist.analysis.validating.runs import Run
from simdist.engine.errors import SimulationError
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import resolve
from simdist.scenario.errors import ScenarioError, in_one_line
from simdist.scenario.loading import cluster_in, load

Mode = Literal["anchored", "pilot", "blind"]
PILOT_NODES = 2


@dataclass(frozen=True)
class Trial:
    """Runs to predict, and the runs that the prediction may know."""

    mode: Mode
    given: tuple[Run, ...]
    scored: tuple[Run, ...]


@dataclass(frozen=True)
class Outcome:
    """A refused run has only its `refusal`."""

    mode: Mode
    run: Run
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


def size_of(run: Run) -> tuple[int, int]:
    """Its GPUs and its nodes; no GPUs where its cluster is refused."""
    try:
        own = {key: value for key, value in run.values.items() if key.startswith("cluster")}
        cluster, _ = fill_cluster(cluster_in(own), Notes())
    except ScenarioError:
        nodes = run.values.get("cluster.nodes")
        return 0, int(nodes) if isinstance(nodes, float) else 1
    return cluster.nodes * (cluster.gpus_per_node or 1), cluster.nodes


def blind_trials(runs: Sequence[Run]) -> list[Trial]:
    return [Trial("blind", (), (run,)) for run in runs]


def scaling_trials(runs: Sequence[Run]) -> Iterator[Trial]:
    """For each series whose runs differ in their number of GPUs."""
    series: dict[tuple[str, str], list[tuple[Run, int, int]]] = defaultdict(list)
    for run in runs:
        if run.series and run.is_timed:
            series[run.source, run.series].append((run, *size_of(run)))
    for members in series.values():
        if len({gpus for _, gpus, _ in members} - {0}) <= 1:
            continue
        smallest, *others = (run for run, *_ in sorted(members, key=lambda member: member[1] or math.inf))
        yield Trial("anchored", (smallest,), tuple(others))
        larger = tuple(run for run, _, nodes in members if nodes > PILOT_NODES)
        if larger and any(nodes == PILOT_NODES for *_, nodes in members):
            yield Trial("pilot", tuple(run for run, _, nodes in members if nodes <= PILOT_NODES), larger)


def run_trials(
    trials: Sequence[Trial],
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> list[Outcome]:
    with pool(workers, scheduler) as running:
        return [outcome for own in running.map(run_trial, trials, progress) for outcome in own]


def run_trial(trial: Trial) -> list[Outcome]:
    try:
        timed = [TimedRun.of(resolve(load(run.values)), run.step_s, run.samples_per_s) for run in trial.given]
        fit = fit_runs(timed)
    except ScenarioError as error:
        return [
            _refused(trial.mode, run, f"its baseline is refused: {in_one_line(error.problems)}")
            for run in trial.scored
        ]
    return [_outcome(trial.mode, run, fit) for run in trial.scored]


def _outcome(mode: Mode, run: Run, fit: BaselineFit) -> Outcome:
    try:
        resolved = resolve(load(run.values))
        prediction, exposure = predict_resolved(resolved, fit)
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


def _refused(mode: Mode, run: Run, why: str) -> Outcome:
    return Outcome(mode, run, size_of(run)[0], why)
