"""A step's work by layer: a module's call where modules were recorded, and otherwise an operator's."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from simdist.readers.trace.events import MODULE_PREFIX, Span, Tensor
from simdist.readers.trace.split import launch_of, outer_operator, work_by_phase
from simdist.readers.trace.steps import Step, is_node


@dataclass(eq=False)
class TracedLayer:
    name: str
    kind: str
    forward_s: float = 0.0
    backward_s: float = 0.0
    output: Tensor | None = None
    in_place: bool = False
    gradients: list[Tensor] = field(default_factory=list)  # as they became ready


def find_layers(step: Step) -> list[TracedLayer]:
    """Those of the step's last pass, in forward order. Empty unless backward can be tied to forward."""
    if not step.passes:
        return []
    nodes, work = step.passes[-1], work_by_phase(step)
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

    def at(self, work: Span) -> TracedLayer:
        return self.layers[max(bisect_right(self.starts_s, launch_of(work).start_s) - 1, 0)]


def _tie(operators: Sequence[Span], nodes: Sequence[Span]) -> tuple[_Timetable, _Timetable]:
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


def _layer(operator: Span, module: Span | None) -> TracedLayer:
    kind = operator.name.rpartition("::")[2]
    name = module.name.removeprefix(MODULE_PREFIX) if module else kind
    return TracedLayer(name, kind.strip("_").lower(), in_place=kind.endswith("_"))


def _note_shape(layer: TracedLayer, node: Span) -> None:
    """A node's input is a gradient: of a parameter, or else of what the forward operator gave."""
    if not (tensor := node.input(0)):
        return
    if node.name.endswith("AccumulateGrad"):
        layer.gradients.append(tensor)
    elif layer.output is None:
        layer.output = tensor
