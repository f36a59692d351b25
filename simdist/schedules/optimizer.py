"""The optimizer step, on the GPU or offloaded to its host."""

import math

from simdist.engine.ops import Block, Compute, Piece, Transfer
from simdist.schedules.pipeline import add_tied_exchange
from simdist.schedules.program_builder import ProgramBuilder

UPDATED = "updated"


def add_optimizer(builder: ProgramBuilder) -> None:
    """Raises `UPDATED` when this GPU's share of the weights is new."""
    job, update = builder.job, builder.job.update
    add_tied_exchange(builder)
    layers = job.stage_layers(builder.stage)
    owned = job.updated_parameters(layers)
    if not update.host_bytes_per_s:
        tensors = sum(tensor.pieces for layer in layers for tensor in layer.tensors if tensor.trained)
        launch_s = update.launch_s * math.ceil(tensors * update.launches_per_tensor)
        builder.tail.append(Compute("optimizer", "optimizer", Block((Piece(job.update_s(owned)),), launch_s)))
    builder.tail += [Transfer(name, "optimizer", one) for name, one in builder.context.offloading(owned)]
    builder.tail[-1].signal = UPDATED
