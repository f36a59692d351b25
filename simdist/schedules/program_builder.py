"""One stage's program while each strategy adds its ops to it, and what all stages share meanwhile."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np

from simdist.cost.collectives import Collectives
from simdist.engine.ops import MAIN, Block, Compute, Message, Op, Piece, Program, Signal, Transfer
from simdist.hardware.fabric import Fabric
from simdist.hardware.tiling import Tiling
from simdist.job.job import Job, TimedPass
from simdist.job.pipeline_schedules import Kind
from simdist.schedules.lowering import Lowering, Pass
from simdist.schedules.variation import Conditions

_NOTHING = Block(())


class BuildContext(Lowering):
    """What all the stages of one draw share: its lowering, its conditions, and blocks made only once."""

    def __init__(self, job: Job, conditions: Conditions, tiling: Tiling) -> None:
        fabric = Fabric(job.cluster, tiling)
        super().__init__(job, fabric, partial(Collectives, fabric))
        self.conditions = conditions
        self.block = cache(self._block)
        self.barrier = cache(lambda: Message(fabric.channel("everyone", np.zeros_like(self.stage_of))))

    def streaming(self, name: str, cause: str, size_bytes: float, signal: Signal = None) -> Compute:
        """A memory-bound kernel of its own."""
        block = Block((Piece(size_bytes / self.job.stream_bytes_per_s),), self.job.update.launch_s)
        return Compute(name, cause, block, signal=signal)

    def _block(self, layers: Sequence[TimedPass]) -> Block:
        pieces, carried_s = [], 0.0
        for layer in layers:
            for work_s, message, beside_s in self.pieces(layer):
                carried_s += work_s
                if message:
                    pieces.append(Piece(carried_s, message, beside_s))
                    carried_s = 0.0
        return Block((*pieces, Piece(carried_s)), sum(layer.launch_s for layer in layers))


def wait(name: str, cause: str, *after: Signal, signal: Signal = None) -> Compute:
    """Holds the main stream until the signals `after` are raised."""
    return Compute(name, cause, _NOTHING, after, signal)


class ProgramBuilder:
    """One stage's passes in their schedule's order, and the ops that strategies add to them."""

    def __init__(self, context: BuildContext, stage: int) -> None:
        self.context, self.job, self.stage = context, context.job, stage
        layout, forward = self.job.layout, self.job.chunks
        backward = {chunk: forward[chunk][::-1] for chunk in layout.chunks_of(stage)}
        self.passes = [
            Pass(action, forward[action.chunk] if action.kind == "forward" else backward[action.chunk])
            for action in layout.schedule.order(layout.position(stage))
        ]
        self.head: list[Op] = []  # on the main stream, before the passes
        self.tail: list[Op] = []  # and after them
        self.streams: dict[str, list[Op]] = defaultdict(list)

    def first_forwards(self) -> dict[int, Pass]:
        """By chunk, in the order in which they run."""
        return {p.action.chunk: p for p in self.passes if p.action[::2] == ("forward", 0)}

    def gradient_passes(self, *, last_only: bool) -> list[Pass]:
        """The passes that complete a micro-batch's gradients, or only those of the last one."""
        layout = self.job.layout
        kind = layout.schedule.last_kind
        first = layout.micro_batches - 1 if last_only else 0
        return [p for p in self.passes if p.action.kind == kind and p.action.micro_batch >= first]

    def end_of(self, one: Pass) -> Signal:
        """The signal that a pass raises as it ends."""
        return one.reached(len(one.layers))

    def send(
        self, stream: str, name: str, messages: Iterable[Message], after: Iterable[Signal], drag: float = 0.0
    ) -> Signal:
        """Queues messages for keeping the replicas alike. Returns the signal of their end."""
        ops, signal = self.streams[stream], None
        after = tuple(after)
        for message in messages:
            signal = stream, len(ops)
            ops.append(Transfer(name, "gradient_sync", message, after, signal, drag))
        return signal

    def program(self) -> Program:
        """All that was added, as the engine's streams of ops."""
        block_of, main = cache(self._block), list(self.head)
        # A stage's host learns from the device that its input has come, so it cannot run ahead.
        host_waits = self.job.layout.pipeline > 1 or self.job.reads_routing
        for one in self.passes:
            action, waits, stops = one.action, one.waits, one.stops
            kind, chunk, turn = action
            name, start = f"{kind} {turn} of chunk {chunk}", 0
            drains = host_waits and kind != "weights"
            for end in sorted({0, len(one.layers), *waits, *stops})[1:]:
                block, signal = block_of(kind, chunk, start, end), (action, end) if end in stops else None
                main.append(Compute(name, "compute", block, waits.get(start, ()), signal, drains, turn))
                main += stops.get(end, ())
                start, drains = end, False
        return {MAIN: main + self.tail, **{name: ops for name, ops in self.streams.items() if ops}}

    def _block(self, kind: Kind, chunk: int, start: int, end: int) -> Block:
        layers = self.job.chunks[chunk][:: 1 if kind == "forward" else -1]
        return self.context.block(tuple(getattr(layer, kind) for layer in layers[start:end]))
