"""What a user's baselines showed about their machine, in words."""

import math
from dataclasses import dataclass

from simdist.analysis.baselines import BaselineFit, Estimate, is_measured, slots_of
from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.scenario.words import format_duration, format_rate

NOTABLE_CHANGE = 0.02  # a factor that moved less than this, and stays in doubt, says nothing
INFORMED_DOUBT = 0.7
IMPLAUSIBLE_SPREADS = 4.0
TOLERATED_MISFIT = 0.05
FASTER_THAN_MEASURED = 1.25

_SUBJECTS = {
    "compute": "the GPUs' speed",
    "model": "the model's work",
    "launch": "the host's speed",
    "overhead": "the time between steps",
    "evenness": "the GPUs' evenness",
    "interconnect": "the path between a node's GPUs",
    "network": "the network",
}


@dataclass(frozen=True)
class Finding:
    """One fitted factor: a speed relative to simdist's own assumption, and what it means."""

    speed: float
    meaning: str


def findings(fit: BaselineFit, resolved: Resolved, job: Job) -> dict[str, Finding]:
    """`job` is the resolved one with the factors applied."""
    return {
        name: Finding(estimate.speed, _meaning(name, estimate.speed, job))
        for name, estimate in fit.estimates_for(resolved).items()
        if _says_something(estimate)
    }


def baseline_warnings(fit: BaselineFit, resolved: Resolved) -> list[str]:
    warnings = undescribed_runs(fit) + [
        f"No plausible machine explains baseline {number}: the best fit is {abs(misfit):.0%} too "
        + (
            "slow. Check its `set`."
            if misfit > 0
            else "fast. Check its `set`, and what else may have held it up."
        )
        for number, misfit in enumerate(fit.misfits, 1)
        if abs(misfit) > TOLERATED_MISFIT
    ]
    used, applied = {name for name, _ in slots_of(resolved)}, fit.estimates_for(resolved)
    for (name, _), estimate in fit.estimates.items():
        if name in used and name not in applied and _says_something(estimate):
            warnings.append(
                f"What the baselines showed about {_SUBJECTS[name]} lapses: that hardware has changed. "
                f"The old ran at {estimate.speed:.0%} of the usual speed; the new is taken to be usual."
            )
        elif abs(math.log(estimate.speed)) > IMPLAUSIBLE_SPREADS * estimate.prior:
            warnings.append(
                f"The baselines only fit with {_SUBJECTS[name]} at {estimate.speed:.2g} times the usual "
                "speed, which is not plausible. Check that each `set` gives the run's GPUs and batch, "
                "that step_s is in seconds, and that samples_per_s is the whole job's. "
                "If so, `simdist explain` weighs other faults."
            )
        elif name in applied and estimate.speed > FASTER_THAN_MEASURED and is_measured(name, resolved):
            warnings.append(_faster_than_measured(name, estimate.speed, fit))
    if "model" in applied and all(run.resolved.job.gpu != resolved.job.gpu for run in fit.runs):
        warnings.append(
            "No baseline ran on this GPU, so the model is taken to speed up as a large matrix product does."
        )
    return list(dict.fromkeys(warnings))


def _faster_than_measured(name: str, speed: float, fit: BaselineFit) -> str:
    are_wide = all(
        run.resolved.job.numerics.gradient_bytes == 4
        and run.resolved.scenario.sync.compression.kind == "none"
        for run in fit.runs
    )
    return (
        f"The baselines only fit with {_SUBJECTS[name]} {speed - 1:.0%} faster than it was measured to be, "
        "so the runs probably sent less than simdist assumes."
    ) + " If their gradients travelled in 16 bits, say so in the file: `sync.compression: fp16`." * are_wide


def undescribed_runs(fit: BaselineFit) -> list[str]:
    return [
        f"Baseline {number} ran, but as described it would not fit in memory, so a setting is missing. "
        "Give the run's sync.sharding, training.recompute or training.lora_rank before trusting any figure: "
        "in the file or when importing, since --set leaves baselines as they are."
        for number, run in enumerate(fit.runs, 1)
        if run.cannot_have_fitted
    ]


def _says_something(estimate: Estimate) -> bool:
    moved = abs(math.log(estimate.speed)) > max(NOTABLE_CHANGE, estimate.prior / 4)
    return moved or estimate.doubt < INFORMED_DOUBT


def _meaning(name: str, speed: float, job: Job) -> str:
    node = job.cluster.node
    match name:
        case "network":
            rated = format_rate(node.nics * job.rated_nic_bytes_per_s, bits=True)
            return f"your network delivers {format_rate(job.node_bytes_per_s, bits=True)} of its {rated}"
        case "interconnect":
            return f"traffic between a node's GPUs moves at {speed:.0%} of the usual rate"
        case "overhead":
            return f"your GPUs stand idle for {format_duration(job.step_overhead_s)} between steps"
        case "evenness":
            return f"your GPUs wait for each other {1 / speed:.0%} as long as usual"
        case "launch":
            return f"your host launches kernels at {speed:.0%} of the usual rate"
        case "model":
            return (
                f"one micro-batch computes for {format_duration(sum(layer.seconds for layer in job.layers))}"
            )
    return f"your GPUs compute at {speed:.0%} of the expected speed"
