"""Tries one candidate: its best layout or the written one, and what a whole run on it costs."""

from typing import NamedTuple

from simdist.analysis.baselines import BaselineFit
from simdist.analysis.planning.candidates import Candidate, blaming
from simdist.analysis.planning.options import Option, Rejected, Tenure
from simdist.analysis.predict import Prediction, predict_resolved
from simdist.analysis.search.choice import KEYS
from simdist.analysis.search.ranking import Ranking
from simdist.analysis.search.space import Space
from simdist.analysis.whole_run import Figure
from simdist.job.resolve import resolve
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Planning, Scenario
from simdist.scenario.units import format_size

SLACK = 0.02  # a layout that could gain no more than this is not worth a simulation


class _LaidOut(NamedTuple):
    prediction: Prediction
    scenario: Scenario
    searched: frozenset[str] = frozenset()


def options_of(plan: Planning, fit: BaselineFit, candidate: Candidate) -> list[Option | Rejected]:
    try:
        with blaming(plan, candidate.machine, candidate.network):
            scenario, kept = candidate.scenario, plan.machines.get(candidate.machine, {}).keys() & KEYS
            tried = _best(scenario, fit, kept) if scenario.plan.layout == "best" else _written(scenario, fit)
    except LayoutError as error:
        reason = "; ".join(problem.cause for problem in error.problems)
        return [Rejected(candidate.machine, candidate.network, candidate.gpus, reason)]
    run, layout = tried.prediction.run, _layout(tried.prediction.scenario)
    assert run
    costs: dict[Tenure, Figure | None] = {"rented": run.rented, "owned": run.owned}
    return [
        Option(candidate.machine, candidate.network, tenure, layout, cost, run, *tried)
        for tenure, cost in costs.items()
        if cost
    ]


def _written(scenario: Scenario, fit: BaselineFit) -> _LaidOut:
    prediction, _ = predict_resolved(resolve(scenario), fit)
    if not prediction.fits:
        sizes = prediction.memory_needed_bytes, prediction.memory_capacity_bytes
        needed, capacity = (format_size(size, binary=True) for size in sizes)
        raise LayoutError(Problem("", f"it does not fit in memory: a GPU needs {needed} of {capacity}"))
    return _LaidOut(prediction, scenario)


def _best(scenario: Scenario, fit: BaselineFit, kept: set[str]) -> _LaidOut:
    space = Space(scenario, kept)
    ranking = Ranking(space, fit)
    if found := ranking.best(slack=SLACK):
        return _LaidOut(found[0].prediction, found[0].scenario, frozenset(KEYS.keys() - space.kept))
    refusals = list(ranking.jobs.refused.values())
    if endless := [refusal for refusal in refusals if refusal.problems[0].key == "run"]:
        raise endless[0]
    if ranking.counts.too_big:
        raise LayoutError(Problem("", "no layout fits in memory"))
    if refusals:
        raise refusals[0]
    cause = f"no layout divides a global batch of {scenario.training.global_batch:,} among so many GPUs"
    raise LayoutError(Problem("training.global_batch", cause))


def _layout(scenario: Scenario) -> str:
    """Takes a resolved scenario: `tensor 4 × pipeline 4 × data 8, 1f1b, micro-batch 1`."""
    parallel, sync, training = scenario.parallel, scenario.sync, scenario.training
    assert training.global_batch and training.micro_batch and training.accumulation
    replicas = training.global_batch // (training.micro_batch * training.accumulation)
    degrees = {name: getattr(parallel, name) for name in ("tensor", "context", "pipeline")}
    split = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    features = {
        f"expert {parallel.expert}": parallel.expert > 1,
        "sequence parallel": parallel.sequence and parallel.tensor > 1,
        f"interleaved × {parallel.virtual_stages}": parallel.pipeline > 1
        and parallel.schedule == "interleaved",
        str(parallel.schedule): parallel.pipeline > 1 and parallel.schedule != "interleaved",
        f"micro-batch {training.micro_batch}": True,
        f"{training.recompute} recomputation": training.recompute != "none",
        sync.sharding + f" in groups of {sync.shard_group}" * bool(sync.shard_group): sync.sharding != "none",
        f"{sync.servers or ''} parameter servers".strip(): sync.kind == "ps",
        "local SGD": sync.kind == "local-sgd",
    }
    mesh = " × ".join([*split, f"data {replicas}"])
    return ", ".join([mesh, *(words for words, present in features.items() if present)])
