"""The first screen: the decision, its figures and reasons, and how far they can be trusted."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simdist.formatting import (
    capitalised,
    count_gpus,
    format_count,
    format_days,
    format_duration,
    uncapitalised,
)
from simdist.prediction.bottleneck import CAUSES, useful_share
from simdist.prediction.predict import Prediction
from simdist.prediction.verdict import lost_share
from simdist.prediction.whole_run import Figure, WholeRun
from simdist.scenario.schema import Datasheet
from simdist.studies.explain.case import Kind
from simdist.studies.explain.explanation import Explanation
from simdist.studies.explain.summary import WORTH_A_WORD, actions_in_words, as_fast, best_fix, best_steps
from simdist.studies.memory_needs import MemoryNeed, memory_needs, shortfall_in_words
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.report.report import WORTH_A_CHANGE, Report, Study
from simdist.views.prediction import memory
from simdist.views.quantities import between, rate, rough, rough_money

_LEADS: dict[Kind, str] = {
    "repair": "By a repair",
    "setting": "By settings alone",
    "hardware": "At some expense",
    "mathematics": "At some risk to how well the model learns",
}


class Tile(NamedTuple):
    name: str
    figure: str
    beneath: str


class Front(NamedTuple):
    subject: str
    headline: str
    reasons: Sequence[str]
    proviso: str = ""
    tiles: Sequence[Tile] = ()
    certainty: str = ""


def front_of(report: Report) -> Front:
    """The first screen of a report. A plan with no option has only a headline and reasons."""
    study, plan = report.study, report.plan
    if not study:
        return Front("", report.headline, plan.summary if plan else ())
    prediction = study.explanation.prediction
    why = _plan_reasons(plan, study) if plan else _job_reasons(study)
    tiles = _tiles(prediction, report.option)
    return Front(
        _subject(prediction), report.headline, why, _proviso(report, prediction), tiles, _certainty(study)
    )


def trust(study: Study, is_planned: bool) -> Iterator[str]:
    """The sentences of the last section: what the ranges mean, and what they leave out."""
    prediction = study.explanation.prediction
    fast, slow = (
        as_fast(prediction.step_s / step_s - 1) for step_s in (prediction.step_s_low, prediction.step_s_high)
    )
    yield (
        f"Expect a real run to be between {fast} and {slow}. That range is drawn to hold eight runs in ten, "
        "so one in ten is slower still."
    )
    yield (
        "The ranges come from how far simdist misses on published runs. "
        "The command “simdist validate” repeats that comparison, and prints the errors."
    )
    if study.unvalidated:
        untried = " or ".join(study.unvalidated)
        yield f"None of those runs has {untried}, so the range was widened, by a guess."
    if is_planned:
        yield "The best of many predictions is likelier to be too hopeful than too gloomy."
    excluded = "a wrong assumption above, or for faulty hardware"
    if prediction.run:
        excluded = (
            "a wrong assumption or price, faulty hardware, bad luck with failures, "
            "or time spent on start-up, evaluation and waiting for machines"
        )
    yield f"The ranges do not allow for {excluded}."
    yield "simdist predicts speed and memory. It does not say whether the model will learn well."
    yield (
        "Before a large order, time a short trial on the same kind of machine, on two of them if the job "
        "needs several. Added to the scenario as a baseline, it corrects these figures."
    )


def _subject(prediction: Prediction) -> str:
    cluster = prediction.scenario.cluster
    gpu = cluster.gpu.name if isinstance(cluster.gpu, Datasheet) else cluster.gpu
    machines = "one machine" if cluster.nodes == 1 else f"{cluster.nodes:,} machines"
    kind = ", ".join(filter(None, (gpu, cluster.preset)))
    model = f"A model of {format_count(prediction.parameters)} parameters"
    return f"{model} on {count_gpus(prediction.gpus)} in {machines}" + f" ({kind})" * bool(kind)


def _proviso(report: Report, prediction: Prediction) -> str:
    if report.plan and report.option and not report.plan.recommended:
        return f"The rest of this report describes the option that comes nearest: {report.option.label}."
    if prediction.fits is None:
        return "These figures hold only if the job fits in memory, which is not known."
    return "" if prediction.fits else "These figures are what the job would do if it did fit."


def _tiles(prediction: Prediction, option: Option | None) -> list[Tile]:
    """Those of a whole run take the places of the step's."""
    step = Figure(prediction.step_s, prediction.step_s_low, prediction.step_s_high)
    unit, per_sample = (
        ("Tokens", prediction.tokens_per_s / prediction.samples_per_s)
        if prediction.tokens_per_s
        else ("Samples", 1)
    )
    speed = rate(prediction).times(per_sample)
    of_run = list(_of_run(prediction.run, option)) if prediction.run else []
    of_step = [
        Tile(f"{unit} a second", rough(speed.expected), between(speed, rough)),
        Tile("One training step", format_duration(prediction.step_s), between(step, format_duration)),
        Tile("Useful work", f"{useful_share(prediction.breakdown_s):.0%}", "of the GPUs' time"),
    ]
    fullness = [_fullness(need, prediction) for need in memory_needs(prediction)]
    return [*of_run, *of_step[: max(len(of_step) - len(of_run), 0)], *fullness]


def _fullness(need: MemoryNeed, prediction: Prediction) -> Tile:
    if need.capacity_bytes is None:
        beneath = "check that it has so much"
    elif need.excess_bytes:
        beneath = f"does not fit in {memory(need.capacity_bytes)}"
    elif need.holder == "GPU" and prediction.scenario.model.parameters:
        beneath = f"of {memory(need.capacity_bytes)}, before activations"
    else:
        beneath = f"fits in {memory(need.capacity_bytes)}"
    return Tile(f"Memory on a {need.holder}", memory(need.needed_bytes), beneath)


def _of_run(run: WholeRun, option: Option | None) -> Iterator[Tile]:
    yield Tile("The whole run takes", format_days(run.days.expected), between(run.days, format_days))
    costs = {option.tenure: option.cost} if option else {"rented": run.rented, "owned": run.owned}
    for tenure, cost in costs.items():
        if cost:
            spread = " ".join(filter(None, (between(cost, rough), run.currency)))
            yield Tile(f"It costs, {tenure}", rough_money(cost.expected, run.currency), spread)
    if costs.get("owned") and run.ownership and run.ownership.purchase:
        yield Tile("To pay up front", rough_money(run.ownership.purchase, run.currency), "the purchase")
    if not any(costs.values()):
        yield Tile("GPU-hours", rough(run.gpu_hours.expected), between(run.gpu_hours, rough))


def _job_reasons(study: Study) -> list[str]:
    explanation = study.explanation
    if explanation.has_fault and not explanation.prediction.is_too_large:
        return [*_shortfalls(explanation), _obstacle(explanation)]
    return [_obstacle(explanation), *_best_fixes(explanation), *_no_way_to_fit(study), *_next_size(study)]


def _plan_reasons(plan: Plan, study: Study) -> list[str]:
    """A plan tries layouts, and no other setting."""
    if not (fix := best_fix(study.explanation, "setting", WORTH_A_CHANGE)):
        return list(plan.summary)
    more = f"Not counted here: {uncapitalised(fix.action)}, and the job below would run {as_fast(fix.gain)}."
    return [*plan.summary, more]


def _shortfalls(explanation: Explanation) -> Iterator[str]:
    for one in explanation.diagnoses:
        if one.candidates:
            cause = f"The runs point to {one.culprit.name}." if one.culprit else "The runs cannot tell why."
            yield (
                f"The timed run on {count_gpus(one.gpus)} reached {rough(one.measured_samples_per_s)} "
                f"samples a second, where {rough(one.expected_samples_per_s)} was to be expected. {cause}"
            )


def _obstacle(explanation: Explanation) -> str:
    prediction, limit = explanation.prediction, explanation.limit
    if prediction.is_too_large:
        return f"{capitalised(shortfall_in_words(prediction))}."
    words = f"Useful work fills {useful_share(prediction.breakdown_s):.0%} of the time."
    share = lost_share(prediction)
    if share < WORTH_A_WORD:
        return words
    if limit.cause == "unexplained":
        return f"{words} The largest loss, {share:.0%}, is unexplained."
    doing = CAUSES[limit.cause].activity
    return f"{words} The largest loss, {share:.0%}, is spent {doing}, mostly because of {limit.resource}."


def _best_fixes(explanation: Explanation) -> Iterator[str]:
    """The best at each price, if it beats those at a lower one. A repair does not hide a setting."""
    fits = not explanation.prediction.is_too_large
    to_beat = least = 0.0 if fits else -math.inf
    for kind, lead in _LEADS.items():
        steps = best_steps(explanation, kind)
        if not steps or (best := steps[-1]).gain < (least if kind == "setting" else to_beat) + WORTH_A_WORD:
            continue
        outcome = f"{'run' if fits else 'fit, and run'} {as_fast(best.gain)}"
        yield f"{lead}: {actions_in_words(steps)}. The job would {outcome}. {best.hint}".strip()
        to_beat = max(to_beat, best.gain)


def _no_way_to_fit(study: Study) -> Iterator[str]:
    if study.explanation.prediction.is_too_large and not (study.explanation.fixes or study.skipped_fixes):
        yield "No single change makes it fit. The command “simdist search” tries many together."


def _next_size(study: Study) -> Iterator[str]:
    prediction = study.explanation.prediction
    larger = (point.prediction for point in study.curve.points if point.gpus > prediction.gpus)
    if not prediction.is_too_large and (more := next((one for one in larger if not one.is_too_large), None)):
        gain = more.samples_per_s / prediction.samples_per_s - 1
        extra = (more.gpus / prediction.gpus) / (1 + gain) - 1
        price = f"{extra:.0%} more" if extra >= 0.005 else "no more"
        yield f"On {count_gpus(more.gpus)} it would run {as_fast(gain)}, for {price} GPU time in all."


def _certainty(study: Study) -> str:
    if study.unvalidated:
        return "a judgement, since no published run is like this one"
    return "drawn to hold 8 real runs in 10"
