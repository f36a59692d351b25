"""Finds a steady step: one in which each optimizer has its turn, and which is like the one before."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median_low, multimode
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_hooks

from simdist.formatting import counted
from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.recorder import RecordedStep
from simdist_calibration.capture.samples import Batch, SampleCounter
from simdist_calibration.capture.tracer import Tracer

_MOST_STEPS = 8  # after the first, before they are taken never to repeat
_MOST_IDLE_STEPS = 16  # that an optimizer is waited for
_MOST_PASSES = 1024  # in one step


@dataclass
class Step:
    """With what the script's modules and optimizers showed in it."""

    batches: list[Batch] = field(default_factory=list)  # of each pass that the first optimizer learns from
    modules: dict[nn.Module, None] = field(default_factory=dict)  # that the script called itself
    optimizers: dict[Optimizer, None] = field(default_factory=dict)
    recorded: RecordedStep = field(default_factory=lambda: RecordedStep({}))
    repeats: bool = False  # the step before it was just the same

    @property
    def work(self) -> object:
        """What like steps have in common."""
        return self.recorded.operators, [(one.op, one.size_bytes) for one in self.recorded.transfers]


class StepFinder:
    """Calls `found` with the step, which must not return."""

    def __init__(self, tracer: Tracer, found: Callable[[Step], NoReturn]) -> None:
        self._tracer, self._found, self._samples = tracer, found, SampleCounter(tracer.recorder)
        self._steps: list[Step] = []
        self._step, self._passes = Step(), 0
        self._batches: list[Batch] = []  # since any optimizer's last turn
        self._optimizers: dict[Optimizer, None] = {}  # in the order of their first turns
        self._idle: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # made, and yet to have a turn
        self._ends_with_pass = False

    def watch(self) -> None:
        """Hooks into every module, optimizer and backward pass."""
        optimizer_hooks.register_optimizer_step_pre_hook(self._enter_optimizer)
        optimizer_hooks.register_optimizer_step_post_hook(self._leave_optimizer)
        call, backward, make, tracer = (
            nn.Module._call_impl,
            torch.autograd.backward,
            Optimizer.__init__,
            self._tracer,
        )

        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not (tracer.modules_running or tracer.in_backward):
                self._step.modules[module] = None
                tracer.label([*module.parameters(), *module.buffers()], "weights")
                self._samples.note_root(module, args, kwargs)
            self._samples.note_inner(module, args)
            tracer.modules_running += 1
            try:
                return call(module, *args, **kwargs)  # type: ignore[no-untyped-call]
            finally:
                tracer.modules_running -= 1

        def run_backward(*args: Any, **kwargs: Any) -> None:
            if not tracer.in_backward:  # a reentrant checkpoint starts one inside another
                self._note_pass()
            outer, tracer.modules_running = tracer.modules_running, 0
            before = set() if tracer.in_backward else set(tracer.recorder.live)
            try:
                backward(*args, **kwargs)
            finally:
                tracer.modules_running = outer
            for storage in tracer.recorder.live.keys() - before if before else ():
                if not storage.is_labelled and storage.part == "activations":  # it outlives its pass
                    storage.part = "gradients"

        @functools.wraps(make)
        def make_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            self._idle.add(optimizer)

        nn.Module._call_impl = call_module  # type: ignore[method-assign, assignment]
        Optimizer.__init__ = make_optimizer  # type: ignore[method-assign, assignment]
        torch.autograd.backward = run_backward

    def settle(self) -> NoReturn:
        """Takes the best of the steps so far, when the script has ended or they do not repeat."""
        if len(self._steps) < 2:
            refuse(
                f"the script ended after {counted(len(self._steps), 'step')} of a torch.optim optimizer, "
                "and a steady step needs three. Give it more data or more steps"
            )
        later, recorder = self._steps[1:], self._tracer.recorder
        if self._waits_for_optimizer():
            recorder.warn(f"An optimizer had no turn in {len(self._steps)} steps, so its work is left out.")
        if self._has_repeated():
            self._found(replace(later[-1], repeats=True))
        length = median_low(multimode(len(one.recorded.operators) for one in later))
        usual = [one for one in later if len(one.recorded.operators) == length]
        largest = max(reversed(usual), key=lambda one: one.recorded.peak_bytes)
        if len(later) == 1:
            recorder.warn("The script took only two steps, and the second may not be steady yet.")
        elif len({self._flops(one) for one in usual}) > 1 or not self._has_even_batches():
            share = sum(map(self._flops, usual)) / len(usual) / (self._flops(largest) or 1)
            recorder.warn(
                f"The steps' shapes depend on the data. This is the largest of {len(usual)}, whose mean has "
                f"{share:.0%} of its arithmetic. A longer batch may come later."
            )
        else:
            recorder.warn("Some steps do work that others do not. Only the most common kind is counted.")
        self._found(largest)

    def _flops(self, step: Step) -> float:
        operators = self._tracer.recorder.operators
        return sum(kernel.flops for at in step.recorded.operators for kernel in operators[at].kernels)

    def _has_repeated(self) -> bool:
        """Two like steps may be chance, once batches have been seen to differ."""
        steps = self._steps
        return len(steps) > 2 and self._has_even_batches() and steps[-1].work == steps[-2].work

    def _has_even_batches(self) -> bool:
        return {batch for one in self._steps for batch in one.batches} <= set(self._steps[-1].batches)

    def _waits_for_optimizer(self) -> bool:
        """One that only holds the others' weights again, as a wrapper does, is not waited for."""
        seen = {id(weight) for one in self._optimizers for weight in _weights(one)}
        return any(id(weight) not in seen for one in self._idle for weight in _weights(one))

    def _note_pass(self) -> None:
        self._passes += 1
        if self._passes > _MOST_PASSES:
            refuse(f"{_MOST_PASSES} backward passes went by, and no torch.optim optimizer took a step")
        self._batches += filter(None, [self._samples.end_pass()])

    def _enter_optimizer(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure runs the passes, which are no part of the optimizer's own work."""
        tracer = self._tracer

        def outside(closure: Any) -> Any:
            def run() -> Any:
                running, tracer.optimizers_running = tracer.optimizers_running, 0
                try:
                    return closure()
                finally:
                    tracer.optimizers_running = running
                    tracer.label([one.grad for one in _weights(optimizer)], "gradients")

            return run if callable(closure) else closure

        tracer.optimizers_running += 1
        tracer.label(_weights(optimizer), "weights")
        tracer.label([one.grad for one in _weights(optimizer)], "gradients")
        return (args[0], *map(outside, args[1:])), {name: outside(one) for name, one in kwargs.items()}

    def _leave_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._tracer.optimizers_running -= 1
        self._tracer.label(list(optimizer.state.values()), "optimizer")
        self._idle.discard(optimizer)
        if self._tracer.optimizers_running:  # one inside another
            return
        if optimizer not in self._optimizers and len(self._steps) > 1:
            self._steps.clear()  # they were only parts of a step
        self._step.optimizers[optimizer] = self._optimizers[optimizer] = None
        if optimizer is next(iter(self._optimizers)):
            self._step.batches += self._batches or [Batch()]
        self._batches = []
        if self._tracer.in_backward:
            if not self._ends_with_pass:  # each tensor has an optimizer of its own
                self._ends_with_pass = True
                torch.autograd.Variable._execution_engine.queue_callback(self._end_step)
        elif len(self._step.optimizers) == len(self._optimizers):
            self._end_step()

    def _end_step(self) -> None:
        self._steps.append(replace(self._step, recorded=self._tracer.recorder.next_step()))
        self._step, self._passes, self._ends_with_pass = Step(), 0, False
        if self._waits_for_optimizer():
            is_over = len(self._steps) > _MOST_IDLE_STEPS
        else:
            is_over = self._has_repeated() or len(self._steps) > _MOST_STEPS
        if is_over:
            self.settle()


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
