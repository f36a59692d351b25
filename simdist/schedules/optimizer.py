"""The optimizer step, on the GPU or offloaded to its host."""

import math

from simdist.engine.ops import NO_GROUP, Block, Channel, Compute, Ints, Message, Piece, Transfer
from simdist.hardware.fabric import Fabric
from simdist.hardware.node import Link
from simdist.hardware.traffic import host_copies, per_node
from simdist.job.job import Job
from simdist.schedules.pipeline import add_tied_exchange
from simdist.schedules.program_builder import ProgramBuilder

UPDATED = "updated"
TENSORS_PER_LAUNCH = 8  # multi-tensor kernels take dozens each, but a step is several of them


def add_optimizer(builder: ProgramBuilder) -> None:
    """Raises `UPDATED` when this GPU's share of the weights is new."""
    job, update = builder.job, builder.job.update
    add_tied_exchange(builder)
    layers = job.stage_layers(builder.stage)
    owned = job.updated_parameters(layers)
    if update.host_bytes_per_s:
        _offload(builder, owned, update.host_bytes_per_s)
        return
    tensors = sum(tensor.trained for layer in layers for tensor in layer.tensors)
    launch_s = update.launch_s * math.ceil(tensors / TENSORS_PER_LAUNCH)
    block = Block((Piece(job.update_s(owned)),), launch_s)
    builder.tail.append(Compute("optimizer", "optimizer", block, signal=UPDATED))


def _offload(builder: ProgramBuilder, owned: float, host_bytes_per_s: float) -> None:
    group_of = (builder.context.stage_of == builder.stage) + NO_GROUP
    channels = offload_channels(builder.context.fabric, group_of, host_bytes_per_s)
    for (name, channel), bytes_per_parameter in zip(
        channels.items(), offload_bytes(builder.job), strict=True
    ):
        builder.tail.append(Transfer(name, "optimizer", Message(channel, owned * bytes_per_parameter)))
    builder.tail[-1].signal = UPDATED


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
