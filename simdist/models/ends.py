"""The layers before and after a transformer's blocks. `words` is this GPU's part of the vocabulary."""

import math

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Layer, Step, Tensor
from simdist.models.shard import Part, Shard


def embedding(shard: Shard, words: int) -> Layer:
    shape, setting, trained = shard.shape, shard.setting, shard.trained
    looked_up = None if shape.tied and shape.lm_head else shard.tokens
    table = Tensor((words, shape.embedding_dim or shape.hidden), trained, rows_used=looked_up)
    # The gradient is a dense table, zeroed and then scattered into.
    scatter = Pointwise(table.size * setting.value_bytes + 3 * shard.full_bytes, launches=4)
    widen = _projection(shard, shape.embedding_dim, shape.hidden) if shape.embedding_dim else Part()
    lookup = Pointwise(2 * shard.full_bytes + 3 * shard.stream_bytes, launches=4)
    return Layer(
        name="embedding",
        forward=(lookup, *shard.combine(), *widen.forward),
        backward=(*widen.backward, *shard.gather(), scatter) if trained else (),
        tensors=(table, *_positions(shard), *widen.tensors),
        output_bytes=shard.full_bytes / setting.tensor,
        saved_bytes=shard.stream_bytes / 2 * shard.dropout + widen.saved_bytes,
    )


def head(shard: Shard, words: int) -> Layer:
    shape, stream_bytes = shard.shape, shard.stream_bytes
    norm = Part([Pointwise(2 * stream_bytes)], [Pointwise(3 * stream_bytes, launches=2)], 2 * stream_bytes)
    norm.tensors = shard.stream_norm().tensors * shape.outer_norms
    parts, logit_bytes, working_copies = [norm, _classifier(shard)], 0.0, 0.0
    if shape.embedding_dim:
        parts.append(_projection(shard, shape.hidden, shape.embedding_dim))
    if shape.lm_head:
        if shape.head_transform:
            parts += [_projection(shard, shape.hidden, shape.hidden), shard.stream_norm()]
        scores, logit_bytes, working_copies = _scores(shard, words)
        parts.append(scores)
    whole = Part.chain(parts)
    return Layer(
        name="head",
        forward=tuple(whole.forward),
        backward=tuple(whole.backward),
        tensors=tuple(whole.tensors),
        output_bytes=logit_bytes,
        saved_bytes=whole.saved_bytes,
        working_bytes=working_copies * logit_bytes,
        holds_logits=shape.lm_head,
    )


def _positions(shard: Shard) -> list[Tensor]:
    shape = shard.shape
    if shard.style.positioning != "learned":
        return []
    rows = max(shape.positions, shard.setting.seq_len) + shape.extra_positions
    return [Tensor((rows, shape.hidden), shard.trained)]


def _projection(shard: Shard, inputs: int, outputs: int) -> Part:
    """A layer on the residual stream, which every tensor rank holds whole."""
    setting = shard.setting
    product = Matmul(math.ceil(shard.tokens / (setting.tensor if setting.sequence else 1)), outputs, inputs)
    backward: list[Step] = [product.input_gradient(), *[product.operand_gradient()] * shard.trained]
    saved_bytes = product.m * inputs * setting.value_bytes
    return Part([product], backward, saved_bytes, [Tensor((outputs, inputs), shard.trained)])


def _classifier(shard: Shard) -> Part:
    """A pooler and a classifier see one token of each sample, which takes no time to speak of."""
    shape = shard.shape
    widths = filter(None, (shape.hidden * shape.pooler, shape.classes))
    shapes = [one for width in widths for one in ((width, shape.hidden), (width,))]
    return Part(tensors=[Tensor(one, shard.trained) for one in shapes])


def _scores(shard: Shard, words: int) -> tuple[Part, float, float]:
    """The logits and their loss, the logits' size, and the copies of them in use at once."""
    shape, setting = shard.shape, shard.setting
    passes, launches, saved, working = _loss(shard)
    tokens = math.ceil(shard.tokens * shape.scored_share)
    product = Matmul(tokens, words, shape.embedding_dim or shape.hidden)
    logit_bytes = product.m * product.n * setting.value_bytes
    loss = Pointwise(passes * logit_bytes, launches)
    forward = [*shard.gather(), product, loss]
    if setting.tensor > 1:
        forward.append(Exchange("tensor", "all_reduce", 3 * 4.0 * tokens))
    gradients = [product.input_gradient(), *[product.operand_gradient()] * shard.trained]
    tensors = [Tensor((words, product.k), shard.trained, tied=shape.tied)]
    tensors += [Tensor((words,), shard.trained)] * shape.head_bias
    part = Part(forward, [loss, *gradients, *shard.combine()], saved * logit_bytes, tensors)
    return part, logit_bytes, working


def _loss(shard: Shard) -> tuple[float, int, float, float]:
    """Passes over the logits each way, kernels each way, and copies of the logits saved and in use."""
    shape, setting = shard.shape, shard.setting
    wide = 4 / setting.value_bytes
    if setting.fused_attention and not (shape.gated or shape.encoder):  # flash-attn brings a fused loss too
        return 2, 2, 1, 1
    if setting.compiled:  # a 32-bit softmax, which its gradient overwrites
        return 6, 4, wide, 1
    return 10, 8, wide, 1 + 2 * wide  # a cast, a softmax, and a gradient of each
