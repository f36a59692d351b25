"""Runs simdist's own description of a CNN block to build the real one."""

from collections.abc import Callable
from typing import cast

import torch
from torch import fx, nn

from simdist.models.convnet import COLOURS, ConvNet, Maps, Pair


def convnet_layers(model: ConvNet, image_size: int) -> list[tuple[str, nn.Module]]:
    layers: list[tuple[str, nn.Module]] = []
    example = torch.empty(2, COLOURS, image_size, image_size, device="meta")
    for block in model.blocks():
        parts, graph = nn.Module(), fx.Graph()
        source = _GraphMaps(parts, graph.placeholder("x"), example)
        output = cast(_GraphMaps, block.build(cast(Maps, source), *block.arguments))
        graph.output(output.node)
        layers.append((block.name, fx.GraphModule(parts, graph, class_name="Block")))
        example = output.example
    return layers


class _GraphMaps:
    """Has the operations of `Maps`, but each adds a node to a graph. `example` follows the shapes."""

    def __init__(self, parts: nn.Module, node: fx.Node, example: torch.Tensor) -> None:
        self.parts, self.node, self.example = parts, node, example
        self.channels = example.shape[1]

    def conv(
        self, filters: int, window: int | Pair, stride: int = 1, pad: int | Pair = 0, *, bias: bool = False
    ) -> "_GraphMaps":
        return self._through(lambda: nn.Conv2d(self.channels, filters, window, stride, pad, bias=bias))

    def linear(self, width: int) -> "_GraphMaps":
        flat = self._through(nn.Flatten)
        return flat._through(lambda: nn.Linear(flat.channels, width))

    def norm(self) -> "_GraphMaps":
        return self._through(lambda: nn.BatchNorm2d(self.channels))

    def relu(self) -> "_GraphMaps":
        return self._through(lambda: nn.ReLU(inplace=True))

    def dropout(self) -> "_GraphMaps":
        return self._through(nn.Dropout)

    def max_pool(self, window: int, stride: int, pad: int = 0, *, ceil: bool = False) -> "_GraphMaps":
        return self._through(lambda: nn.MaxPool2d(window, stride, pad, ceil_mode=ceil))

    def average_pool(self, side: int | None = None) -> "_GraphMaps":
        return self._through(lambda: nn.AdaptiveAvgPool2d(side) if side else nn.AvgPool2d(3, 1, 1))

    def add(self, other: "_GraphMaps") -> "_GraphMaps":
        node = self.node.graph.call_method("add_", (self.node, other.node))
        return _GraphMaps(self.parts, node, self.example)

    def join(self, *others: "_GraphMaps") -> "_GraphMaps":
        branches = self, *others
        node = self.node.graph.call_function(torch.cat, ([branch.node for branch in branches], 1))
        return _GraphMaps(self.parts, node, torch.cat([branch.example for branch in branches], 1))

    def fork(self, branches: int) -> "_GraphMaps":
        return self

    def loss(self) -> "_GraphMaps":
        return self  # the trainer applies it

    def _through(self, make: Callable[[], nn.Module]) -> "_GraphMaps":
        name = f"part{len(list(self.parts.children()))}"
        self.parts.add_module(name, make())
        with torch.device("meta"), torch.no_grad():
            example = make()(self.example)
        return _GraphMaps(self.parts, self.node.graph.call_module(name, (self.node,)), example)
