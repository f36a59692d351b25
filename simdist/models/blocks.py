"""One transformer block as one GPU runs it: its kernels at their sharded shapes, and its collectives.

The sharding is Megatron's (Shoeybi et al., 2019), and what is saved for the backward pass follows
Korthikanti et al. (2022).
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from simdist.models.kernels import Attention, Kernel, Matmul, Pointwise
from simdist.models.layer import Exchange, Layer, Setting, Step, Tensor, kernels_of


@dataclass(frozen=True)
class Shape:
    """A gated model is built like Llama: RMS norms, rotary positions, no biases and no dropout.

    Any other is built like GPT-2: layer norms, learned positions, biases and, until fused
    attention came and pretraining gave it up, dropout.
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    gated: bool = False
    tied: bool = True
    lm_head: bool = True
    experts: int = 1
    top_k: int = 1
    positions: int = 0
    encoder: bool = False


@dataclass
class _Part:
    """A stretch of a block. `backward` is in the order in which it runs."""

    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    saved_bytes: float = 0.0
    tensors: list[Tensor] = field(default_factory=list)
    kind: Literal["pointwise", "product", "attention"] = "pointwise"


class ShardedBlock:
    def __init__(self, shape: Shape, setting: Setting) -> None:
        self.shape, self.setting = shape, setting
        self.trained = setting.lora_rank is None
        self.dropout = not shape.gated and (shape.encoder or not setting.fused_attention)
        self.queries = setting.seq_len // setting.context
        self.tokens = setting.micro_batch * self.queries
        self.full_bytes = self._bytes(shape.hidden)
        # The residual stream, which only sequence parallelism splits.
        self.stream_bytes = self.full_bytes / (setting.tensor if setting.sequence else 1)
        self.heads = shape.heads // setting.tensor
        self.kv_heads = max(shape.kv_heads // setting.tensor, 1)

    def layer(self) -> Layer:
        mlp = self._experts() if self.shape.experts > 1 else self._mlp()
        parts = [self._norm(), *self._attention(), self._residual(), self._norm(), *mlp, self._residual()]
        redone = self._selected(parts) if self.setting.recompute == "selective" else []
        freed_bytes = sum(part.saved_bytes for part in redone)
        layer = Layer(
            name="block",
            forward=tuple(step for part in parts for step in part.forward),
            backward=(
                *(step for part in redone for step in part.forward),
                *(step for part in reversed(parts) for step in part.backward),
            ),
            tensors=tuple(tensor for part in parts for tensor in part.tensors),
            output_bytes=self.full_bytes / self.setting.tensor,  # tensor ranks each send a part
            saved_bytes=sum(part.saved_bytes for part in parts) - freed_bytes,
            working_bytes=freed_bytes + max(part.saved_bytes for part in parts),
        )
        return layer.checkpointed(self.stream_bytes) if self.setting.recompute == "full" else layer

    def gather(self, *beside: Kernel) -> list[Step]:
        """What gives every tensor rank the whole sequence, with kernels that may run meanwhile."""
        if self.setting.tensor == 1 or not self.setting.sequence:
            return list(beside)
        return [Exchange("tensor", "all_gather", self.full_bytes, beside)]

    def combine(self, *beside: Kernel) -> list[Step]:
        """What sums the tensor ranks' partial results."""
        if self.setting.tensor == 1:
            return list(beside)
        op: Literal["reduce_scatter", "all_reduce"] = (
            "reduce_scatter" if self.setting.sequence else "all_reduce"
        )
        return [Exchange("tensor", op, self.full_bytes, beside)]

    def _selected(self, parts: list[_Part]) -> list[_Part]:
        """The parts that selective recomputation redoes."""
        if not (self.setting.recompute_by_op and self.setting.fused_attention):
            return [part for part in parts if part.kind == "attention"]
        # PyTorch keeps the block's input, attention, and every other product: about a third of them.
        products = [part for part in parts if part.kind == "product"]
        kept = {id(parts[0]), *map(id, products)}
        thirds = [
            _Part([replace(one, m=math.ceil(one.m / 3)) for one in matmuls], saved_bytes=part.saved_bytes / 2)
            for part in products
            for matmuls in [[step for step in kernels_of(part.forward) if isinstance(step, Matmul)]]
        ]
        return [part for part in parts if part.kind == "pointwise" and id(part) not in kept] + thirds

    def _bytes(self, width: float) -> float:
        return self.tokens * width * self.setting.value_bytes

    def _pointwise(self, size_bytes: float, fused: tuple[float, float], eager: tuple[float, float]) -> _Part:
        """Memory-bound work, as passes over `size_bytes` forward and backward. Eager ones launch more."""
        passes = fused if self.setting.compiled else eager
        forward, backward = (
            Pointwise(count * size_bytes, launches=1 if self.setting.compiled else math.ceil(count / 3))
            for count in passes
        )
        return _Part([forward], [backward])

    def _norm(self) -> _Part:
        # An eager RMS norm is a chain of 32-bit ops; a layer norm is one kernel either way.
        part = self._pointwise(self.stream_bytes, (2, 5), (16, 36) if self.shape.gated else (2, 5))
        part.saved_bytes = self.stream_bytes * (3 if self.shape.gated and not self.setting.compiled else 1)
        part.tensors = [Tensor((self.shape.hidden,), self.trained)] * (1 if self.shape.gated else 2)
        return part

    def _residual(self) -> _Part:
        if not self.dropout:
            return self._pointwise(self.stream_bytes, (3, 3), (3, 3))
        part = self._pointwise(self.stream_bytes, (3.5, 5.5), (5.5, 5.5))
        part.saved_bytes = self.stream_bytes / self.setting.value_bytes  # the dropout mask
        return part

    def _linear(self, inputs: int, outputs: int) -> tuple[Matmul, list[Kernel], _Part]:
        """The product, its weight gradient, and the rest: a bias, or adapters."""
        product = Matmul(self.tokens, outputs, inputs, quantized=True)
        rest = _Part(tensors=[Tensor((outputs, inputs), self.trained)], kind="product")
        if not self.shape.gated:
            rest.tensors.append(Tensor((outputs,), self.trained))
            rest.backward += [Pointwise(self._bytes(outputs))] * self.trained
        if rank := self.setting.lora_rank:
            adapters = Matmul(self.tokens, rank, inputs), Matmul(self.tokens, outputs, rank)
            rest.tensors += [Tensor((rank, inputs)), Tensor((outputs, rank))]
            rest.forward += [*adapters, Pointwise(3 * self._bytes(outputs))]
            rest.backward += [
                step for one in adapters for step in (one.input_gradient(), one.operand_gradient())
            ]
            rest.backward.append(Pointwise(3 * self._bytes(inputs)))
        return product, [product.operand_gradient()] * self.trained, rest

    def _column_linear(self, outputs: int) -> _Part:
        """Each tensor rank computes some outputs from the whole input."""
        product, weight_gradient, part = self._linear(self.shape.hidden, outputs)
        setting, input_gradient = self.setting, product.input_gradient()
        part.forward[:0] = self.gather(product) if setting.tensor_overlap else [*self.gather(), product]
        regather = self.gather if self.trained else lambda *kernels: list(kernels)
        if setting.tensor_overlap or setting.gradient_overlap:
            part.backward += [*regather(input_gradient), *self.combine(*weight_gradient)]
        else:
            part.backward += [*regather(), input_gradient, *self.combine(), *weight_gradient]
        part.saved_bytes = self.stream_bytes
        return part

    def _row_linear(self, inputs: int) -> _Part:
        """Each tensor rank computes a partial sum from some inputs."""
        product, weight_gradient, part = self._linear(inputs, self.shape.hidden)
        if self.setting.tensor_overlap:
            part.forward += self.combine(product)
            part.backward[:0] = [*self.gather(product.input_gradient()), *weight_gradient]
        else:
            part.forward += [product, *self.combine()]
            part.backward[:0] = [*self.gather(), product.input_gradient(), *weight_gradient]
        part.saved_bytes = self._bytes(inputs)
        return part

    def _attention(self) -> list[_Part]:
        width, kv_width = self.heads * self.shape.head_dim, self.kv_heads * self.shape.head_dim
        if self.shape.gated:
            arrange = self._pointwise(self._bytes(width + kv_width), (2, 2), (14, 14))  # rotary positions
        else:
            arrange = self._pointwise(self._bytes(width + 2 * kv_width), (1, 2), (1, 2))  # splits and joins
        projection = self._column_linear(width + 2 * kv_width)
        projection.saved_bytes += self._bytes(width + 2 * kv_width)
        core = self._fused_attention() if self.setting.fused_attention else self._standard_attention()
        if self.setting.context > 1:
            self._pass_keys_round(core, 2 * self._bytes(kv_width) * (self.setting.context - 1))
        return [projection, arrange, core, self._row_linear(width)]

    def _fused_attention(self) -> _Part:
        setting, shape = self.setting, self.shape
        sizes = setting.micro_batch, self.heads, self.kv_heads, self.queries, setting.seq_len, shape.head_dim
        kernel = Attention(*sizes, causal=not shape.encoder)
        return _Part(
            [kernel], [replace(kernel, backward=True)], 4.0 * self.tokens * self.heads, kind="attention"
        )

    def _standard_attention(self) -> _Part:
        setting, dropout = self.setting, self.dropout
        batch = setting.micro_batch * self.heads
        scores = Matmul(self.queries, setting.seq_len, self.shape.head_dim, batch)
        values = Matmul(self.queries, self.shape.head_dim, setting.seq_len, batch)
        cells = batch * self.queries * setting.seq_len
        score_bytes = cells * setting.value_bytes
        # Scaling, masking and softmax, then dropout.
        softmax = self._pointwise(score_bytes, (2, 3), (6, 5))
        drop = [Pointwise(2 * score_bytes + cells)] * dropout
        merge = Pointwise(2 * self._bytes(self.heads * self.shape.head_dim))
        gradients = [(one.input_gradient(), one.operand_gradient(weights=False)) for one in (values, scores)]
        return _Part(
            [scores, *softmax.forward, *drop, values, merge],
            [merge, *gradients[0], *drop, *softmax.backward, *gradients[1]],
            score_bytes + (score_bytes + cells) * dropout,
            kind="attention",
        )

    @staticmethod
    def _pass_keys_round(core: _Part, size_bytes: float) -> None:
        """Ring attention: keys and values circle the context group, and later their gradients too."""
        core.forward = [Exchange("context", "send_recv", size_bytes, kernels_of(core.forward))]
        core.backward = [Exchange("context", "send_recv", 2 * size_bytes, kernels_of(core.backward))]

    def _activation(self, size_bytes: float) -> _Part:
        if not self.shape.gated:
            return replace(self._pointwise(size_bytes, (2, 3), (2, 3)), saved_bytes=size_bytes)
        part = self._pointwise(size_bytes, (3, 5), (5, 9))
        return replace(part, saved_bytes=size_bytes * (2 if self.setting.compiled else 3))

    def _mlp(self) -> list[_Part]:
        width = math.ceil(self.shape.ffn / self.setting.tensor)
        widen = self._column_linear(width * (2 if self.shape.gated else 1))
        return [widen, self._activation(self._bytes(width)), self._row_linear(width)]

    def _experts(self) -> list[_Part]:
        """Routing is taken to be balanced, and no token is dropped."""
        shape, setting = self.shape, self.setting
        own_tokens = math.ceil(self.tokens / setting.tensor)
        scoring = Matmul(own_tokens, shape.experts, shape.hidden)
        choosing = Pointwise(16.0 * own_tokens * shape.experts, launches=12)
        router = _Part(
            [scoring, choosing],
            [choosing, scoring.input_gradient(), *[scoring.operand_gradient()] * self.trained],
            self.stream_bytes,
            [Tensor((shape.experts, shape.hidden), self.trained)],
        )
        routed_bytes = own_tokens * shape.top_k * shape.hidden * setting.value_bytes
        outward, homeward = (
            self._moves(routed_bytes, "all_gather"),
            self._moves(routed_bytes, "reduce_scatter")[::-1],
        )
        # Without sequence parallelism, a tensor rank routes its share of the tokens but needs them all back.
        rejoin = [Exchange("tensor", "all_gather", self.full_bytes)] * (
            setting.tensor > 1 and not setting.sequence
        )

        count, width = shape.experts // setting.expert, math.ceil(shape.ffn / setting.expert_tensor)
        rows = math.ceil(own_tokens * shape.top_k * setting.expert_tensor / count)
        widen = Matmul(rows, width * (2 if shape.gated else 1), shape.hidden, count, quantized=True)
        narrow = Matmul(rows, shape.hidden, width, count, quantized=True)
        return [
            router,
            _Part(outward, [*homeward, *rejoin], kind="product"),
            self._expert_linear(widen),
            self._activation(count * rows * width * setting.value_bytes),
            self._expert_linear(narrow),
            _Part([*homeward, *rejoin], outward, kind="product"),
        ]

    def _moves(
        self, routed_bytes: float, among_tensor: Literal["all_gather", "reduce_scatter"]
    ) -> list[Step]:
        """Tokens on their way to their experts: sorted, exchanged, and sorted by expert again."""
        setting, sort = self.setting, Pointwise(2 * routed_bytes, launches=3)
        steps: list[Step] = [sort]
        if setting.expert > 1:
            steps += [Exchange("expert", "all_to_all", routed_bytes * self._distinct_share()), sort]
        if setting.expert_tensor > 1:
            steps.append(Exchange("tensor", among_tensor, routed_bytes * setting.expert_tensor))
        return steps

    def _distinct_share(self) -> float:
        """The nodes that a token's experts are likely to be on, for each of those experts."""
        nodes, top_k = self.setting.dispatch_nodes, self.shape.top_k
        return nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k if nodes > 1 else 1.0

    def _expert_linear(self, product: Matmul) -> _Part:
        shapes = [(product.batch * product.n, product.k)] + [(product.batch * product.n,)] * (
            not self.shape.gated
        )
        return _Part(
            [product],
            [product.input_gradient(), *[product.operand_gradient()] * self.trained],
            product.batch * product.m * product.k * self.setting.value_bytes,
            [Tensor(shape, self.trained, expert=True) for shape in shapes],
            kind="product",
        )
