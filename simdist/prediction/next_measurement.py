"""The one cheap measurement that would narrow a wide interval most."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from simdist.formatting import counted
from simdist.job.memory import MemoryUse
from simdist.job.resolve import Resolved
from simdist.prediction.exposure import CALIBRATED_HOST_DOUBT, Exposure, Wait, host_can_be_calibrated

WIDE = 1.3  # an interval's high end over its low
WORTHWHILE = 0.2  # of its width, on a log scale

_IN_A_NODE, _NETWORKS = ("nvlink", "pcie"), ("rdma", "tcp")


@dataclass(frozen=True)
class NextMeasurement:
    """`low` and `high` are the interval that it would leave, as multiples of the step then predicted."""

    action: str
    command: str  # that measures it, or that takes its result
    low: float
    high: float


def next_measurement(
    resolved: Resolved,
    memory: MemoryUse,
    exposed: Exposure,
    bounds: Callable[[Exposure], tuple[float, float]],
) -> NextMeasurement | None:
    """None if the interval is narrow already, or if nothing cheap would help much."""
    low, high = bounds(exposed)
    if high / low < WIDE:
        return None
    options = (
        NextMeasurement(action, how, *bounds(after))
        for action, how, after in _options(resolved, memory, exposed)
    )
    best = min(options, key=lambda one: one.high / one.low, default=None)
    return best if best and best.high / best.low < (high / low) ** (1 - WORTHWHILE) else None


def _options(resolved: Resolved, memory: MemoryUse, exposed: Exposure) -> Iterator[tuple[str, str, Exposure]]:
    """Each with its command and the exposure after it. None takes more than two nodes."""
    job, waits = resolved.job, exposed.waits
    device = " --device cpu" * job.gpu.is_cpu
    if resolved.flops_per_sample and not (exposed.anchored or exposed.calibrated):
        is_known = host_can_be_calibrated(resolved)
        host = {"host": replace(waits["host"], doubt=CALIBRATED_HOST_DOUBT)} if is_known else {}
        command = "simdist calibrate capture SCENARIO" if job.replay else "simdist calibrate"
        after = replace(exposed, calibrated=True, waits=waits if job.replay else {**waits, **host})
        yield "Time the kernels on one device", command + device, after
    pilots: list[int] = []
    for nodes in range(1, min(job.cluster.nodes, 2) + 1):
        gpus = nodes * job.cluster.node.gpus
        measured = _measured(exposed, _IN_A_NODE + _NETWORKS * (nodes > 1))
        if resolved.scenario.sync.transport == ("gloo" if job.gpu.is_cpu else "nccl"):
            launch = f"srun --nodes {nodes} --ntasks-per-node {job.cluster.node.gpus}"
            action = f"Time the links on {counted(nodes, 'node')}"
            yield action, f"{launch} simdist calibrate links{device}", replace(exposed, waits=measured)
        if _runs_on(resolved, memory, gpus):
            # A slow run shows its cause only beside a smaller one.
            is_clear = exposed.anchored and not exposed.unexplained_more
            pilots = [nodes] if is_clear or gpus == job.layout.gpus else [*pilots, nodes]
            if gpus < job.layout.gpus:  # a node's time does not tell its links from its kernels
                measured = _measured(exposed, _NETWORKS * (nodes > 1))
            measured = {name: one for name, one in measured.items() if name != "host"}
            after = replace(
                exposed, waits=measured, anchored=True, doublings=math.log2(job.layout.gpus / gpus)
            )
            if len(pilots) > 1:
                after = replace(after, unsettled=0.0, unexplained_less=0.0, unexplained_more=0.0)
            yield *_timing(pilots, resolved), after


def _timing(pilots: list[int], resolved: Resolved) -> tuple[str, str]:
    """Each run states its size, since the scenario that takes it may be written for another."""
    nodes, gpus_per_node = resolved.job.cluster.nodes, resolved.job.cluster.node.gpus
    place = "this job's scenario"
    if resolved.scenario.software.trainer_file:  # which has no place for them
        place = "a scenario that has your trainer's file as `include`, and your `cluster.gpu`"
    sizes = " and on ".join(counted(one, "node") for one in pilots)
    where = f" on {sizes}" * (pilots != [nodes])
    runs = (
        f"- {{step_s: SECONDS, set: {{cluster.nodes: {one}, cluster.gpus_per_node: {gpus_per_node}}}}}"
        for one in pilots
    )
    return f"Time a few steps{where}, and add that to {place}", "\n".join(["baselines:", *runs])


def _measured(exposed: Exposure, names: tuple[str, ...]) -> dict[str, Wait]:
    return {
        name: Wait(one.exposed, one.busy, 0.0) if name in names else one
        for name, one in exposed.waits.items()
    }


def _runs_on(resolved: Resolved, memory: MemoryUse, gpus: int) -> bool:
    """Whether it could, with the same layout and micro-batch. `memory` is that of the job as it is."""
    layout = resolved.job.layout
    if gpus == layout.gpus:
        return not memory.is_too_large
    replicas, spare = divmod(gpus, layout.gpus // layout.data)
    if spare or replicas % layout.expert or resolved.job.replay:
        return False
    fewer = replace(layout, data=replicas, shard_group=math.gcd(layout.shard_group, replicas))
    return not MemoryUse.of(replace(resolved.job, layout=fewer)).is_too_large
