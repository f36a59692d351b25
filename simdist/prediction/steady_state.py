"""Measures a job's steady state, in the mean over its draws."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean

from simdist.garbage import collector_paused
from simdist.job.job import Job
from simdist.prediction.bottleneck import CAUSE_NAMES
from simdist.prediction.breakdown import Ledger
from simdist.prediction.draw import Draw
from simdist.prediction.draws import simulate_draws
from simdist.prediction.staleness import staleness_of
from simdist.schedules.input_feed import LOADER_LINK

LOADER = "host", LOADER_LINK


@dataclass(frozen=True)
class SteadyState:
    step_s: float
    breakdown_s: dict[str, float]
    utilisation: dict[tuple[str, str], float]  # of the busiest link of each part and name
    staleness: tuple[float, float] | None  # in updates: the mean, and the worst worker's mean
    server_bytes: tuple[float, ...]
    warnings: list[str]

    def busiest(self, part: str) -> float:
        """The utilisation of the busiest link of a part, such as `network`."""
        return max((share for (own, _), share in self.utilisation.items() if own == part), default=0.0)

    def stretched(self, scale: float, unexplained_s: float) -> "SteadyState":
        """With every part of the step scaled, and then time added that no simulated op accounts for."""
        if scale == 1 and not unexplained_s:
            return self
        step_s = scale * self.step_s + unexplained_s
        parts_s = {cause: scale * seconds for cause, seconds in self.breakdown_s.items()}
        busy = {link: share * scale * self.step_s / step_s for link, share in self.utilisation.items()}
        return replace(
            self, step_s=step_s, breakdown_s=parts_s | {"unexplained": unexplained_s}, utilisation=busy
        )


@collector_paused()
def steady_state(job: Job, *, exact: bool = False) -> SteadyState:
    """Simulates the job. Raises `ScenarioError` if that would be too much work."""
    return mean_of(simulate_draws(job, exact=exact))


def mean_of(draws: Iterable[Draw]) -> SteadyState:
    """The mean of draws that are simulated already."""
    runs = list(map(_measure, draws))
    stale = [run.staleness for run in runs if run.staleness]
    return SteadyState(
        step_s=fmean(run.step_s for run in runs),
        breakdown_s={cause: fmean(run.breakdown_s[cause] for run in runs) for cause in CAUSE_NAMES},
        utilisation={
            name: fmean(run.utilisation.get(name, 0.0) for run in runs) for name in runs[0].utilisation
        },
        staleness=(fmean(mean for mean, _ in stale), fmean(worst for _, worst in stale)) if stale else None,
        server_bytes=runs[0].server_bytes,
        warnings=list(dict.fromkeys(warning for run in runs for warning in run.warnings)),
    )


def _measure(draw: Draw) -> SteadyState:
    timeline, step_s = draw.timeline, draw.step_s
    ledger, parts = Ledger(timeline), dict.fromkeys(CAUSE_NAMES, 0.0)
    for log in draw.counted:
        own = ledger.seconds_by_cause(log, draw.measured_steps(log))
        window_s = sum(own.values())
        for cause, seconds in own.items():
            parts[cause] += log.count * seconds / window_s
    utilisation: dict[tuple[str, str], float] = defaultdict(float)
    for number, busy_s in timeline.link_busy_s.items():
        link = draw.built.fabric.link(number)
        name = link.part, link.name
        utilisation[name] = max(utilisation[name], min(busy_s / step_s, 1.0))
    staleness = staleness_of(draw) if draw.job.gradients.is_asynchronous else None
    return SteadyState(
        step_s, _scaled(parts, step_s), utilisation, staleness, draw.built.server_bytes, draw.warnings
    )


def _scaled(parts: dict[str, float], step_s: float) -> dict[str, float]:
    """Rounding leaves crumbs, and a GPU that happened to be fast leaves less than nothing."""
    whole = sum(parts.values())
    kept = {cause: part if part > 1e-9 * whole else 0.0 for cause, part in parts.items()}
    return {cause: step_s * part / sum(kept.values()) for cause, part in kept.items()}
