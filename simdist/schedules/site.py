"""What all of a job's stages share while their programs are written."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from simdist.cost.collectives import Collectives
from simdist.engine.ops import Block, Compute, Message, Piece, Signal
from simdist.hardware.fabric import Fabric
from simdist.job.job import Job, Timed
from simdist.schedules.conditions import Conditions


class Site:
    def __init__(self, job: Job, conditions: Conditions) -> None:
        self.job, self.conditions = job, conditions
        self.fabric = Fabric(job.cluster)
        self.model_collectives = Collectives(self.fabric, job.model_transport)
        self.gradient_collectives = Collectives(self.fabric, job.gradients.transport)
        self.rank = np.arange(job.layout.gpus)
        self.stage_of = self.rank // job.layout.stage_gpus
        self.block = cache(self._block)
        self.barrier = cache(lambda: Message(self.fabric.channel("everyone", np.zeros_like(self.rank))))
        self._pieces = cache(self._lower)

    def streaming(self, name: str, cause: str, size_bytes: float, signal: Signal = None) -> Compute:
        """A memory-bound kernel of its own."""
        block = Block((Piece(size_bytes / self.job.stream_bytes_per_s),), self.job.update.launch_s)
        return Compute(name, cause, block, signal=signal)

    def _block(self, layers: Sequence[Timed]) -> Block:
        pieces, carried_s = [], 0.0
        for layer in layers:
            for work_s, message, beside_s in self._pieces(layer):
                carried_s += work_s
                if message:
                    pieces.append(Piece(carried_s, message, beside_s))
                    carried_s = 0.0
        return Block((*pieces, Piece(carried_s)), sum(layer.launch_s for layer in layers))

    def _lower(self, layer: Timed) -> list[Piece]:
        pieces = []
        for seconds, exchange, beside_s in layer.work:
            message = None
            if exchange:
                groups = self.job.layout.groups(exchange.axis)
                (message,) = self.model_collectives.lower(exchange.op, groups, exchange.size_bytes).messages
            pieces.append(Piece(seconds, message, beside_s))
        return pieces


def wait(name: str, cause: str, *after: Signal, signal: Signal = None) -> Compute:
    """Holds the main stream until the signals `after` are raised."""
    return Compute(name, cause, _NOTHING, after, signal)


_NOTHING = Block(())
