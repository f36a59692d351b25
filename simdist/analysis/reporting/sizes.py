"""The scaling curve around the job that a report describes."""

from collections.abc import Sequence
from functools import partial

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.explanation import sized
from simdist.analysis.pooling.workers import Pool, Progress
from simdist.analysis.predict import Prediction
from simdist.analysis.scaling import Curve, Skipped, curve_of, with_curve_warnings
from simdist.job.workers import workers_per_stage
from simdist.scenario.errors import ScenarioError
from simdist.scenario.schema import Scenario

HALVINGS = 5
SMALL_JOB_GPUS = 128  # up to here, the curve doubles the job twice; past it, once
MOST_SERVED_WORKERS = 32  # the time to simulate servers grows faster than the square of their workers


def sizes_around(case: Case) -> list[int]:
    """Above one node they are whole nodes."""
    job = case.job
    gpus, node = job.layout.gpus, job.cluster.node.gpus
    factors = [2, 4] if gpus <= SMALL_JOB_GPUS else [2]
    if job.gradients.servers:
        factors = [factor for factor in factors if factor * workers_per_stage(job) <= MOST_SERVED_WORKERS]
    sizes = [
        *(max(gpus >> times, 1) for times in range(HALVINGS + 1)),
        *(gpus * factor for factor in factors),
    ]
    return sorted({size - size % node if size > node else size for size in sizes})


def curve_through(
    written: Case, own: Case, sizes: Sequence[int], running: Pool, progress: Progress | None = None
) -> Curve:
    """`own` is `written` at one of the sizes."""
    others = [gpus for gpus in sizes if gpus != own.prediction.gpus]
    outcomes = [own.prediction, *running.map(partial(_at, written.scenario, written.fit), others, progress)]
    worked = [one for one in outcomes if isinstance(one, Prediction)]
    skipped = [one for one in outcomes if isinstance(one, Skipped)]
    return curve_of(with_curve_warnings(written.scenario, worked), skipped)


def _at(scenario: Scenario, fit: BaselineFit, gpus: int) -> Prediction | Skipped:
    """A size that is too large to simulate is skipped too, since the job's own size works."""
    try:
        return sized(Case(scenario, fit), gpus).prediction
    except ScenarioError as error:
        return Skipped(gpus, error.problems)
