"""The layers before and after a transformer's blocks: the embedding, and the head with its loss."""

import math
from dataclasses import replace

from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Layer, Step
from simdist.models.tape import Operator, Tensor
from simdist.models.transformer_operators import Shard, Sweeps

_USUAL_CHUNKS = 8  # as in torchtitan 0.4


def token_embedding(shard: Shard, words: int) -> Layer:
    """Of `words` rows on this GPU, with any learned positions."""
    return first_layer(shard, looked_up(shard, words))


def looked_up(shard: Shard, words: int) -> Tensor:
    """The tokens' embeddings."""
    shape, stream = shard.shape, shard.stream()
    rows_used = None if shape.tied and shape.lm_head else shard.tokens
    tables = [shard.weight(words, shape.embedding_dim or shape.hidden, rows_used=rows_used, role="embedding")]
    if shard.style.positioning == "learned":
        rows = max(shape.positions, shard.config.seq_len) + shape.extra_positions
        tables.append(shard.weight(rows, shape.hidden, role="embedding"))
    forward: list[Step] = [
        Pointwise(2 * shard.full_bytes + 3 * stream.size_bytes, launches=4),
        *shard.combine(),
    ]
    # The gradient is a dense table, zeroed and then scattered into.
    backward: list[Step] = [
        *shard.gather(),
        Pointwise(tables[0].size_bytes + 3 * shard.full_bytes, launches=4),
    ]
    shard.tape.record(Operator(tables, [stream], forward, backward))
    if shape.embedding_dim:
        stream = shard.on_stream(stream, shape.embedding_dim, shape.hidden)
    return shard.dropout(stream)


def patch_embedding(shard: Shard, pixels: int) -> Layer:
    """Of an image's patches, which have so many values each."""
    config, hidden, stream = shard.config, shard.shape.hidden, shard.stream()
    product = Matmul(shard.tokens - config.micro_batch, hidden, pixels)
    patches = Tensor(product.m * pixels, config.value_bytes, needs_gradient=False)
    shapes = (hidden,), (config.seq_len, hidden), (hidden, pixels), (hidden,)
    placing = Pointwise(4 * shard.full_bytes, launches=3)
    steps: tuple[list[Step], list[Step]] = [product, placing], [placing, product.operand_gradient()]
    shard.tape.record(Operator([shard.weight(*one) for one in shapes], [stream, patches], *steps, [patches]))
    return first_layer(shard, stream)


def head(shard: Shard, words: int) -> Layer:
    """The last norm, any classifier, and the scores over `words` of the vocabulary with their loss."""
    shape, given = shard.shape, shard.stream()
    output = shard.norm(given, shape.hidden) if shape.outer_norms else given
    idle = [*[(shape.hidden,)] * (shape.outer_norms - 1) * shard.style.norm_tensors, *_classifier(shard)]
    output = shard.tape.record(
        Operator([output, *(shard.weight(*one) for one in idle)], [output.like()], hands_on_gradient=True)
    )
    if shape.embedding_dim:
        output = shard.on_stream(output, shape.hidden, shape.embedding_dim)
    if not shape.lm_head:
        return shard.tape.layer("head", [given], output, 0.0)
    if shape.head_transform:
        output = shard.activation(shard.on_stream(output, shape.hidden, shape.hidden))
        output = shard.norm(output, shape.hidden)
    return scored(shard, words, [given], output)


def scored(shard: Shard, words: int, given: list[Tensor], output: Tensor) -> Layer:
    """The last layer, which has made `output` from what it was `given`, with its scores and their loss."""
    shape = shard.shape
    share = 1.0 if shard.code.follows_family else shape.scored_share
    product = Matmul(math.ceil(shard.tokens * share), words, shape.embedding_dim or shape.hidden)
    weights = [
        shard.weight(words, product.k, tied=shape.tied, role="head"),
        *[shard.weight(words) for _ in range(shape.head_bias)],
    ]
    scoring = _head_with_loss if shard.code.loss == "with-head" else _head_then_loss
    loss = scoring(shard, output, weights, product)
    further = [shard.stream() for _ in range(shape.mtp_layers)]
    for hidden in further:
        loss = shard.add(loss, scoring(shard, hidden, weights, product))
    logit_bytes = product.m * product.n * shard.config.value_bytes
    return shard.tape.layer("head", [*given, *further], loss, logit_bytes, "the loss")


def first_layer(shard: Shard, output: Tensor) -> Layer:
    """All that the shard has recorded, as the layer that takes the model's input."""
    # For its checkpoints' sake, transformers has even a frozen embedding's output ask for a gradient.
    asking = Tensor(0, 0, needs_gradient=shard.config.recompute == "full")
    layer = shard.tape.layer("embedding", [asking], output, shard.full_bytes / shard.config.tensor)
    return layer if shard.trained else replace(layer, backward=())


def _classifier(shard: Shard) -> list[tuple[int, ...]]:
    """A pooler and a classifier see one token of each sample, which takes no time to speak of."""
    shape = shard.shape
    widths = filter(None, (shape.hidden * shape.pooler, shape.classes))
    return [one for width in widths for one in ((width, shape.hidden), (width,))]


def _head_then_loss(shard: Shard, hidden: Tensor, weights: list[Tensor], product: Matmul) -> Tensor:
    config, kind = shard.config, shard.code.loss
    gathered = shard.tape.record(
        Operator([hidden], [hidden.like()], shard.gather(), shard.combine(), hands_on_gradient=True)
    )
    (logits,) = shard.product(gathered, weights, product, part="logits")
    if "head" in config.lora_targets:
        logits = shard.adapted(logits, gathered, product)
    if shard.shape.capped_logits and kind == "plain":
        logits = shard.sweep([logits], Sweeps(4, 2, scratch=1), Sweeps(5, 2, scratch=1), "output")
        logits = shard.sweep([logits], Sweeps(2), Sweeps(2))
    among_ranks = [Exchange("tensor", "all_reduce", 3 * 4.0 * product.m)] * (config.tensor > 1)
    if kind in ("compiled", "chunked"):
        steps = Sweeps(2, 2).kernels(logits)
        is_in_place = kind == "chunked" and shard.code.fuses_all  # each chunk's gradient takes its place
        reused = -logits.size_bytes * is_in_place
        return _loss(shard, [logits], steps + among_ranks, steps, [logits], reused)
    if kind == "in-place":
        steps, softmax = Sweeps(6, 4).kernels(logits), Tensor(logits.values, 4, False, "logits")
        return _loss(shard, [logits], steps + among_ranks, steps, [softmax])
    shard.tape.hold(logits, through_backward=config.keeps_outputs)  # the model returns them
    wide = logits if shard.shape.encoder else shard.cast(logits, 4)  # only causal models upcast them
    picked = shard.widened(shard.sweep([wide], Sweeps(2), Sweeps(3), "output"))
    return _loss(
        shard, [picked], [Pointwise(0, launches=3), *among_ranks], Sweeps(1, 2).kernels(picked), [picked]
    )


def _head_with_loss(shard: Shard, hidden: Tensor, weights: list[Tensor], product: Matmul) -> Tensor:
    """The forward pass makes both gradients, from one chunk of the logits at a time."""
    operands = [shard.narrowed(one) for one in (hidden, *weights)]
    rows = math.ceil(product.m / _USUAL_CHUNKS)
    if shard.code.follows_family:  # Liger's chunks of logits are about as large as the hidden states
        rows = min(
            product.m, 2 ** math.ceil(math.log2(math.ceil(product.m / math.ceil(product.n / product.k))))
        )
    value_bytes = operands[0].value_bytes
    chunk = replace(product, m=rows, wide=value_bytes > shard.config.value_bytes)
    each: list[Step] = [chunk, Pointwise(3 * rows * product.n * value_bytes), chunk.input_gradient()]
    if weights[0].needs_gradient:  # each chunk adds to the whole gradient, which it has to read
        each += [chunk.operand_gradient(weights=False), Pointwise(operands[1].size_bytes, launches=0)]
    early = [Tensor(one.values, one.value_bytes, False, "logits") for one in operands if one.needs_gradient]
    forward = [*shard.gather(), *each * math.ceil(product.m / rows)]
    backward = [Pointwise(0, launches=2), *shard.combine()]
    loss, chunk_bytes = Tensor(1, 4, part="logits"), rows * product.n * value_bytes
    handed_over = -sum(one.size_bytes for one in early)  # the backward pass returns those very tensors
    return shard.tape.record(
        Operator(operands, [loss, *early], forward, backward, early, (chunk_bytes, handed_over))
    )


def _loss(
    shard: Shard,
    inputs: list[Tensor],
    forward: list[Step],
    backward: list[Step],
    saves: list[Tensor],
    scratch_bytes: float = 0.0,
) -> Tensor:
    made = [tensor for tensor in saves if tensor not in inputs]
    return shard.tape.record(
        Operator(inputs, [Tensor(1, 4, part="logits"), *made], forward, backward, saves, (0.0, scratch_bytes))
    )
