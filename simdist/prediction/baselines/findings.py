"""What a user's baselines showed about their machine, in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from simdist.formatting import either, format_duration
from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.prediction.baselines.factors import FACTORS, is_measured, slots_of
from simdist.prediction.baselines.fit import AILING, BaselineFit, Estimate
from simdist.prediction.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN, TimedRun
from simdist.prediction.baselines.unexplained import Carried, Remainder

NOTABLE_CHANGE = 0.02  # a factor that moved less than this, and stays in doubt, says nothing
INFORMED_DOUBT = 0.7
IMPLAUSIBLE_SPREADS = 4.0
TOLERATED_MISFIT = 0.1
FASTER_THAN_MEASURED = 1.25

_CHECK_THE_RUN = (
    "Check that each `set` gives the run's GPUs and batch, that step_s is in seconds, and that "
    "samples_per_s is the whole job's."
)


@dataclass(frozen=True)
class Finding:
    """One fitted factor: a speed relative to simdist's own assumption or a loader's rate, and its meaning."""

    speed: float
    meaning: str


def findings(fit: BaselineFit, resolved: Resolved, job: Job) -> dict[str, Finding]:
    """By factor, those that the runs say something of. `job` is the resolved one with the factors applied."""
    return {
        name: Finding(one.speed, f"{FACTORS[name].subject} {FACTORS[name].claim(one.speed, job)}")
        for name, one in fit.estimates_for(resolved).items()
        if _says_something(one)
    }


def baseline_warnings(fit: BaselineFit, resolved: Resolved, inherited: Carried) -> list[str]:
    """What is odd about the runs, and what of them does not hold for this job."""
    if not fit.runs:
        return []
    warnings = [*undescribed_runs(fit), *_of_runs(fit, resolved), *_of_factors(fit, resolved)]
    if any(_is_notable(one) for one in fit.remainders) and inherited.unexplained_s:
        warnings.append(
            "Your timed runs are slower than they should be, and do not show why. That time is counted as "
            "unexplained, and widens the interval. Run `explain` for the suspects."
        )
    return list(dict.fromkeys(warnings))


def undescribed_runs(fit: BaselineFit) -> list[str]:
    """A sentence for each run that cannot have fitted in memory as it is described."""
    return [
        f"Baseline {number} ran, but as described it would not fit in memory, so a setting is missing. "
        f"Give the run's {either(_savings_open_to(run))} before trusting any figure: "
        "in the file or when importing, since an override leaves baselines as they are."
        for number, run in enumerate(fit.runs, 1)
        if run.cannot_have_fitted
    ]


def _savings_open_to(run: TimedRun) -> list[str]:
    scenario, job = run.resolved.scenario, run.resolved.job
    training, is_transformer = scenario.training, scenario.software.attention is not None
    is_open = {
        "sync.sharding": job.layout.data > 1
        and scenario.sync.kind == "allreduce"
        and job.gradients.zero_stage < 3,
        "training.recompute": training.recompute != "full" and not scenario.model.parameters,
        "training.lora_rank": is_transformer and not training.lora_rank,
        "training.offload": not (training.offload or job.gradients.servers),
        "training.micro_batch": job.layout.micro_batch > 1 and not scenario.model.parameters,
    }
    return [key for key, saves in is_open.items() if saves] or ["model and GPU"]


def _of_runs(fit: BaselineFit, resolved: Resolved) -> Iterator[str]:
    for remainder in fit.remainders:
        repeats = remainder.repeats
        numbers, steps_s = [fit.runs.index(run) + 1 for run in repeats], [run.step_s for run in repeats]
        if max(steps_s) > RUN_TO_RUN * min(steps_s):
            yield (
                f"Baselines {', '.join(map(str, numbers[:-1]))} and {numbers[-1]} time the same job, at "
                f"{format_duration(min(steps_s))} to {format_duration(max(steps_s))} a step. The prediction "
                "is their mean; keep only those that describe the job as it runs now."
            )
        if remainder.scale < 1 - TOLERATED_MISFIT:
            yield (
                f"No plausible machine explains baseline {numbers[0]}: its step is {1 - remainder.scale:.0%} "
                f"shorter than the best fit's. It is believed all the same. {_CHECK_THE_RUN}"
            )
        if _is_notable(remainder) and not remainder.run.does_the_work_of(resolved):
            yield (
                f"Baseline {numbers[0]} was slower than simdist can explain. That lapses for another "
                "model or GPU, and only widens the interval."
            )


def _of_factors(fit: BaselineFit, resolved: Resolved) -> Iterator[str]:
    used, applied = {slot.name for slot in slots_of(resolved)}, fit.estimates_for(resolved)
    for (name, *_), estimate in fit.estimates.items():
        subject = FACTORS[name].subject
        if name in used and name not in applied and _says_something(estimate):
            yield f"What the baselines showed about {subject} lapses: the hardware or the model changed."
        elif math.log(estimate.speed) > IMPLAUSIBLE_SPREADS * estimate.prior:
            yield (
                f"The baselines only fit with {subject} at {estimate.speed:.2g} times the usual speed, which "
                f"is not plausible. {_CHECK_THE_RUN}"
            )
        elif name in applied and estimate.speed > FASTER_THAN_MEASURED and is_measured(name, resolved):
            yield _faster_than_measured(subject, estimate.speed, fit)
    for name, estimate in applied.items():
        if min(estimate.if_real, 1 / estimate.if_odd) < AILING:
            yield (
                f"Only one run shows {FACTORS[name].subject} to be slow, and it may have been an odd one. "
                "On more GPUs, the interval allows for both. Time that run again, and add it as a baseline."
            )
    if "model" in applied and all(run.resolved.parameters != resolved.parameters for run in fit.runs):
        yield "No baseline has this many parameters, so the model's work is taken to grow with the count."
    if "model" in applied and all(run.resolved.job.gpu != resolved.job.gpu for run in fit.runs):
        yield "No baseline ran on this GPU, so the model is taken to speed up as a large matrix product does."


def _faster_than_measured(subject: str, speed: float, fit: BaselineFit) -> str:
    are_wide = all(
        run.resolved.job.numerics.gradient_bytes == 4
        and run.resolved.scenario.sync.compression.kind == "none"
        for run in fit.runs
    )
    return (
        f"The baselines only fit with {subject} {speed - 1:.0%} faster than it was measured to be, "
        "so the runs probably sent less than simdist assumes."
    ) + " If their gradients travelled in 16 bits, say so in the file: `sync.compression: fp16`." * are_wide


def _is_notable(remainder: Remainder) -> bool:
    return remainder.run.step_s > NOTABLE_SHORTFALL * remainder.shortfall.expected_s


def _says_something(estimate: Estimate) -> bool:
    moved = abs(math.log(estimate.speed)) > max(NOTABLE_CHANGE, estimate.prior / 4)
    return moved or estimate.doubt < INFORMED_DOUBT
