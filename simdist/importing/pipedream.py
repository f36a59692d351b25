"""The `graph.txt` of PipeDream's profiler: a line for each layer, then a line for each edge."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx

from simdist.advice import Blank, importing_again
from simdist.files.text import SourceFile
from simdist.formatting import format_count, format_duration
from simdist.importing.imported_file import ImportedFile, profile_text
from simdist.models.profile import ALIASING
from simdist.scenario.values import unmistakable

VALUE_BYTES = 4  # the profiler counts every value as a float

_NUMBER = r"\d{1,18}(?:\.\d*)?(?:e[-+]?[01]?\d)?"
_NODE_START = re.compile(r"\s*node\d+ +-- .* -- +forward_compute_time=")
_NODE = re.compile(
    rf"node(\d{{1,9}}) -- (.*) -- forward_compute_time=({_NUMBER}), backward_compute_time=({_NUMBER}), "
    rf"activation_size=({_NUMBER}|\[{_NUMBER}(?:; ?{_NUMBER})*\]), parameter_size=({_NUMBER})"
    r"(?: -- stage_id=\d+)?"
)
_EDGE = re.compile(r"node(\d{1,9}) -- node(\d{1,9})")

_NO_GPU = "The graph does not name its GPU, so its times are used as they are on any."


def _no_batch() -> str:
    advice = importing_again({"training.micro_batch": Blank("N")})
    return f"The graph does not show its batch, so it gives no profile; add {advice}."


@dataclass(frozen=True)
class _GraphNode:
    number: int
    description: str  # as PyTorch prints the module
    forward_s: float
    backward_s: float
    outputs_bytes: tuple[int, ...]
    param_bytes: int

    @property
    def kind(self) -> str:
        return self.description.partition("(")[0].strip().lower()

    @property
    def is_input(self) -> bool:
        return bool(re.fullmatch(r"input\d*", self.kind))

    @property
    def output_bytes(self) -> int:
        return sum(self.outputs_bytes)

    @property
    def saved_bytes(self) -> int:
        aliases = self.kind in (*ALIASING, "__getitem__") or re.search(r"inplace(?!=False)", self.description)
        return 0 if aliases else self.output_bytes


def recognises(file: SourceFile) -> bool:
    """Whether some line begins as a node of the graph does."""
    return "forward_compute_time=" in file.text and any(map(_NODE_START.match, file.lines))


def read(file: SourceFile) -> ImportedFile:
    """A profile of the layers in running order, if the graph or the user gives the batch."""
    nodes, graph = _read_graph(file)
    layers = [node for node in nodes if not node.is_input]
    if not any(layer.forward_s for layer in layers):
        raise file.refusal("a PipeDream graph without times; import the one that its profiler wrote")
    evident = _evident_batch(nodes)
    batch = evident or file.given.get("training.micro_batch")
    facts = {
        "nodes": len(nodes),
        "edges": graph.number_of_edges(),
        "layers": len(layers),
        "batch": batch,
        "forward_s": sum(layer.forward_s for layer in layers),
        "backward_s": sum(layer.backward_s for layer in layers),
        "input_s": sum(node.forward_s for node in nodes if node.is_input),
        "param_bytes": sum(layer.param_bytes for layer in layers),
    }
    summary = tuple(_summary(facts, evident=bool(evident)))
    profile = profile_text(list(_rows(nodes, graph, batch))) if batch else None
    warning = _NO_GPU if batch else _no_batch()
    return ImportedFile("pipedream-graph", summary, facts, profile=profile, warnings=(warning,))


def _read_graph(file: SourceFile) -> tuple[list[_GraphNode], "nx.DiGraph[int]"]:
    """The nodes in the order in which they ran: by their edges, and otherwise by their numbers."""
    nodes: dict[int, _GraphNode] = {}
    graph: nx.DiGraph[int] = nx.DiGraph()
    for place, line in enumerate((" ".join(line.split()) for line in file.lines), 1):
        if match := _NODE.fullmatch(line):
            node = _node(*match.groups())
            if nodes.setdefault(node.number, node) != node:
                raise file.refusal(f"line {place} gives node{node.number} again; keep one graph in a file")
        elif match := _EDGE.fullmatch(line):
            graph.add_edge(int(match[1]), int(match[2]))
        elif re.match(r"node\d* ?(-|$)", line):
            raise file.refusal(f"line {place} of this PipeDream graph is damaged or cut short")
    if unknown := set(graph) - set(nodes):
        raise file.refusal(f"an edge of this PipeDream graph names node{min(unknown)}, which it lacks")
    graph.add_nodes_from(nodes)
    for node in nodes.values():
        if node.forward_s and not node.is_input and not graph.in_degree(node.number):
            raise file.refusal(f"no edge leads to node{node.number}; is this PipeDream graph cut short?")
    if not nx.is_directed_acyclic_graph(graph):
        raise file.refusal("the edges of this PipeDream graph form a cycle")
    return [nodes[number] for number in nx.lexicographical_topological_sort(graph)], graph


def _node(
    number: str, description: str, forward_ms: str, backward_ms: str, outputs: str, size: str
) -> _GraphNode:
    sizes = tuple(round(float(one)) for one in outputs.strip("[]").split(";"))
    times_s = float(forward_ms) / 1e3, float(backward_ms) / 1e3
    return _GraphNode(int(number), description, *times_s, sizes, round(float(size)))


def _rows(nodes: Sequence[_GraphNode], graph: "nx.DiGraph[int]", batch: int) -> Iterator[dict[str, object]]:
    """A row's output is all that a cut after it would send: whatever a later row still needs."""
    sizes = {node.number: node.output_bytes for node in nodes}
    waiting: dict[int, int] = {}  # by node, its consumers that have yet to run
    for node in nodes:
        sources = list(graph.predecessors(node.number))
        waiting = {number: left - (number in sources) for number, left in waiting.items() if left}
        waiting[node.number] = graph.out_degree(node.number)
        if not node.is_input:
            yield {
                "name": f"{node.kind} {node.number}",
                "kind": node.kind,
                "batch": batch,
                "forward_s": node.forward_s,
                "backward_s": node.backward_s,
                "param_bytes": node.param_bytes,
                "output_bytes": sum(sizes[one] for one in waiting if waiting[one]) or node.output_bytes,
                "saved_bytes": node.saved_bytes,
                "working_bytes": node.output_bytes + sum(sizes[source] for source in sources),
            }


def _evident_batch(nodes: Sequence[_GraphNode]) -> int | None:
    """The batch, if the sizes leave no doubt of it."""
    batches = set(_recurrent_batches(nodes)) or set(_classifier_batches(nodes))
    batch = batches.pop() if len(batches) == 1 else 0.0
    return int(batch) if batch >= 1 and batch.is_integer() else None


def _recurrent_batches(nodes: Sequence[_GraphNode]) -> Iterator[float]:
    """A plain recurrent layer's last state is one vector for each sample."""
    for node in nodes:
        match = re.fullmatch(r"(?:LSTM|GRU)\(\d+, ([1-9]\d{0,8})(?:, batch_first=True)?\)", node.description)
        if match and len(node.outputs_bytes) > 1:
            yield node.outputs_bytes[-1] / VALUE_BYTES / int(match[1])


def _classifier_batches(nodes: Sequence[_GraphNode]) -> Iterator[float]:
    """A linear layer's rows might be tokens. They are samples if the input is as many square images."""
    first = next(node for node in nodes if not node.is_input)
    if not (channels := re.match(r"Conv2d\(([1-9]\d{0,8}),", first.description)):
        return
    pixels = sum(node.output_bytes for node in nodes if node.is_input) / VALUE_BYTES / int(channels[1])
    for node in nodes:
        if match := re.match(r"Linear\(in_features=\d+, out_features=([1-9]\d{0,8}),", node.description):
            rows = node.output_bytes / VALUE_BYTES / int(match[1])
            yield rows if rows and pixels and math.sqrt(pixels / rows).is_integer() else 0.0


def _summary(facts: dict[str, Any], *, evident: bool) -> Iterator[str]:
    batch, input_s = facts["batch"], facts["input_s"]
    parameters = format_count(facts["param_bytes"] / VALUE_BYTES)
    forward, backward = format_duration(facts["forward_s"]), format_duration(facts["backward_s"])
    yield f"A PipeDream graph of {facts['layers']} layers and {parameters} parameters."
    yield f"A pass takes {forward} forward and {backward} backward."
    if batch:
        yield f"Its batch is {batch}, {'going by the sizes of its outputs' if evident else 'as given'}."
    if input_s:
        # A wait says that the loader fell behind this one run, and not what a node's loaders can supply.
        yield f"It also waited {format_duration(input_s)} for its loader, which is left out."
        if batch:
            rate = unmistakable("input.samples_per_s", f"{batch / input_s:.4g}")
            yield f"To count that, set input.samples_per_s={rate} and input.prefetch=false."
