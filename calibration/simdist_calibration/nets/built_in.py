"""Builds the PyTorch modules that simdist's own models describe."""

import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from simdist.errors import refusal
from simdist.models.cnns import CLASSES
from simdist.models.convnet import COLOURS, ConvNet, Maps, Pair
from simdist.models.fully_connected import Mlp
from simdist.models.layer import Architecture, LayerConfig
from simdist.models.transformer import MASKED_SHARE, Transformer
from simdist.models.transformer_shape import Shape
from simdist_calibration.nets.net import Batch, Net

_Built = tuple[list[tuple[str, nn.Module]], Callable[[int], Batch]]

ENCODER_DROPOUT = 0.1


def built_in_net(name: str, model: Architecture, config: LayerConfig) -> Net:
    """`model` as a `Sequential` of simdist's layers, on the default device. Refuses one with no twin here."""
    model.layers(config)  # refuses what cannot work, such as too small an image
    if isinstance(model, ConvNet):
        layers, batch = _convnet(model, config.image_size)
    elif isinstance(model, Mlp):
        layers, batch = _mlp(model.widths)
    elif isinstance(model, Transformer) and model.shape.experts == 1 and not model.shape.own_style:
        layers, batch = _transformer(model, config)
    else:
        cause = f"{name} has no faithful PyTorch version here; give your own as package.module:factory"
        raise refusal("MODEL", cause)
    named = OrderedDict((f"{index} {label}", layer) for index, (label, layer) in enumerate(layers))
    return Net(name, nn.Sequential(named), named, batch, _cross_entropy)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def _convnet(model: ConvNet, side: int) -> _Built:
    layers: list[tuple[str, nn.Module]] = []
    example = torch.empty(2, COLOURS, side, side, device="meta")
    for block in model.blocks():
        parts, graph = nn.Module(), fx.Graph()
        source = _GraphMaps(parts, graph.placeholder("x"), example)
        output = cast(_GraphMaps, block.build(cast(Maps, source), *block.arguments))
        graph.output(output.node)
        layers.append((block.name, fx.GraphModule(parts, graph, class_name="Block")))
        example = output.example
    return layers, lambda size: _labelled(size, (COLOURS, side, side), CLASSES)


def _mlp(widths: tuple[int, ...]) -> _Built:
    layers = [nn.Sequential(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(widths)]
    del layers[-1][-1]
    return [("fc", layer) for layer in layers], lambda size: _labelled(size, widths[:1], widths[-1])


def _transformer(model: Transformer, config: LayerConfig) -> _Built:
    shape, seq_len = model.shape, config.seq_len

    def batch(size: int) -> Batch:
        classes = shape.vocab if shape.lm_head else shape.hidden
        targets = torch.randint(classes, (size, _predicted_tokens(shape, seq_len)))
        return Batch(torch.randint(shape.vocab, (size, seq_len)), targets)

    words, *positions = (tensor.shape[0] for tensor in model.layers(config)[0].tensors)
    embedding, head = Embedding(shape, words, sum(positions)), Head(shape, words)
    if shape.tied and shape.lm_head:
        head.logits.weight = embedding.words.weight
    blocks = [("block", TransformerBlock(shape, seq_len)) for _ in range(shape.layers)]
    return [("embedding", embedding), *blocks, ("head", head)], batch


def _labelled(size: int, sample: tuple[int, ...], classes: int) -> Batch:
    return Batch(torch.randn(size, *sample), torch.randint(classes, (size,)))


def _predicted_tokens(shape: Shape, seq_len: int) -> int:
    return math.ceil(seq_len * MASKED_SHARE) if shape.encoder else seq_len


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


class Embedding(nn.Module):
    def __init__(self, shape: Shape, words: int, positions: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, shape.hidden)
        nn.init.normal_(self.words.weight, std=0.02)  # a tied head's softmax would otherwise underflow
        self.positions = nn.Parameter(torch.randn(positions, shape.hidden) * 0.02) if positions else None

    def forward(self, tokens: Tensor) -> Tensor:
        """From tokens (batch, sequence) to vectors (batch, sequence, hidden)."""
        x: Tensor = self.words(tokens)
        return x if self.positions is None else x + self.positions[: tokens.shape[1]]


class TransformerBlock(nn.Module):
    def __init__(self, shape: Shape, seq_len: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(_norm(shape), SelfAttention(shape, seq_len), _dropout(shape))
        self.feed = nn.Sequential(
            _norm(shape),
            Projections(shape, [shape.ffn] * 2) if shape.gated else nn.Linear(shape.hidden, shape.ffn),
            SwiGlu() if shape.gated else nn.GELU(),
            nn.Linear(shape.ffn, shape.hidden, bias=not shape.gated),
            _dropout(shape),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Attention and then the MLP, each added to its input."""
        for half in (self.attend, self.feed):
            x = x + half(x)
        return x


class Projections(nn.Module):
    """Products of one input. They share a matrix only in a family that joins them, as GPT-2 does."""

    def __init__(self, shape: Shape, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths
        sizes = [sum(widths)] if shape.style.joins_projections else widths
        self.parts = nn.ModuleList(nn.Linear(shape.hidden, size, bias=not shape.gated) for size in sizes)

    def forward(self, x: Tensor) -> list[Tensor]:
        """One output of each width."""
        outputs = [part(x) for part in self.parts]
        return outputs if len(outputs) > 1 else list(outputs[0].split(self.widths, -1))


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape, seq_len: int) -> None:
        super().__init__()
        self.shape, heads = shape, (shape.heads, shape.kv_heads, shape.kv_heads)
        self.inward = Projections(shape, [count * shape.head_dim for count in heads])
        self.outward = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=not shape.gated)
        self.rotate = Rotary(seq_len, shape.head_dim) if shape.gated else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Mixes (batch, sequence, hidden) along the sequence, causally unless in an encoder."""
        shape = self.shape
        parts = (part.unflatten(-1, (-1, shape.head_dim)) for part in self.inward(x))
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            self.rotate(queries),
            self.rotate(keys),
            values,
            is_causal=not shape.encoder,
            enable_gqa=shape.kv_heads < shape.heads,
        )
        output: Tensor = self.outward(mixed.transpose(1, 2).flatten(2))
        return output


class Rotary(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, seq_len: int, head_dim: int) -> None:
        super().__init__()
        rates = 1e4 ** -(torch.arange(head_dim) % (head_dim / 2) * 2 / head_dim)
        angles = torch.outer(torch.arange(seq_len), rates)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Rotates (batch, heads, sequence, head width) by each token's position."""
        first, second = x.chunk(2, -1)
        return x * self.cos.to(x.dtype) + torch.cat([-second, first], -1) * self.sin.to(x.dtype)


class SwiGlu(nn.Module):
    def forward(self, pair: list[Tensor]) -> Tensor:
        """Gates the second tensor by the first."""
        gate, value = pair
        return functional.silu(gate) * value


class Head(nn.Module):
    def __init__(self, shape: Shape, words: int) -> None:
        super().__init__()
        self.shape, self.norm = shape, _norm(shape)
        self.pooler = nn.Linear(shape.hidden, shape.hidden) if shape.encoder else None
        self.logits = nn.Linear(shape.hidden, words, bias=False) if shape.lm_head else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """The logits of the predicted tokens, or their vectors in a model without an output projection."""
        x = self.norm(x)
        if self.pooler:  # it joins the masked tokens only so that it gets a gradient, as in pretraining
            x = x[:, : _predicted_tokens(self.shape, x.shape[1])] + self.pooler(x[:, :1]).tanh()
        logits: Tensor = self.logits(x)
        return logits


def _norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.hidden) if shape.gated else nn.LayerNorm(shape.hidden)


def _dropout(shape: Shape) -> nn.Module:
    return nn.Dropout(ENCODER_DROPOUT) if shape.encoder else nn.Identity()
