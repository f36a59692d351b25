"""What a step reveals of the job: its batch, numbers, optimizer and messages."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from simdist.readers.trace.events import Span, Tensor
from simdist.readers.trace.split import is_loading
from simdist.readers.trace.steps import Step, is_update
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


class Message(NamedTuple):
    collective: str  # `allreduce`, `alltoall`, ...
    tensor: Tensor | None
    of_gradients: bool

    @property
    def is_small(self) -> bool:
        return self.tensor is not None and self.tensor.size <= SMALL_MESSAGE


def first_input(step: Step) -> Tensor | None:
    """What the first layer is given, if its first dimension can be the batch."""
    for span in step.host:
        if span.name in _FIRST_LAYERS and not any(map(is_loading, span.lineage())):
            index, dimensions = _FIRST_LAYERS[span.name]
            tensor = span.input(index)
            return tensor if tensor and tensor.size and len(tensor.shape) >= dimensions else None
    return None


def precision_of(step: Step) -> Precision | None:
    """That of the products, by their inputs' type. Only kernels' names tell tf32, or help without shapes."""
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
    update = next(filter(is_update, step.host), None)
    if update is None:
        return None
    name = update.name.lower()
    if "sgd" in name:  # only momentum has a buffer to scale
        scales = any("mul_" in span.name and update in span.lineage() for span in step.host)
        return "momentum" if scales else "sgd"
    return "adam" if "adam" in name else "lamb" if "lamb" in name else None


def messages_of(step: Step) -> list[Message]:
    """The collectives that the host asked for. Newer traces record their sizes even without shapes."""
    calls = [(span, *call) for span in step.host for call in _described_call(span)]
    calls = calls or [(span, *call) for span in step.host for call in _labelled_call(span)]
    backward_s = step.passes[0][0].start_s if step.passes else step.window[1]
    return [
        Message(collective, tensor, collective.startswith("allreduce") and span.start_s >= backward_s)
        for span, name, tensor in calls
        if (collective := name.lower().replace("_", "")) not in ("wait", "barrier", "init")
    ]


def _described_call(span: Span) -> Iterator[tuple[str, Tensor | None]]:
    if span.name == "record_param_comms" and (name := span.args.get("Collective name")):
        yield str(name), Tensor.of([span.args.get("In msg nelems")], span.args.get("dtype"))


def _labelled_call(span: Span) -> Iterator[tuple[str, Tensor | None]]:
    if found := re.match(r"(?:nccl|gloo):(\w+)", span.name):
        yield found[1], span.input(0)
