"""A rank's run in sentences, and what to doubt in it."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from simdist.readers.trace.rank import Rank
from simdist.readers.trace.scenario import loader_settings, why_no_profile
from simdist.readers.trace.steps import is_update
from simdist.readers.unlisted_gpus import unlisted_gpu
from simdist.scenario.words import format_duration, format_size

NOTABLE_SHARE = 0.15  # of a step
UNEVEN_STEPS = 1.5  # the longest over the shortest


def summary(rank: Rank, facts: dict[str, Any]) -> Iterator[str]:
    where = f" on {rank.device_name}" if rank.device_name else ""
    who = f", rank {rank.number or 0} of {rank.world_size}" if (rank.world_size or 1) > 1 else ""
    batch = f" at batch {rank.batch}" if rank.batch else ""
    yield f"A PyTorch profiler trace{where}{who}: a step takes {format_duration(rank.pace.step_s)}{batch}."
    hosts_s = [step.host_s for step in rank.pace.steady]
    if (host_s := max(median(hosts_s), fmean(hosts_s))) < 0.95 * rank.pace.step_s:
        yield f"The host's own steps take {format_duration(host_s)}, but the GPU falls behind them."
    if rank.shows_work:
        parts = (f"{name} {format_duration(part_s)}" for name, part_s in rank.pace.split_s.items() if part_s)
        yield f"Of that: {', '.join(parts)}."
    if facts["communication_s"]:
        sent = f", for {format_size(facts['gradient_bytes'])} of gradients" if rank.buckets else ""
        yield f"Hidden or not, communication runs for {format_duration(facts['communication_s'])}{sent}."
    if rank.layers:
        yield f"It times {len(rank.layers)} layers, which --json lists."


def warnings(rank: Rank) -> Iterator[str]:
    yield from _of_the_recording(rank)
    if rank.step.passes:
        yield from _of_the_job(rank)
    if rank.shows_work:
        yield from _of_the_waits(rank)
        if cause := why_no_profile(rank):
            yield f"The trace gives no profile of the model, since {cause}."


def why_no_baseline(rank: Rank) -> str | None:
    if not rank.step.passes:
        return "it shows no backward pass, as in inference or under CUDA graphs"
    if not any(map(is_update, rank.step.host)) and any(map(is_update, rank.trace.host)):
        return "its steps are passes of one accumulation; record two whole optimizer steps"
    if rank.trace.devices_used > 1:
        return "the process drives several GPUs"
    return None


def _of_the_recording(rank: Rank) -> Iterator[str]:
    times_s = [step.seconds for step in rank.pace.steady]
    if rank.step.previous_finish_s is None:
        yield "The trace has no two steps in a row, so its step may be warm-up; record several."
    if max(times_s) > UNEVEN_STEPS * min(times_s):
        least, most, mean = map(format_duration, (min(times_s), max(times_s), fmean(times_s)))
        yield f"Its steps range from {least} to {most}, with a mean of {mean}; record more to be sure."
    if cause := why_no_baseline(rank):
        yield f"The trace gives no baseline, since {cause}."
    if rank.step.passes and not rank.shows_work:
        yield (
            "The GPU's work was not recorded, so the step is the host's, which may run ahead; "
            "add ProfilerActivity.CUDA to the profiler's activities."
        )


def _of_the_job(rank: Rank) -> Iterator[str]:
    if rank.device_name and not rank.gpu:
        yield unlisted_gpu(rank.device_name)
    if rank.world_size is None:
        yield "The trace does not say how many GPUs ran; the baseline is taken to be of the scenario's."
    if rank.model_traffic:
        yield (
            f"The run uses {', '.join(rank.model_traffic)}, so it is not plain data parallelism; "
            "set parallel and sync.sharding as it had them."
        )


def _of_the_waits(rank: Rank) -> Iterator[str]:
    shares = {name: part_s / rank.pace.step_s for name, part_s in rank.pace.split_s.items()}
    if shares["idle"] > NOTABLE_SHARE:
        yield (
            f"{shares['idle']:.0%} of the step waits for the host, which the profiler itself slows; "
            "a step timed without it is a better baseline."
        )
    if shares["communication"] > NOTABLE_SHARE:
        yield "Communication includes waits for slower ranks, which one trace cannot tell from a slow link."
    if loader_settings(rank, 1):
        yield (
            "The loader holds the step up. input.samples_per_s is a whole node's, with such a loader for "
            "each GPU: change it along with cluster.gpus_per_node."
        )
