"""What a practitioner would try against each cause of lost time. Only simulation says whether it helps."""

import math
from collections.abc import Callable

from simdist.analysis.baselines.factors import ENDLESS_SAMPLES_PER_S, shared_ranks
from simdist.analysis.explaining.case import Case, batches
from simdist.analysis.explaining.remedy import Remedies, Remedy, rebatched, relaid
from simdist.analysis.explaining.traffic_remedies import (
    for_gradients,
    for_host_links,
    for_links,
    for_model_traffic,
    for_sharding,
)
from simdist.job.software import NEWEST_YEAR, usual_attention
from simdist.scenario.schema import is_32_bit
from simdist.scenario.words import format_number, ranks_in_words

NOTABLE_SHARE = 0.02  # of the step; a smaller loss is not worth a remedy


def remedies_for(case: Case) -> list[Remedy]:
    """Those that could shorten a notable part of the step, and those that undo a known mistake."""
    found, prediction = [*_mistakes(case)], case.prediction
    for remedies, causes in _CAUSES_WITHIN_REACH.items():
        if sum(prediction.breakdown_s[cause] for cause in causes) > NOTABLE_SHARE * prediction.step_s:
            found += remedies(case)
    return list({remedy.action: remedy for remedy in found}.values())


def _mistakes(case: Case) -> Remedies:
    """One of these can hide behind another, so each is tried even if it costs nothing now."""
    scenario, job = case.filled, case.job
    cluster, feed = scenario.cluster, job.feed
    if feed and feed.shared and feed.samples_per_s and cluster.nodes > 1:
        yield Remedy("Give each node an input pipeline of its own", {"input.shared": False})
    if feed and feed.rpc:
        yield Remedy("Read samples on the workers, and feed none by RPC", {"input.feed": "local"})
    if feed and not feed.prefetch:
        yield Remedy("Prefetch the next batch", {"input.prefetch": True})
    if job.gpus_per_process > 1:
        action = "Run one process for each GPU"
        if scenario.software.launcher == "per-job":
            action = "Drop the in-graph master, and run one process for each GPU"
        nccl = {"sync.transport": "nccl"} if scenario.sync.transport == "copy" else {}
        yield Remedy(action + ", with NCCL" * bool(nccl), {"software.launcher": "per-gpu", **nccl})
    shared, slow = shared_ranks(case.resolved), [rank for rank in cluster.slow_gpus if rank < job.layout.gpus]
    if shared:
        yield Remedy(f"Move the other job off {ranks_in_words(shared)}", {"cluster.shared_gpus": None})
    if slow:
        yield Remedy(f"Repair or replace {ranks_in_words(slow)}", {"cluster.slow_gpus": None}, "hardware")
    if shared and slow:
        both = {"cluster.shared_gpus": None, "cluster.slow_gpus": None}
        yield Remedy(f"Move the other job, and also repair {ranks_in_words(slow)}", both, "hardware")


def _input(case: Case) -> Remedies:
    feed, cluster = case.job.feed, case.job.cluster
    if not (feed and feed.samples_per_s):
        return
    never_short = case.changed({"input.samples_per_s": ENDLESS_SAMPLES_PER_S, "input.prefetch": True})
    enough = math.ceil(
        never_short.alone.prediction.samples_per_s * (cluster.gpus if feed.shared else cluster.node.gpus)
    )
    if enough > feed.samples_per_s:
        action = f"Load {format_number(enough)} samples/s, with more workers, faster storage or less decoding"
        shared = {"input.shared": True} if feed.shared else {}
        yield Remedy(action, {"input.samples_per_s": enough, **shared}, "hardware")


def _compiling(case: Case) -> Remedies:
    if not (case.filled.software.compiled or _is_opaque(case)):
        yield Remedy("Compile the model", {"software.compiled": True})


def _is_opaque(case: Case) -> bool:
    """Whether nothing is known of how its kernels would change."""
    return bool(case.filled.model.parameters) or not case.resolved.flops_per_sample


def _larger_batches(case: Case) -> Remedies:
    size, passes = case.job.layout.micro_batch, case.job.layout.micro_batches
    if passes == 1:
        yield Remedy(f"Double the batch, to {2 * size} a replica", batches(2 * size, 1), "mathematics")
    if passes % 2 == 0:
        yield rebatched(case, 2 * size)
    larger = (rebatched(case, size * merged) for merged in range(passes, 2, -1) if passes % merged == 0)
    if largest := next(
        (one for one in larger if (tried := case.if_possible(one.changes)) and not tried.is_too_large), None
    ):
        yield largest


def _compute(case: Case) -> Remedies:
    scenario, gpu = case.filled, case.job.gpu
    training = scenario.training
    if _is_opaque(case):
        return
    if training.precision == "fp32" and gpu.tf32_flops:
        yield Remedy("Allow TF32 in products", {"training.precision": "tf32"}, "mathematics")
    if is_32_bit(training.precision) and (narrow := case.resolved.job.gpu.mixed_precision):
        yield Remedy(f"Train in {narrow} mixed precision", {"training.precision": narrow}, "mathematics")
    elif scenario.software.attention and (best := usual_attention(gpu, NEWEST_YEAR)) != "standard":
        if scenario.software.attention != best:
            yield Remedy(f"Use FlashAttention {best[-1]}", {"software.attention": best})
        if gpu.fp8_flops and training.precision != "fp8":
            yield Remedy("Run the linear layers in fp8", {"training.precision": "fp8"}, "mathematics")
    for less in {"full": ("selective", "none"), "selective": ("none",)}.get(training.recompute, ()):
        yield Remedy(
            f"Recompute {'nothing' if less == 'none' else 'selectively'}", {"training.recompute": less}
        )


def _optimizer(case: Case) -> Remedies:
    scenario = case.filled
    if scenario.training.offload:
        yield Remedy("Keep the optimizer on the GPUs", {"training.offload": False})
    elif scenario.sync.sharding == "none" and case.job.layout.data > 1:
        yield Remedy("Shard the optimizer (ZeRO-1)", {"sync.sharding": "zero1"})


def _bubble(case: Case) -> Remedies:
    layout = case.job.layout
    size, passes, virtual = layout.micro_batch, layout.micro_batches, 2 * layout.virtual_stages
    interleaved = {"parallel.schedule": "interleaved", "parallel.virtual_stages": virtual}
    yield Remedy(f"Interleave {virtual} chunks on each stage", interleaved)
    if not layout.defers_weight_gradients:
        deferring = {"parallel.schedule": "zero-bubble-1p", "parallel.virtual_stages": None}
        yield Remedy("Use a zero-bubble schedule", deferring)
    for smaller in {size // 2 if size % 2 == 0 else 1, 1} - {size}:
        yield rebatched(case, smaller)
    if layout.pipeline % 2 == 0:
        yield Remedy("Halve the pipeline's depth", relaid(case, {"parallel.pipeline": layout.pipeline // 2}))
    yield Remedy("Double the number of micro-batches", batches(size, 2 * passes), "mathematics")


def _stragglers(case: Case) -> Remedies:
    servers, uneven = case.job.gradients.servers, case.job.unevenness
    if servers and servers.synchronous and (uneven.speeds or uneven.jitter):
        yield Remedy(
            "Do not wait for the slowest worker",
            {"sync.backup_workers": servers.backup_workers + 1},
            "mathematics",
        )


_CAUSES_WITHIN_REACH: dict[Callable[[Case], Remedies], tuple[str, ...]] = {
    _compute: ("compute",),
    _compiling: ("compute", "host"),
    _larger_batches: ("compute", "optimizer", "host", "gradient_sync", "model_traffic"),
    _optimizer: ("optimizer", "gradient_sync"),
    _input: ("input",),
    for_gradients: ("gradient_sync",),
    for_sharding: ("compute", "gradient_sync"),
    for_model_traffic: ("compute", "host", "model_traffic"),
    for_links: ("gradient_sync", "model_traffic"),
    for_host_links: ("optimizer", "input", "gradient_sync", "model_traffic"),
    _bubble: ("bubble",),
    _stragglers: ("straggler",),
}
