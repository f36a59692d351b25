"""Autograd by shape alone: a layer's backward pass and its memory, from the operators of its forward pass.

A tensor is allocated by the operator that makes it and freed after the last one that reads it, as in PyTorch.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from simdist.models.footprint import Change, Footprint, Part
from simdist.models.kernels import Pointwise
from simdist.models.layer import Layer, LayerMemory, Parameter, Step


@dataclass(eq=False, slots=True)
class Tensor:
    """`pieces` is how many like tensors it stands for, which a Python loop visits one by one."""

    values: float
    value_bytes: float
    needs_gradient: bool = True
    part: Part = "activations"
    pieces: int = 1

    @property
    def size_bytes(self) -> float:
        return self.values * self.value_bytes

    def like(self, value_bytes: float | None = None) -> "Tensor":
        """A new tensor of its shape, and of its type unless another is given."""
        return Tensor(
            self.values, value_bytes or self.value_bytes, self.needs_gradient, self.part, self.pieces
        )


@dataclass(eq=False, slots=True)
class Operator:
    """Its backward pass allocates a gradient for each input that needs one, and reads what it `saves`."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    forward: Sequence[Step] = ()
    backward: Sequence[Step] = ()
    saves: Sequence[Tensor] = ()
    scratch_bytes: tuple[float, float] = (0.0, 0.0)  # used only while it runs; negative if it reuses memory
    hands_on_gradient: bool = False  # an input of its output's size gets the very same gradient
    is_kept: bool = False  # its outputs are stored, even where its neighbours' are recomputed
    is_remade: bool = False  # its outputs are dropped, and it runs again when the backward pass needs one


class _Event(NamedTuple):
    """One operator's run in either direction."""

    made: Sequence[Tensor]
    read: Sequence[Tensor] = ()


class _Region(NamedTuple):
    start: int
    stops_early: bool


@dataclass
class Tape:
    """Records one layer. The layer owns its input and its output only while it runs."""

    buffer_bytes: float = 0.0  # see `LayerMemory`
    _operators: list[Operator] = field(default_factory=list)
    _weights: dict[Tensor, Parameter] = field(default_factory=dict)
    _held: list[Tensor] = field(default_factory=list)
    _held_longer: list[Tensor] = field(default_factory=list)
    _regions: dict[int, _Region] = field(default_factory=dict)  # by their last operator

    def weight(self, parameter: Parameter, value_bytes: float) -> Tensor:
        """A parameter as an operator's input. It is there all through the step."""
        tensor = Tensor(parameter.size, value_bytes, parameter.trained, "weights", parameter.pieces)
        self._weights[tensor] = parameter
        return tensor

    def record(self, operator: Operator) -> Tensor:
        """Appends an operator, and returns its first output."""
        self._operators.append(operator)
        return operator.outputs[0]

    def saves(self, tensor: Tensor) -> bool:
        """Whether an operator that is already recorded keeps the tensor for its backward pass."""
        return any(tensor in operator.saves for operator in self._operators)

    def hold(self, tensor: Tensor, *, through_backward: bool = False) -> None:
        """Keeps a tensor until the whole model's forward pass has ended, or the layer's backward pass."""
        (self._held_longer if through_backward else self._held).append(tensor)

    @contextmanager
    def checkpoint(self, *, stops_early: bool) -> Iterator[None]:
        """What is recorded inside saves only its inputs, and runs again just before its backward pass.

        If it `stops_early`, that second run ends once it has remade all that the backward pass reads.
        """
        start = len(self._operators)
        yield
        self._regions[len(self._operators) - 1] = _Region(start, stops_early)

    @contextmanager
    def remaking(self, is_wanted: bool) -> Iterator[None]:
        """The result of what is recorded inside is not saved, but made again from what that saved."""
        start = len(self._operators)
        yield
        for operator in self._operators[start:][-1:]:
            operator.is_remade = is_wanted

    def layer(
        self, name: str, inputs: Sequence[Tensor], output: Tensor, sent_bytes: float, when: str = ""
    ) -> Layer:
        """All that was recorded. `sent_bytes` would cross a pipeline's cut after it."""
        forward = [
            _Event(inputs),
            *(_run(operator, operator.outputs, operator.inputs) for operator in self._operators),
            _Event((), [*inputs, output]),
        ]
        is_needed = any(one.needs_gradient for one in (*inputs, *self._weights))
        backward = _Backward(self._operators * is_needed, self._regions, output)
        arriving = {backward.gradients[one] for one in self._weights if one in backward.gradients}
        events = [*forward, _Event((), self._held), *backward.events, _Event((), self._held_longer)]
        changes, frees = _changes(events, len(forward), arriving)
        returning = changes[2]
        redoes = "a recomputed layer" if self._regions else "the backward pass"
        memory = LayerMemory(
            forward=Footprint.of(changes[0], when or "the forward pass"),
            after_forward=Footprint.of(changes[1]),
            backward=Footprint.of(
                (one for at, one in enumerate(returning) if at not in frees), when or redoes
            ),
            accumulating=Footprint.of(returning, when or redoes),
            buffer_bytes=self.buffer_bytes,
        )
        steps = tuple(step for operator in self._operators for step in operator.forward)
        return Layer(name, steps, tuple(backward.steps), tuple(self._weights.values()), sent_bytes, memory)


class _Backward:
    """The backward pass: its steps, its events, and the gradients that it ends with."""

    def __init__(self, operators: list[Operator], regions: dict[int, _Region], output: Tensor) -> None:
        self.gradients = {output: output.like()}
        self.steps: list[Step] = []
        self.events = [_Event([self.gradients[output]])]
        self._remade: dict[Tensor, Tensor] = {}
        makers = {tensor: one for one in operators if one.is_remade for tensor in one.outputs}
        checkpointed: dict[int, list[Tensor]] = {}  # each region's inputs, by its first operator
        for index in reversed(range(len(operators))):
            if region := regions.get(index):
                inside = operators[region.start : index + 1]
                checkpointed[region.start] = self._recompute(inside, region.stops_early)
            for tensor in operators[index].saves:
                if tensor in makers and tensor not in self._remade:
                    self._recompute([makers[tensor]], stops_early=False)
            self._differentiate(operators[index])
            if index in checkpointed:
                self.events.append(_Event((), checkpointed[index]))

    def _recompute(self, operators: list[Operator], stops_early: bool) -> list[Tensor]:
        """Returns what the operators take from outside."""
        made = {tensor for operator in operators for tensor in operator.outputs}
        taken = self._current(one for operator in operators for one in operator.inputs if one not in made)
        if stops_early:  # an operator saves its inputs before it runs
            last = max(index for index, operator in enumerate(operators) if operator.saves)
            needs_run = any(tensor not in operators[last].inputs for tensor in operators[last].saves)
            operators = operators[: last + needs_run]
        for operator in operators:
            if not operator.is_kept:
                read = self._current(operator.inputs)
                self._remade |= {tensor: tensor.like() for tensor in operator.outputs}
                self.events.append(_run(operator, self._current(operator.outputs), read))
                self.steps += operator.forward
        return taken

    def _differentiate(self, operator: Operator) -> None:
        coming = [self.gradients.pop(one) for one in operator.outputs if one in self.gradients]
        if not coming:
            return
        wanting = [tensor for tensor in operator.inputs if tensor.needs_gradient]
        going = [
            coming[0]
            if operator.hands_on_gradient and tensor.size_bytes == operator.outputs[0].size_bytes
            else _gradient_of(tensor)
            for tensor in wanting
        ]
        scratch = _scratch(operator, operator.scratch_bytes[1])
        made = [*scratch, *(one for one in going if one is not coming[0])]
        self.events.append(_Event(made, [*coming, *self._current(operator.saves)]))
        self.steps += operator.backward
        for tensor, gradient in zip(wanting, going, strict=True):
            self._add(tensor, gradient)

    def _add(self, tensor: Tensor, gradient: Tensor) -> None:
        """A tensor that several operators read gets the sum of their gradients."""
        if earlier := self.gradients.get(tensor):
            self.gradients[tensor] = gradient.like()
            self.events.append(_Event([self.gradients[tensor]], [earlier, gradient]))
            self.steps.append(Pointwise(3 * tensor.size_bytes, tensor.pieces))
        else:
            self.gradients[tensor] = gradient

    def _current(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [self._remade.get(tensor, tensor) for tensor in tensors]


def _run(operator: Operator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> _Event:
    return _Event([*outputs, *_scratch(operator, operator.scratch_bytes[0])], inputs)


def _scratch(operator: Operator, size_bytes: float) -> list[Tensor]:
    output = operator.outputs[0]
    return [Tensor(size_bytes / output.pieces, 1, part=output.part)] if size_bytes else []


def _gradient_of(tensor: Tensor) -> Tensor:
    if tensor.part == "weights":
        return Tensor(tensor.values, tensor.value_bytes, part="gradients")
    return Tensor(tensor.values / tensor.pieces, tensor.value_bytes, part=tensor.part)  # a piece at a time


def _changes(
    events: list[_Event], forward_events: int, arriving: set[Tensor]
) -> tuple[list[list[Change]], set[int]]:
    """In the forward pass, after it, and in the backward pass; and where that last frees the `arriving`."""
    last_use = {tensor: index for index, event in enumerate(events) for tensor in (*event.made, *event.read)}
    phases: list[list[Change]] = [[], [], []]
    live, frees = set[Tensor](), set[int]()
    for index, (made, read) in enumerate(events):
        changes = phases[(index >= forward_events) + (index > forward_events)]
        live.update(made)
        changes += [(tensor.part, tensor.size_bytes) for tensor in made]
        for tensor in (*read, *made):
            if last_use[tensor] == index and tensor in live:
                live.remove(tensor)
                if tensor in arriving:
                    frees.add(len(changes))
                changes.append((tensor.part, -tensor.size_bytes))
    return phases, frees
