"""The order in which a pipeline stage runs its passes. Each schedule is a function in `ORDERS`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from simdist.scenario.schema import Schedule

Kind = Literal["forward", "backward", "weights"]


class Action(NamedTuple):
    """One micro-batch through one chunk. `weights` is the part of a backward pass that nobody waits for."""

    kind: Kind
    chunk: int
    micro_batch: int


class Position(NamedTuple):
    stage: int
    stages: int
    virtual_stages: int
    micro_batches: int

    @property
    def stages_after(self) -> int:
        return self.stages - 1 - self.stage


def gpipe(at: Position) -> list[Action]:
    """All forward passes, then all backward passes (Huang et al., 2019)."""
    return _alternate(*_plain_passes(at), ahead=at.micro_batches)


def one_forward_one_backward(at: Position) -> list[Action]:
    """PipeDream-Flush (Narayanan et al., 2021)."""
    return _alternate(*_plain_passes(at), ahead=at.stages_after)


def interleaved(at: Position) -> list[Action]:
    """Megatron's: rounds of micro-batches visit each of the stage's chunks in turn."""
    count = max(at.micro_batches // at.stages, 1)
    rounds = [range(at.micro_batches * i // count, at.micro_batches * (i + 1) // count) for i in range(count)]
    chunks = range(at.stage, at.stages * at.virtual_stages, at.stages)
    forwards = [
        Action("forward", chunk, batch) for batches in rounds for chunk in chunks for batch in batches
    ]
    backwards = [
        Action("backward", chunk, batch) for batches in rounds for chunk in chunks[::-1] for batch in batches
    ]
    longest = max(map(len, rounds))
    return _alternate(forwards, backwards, ahead=(at.virtual_stages - 1) * longest + 2 * at.stages_after)


def zero_bubble_1p(at: Position) -> list[Action]:
    """ZB-H1 (Qi et al., 2024): later stages put off weight gradients, up to the first stage's memory."""
    return _with_weights(one_forward_one_backward(at), lag=at.stage)


def zero_bubble_2p(at: Position) -> list[Action]:
    """ZB-H2: more forward passes fill the wait for the first backward pass, for twice the memory."""
    return _with_weights(_alternate(*_plain_passes(at), ahead=2 * at.stages_after), lag=2 * at.stage)


ORDERS: dict[Schedule, Callable[[Position], list[Action]]] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero-bubble-1p": zero_bubble_1p,
    "zero-bubble-2p": zero_bubble_2p,
}


def _plain_passes(at: Position) -> tuple[list[Action], list[Action]]:
    batches = range(at.micro_batches)
    forwards = [Action("forward", at.stage, batch) for batch in batches]
    return forwards, [Action("backward", at.stage, batch) for batch in batches]


def _alternate(forwards: list[Action], backwards: list[Action], ahead: int) -> list[Action]:
    """`ahead` forward passes, then one of each in turn, then the backward passes that are left."""
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def _with_weights(actions: list[Action], lag: int) -> list[Action]:
    """Adds each micro-batch's weight gradients `lag` backward passes after its own."""
    ordered, owed = [], []
    for action in actions:
        ordered.append(action)
        if action.kind == "backward":
            owed.append(action._replace(kind="weights"))
            if len(owed) > lag:
                ordered.append(owed.pop(0))
    return ordered + owed
