"""The optimizer step, on the GPU or offloaded to its host."""

import math

from simdist.engine.ops import NO_GROUP, Block, Channel, Compute, Ints, Message, Piece, Transfer
from simdist.hardware.fabric import Fabric
from simdist.hardware.host_traffic import host_copies, per_node
from simdist.hardware.node import Link
from simdist.job.job import Job
from simdist.schedules.draft import Draft
from simdist.schedules.pipeline import add_tied_exchange

UPDATED = "updated"
TENSORS_PER_LAUNCH = 8  # multi-tensor kernels take dozens each, but a step is several of them


def add_optimizer(draft: Draft) -> None:
    """Raises `UPDATED` when this GPU's share of the weights is new."""
    job, update = draft.job, draft.job.update
    add_tied_exchange(draft)
    tensors = [
        tensor for layer in job.stage_layers(draft.stage) for tensor in layer.tensors if tensor.trained
    ]
    shards = {expert: job.optimizer_shards(expert) for expert in (False, True)}
    owned = sum(tensor.size / shards[tensor.expert] for tensor in tensors)
    if update.host_bytes_per_s:
        _offload(draft, owned, update.host_bytes_per_s)
        return
    launch_s = update.launch_s * math.ceil(len(tensors) / TENSORS_PER_LAUNCH)
    block = Block((Piece(owned * update.bytes_per_parameter / job.stream_bytes_per_s),), launch_s)
    draft.tail.append(Compute("optimizer", "optimizer", block, signal=UPDATED))


def _offload(draft: Draft, owned: float, host_bytes_per_s: float) -> None:
    group_of = (draft.site.stage_of == draft.stage) + NO_GROUP
    channels = offload_channels(draft.site.fabric, group_of, host_bytes_per_s)
    for (name, channel), bytes_per_parameter in zip(channels.items(), offload_bytes(draft.job), strict=True):
        draft.tail.append(Transfer(name, "optimizer", Message(channel, owned * bytes_per_parameter)))
    draft.tail[-1].signal = UPDATED


def offload_channels(fabric: Fabric, group_of: Ints, host_bytes_per_s: float) -> dict[str, Channel]:
    """The phases of an offloaded step, in order."""
    cpus = Link("the host's optimizer", None, host_bytes_per_s)
    phases = (
        ("gradients to the host", lambda gpus: host_copies(fabric, gpus, outward=True)),
        ("optimizer", lambda gpus: {cpus: float(len(gpus))}),
        ("weights from the host", lambda gpus: host_copies(fabric, gpus, outward=False)),
    )
    return {name: fabric.channel(name, group_of, per_node(fabric, group_of, usage)) for name, usage in phases}


def offload_bytes(job: Job) -> tuple[float, ...]:
    """For each parameter, in each of those phases."""
    return job.numerics.gradient_bytes, job.update.fused_bytes_per_parameter, job.numerics.value_bytes
