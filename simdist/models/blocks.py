"""A transformer's blocks, as one GPU runs them."""

import math
from dataclasses import replace

from simdist.models.attention import cross_attention, self_attention
from simdist.models.feed_forward import feed_forward
from simdist.models.kernels import Matmul
from simdist.models.layer import Layer, Setting, kernels_of
from simdist.models.shape import Shape
from simdist.models.shard import Part, Shard


def stack(shape: Shape, setting: Setting, source: Shard | None = None) -> list[Layer]:
    """All the blocks. Those of a decoder also attend to the output of `source`, its encoder."""
    shapes = shape.blocks()
    kinds = {id(one): one for one in shapes}
    layers = {kind: _block(Shard(one, setting), source) for kind, one in kinds.items()}
    return [layers[id(one)] for one in shapes]


def _block(shard: Shard, source: Shard | None) -> Layer:
    setting, parts = shard.setting, _parts(shard, source)
    redone = _selected(parts, setting) if setting.recompute == "selective" else []
    whole, again = Part.chain(parts), Part.chain(redone)
    passed_on_bytes = shard.full_bytes + (source.full_bytes if source else 0)
    layer = Layer(
        name="block",
        forward=tuple(whole.forward),
        backward=(*again.forward, *whole.backward),
        tensors=tuple(whole.tensors),
        output_bytes=passed_on_bytes / setting.tensor,  # tensor ranks each send a part
        saved_bytes=whole.saved_bytes - again.saved_bytes,
        working_bytes=again.saved_bytes + max(part.saved_bytes for part in parts),
    )
    return layer.checkpointed(shard.stream_bytes) if setting.recompute == "full" else layer


def _parts(shard: Shard, source: Shard | None) -> list[Part]:
    branches = [self_attention(shard), feed_forward(shard)]
    if source:
        branches.insert(1, cross_attention(shard, source))
    norms, parts = shard.style.norms, list[Part]()
    for branch in branches:
        before = [shard.stream_norm()] if norms > 1 or not parts else []
        after = [shard.stream_norm()] if norms == 4 else []
        parts += [*before, *branch, *after, shard.residual()]
    return parts


def _selected(parts: list[Part], setting: Setting) -> list[Part]:
    """The parts that selective recomputation redoes."""
    if not (setting.recompute_by_op and setting.fused_attention):
        return [part for part in parts if part.kind == "attention"]
    # PyTorch keeps the block's input, attention, and every other product: about a third of them.
    thirds = [
        Part([replace(one, m=math.ceil(one.m / 3)) for one in matmuls], saved_bytes=part.saved_bytes / 2)
        for part in parts
        if part.kind == "product"
        for matmuls in [[step for step in kernels_of(part.forward) if isinstance(step, Matmul)]]
    ]
    return [part for part in parts[1:] if part.kind == "pointwise"] + thirds
