"""Pipeline schedules. Each is one record in `SCHEDULES`, and no other code tests a schedule's name."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product
from typing import Literal, NamedTuple

from simdist.errors import SimulationError

Kind = Literal["forward", "backward", "weights"]
KINDS: tuple[Kind, ...] = ("forward", "backward", "weights")


class Action(NamedTuple):
    """One micro-batch through one chunk. `weights` is the part of a backward pass that nobody waits for."""

    kind: Kind
    chunk: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind} pass of micro-batch {self.micro_batch} through chunk {self.chunk}"


class StagePosition(NamedTuple):
    """A stage's place in its pipeline, whose `stages × virtual_stages` chunks are numbered in model order."""

    stage: int
    stages: int
    virtual_stages: int
    micro_batches: int

    @property
    def stages_after(self) -> int:
        return self.stages - 1 - self.stage


def looped(chunk: int, stages: int) -> int:
    """Deals the chunks to the stages in turn."""
    return chunk % stages


@dataclass(frozen=True)
class PipelineSchedule:
    """When each stage runs which pass. It holds no times: a pass starts as soon as its input has come."""

    name: str  # as `parallel.schedule` gives it
    order: Callable[[StagePosition], list[Action]]  # one stage's passes in a step
    stage_of: Callable[[int, int], int] = (
        looped  # of a chunk, among so many stages; stage s starts with chunk s
    )
    virtual_stages: int = 1  # the chunks on each stage; if above 1, `parallel.virtual_stages` may change it
    wants_whole_rounds: bool = False  # the search then tries only multiples of the stages as micro-batches
    splits_backward: bool = False  # `weights` passes compute the weight gradients
    overlaps_steps: bool = False  # a stage may begin its next step before the others end; the search skips it
    pytorch_name: str | None = None  # in `torch.distributed.pipelining`, which calls it "Schedule" + this

    @property
    def last_kind(self) -> Kind:
        """The pass that completes a micro-batch's gradients, and frees its activations."""
        return "weights" if self.splits_backward else "backward"

    @cache  # noqa: B019 (the records last as long as the program)
    def shortened(self, at: StagePosition) -> StagePosition:
        """With fewer micro-batches, where the stage then holds as many activations at its peak."""
        two, three = (at._replace(micro_batches=rounds * at.stages) for rounds in (2, 3))
        has_like_rounds = at.virtual_stages == 1 or at.micro_batches % at.stages == 0
        is_longer = has_like_rounds and at.micro_batches > two.micro_batches
        return two if is_longer and most_in_flight(self, two) == most_in_flight(self, three) else at

    def validate(self, stages: int, virtual_stages: int, micro_batches: int) -> None:
        """Raises `SimulationError` unless every pass runs once, on its stage, and none waits for ever."""
        kinds = KINDS[: KINDS.index(self.last_kind) + 1]
        orders = []
        for stage, chunks in enumerate(chunks_by_stage(self, stages, virtual_stages)):
            if len(chunks) != virtual_stages or chunks[0] != stage:
                raise SimulationError(
                    f"stage {stage} of {self.name} must hold {virtual_stages} chunks, from chunk {stage} on"
                )
            orders.append(deque(self.order(StagePosition(stage, stages, virtual_stages, micro_batches))))
            passes = set(product(kinds, chunks, range(micro_batches)))
            if len(orders[-1]) != len(passes) or not passes.issubset(orders[-1]):
                raise SimulationError(f"stage {stage} of {self.name} does not run each of its passes once")
        last_chunk, done = stages * virtual_stages - 1, set[Action | None]([None])
        while ready := [order for order in orders if order and _input_of(order[0], last_chunk) in done]:
            done.update(map(deque.popleft, ready))
        for stage, order in enumerate(orders):
            if order:
                stuck = (
                    f"stage {stage} cannot run the {order[0]} before the {_input_of(order[0], last_chunk)}"
                )
                raise SimulationError(f"{self.name} deadlocks: {stuck}")


def gpipe(at: StagePosition) -> list[Action]:
    """All forward passes, then all backward passes (Huang et al., 2019)."""
    return _alternate(*_plain_passes(at), ahead=at.micro_batches)


def one_forward_one_backward(at: StagePosition) -> list[Action]:
    """PipeDream-Flush (Narayanan et al., 2021)."""
    return _alternate(*_plain_passes(at), ahead=at.stages_after)


def interleaved(at: StagePosition) -> list[Action]:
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


def zero_bubble_1p(at: StagePosition) -> list[Action]:
    """ZB-H1 (Qi et al., 2024): later stages put off weight gradients, up to the first stage's memory."""
    return _with_weights(one_forward_one_backward(at), lag=at.stage)


def zero_bubble_2p(at: StagePosition) -> list[Action]:
    """ZB-H2: more forward passes fill the wait for the first backward pass, for twice the memory."""
    return _with_weights(_alternate(*_plain_passes(at), ahead=2 * at.stages_after), lag=2 * at.stage)


PLAIN = PipelineSchedule("1f1b", one_forward_one_backward, pytorch_name="1F1B")
INTERLEAVED = PipelineSchedule(
    "interleaved", interleaved, virtual_stages=2, wants_whole_rounds=True, pytorch_name="Interleaved1F1B"
)
ZERO_BUBBLE = PipelineSchedule("zero-bubble-1p", zero_bubble_1p, splits_backward=True)
SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        PipelineSchedule("gpipe", gpipe, pytorch_name="GPipe"),
        PLAIN,
        INTERLEAVED,
        ZERO_BUBBLE,
        PipelineSchedule("zero-bubble-2p", zero_bubble_2p, splits_backward=True, overlaps_steps=True),
    )
}


@cache
def chunks_by_stage(schedule: PipelineSchedule, stages: int, virtual_stages: int) -> list[tuple[int, ...]]:
    """The chunks that each stage holds, in model order."""
    homes = [schedule.stage_of(chunk, stages) for chunk in range(stages * virtual_stages)]
    return [tuple(chunk for chunk, home in enumerate(homes) if home == stage) for stage in range(stages)]


@cache
def most_in_flight(schedule: PipelineSchedule, at: StagePosition) -> int:
    """The most forward passes whose activations the stage holds at once."""
    changes = ((kind == "forward") - (kind == schedule.last_kind) for kind, _, _ in schedule.order(at))
    return max(accumulate(changes))


def _input_of(action: Action, last_chunk: int) -> Action | None:
    """The pass that must have ended before this one starts."""
    kind, chunk, micro_batch = action
    if kind == "forward":
        return Action("forward", chunk - 1, micro_batch) if chunk else None
    if kind == "weights":
        return Action("backward", chunk, micro_batch)
    return (
        Action("forward", chunk, micro_batch) if chunk == last_chunk else Action(kind, chunk + 1, micro_batch)
    )


def _plain_passes(at: StagePosition) -> tuple[list[Action], list[Action]]:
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
