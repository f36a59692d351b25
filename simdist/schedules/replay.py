"""A captured step: its stretches of work, and its transfers between them, as the script ordered them."""

from simdist.engine.ops import Compute, Message, Signal, Transfer
from simdist.job.job import Replay, ReplayedTransfer
from simdist.schedules.program_builder import BuildContext, ProgramBuilder, wait


class Replaying:
    """It stands in for the passes, the strategy and the optimizer alike."""

    def __init__(self, context: BuildContext, replay: Replay) -> None:
        self.context, self.replay = context, replay

    def add_to(self, builder: ProgramBuilder) -> None:
        """Adds the whole step. It ends when every transfer has."""
        builder.passes.clear()
        ends = [*map(self._end_of, range(len(self.replay.transfers)))]
        for transfer, end in zip(self.replay.transfers, ends, strict=True):
            self._queue(builder, transfer, end)
        for index, (segment, timed) in enumerate(zip(self.replay.segments, builder.job.layers, strict=True)):
            cause = "optimizer" if segment.layer.name == "update" else "compute"
            after, block = [ends[number] for number in segment.waits], self.context.block((timed.forward,))
            builder.tail.append(
                Compute(segment.layer.name, cause, block, after, ("ran", index + 1), segment.drains)
            )
        last = [ops[-1].signal for ops in builder.streams.values()]
        builder.tail.append(wait("wait for transfers", "gradient_sync", *last))

    def _queue(self, builder: ProgramBuilder, transfer: ReplayedTransfer, end: Signal) -> None:
        facts = transfer.facts
        name = facts.op.replace("_", "-") if transfer.groups else f"copy {facts.op.replace('_', ' the ')}"
        ops = builder.streams[f"group {facts.queue}" if transfer.groups else name]
        after = [
            *map(self._end_of, facts.after),
            *[("ran", transfer.after_segments)] * bool(transfer.after_segments),
        ]
        drag = builder.job.gradients.transport.drag if facts.cause == "gradient_sync" else 0.0
        ops += [
            Transfer(name, facts.cause, message, after, None, drag) for message in self._messages(transfer)
        ]
        ops[-1].signal = end

    def _messages(self, transfer: ReplayedTransfer) -> tuple[Message, ...]:
        op, size_bytes, context = transfer.facts.op, transfer.facts.size_bytes, self.context
        if op == "to_host" or op == "from_host":
            return (context.host_copy(size_bytes, outward=op == "to_host"),)
        assert transfer.groups
        algorithm = context.job.gradients.algorithm if op == "all_reduce" else "auto"
        lowered = context.gradient_collectives.lower(op, transfer.groups, size_bytes, algorithm)
        return lowered.messages or (context.barrier(),)  # a lone replica sends nothing

    @staticmethod
    def _end_of(number: int) -> Signal:
        return "transfer", number
