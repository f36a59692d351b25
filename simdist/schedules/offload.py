"""Saved activations that wait in host memory between a layer's two passes."""

from simdist.engine.ops import Signal, Transfer
from simdist.schedules.program_builder import ProgramBuilder

STREAM = "activations"


def add_activation_offload(builder: ProgramBuilder) -> None:
    """A layer's activations leave while the next layer runs, and return while that one goes backward."""
    ops = builder.streams[STREAM]

    def move(size_bytes: float, after: Signal, *, outward: bool) -> Signal:
        name = "activations to the host" if outward else "activations from the host"
        message = builder.context.host_copy(size_bytes, outward=outward)
        ops.append(Transfer(name, "model_traffic", message, [after], (STREAM, len(ops))))
        return ops[-1].signal

    for forward, backward in zip(builder.passes[::2], builder.passes[1::2], strict=True):
        count = len(forward.layers)
        moved = [
            (at, layer.offloaded_bytes * layer.usual_fill)
            for at, layer in enumerate(forward.layers[:-1])
            if layer.offloaded_bytes
        ]
        for at, size_bytes in moved:
            left = move(size_bytes, forward.reached(at + 1), outward=True)
            if at + 2 < count:
                forward.wait_at(at + 2, left)
        for at, size_bytes in reversed(moved):
            turn = count - 1 - at  # of the layer in the backward pass
            begun = backward.reached(turn - 1) if turn > 1 else builder.end_of(forward)
            backward.wait_at(turn, move(size_bytes, begun, outward=False))
