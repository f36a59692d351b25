"""Pipeline schedules. Each is one record in `SCHEDULES`, and no other code tests a schedule's name."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate, product
from typing import Literal, NamedTuple

from simdist.errors import SimulationError

Kind = Literal["forward", "backward", "weights"]
KINDS: tuple[Kind, ...] = ("forward", "backward", "weights")

_REMEMBERED_POSITIONS = 2**13  # a search meets a few thousand


class Action(NamedTuple):
    """One micro-batch through one chunk. `weights` is the part of a backward pass that nobody waits for."""

    kind: Kind
    chunk: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind} pass of micro-batch {self.micro_batch} through chunk {self.chunk}"


Call = list[Action]  # passes in a row that send nothing until the last of them has ended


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


def v_shaped(chunk: int, stages: int) -> int:
    """Deals the chunks down the stages and up again, so that the first stage holds both ends of the model."""
    return min(chunk, 2 * stages - 1 - chunk)


@dataclass(frozen=True)
class PipelineSchedule:
    """When each stage runs which pass. It holds no times: a pass starts as soon as its input has come."""

    name: str  # as `parallel.schedule` gives it
    order: Callable[[StagePosition], list[Action]]  # one stage's passes in a step
    stage_of: Callable[[int, int], int] = (
        looped  # of a chunk, among so many stages; stage s starts with chunk s
    )
    virtual_stages: int = 1  # the chunks on each stage; if above 1, `parallel.virtual_stages` may change it
    fixes_virtual_stages: bool = False  # then it may not
    fewest_rounds: int = 0  # it refuses fewer micro-batches than so many for each stage
    steady_rounds: int = 2  # with so many for each stage, a step reaches the peak memory of any longer one
    regular_rounds: int = 1  # from so many for each stage on, more only lengthen the middle of an order
    wants_whole_rounds: bool = False  # the search then tries only multiples of the stages as micro-batches
    splits_backward: bool = False  # `weights` passes compute the weight gradients
    calls: Callable[[StagePosition], list[Call]] | None = None  # `order` in groups, unless each pass is alone
    overlaps_steps: bool = False  # a stage may begin its next step before the others end; the search skips it
    pytorch_name: str | None = None  # in `torch.distributed.pipelining`, which calls it "Schedule" + this

    @property
    def last_kind(self) -> Kind:
        """The pass that completes a micro-batch's gradients, and frees its activations."""
        return "weights" if self.splits_backward else "backward"

    def takes_virtual_stages(self, count: int) -> bool:
        """Whether each stage may hold so many chunks."""
        return count == self.virtual_stages or (self.virtual_stages > 1 and not self.fixes_virtual_stages)

    def joins_ends(self, stages: int, virtual_stages: int) -> bool:
        """Whether one stage holds both the first chunk and the last."""
        return self.stage_of(stages * virtual_stages - 1, stages) == 0

    def sent_after(self, at: StagePosition) -> dict[Action, Action]:
        """The stage's passes whose results leave late, each with the pass at whose end they do."""
        return {early: call[-1] for call in self.calls(at) for early in call[:-1]} if self.calls else {}

    def shortened(self, at: StagePosition) -> StagePosition:
        """With fewer micro-batches, where the stage then holds as many activations at its peak."""
        few = self.steady_rounds * at.stages
        has_like_rounds = not self.wants_whole_rounds or at.micro_batches % at.stages == 0
        if has_like_rounds and at.micro_batches > few and _levels_off(self, at.stages, at.virtual_stages):
            return StagePosition(at.stage, at.stages, at.virtual_stages, few)
        return at

    def validate(self, stages: int, virtual_stages: int, micro_batches: int) -> None:
        """Raises `SimulationError` unless every pass runs once, on its stage, and none waits for ever."""
        kinds = KINDS[: KINDS.index(self.last_kind) + 1]
        orders, late = [], dict[Action | None, Action]()
        for stage, chunks in enumerate(chunks_by_stage(self, stages, virtual_stages)):
            if len(chunks) != virtual_stages or chunks[0] != stage:
                raise SimulationError(
                    f"stage {stage} of {self.name} must hold {virtual_stages} chunks, from chunk {stage} on"
                )
            at = StagePosition(stage, stages, virtual_stages, micro_batches)
            orders.append(deque(self.order(at)))
            late.update(self.sent_after(at).items())
            passes = set(product(kinds, chunks, range(micro_batches)))
            if len(orders[-1]) != len(passes) or not passes.issubset(orders[-1]):
                raise SimulationError(f"stage {stage} of {self.name} does not run each of its passes once")
        last_chunk, done = stages * virtual_stages - 1, set[Action | None]([None])

        def awaited(action: Action) -> Action | None:
            source = _input_of(action, last_chunk)
            return source if action.kind == "weights" else late.get(source, source)

        while ready := [order for order in orders if order and awaited(order[0]) in done]:
            done.update(map(deque.popleft, ready))
        for stage, order in enumerate(orders):
            if order:
                stuck = f"stage {stage} cannot run the {order[0]} before the {awaited(order[0])}"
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


def zero_bubble_v(at: StagePosition) -> list[Action]:
    """ZB-V (Qi et al., 2024), as `ScheduleZBVZeroBubble` of PyTorch 2.13 orders it."""
    before, onward = at.stage, at.stages - at.stage
    filling = "F" * (2 * onward - 1) + "fF" * before + "fbw" * onward
    steady = "FBWfbw" * max(at.micro_batches - at.stages, at.stages - 1)
    draining = "Bb" * before + "BW" * onward + "w" * before + "W" * before
    return _spelled(at, filling + steady + draining)[0]


def dualpipe_v_calls(at: StagePosition) -> list[Call]:
    """DualPipeV (DeepSeek, 2025), as `ScheduleDualPipeV` of PyTorch 2.13 orders it.

    Only its first and last backward passes are split. In between, a forward pass and a whole backward pass
    of the other chunk make one call.
    """
    so_far, after = at.stage + 1, at.stages_after
    filling = "F F " * after + "F f " * so_far + "b w f " * after
    steady = "Fbw fBW " * (max(at.micro_batches - 2 * at.stages, 0) + so_far) + "bw fBW " * after
    if not after:  # where the V turns, the first pair is taken apart to feed the way up sooner
        steady = steady.replace("Fbw", "F bw", 1)
    left, weights_of = "bB" * so_far, {"b": "w", "B": "W"}
    whole, split = left[:so_far], left[so_far:]
    owed = [weights_of[one] for one in split + "B" * after]
    draining = [one + weights_of[one] for one in whole] + [*split]
    draining += [f"{one} B" for one in owed[:after]] + owed[after:]
    return _spelled(at, filling + steady + " ".join(draining))


def dualpipe_v(at: StagePosition) -> list[Action]:
    """The passes of each of its calls run one after the other."""
    return [action for call in dualpipe_v_calls(at) for action in call]


PLAIN = PipelineSchedule("1f1b", one_forward_one_backward, pytorch_name="1F1B")
INTERLEAVED = PipelineSchedule(
    "interleaved", interleaved, virtual_stages=2, wants_whole_rounds=True, pytorch_name="Interleaved1F1B"
)
ZERO_BUBBLE = PipelineSchedule("zero-bubble-1p", zero_bubble_1p, splits_backward=True)
ZERO_BUBBLE_V = PipelineSchedule(
    "zero-bubble-v",
    zero_bubble_v,
    v_shaped,
    virtual_stages=2,
    fixes_virtual_stages=True,
    steady_rounds=3,
    regular_rounds=2,
    splits_backward=True,
    pytorch_name="ZBVZeroBubble",
)
SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        PipelineSchedule("gpipe", gpipe, pytorch_name="GPipe"),
        PLAIN,
        INTERLEAVED,
        ZERO_BUBBLE,
        PipelineSchedule("zero-bubble-2p", zero_bubble_2p, splits_backward=True, overlaps_steps=True),
        ZERO_BUBBLE_V,
        replace(
            ZERO_BUBBLE_V,
            name="dualpipe-v",
            order=dualpipe_v,
            calls=dualpipe_v_calls,
            fewest_rounds=2,
            pytorch_name="DualPipeV",
        ),
    )
}


@cache
def chunks_by_stage(schedule: PipelineSchedule, stages: int, virtual_stages: int) -> list[tuple[int, ...]]:
    """The chunks that each stage holds, in model order."""
    homes = [schedule.stage_of(chunk, stages) for chunk in range(stages * virtual_stages)]
    return [tuple(chunk for chunk, home in enumerate(homes) if home == stage) for stage in range(stages)]


@lru_cache(maxsize=_REMEMBERED_POSITIONS)
def in_flight_by_chunk(schedule: PipelineSchedule, at: StagePosition) -> Counter[int]:
    """The forward passes whose activations the stage holds, when it first holds the most."""
    order, last_kind = schedule.order(at), schedule.last_kind
    held = list(accumulate((kind == "forward") - (kind == last_kind) for kind, _, _ in order))
    so_far = order[: held.index(max(held)) + 1]
    made, freed = (
        Counter(one.chunk for one in so_far if one.kind == kind) for kind in ("forward", last_kind)
    )
    return made - freed


@lru_cache(maxsize=_REMEMBERED_POSITIONS)
def most_in_flight(schedule: PipelineSchedule, at: StagePosition) -> int:
    """The most forward passes whose activations the stage holds at once."""
    return in_flight_by_chunk(schedule, at).total()


@cache
def _levels_off(schedule: PipelineSchedule, stages: int, virtual_stages: int) -> bool:
    """Whether a round past the steady ones adds nothing to what the stages at the ends hold."""
    few, more = (
        [
            most_in_flight(schedule, StagePosition(stage, stages, virtual_stages, rounds * stages))
            for stage in (0, stages - 1)
        ]
        for rounds in (schedule.steady_rounds, schedule.steady_rounds + 1)
    )
    return few == more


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


def _spelled(at: StagePosition, words: str) -> list[Call]:
    """A call for each word. F, B and W are the next such pass down the V, and f, b and w the next up it.

    Passes of micro-batches that the step does not have are left out.
    """
    chunks = {"FBW": at.stage, "fbw": 2 * at.stages - 1 - at.stage}
    passes = {
        letter: iter([Action(kind, chunk, batch) for batch in range(at.micro_batches)])
        for letters, chunk in chunks.items()
        for letter, kind in zip(letters, KINDS, strict=True)
    }
    calls = ([action for letter in word if (action := next(passes[letter], None))] for word in words.split())
    return [call for call in calls if call]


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
