"""The optimizer step, on the GPU or offloaded to its host."""

import math

from simdist.engine.ops import NO_GROUP, Block, Compute, Message, Piece, Transfer
from simdist.hardware.host_traffic import host_copies, per_node
from simdist.hardware.node import Link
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
    shards = {
        expert: job.layout.shards(expert).size if job.gradients.zero_stage else 1 for expert in (False, True)
    }
    owned = sum(tensor.size / shards[tensor.expert] for tensor in tensors)
    if update.host_bytes_per_s:
        _offload(draft, owned, update.host_bytes_per_s)
        return
    launch_s = update.launch_s * math.ceil(len(tensors) / TENSORS_PER_LAUNCH)
    block = Block((Piece(owned * update.bytes_per_parameter / job.stream_bytes_per_s),), launch_s)
    draft.tail.append(Compute("optimizer", "optimizer", block, signal=UPDATED))


def _offload(draft: Draft, owned: float, host_bytes_per_s: float) -> None:
    job, site, fabric = draft.job, draft.site, draft.site.fabric
    group_of = (site.stage_of == draft.stage) + NO_GROUP
    cpus = Link("the host's optimizer", None, host_bytes_per_s)
    phases = (
        (
            "gradients to the host",
            job.numerics.gradient_bytes,
            lambda gpus: host_copies(fabric, gpus, outward=True),
        ),
        ("optimizer", job.update.fused_bytes_per_parameter, lambda gpus: {cpus: float(len(gpus))}),
        (
            "weights from the host",
            job.numerics.value_bytes,
            lambda gpus: host_copies(fabric, gpus, outward=False),
        ),
    )
    for name, bytes_per_parameter, usage in phases:
        channel = fabric.channel(name, group_of, per_node(fabric, group_of, usage))
        draft.tail.append(Transfer(name, "optimizer", Message(channel, owned * bytes_per_parameter)))
    draft.tail[-1].signal = UPDATED
