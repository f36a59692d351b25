"""Finds a steady step: from one step of the optimizer to the next, once they repeat."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizer_hooks

from simdist.formatting import counted
from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.recorder import RecordedStep
from simdist_calibration.capture.tracer import Tracer
from simdist_calibration.nets.net import tensors_in

_MOST_STEPS = 8  # after which they are taken never to repeat
_MOST_PASSES = 1024  # in one step
_RECURRENT = (
    "Recurrent layers are recorded one time step after another, as they run without cuDNN. "
    "With it, the host's share of the step is much smaller."
)
_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features", "sample")


@dataclass
class Step:
    """With what the script's modules and optimizers showed in it."""

    batches: list[tuple[int, int | None]] = field(default_factory=list)  # samples and tokens, in each pass
    modules: dict[nn.Module, None] = field(default_factory=dict)  # that the script called itself
    optimizers: dict[torch.optim.Optimizer, None] = field(default_factory=dict)
    repeats: bool = False  # the step before it was just the same


class StepFinder:
    """Calls `found` with the step, which must not return."""

    def __init__(self, tracer: Tracer, found: Callable[[Step, RecordedStep], NoReturn]) -> None:
        self._tracer, self._found = tracer, found
        self._steps: list[tuple[Step, RecordedStep]] = []
        self._step, self._passes = Step(), 0
        self._optimizers: dict[torch.optim.Optimizer, None] = {}  # in the order of their first steps
        self._ends_with_pass = False
        self._batch: tuple[int, int | None] | None = None

    def watch(self) -> None:
        """Hooks into every module, optimizer and backward pass."""
        optimizer_hooks.register_optimizer_step_pre_hook(self._enter_optimizer)
        optimizer_hooks.register_optimizer_step_post_hook(self._leave_optimizer)
        call, backward = nn.Module._call_impl, torch.autograd.backward

        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not (self._tracer.modules_running or self._tracer.in_backward):
                self._note_root(module, args, kwargs)
            self._tracer.modules_running += 1
            try:
                return call(module, *args, **kwargs)  # type: ignore[no-untyped-call]
            finally:
                self._tracer.modules_running -= 1

        def run_backward(*args: Any, **kwargs: Any) -> None:
            if not self._tracer.in_backward:  # a reentrant checkpoint starts one inside another
                self._note_pass()
            outer, self._tracer.modules_running = self._tracer.modules_running, 0
            try:
                backward(*args, **kwargs)
            finally:
                self._tracer.modules_running = outer

        nn.Module._call_impl = call_module  # type: ignore[method-assign, assignment]
        torch.autograd.backward = run_backward

    def settle(self) -> NoReturn:
        """Takes the best of the steps so far, when the script has ended or they do not repeat."""
        if len(self._steps) < 2:
            refuse(
                f"the script ended after {counted(len(self._steps), 'step')} of a torch.optim optimizer, "
                "and a steady step needs three. Give it more data or more steps"
            )
        later, recorder = self._steps[1:], self._tracer.recorder
        names = [
            tuple(recorder.operators[index].name for index in recorded.operators) for _, recorded in later
        ]
        lengths = Counter(map(len, names))
        usual = [
            one for one, own in zip(later, names, strict=True) if lengths[len(own)] == max(lengths.values())
        ]
        work = [
            sum(kernel.flops for at in one.operators for kernel in recorder.operators[at].kernels)
            for _, one in usual
        ]
        step, recorded = max(usual[::-1], key=lambda one: one[1].peak_bytes)
        if len(usual) > 1 and min(work) < max(work):
            share = sum(work) / len(work) / work[[one for _, one in usual].index(recorded)]
            recorder.warn(
                f"The steps' shapes depend on the data. This is the largest of {len(usual)}, whose mean has "
                f"{share:.0%} of its arithmetic; a longer batch may come later."
            )
        elif len(later) == 1:
            recorder.warn("The script took only two steps, and the second may not be steady yet.")
        self._found(step, recorded)

    def _note_root(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if module not in self._step.modules and any(isinstance(one, nn.RNNBase) for one in module.modules()):
            self._tracer.recorder.warn(_RECURRENT)
        self._step.modules[module] = None
        self._tracer.label([*module.parameters(), *module.buffers()], "weights")
        is_trained = torch.is_grad_enabled() and any(one.requires_grad for one in module.parameters())
        if is_trained and not self._batch and (first := next(_inputs(args, kwargs), None)) is not None:
            has_tokens = first.ndim == 2 and not first.is_floating_point()
            self._batch = len(first), first.shape[1] if has_tokens else None

    def _note_pass(self) -> None:
        self._passes += 1
        if self._passes > _MOST_PASSES:
            refuse(f"{_MOST_PASSES} backward passes went by, and no torch.optim optimizer took a step")
        if not self._step.optimizers and (self._batch or not self._step.batches):
            self._step.batches.append(self._batch or (1, None))
        self._batch = None

    def _enter_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._tracer.optimizers_running += 1
        weights = [one for group in optimizer.param_groups for one in group["params"]]
        self._tracer.label(weights, "weights")
        self._tracer.label([one.grad for one in weights], "gradients")

    def _leave_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._tracer.optimizers_running -= 1
        self._tracer.label(list(optimizer.state.values()), "optimizer")
        if self._tracer.optimizers_running:  # one inside another
            return
        self._step.optimizers[optimizer] = self._optimizers[optimizer] = None
        if self._tracer.in_backward:
            if not self._ends_with_pass:  # each tensor has an optimizer of its own
                self._ends_with_pass = True
                torch.autograd.Variable._execution_engine.queue_callback(self._end_step)
        elif len(self._step.optimizers) == len(self._optimizers):
            self._end_step()

    def _end_step(self) -> None:
        self._ends_with_pass = False
        self._steps.append((self._step, self._tracer.recorder.next_step()))
        self._step, self._passes = Step(), 0
        (step, recorded), (_, before) = self._steps[-1], self._steps[max(len(self._steps) - 2, 0)]
        if len(self._steps) > 2 and recorded.operators == before.operators:
            self._found(replace(step, repeats=True), recorded)
        if len(self._steps) > _MOST_STEPS:
            self.settle()


def count_parameters(step: Step) -> tuple[int, int]:
    """Of the whole model, however it is sharded: all, and those that are trained."""
    sizes = {
        id(one): (_whole_size(one), one.requires_grad)
        for module in step.modules
        for one in _parameters(module)
    }
    return sum(size for size, _ in sizes.values()), sum(
        size for size, is_trained in sizes.values() if is_trained
    )


def _parameters(module: nn.Module) -> Iterator[Tensor]:
    """The first FSDP hides a unit's parameters in a flat one."""
    handles = (getattr(one, "_handle", None) for one in module.modules())
    yield from (handle.flat_param for handle in handles if hasattr(handle, "flat_param") and handle)
    yield from (one for one in module.parameters() if not getattr(one, "_fsdp_flattened", False))


def _whole_size(parameter: Tensor) -> int:
    return sum(map(math.prod, getattr(parameter, "_shapes", [parameter.shape])))


def _inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """Those that hold a batch, the likeliest first."""
    named = [
        mapping.get(name) for mapping in (kwargs, *args) if isinstance(mapping, Mapping) for name in _INPUTS
    ]
    return (one for one in tensors_in([named, args, kwargs]) if one.ndim > 1)
