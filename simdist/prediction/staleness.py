"""How many of the others' updates land between an asynchronous worker's pull and its next push."""

from typing import Literal

import numpy as np

from simdist.engine.ops import Floats
from simdist.engine.timeline import ActorLog
from simdist.job.job import worker_of
from simdist.prediction.draw import Draw
from simdist.schedules.parameter_servers import PUSH


def staleness_of(draw: Draw) -> tuple[float, float]:
    """The mean over all updates, and the worst worker's own mean."""
    worker, first = worker_of(draw.job), draw.conditions.warm_up
    ranks_in_worker = np.bincount(worker)[worker]
    logs = [log for log in draw.timeline.actors if log.program == 0]
    workers = np.array([log.count / ranks_in_worker[log.actor] for log in logs])
    if draw.job.gradients.is_bounded:  # once the fast have used up their lead, all go at one rate
        missed = workers.sum() - 1 - _landed_while_held(draw, logs, workers)
        return float(np.average(missed, weights=workers)), float(missed.max())
    rates = np.array(
        [(len(log.step_ends) - first) / (log.step_ends[-1] - log.step_ends[first - 1]) for log in logs]
    )
    missed = workers @ rates / rates - 1
    return float(np.average(missed, weights=workers * rates)), float(missed.max())


def _landed_while_held(draw: Draw, logs: list[ActorLog], workers: Floats) -> Floats:
    """By worker, in a mean step: the updates that its weights gain while the bound holds its pull back."""
    servers, first, steps = draw.job.gradients.servers, draw.conditions.warm_up, draw.conditions.steps
    assert servers and servers.staleness is not None
    pushed_s = [_last_pushes_s(log) for log in logs]
    times_s = np.concatenate(pushed_s)
    order = np.argsort(times_s)
    updates = np.concatenate([[0.0], np.repeat(workers, list(map(len, pushed_s)))[order].cumsum()])

    def landed(by_s: Floats, side: Literal["left", "right"]) -> Floats:
        return updates[np.searchsorted(times_s[order], by_s, side)]

    own_s = np.array([one[:steps] for one in pushed_s])
    released_s = np.concatenate([np.zeros(min(servers.staleness, steps)), own_s.max(axis=0)])[:steps]
    own_update = (landed(own_s, "left") + 1 + landed(own_s, "right")) / 2  # pushes that tie land in any order
    return np.asarray((landed(released_s, "right") - own_update).clip(min=0)[:, first:].mean(axis=1))


def _last_pushes_s(log: ActorLog) -> Floats:
    """By step, when the last of its gradients reached the first of its servers."""
    spans = next(spans for name, spans in log.streams.items() if name.startswith(PUSH))
    return np.array(list({span.step: span.end for span in spans}.values()))
