"""One rank's run as far as its trace shows it: its layers, batch, numbers, optimizer and messages."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from simdist.files.text import value_at
from simdist.hardware.gpus import identify_gpu
from simdist.importing.trace.events import MODULE_PREFIX, Trace, TracedTensor, TraceSpan
from simdist.importing.trace.steps import (
    Pace,
    Step,
    is_loading,
    is_node,
    is_update,
    launch_of,
    outer_operator,
)
from simdist.scenario.schema import Optimizer, Precision

SMALL_MESSAGE = 16  # values: a loss or a flag

# The operators that may first touch a batch: which input holds it, and its least number of dimensions.
_FIRST_LAYERS = {
    "aten::conv1d": (0, 3),
    "aten::conv2d": (0, 4),
    "aten::conv3d": (0, 5),
    "aten::linear": (0, 2),
    "aten::embedding": (1, 2),
}
_PRODUCTS = {"aten::convolution", "aten::mm", "aten::addmm", "aten::bmm"}
_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "half": "fp16", "float": "fp32"}
_KERNEL_PRECISIONS: dict[Precision, str] = {
    "bf16": r"bf16|bfloat16",
    "fp16": r"fp16|f16|half|h884|h1688|h16816|hgemm",
    "tf32": r"tf32|tensorop_s1688",
    "fp32": r"sgemm|scudnn",
}


@dataclass(eq=False)
class TracedLayer:
    name: str
    kind: str
    forward_s: float = 0.0
    backward_s: float = 0.0
    output: TracedTensor | None = None
    in_place: bool = False
    gradients: list[TracedTensor] = field(default_factory=list)  # as they became ready


class TracedMessage(NamedTuple):
    collective: str  # `allreduce`, `alltoall`, ...
    tensor: TracedTensor | None
    of_gradients: bool

    @property
    def is_small(self) -> bool:
        return self.tensor is not None and self.tensor.size <= SMALL_MESSAGE


@dataclass(frozen=True)
class TracedRank:
    """The rank that wrote a trace, as its typical step shows it. `given` holds the user's dotted keys."""

    trace: Trace
    pace: Pace
    given: Mapping[str, Any]

    @property
    def step(self) -> Step:
        return self.pace.typical

    @cached_property
    def on_cpu(self) -> bool:
        """Autograd gives a GPU's backward pass a thread of its own, which shows even if kernels do not."""
        firsts = [*self.step.host[:1], *(nodes[0] for nodes in self.step.passes)]
        threads = {span.thread for span in firsts}
        return not self.trace.device and bool(self.step.passes) and len(threads) == 1

    @property
    def shows_work(self) -> bool:
        """Whether the step can be split: its work was recorded, and forward can be told from backward."""
        return bool(self.step.passes) and (self.on_cpu or bool(self.trace.device))

    @property
    def device_name(self) -> str | None:
        return "cpu" if self.on_cpu else str(self._device.get("name") or "") or None

    @cached_property
    def gpu(self) -> str | None:
        """The built-in name."""
        if self.on_cpu or not self.device_name:
            return self.device_name
        figures = _count(self._device.get("totalGlobalMem")), _count(self._device.get("numSms"))
        return identify_gpu(self.device_name, *figures)

    @property
    def number(self) -> int | None:
        return _count(value_at(self.trace.header, "distributedInfo.rank"))

    @property
    def world_size(self) -> int | None:
        """None for a job that communicates, in a trace too old to say among how many."""
        stated = _count(value_at(self.trace.header, "distributedInfo.world_size"))
        return stated or (None if self.messages else 1)

    @cached_property
    def batch(self) -> int | None:
        """Samples in one pass."""
        first = _first_input(self.step)
        return first.shape[0] if first else self.given.get("training.micro_batch")

    @cached_property
    def layers(self) -> list[TracedLayer]:
        return _find_layers(self.step) if self.shows_work else []

    @cached_property
    def messages(self) -> list[TracedMessage]:
        return _messages_of(self.step)

    @property
    def model_traffic(self) -> list[str]:
        """The collectives that plain data parallelism would not have."""
        other = {one.collective for one in self.messages if not one.of_gradients and not one.is_small}
        return sorted(other - {"broadcast"})

    @property
    def buckets(self) -> list[TracedTensor]:
        """The all-reduces of gradients whose sizes were recorded."""
        return [one.tensor for one in self.messages if one.of_gradients and one.tensor and not one.is_small]

    @property
    def gradients(self) -> list[TracedTensor]:
        return [tensor for layer in self.layers for tensor in layer.gradients]

    @property
    def passes_are_alike(self) -> bool:
        return len({len(nodes) for nodes in self.step.passes}) == 1

    @property
    def _device(self) -> dict[str, Any]:
        listed = self.trace.header.get("deviceProperties")
        devices = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
        used = str(self.trace.device[0].args.get("device")) if self.trace.device else None
        return next((one for one in devices if str(one.get("id")) == used), devices[0] if devices else {})


def precision_of(step: Step) -> Precision | None:
    """The precision of the step's products, by their inputs' type. Only kernels' names can tell TF32."""
    inputs = [span.input(0) for span in step.host if span.name in _PRODUCTS]
    types = Counter(_PRECISIONS.get(tensor.type) for tensor in inputs if tensor)
    typed = max(types, key=types.__getitem__, default=None)
    if typed not in (None, "fp32"):
        return typed
    names = " ".join({work.name.lower() for work in step.device if re.search("gemm|cudnn|xmma", work.name)})
    named = [precision for precision, pattern in _KERNEL_PRECISIONS.items() if re.search(pattern, names)]
    if typed:
        return "tf32" if "tf32" in named else typed
    return named[0] if named else None


def optimizer_of(step: Step) -> Optimizer | None:
    """The optimizer that the step ran, or None if it ran none that simdist knows."""
    update = next(filter(is_update, step.host), None)
    if update is None:
        return None
    name = update.name.lower()
    if "sgd" in name:  # only momentum has a buffer to scale
        scales = any("mul_" in span.name and update in span.lineage() for span in step.host)
        return "momentum" if scales else "sgd"
    return "adam" if "adam" in name else "lamb" if "lamb" in name else None


def _find_layers(step: Step) -> list[TracedLayer]:
    """Those of the step's last pass, in forward order. Empty unless backward can be tied to forward."""
    if not step.passes:
        return []
    nodes, work = step.passes[-1], step.work
    since_s = step.passes[-2][-1].end_s if len(step.passes) > 1 else step.window[0]
    operators = [span for span in step.host if since_s <= span.start_s < nodes[0].start_s]
    forward, backward = _tie(operators, nodes)
    if not forward.layers:
        return []
    for span in work["forward"]:
        if launch_of(span).start_s >= since_s:
            forward.at(span).forward_s += span.seconds
    for span in work["backward"]:
        if launch_of(span).start_s >= nodes[0].start_s:
            backward.at(span).backward_s += span.seconds
    for span in step.host:
        if span.start_s >= nodes[0].start_s and is_node(span):
            _note_shape(backward.at(span), span)
    return list(dict.fromkeys(forward.layers))


@dataclass
class _Timetable:
    """Which layer the host was working on. Work between two layers goes to the earlier."""

    starts_s: list[float] = field(default_factory=list)
    layers: list[TracedLayer] = field(default_factory=list)

    def add(self, start_s: float, layer: TracedLayer) -> None:
        self.starts_s.append(start_s)
        self.layers.append(layer)

    def at(self, work: TraceSpan) -> TracedLayer:
        return self.layers[max(bisect_right(self.starts_s, launch_of(work).start_s) - 1, 0)]


def _tie(operators: Sequence[TraceSpan], nodes: Sequence[TraceSpan]) -> tuple[_Timetable, _Timetable]:
    """An operator carries the number of autograd's next node, so the last to carry one has made it."""
    makers = {
        span.number("Sequence number"): outer_operator(span) for span in operators if span.role == "operator"
    }
    makers.pop(None, None)
    made = [(node, maker) for node in nodes if (maker := makers.get(node.number("Sequence number")))]
    forward, backward, layer_of = _Timetable(), _Timetable(), {}
    previous = None
    for operator in sorted({maker for _, maker in made}, key=lambda span: span.start_s):
        module = next((span for span in operator.lineage() if span.role == "module"), None)
        if module is None or module is not previous:
            forward.add(operator.start_s, _layer(operator, module))
        else:  # a module of several operators is of no one operator's kind
            forward.layers[-1].kind, forward.layers[-1].in_place = "module", False
        previous, layer_of[operator] = module, forward.layers[-1]
    for node, maker in made:
        backward.add(node.start_s, layer_of[maker])
    return forward, backward


def _layer(operator: TraceSpan, module: TraceSpan | None) -> TracedLayer:
    kind = operator.name.rpartition("::")[2]
    name = module.name.removeprefix(MODULE_PREFIX) if module else kind
    return TracedLayer(name, kind.strip("_").lower(), in_place=kind.endswith("_"))


def _note_shape(layer: TracedLayer, node: TraceSpan) -> None:
    """A node's input is a gradient: of a parameter, or else of what the forward operator gave."""
    if not (tensor := node.input(0)):
        return
    if node.name.endswith("AccumulateGrad"):
        layer.gradients.append(tensor)
    elif layer.output is None:
        layer.output = tensor


def _first_input(step: Step) -> TracedTensor | None:
    """What the first layer is given, if its first dimension can be the batch."""
    for span in step.host:
        if span.name in _FIRST_LAYERS and not any(map(is_loading, span.lineage())):
            index, dimensions = _FIRST_LAYERS[span.name]
            tensor = span.input(index)
            return tensor if tensor and tensor.size and len(tensor.shape) >= dimensions else None
    return None


def _messages_of(step: Step) -> list[TracedMessage]:
    """The collectives that the host asked for. Newer traces record their sizes even without shapes."""
    calls = [(span, *call) for span in step.host for call in _described_call(span)]
    calls = calls or [(span, *call) for span in step.host for call in _labelled_call(span)]
    backward_s = step.passes[0][0].start_s if step.passes else step.window[1]
    return [
        TracedMessage(collective, tensor, collective.startswith("allreduce") and span.start_s >= backward_s)
        for span, name, tensor in calls
        if (collective := name.lower().replace("_", "")) not in ("wait", "barrier", "init")
    ]


def _described_call(span: TraceSpan) -> Iterator[tuple[str, TracedTensor | None]]:
    if span.name == "record_param_comms" and (name := span.args.get("Collective name")):
        yield str(name), TracedTensor.of([span.args.get("In msg nelems")], span.args.get("dtype"))


def _labelled_call(span: TraceSpan) -> Iterator[tuple[str, TracedTensor | None]]:
    if match := re.match(r"(?:nccl|gloo):(\w+)", span.name):
        yield match[1], span.input(0)


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
