"""The operators that a transformer is made of, on one GPU: the kernels of each, and what it saves.

Eager ones are counted from traces of transformers 5.27 and peft 0.22 on torch 2.13, and quantized ones from
bitsandbytes 0.51. Tensor parallelism is Megatron's (Shoeybi et al., 2019; Korthikanti et al., 2022).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from simdist.models.block_scaling import BlockScaling
from simdist.models.footprint import Part
from simdist.models.kernels import Dequantize, Kernel, Matmul, Pointwise
from simdist.models.layer import QUANTIZED_BYTES, Exchange, LayerConfig, Parameter, Step
from simdist.models.tape import Operator, Tape, Tensor
from simdist.models.transformer_shape import Shape
from simdist.scenario.lora_targets import ALL_LINEAR, targets_of

Split = Literal["none", "columns", "rows"]

UNNAMED = "unnamed"  # a linear layer that LoRA adapts only as one of `all-linear`


class Sweeps(NamedTuple):
    """Memory-bound kernels in one direction, in multiples of their operator's output."""

    passes: float  # read or written
    launches: int = 1
    scratch: float = 0.0

    def kernels(self, tensor: Tensor) -> list[Step]:
        """Over a tensor of this size; none if there is nothing to do."""
        return [Pointwise(self.passes * tensor.size_bytes, self.launches * tensor.pieces)] * bool(self.passes)


FREE = Sweeps(0)


@cache
def adapted_names(targets: frozenset[str]) -> frozenset[str]:
    """The names of the linear layers that get an adapter."""
    return targets | {UNNAMED} if targets >= targets_of(ALL_LINEAR) else targets


class Shard:
    """One GPU's share of one layer, for one micro-batch, while its operators are recorded."""

    def __init__(self, shape: Shape, config: LayerConfig, tape: Tape | None = None) -> None:
        self.shape, self.style, self.config, self.code = shape, shape.style, config, config.code
        self.tape = tape or Tape()
        self.trained = config.lora_rank is None
        self.has_dropout = self.style.dropout and (
            self.code.follows_family or shape.encoder or not config.fused_attention
        )
        self.queries = config.seq_len // config.context
        self.tokens = config.micro_batch * self.queries
        self.full_bytes = self.tokens * shape.hidden * config.value_bytes
        self.heads = shape.heads // config.tensor
        self.kv_heads = max(shape.kv_heads // config.tensor, 1)
        self._products = 0

    def stream(self) -> Tensor:
        """The residual stream, in the embedding's type. Only sequence parallelism splits it."""
        config = self.config
        values = self.tokens * self.shape.hidden / (config.tensor if config.sequence else 1)
        return Tensor(values, config.weight_bytes(self.trained), config.lora_targets != {"head"})

    def weight(self, *shape: int, may_be_quantized: bool = False, **traits: Any) -> Tensor:
        """One of the model's own parameters. `traits` are fields of `Parameter`."""
        quantized = self.config.quantized if may_be_quantized else None
        value_bytes = QUANTIZED_BYTES[quantized] if quantized else self.config.weight_bytes(self.trained)
        frozen_bytes = None if self.trained else value_bytes
        return self.tape.weight(
            Parameter(shape, self.trained, frozen_bytes=frozen_bytes, **traits), value_bytes
        )

    def gather(self, *beside: Kernel, share: float = 1.0) -> list[Step]:
        """What gives every tensor rank the whole sequence, in `share` of its bytes, while kernels may run."""
        if self.config.tensor == 1 or not self.config.sequence:
            return list(beside)
        return [Exchange("tensor", "all_gather", share * self.full_bytes, beside)]

    def combine(self, *beside: Kernel) -> list[Step]:
        """What sums the tensor ranks' partial results."""
        if self.config.tensor == 1:
            return list(beside)
        op: Literal["reduce_scatter", "all_reduce"] = (
            "reduce_scatter" if self.config.sequence else "all_reduce"
        )
        return [Exchange("tensor", op, self.full_bytes, beside)]

    def sweep(
        self,
        inputs: Sequence[Tensor],
        forward: Sweeps,
        backward: Sweeps,
        saves: Literal["nothing", "inputs", "output", "both"] = "nothing",
    ) -> Tensor:
        """Elementwise work. The output has the first input's shape and the widest one's type."""
        output = inputs[0].like(max(one.value_bytes for one in inputs))
        saved = [*inputs] * (saves in ("inputs", "both")) + [output] * (saves in ("output", "both"))
        scratch = forward.scratch * output.size_bytes, backward.scratch * output.size_bytes
        steps = forward.kernels(output), backward.kernels(output)
        return self.tape.record(Operator(inputs, [output], *steps, saved, scratch))

    def cast(self, tensor: Tensor, value_bytes: float) -> Tensor:
        """The tensor itself, if it has that type already."""
        if tensor.value_bytes == value_bytes:
            return tensor
        output = tensor.like(value_bytes)
        is_fused = self.code.fuses_all and tensor.part != "weights"
        copy = [Pointwise(tensor.size_bytes + output.size_bytes, tensor.pieces)] * (not is_fused)
        return self.tape.record(Operator([tensor], [output], copy, copy * tensor.needs_gradient))

    def narrowed(self, tensor: Tensor) -> Tensor:
        """An operand of a product, as autocast hands it over. It caches the casts of trained weights."""
        cast = self.cast(tensor, self.config.value_bytes) if self.config.autocast else tensor
        if cast is not tensor and tensor.part == "weights" and tensor.needs_gradient:
            self.tape.hold(cast)
        return cast

    def widened(self, tensor: Tensor) -> Tensor:
        """The input of an operator that autocast runs in 32 bits."""
        return self.cast(tensor, 4) if self.config.autocast else tensor

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        """Their sum. Its backward pass costs nothing, unless a gradient has to be narrowed."""
        output = first.like(max(first.value_bytes, second.value_bytes))
        forward = Pointwise(first.size_bytes + second.size_bytes + output.size_bytes, first.pieces)
        narrower = [one for one in (first, second) if one.value_bytes < output.value_bytes]
        backward = [Pointwise(one.size_bytes + output.size_bytes, one.pieces) for one in narrower]
        return self.tape.record(
            Operator([first, second], [output], [forward], backward, hands_on_gradient=True)
        )

    def dropout(self, tensor: Tensor, *, before_sum: bool = False) -> Tensor:
        """The model's own, if it has any. Where a sum follows, fused code does both in one kernel."""
        return self._dropped(tensor, before_sum and self.code.fuses_all) if self.has_dropout else tensor

    def _dropped(self, tensor: Tensor, is_fused: bool) -> Tensor:
        output, mask = tensor.like(), Tensor(tensor.values, 1, needs_gradient=False)
        kernel = Pointwise(2 * tensor.size_bytes + mask.size_bytes)
        forward = Pointwise(mask.size_bytes, launches=0) if is_fused else kernel
        return self.tape.record(Operator([tensor], [output, mask], [forward], [kernel], [mask]))

    def norm(self, tensor: Tensor, width: int) -> Tensor:
        """In the shape's style, over rows that are `width` wide."""
        weights = [self.weight(width) for _ in range(self.style.norm_tensors)]
        scales_wide = self.style.scales_in_32_bits and self.code.follows_family
        if self.code.fused_kernels or not (scales_wide or self.style.norm == "rms"):
            tensor = tensor if self.style.norm == "rms" else self.widened(tensor)
            output = tensor.like()
            steps = Sweeps(2).kernels(output), Sweeps(5).kernels(output)
            return self.tape.record(Operator([tensor, *weights], [output], *steps, [tensor]))
        normed = self.sweep([self.cast(tensor, 4)], Sweeps(5, 5), Sweeps(17, 11, scratch=3), "inputs")
        normed = normed if scales_wide else self.cast(normed, tensor.value_bytes)
        backward = Sweeps(6, 3, scratch=1) if self.trained else Sweeps(2)
        scaled = self.sweep([normed, *weights], Sweeps(2), backward, "inputs" if self.trained else "nothing")
        return self.cast(scaled, tensor.value_bytes) if scales_wide else scaled

    def rotate(self, tensor: Tensor) -> Tensor:
        """Rotary positions. Their tables have the residual stream's type."""
        if self.code.fused_kernels:
            return self.sweep([tensor], Sweeps(2), Sweeps(2))
        wide = self.cast(tensor, max(tensor.value_bytes, self.stream().value_bytes))
        return self.sweep([wide], Sweeps(10, 5, scratch=2), Sweeps(17, 8, scratch=2))

    def activation(self, tensor: Tensor, gate: Tensor | None = None) -> Tensor:
        """The MLP's nonlinearity of `tensor`; or that of `gate`, times `tensor`."""
        if gate is None:
            return self._nonlinearity(tensor)
        if self.code.fused_kernels:  # the gradients overwrite the inputs
            return self.sweep([gate, tensor], Sweeps(3), Sweeps(5, scratch=-2), "inputs")
        return self.sweep([self._nonlinearity(gate), tensor], Sweeps(3), Sweeps(6, 2), "inputs")

    def _nonlinearity(self, tensor: Tensor) -> Tensor:
        kind = self.style.activation if self.code.follows_family and not self.code.fuses_all else "fused"
        if kind != "unfused":
            return self.sweep([tensor], Sweeps(2), Sweeps(3), "output" if kind == "relu" else "inputs")
        # GELU spelled out: x / 2 × (1 + tanh(a polynomial of x)), whose power autocast takes in 32 bits.
        half = self.sweep([tensor], Sweeps(2), Sweeps(2))
        tanh = self.sweep([self.widened(tensor)], Sweeps(11, 5, 1), Sweeps(17, 7, 2), "both")
        return self.sweep([half, self.sweep([tanh], Sweeps(2), FREE)], Sweeps(3), Sweeps(6, 2), "inputs")

    def on_stream(self, tensor: Tensor, inputs: int, outputs: int) -> Tensor:
        """A layer on the residual stream, which every tensor rank holds whole."""
        rows = math.ceil(self.tokens / (self.config.tensor if self.config.sequence else 1))
        return self.product(tensor, [self.weight(outputs, inputs)], Matmul(rows, outputs, inputs))[0]

    def projections(
        self, tensor: Tensor, inputs: int, widths: Mapping[str, int], bias: bool, split: Split = "none"
    ) -> list[Tensor]:
        """A block's linear layers of one input, each under its name as a target of LoRA.

        Split by columns, each tensor rank computes some outputs from the whole input. Split by rows, it
        computes a partial sum from some inputs.
        """
        rows = Matmul(self.tokens, 0, inputs, quantized=True)
        if self.code.joins_projections or self.style.joins_projections:
            return self.linear(tensor, rows, widths, bias, split)
        return [  # the first carries the exchanges for all
            self.linear(tensor, rows, {name: width}, bias, "none" if index else split)[0]
            for index, (name, width) in enumerate(widths.items())
        ]

    def linear(
        self,
        tensor: Tensor,
        rows: Matmul,
        widths: Mapping[str, int],
        bias: bool,
        split: Split = "none",
        *,
        expert: bool = False,
    ) -> list[Tensor]:
        """One matrix of a block, with its adapters: an output for each width. `rows` lacks only its `n`."""
        product = replace(rows, n=sum(widths.values()))
        traits: dict[str, Any] = {"expert": expert, "matrices": product.batch, "pieces": tensor.pieces}
        scaling = self.config.scaling if product.quantized else None
        may_be_quantized = self.config.quantized_experts or not expert
        matrix = self.weight(
            product.batch * product.n, product.k, may_be_quantized=may_be_quantized, scaling=scaling, **traits
        )
        weights = [matrix, *[self.weight(product.batch * product.n, **traits) for _ in range(bias)]]
        targets = {} if expert and self._skips_experts else self._adapted(widths)
        if targets and expert and self.code.experts == "grouped":
            weights[0], targets = self._merged(matrix, product, len(self._targets(widths))), {}
        outputs = self.product(tensor, weights, product, list(widths.values()), split)
        for name, width in targets.items():
            at = list(widths).index(name)
            outputs[at] = self.adapted(outputs[at], tensor, replace(product, n=width), expert=expert)
        return outputs

    def product(
        self,
        tensor: Tensor,
        weights: Sequence[Tensor],
        product: Matmul,
        widths: Sequence[int] = (),
        split: Split = "none",
        part: Part = "activations",
    ) -> list[Tensor]:
        """`tensor` times the first weight, plus the second if there is one; cut into these widths."""
        given_bytes, is_quantized = tensor.value_bytes, weights[0].value_bytes < 2
        if is_quantized:
            tensor = self.cast(tensor, self.config.value_bytes)
        elif product.batch == 1 or self.code.experts != "grouped":  # autocast has no rule for that product
            weights, tensor = [self.narrowed(one) for one in weights], self.narrowed(tensor)
        matrix, pieces = weights[0], tensor.pieces
        tensor = tensor if is_quantized else self.cast(tensor, matrix.value_bytes)
        each = replace(
            product, batch=product.batch // pieces, wide=tensor.value_bytes > self.config.value_bytes
        )
        values = (
            product.batch
            * product.m
            / (self.config.tensor if split == "rows" and self.config.sequence else 1)
        )
        outputs = [Tensor(values * n, tensor.value_bytes, True, part, pieces) for n in widths or [product.n]]
        forward, backward = self._exchanging(each, split, matrix.needs_gradient)
        forward, backward, scratch_bytes = forward * pieces, backward * pieces, 0.0
        if len(weights) > 1 and weights[1].needs_gradient:
            backward += [Pointwise(sum(one.size_bytes for one in outputs), pieces)]
        saves = [tensor, matrix] if matrix.needs_gradient else [matrix]
        if is_quantized:
            before, again = self._dequantizing(matrix, tensor, outputs)
            forward, backward = before + forward, again + backward
            scratch_bytes = matrix.values * tensor.value_bytes
            saves += [tensor] * (self.config.quantized == "int8")
        self._products += 1
        is_kept = self.config.recompute == "selective" and self._products % 2 == 1
        scratch = scratch_bytes, scratch_bytes
        operator = Operator([tensor, *weights], outputs, forward, backward, saves, scratch, is_kept=is_kept)
        self.tape.record(self._block_scaled(operator, each))
        if is_quantized and not self.config.autocast:
            return [self.cast(one, given_bytes) for one in outputs]
        return list(outputs)

    def adapted(self, result: Tensor, tensor: Tensor, product: Matmul, *, expert: bool = False) -> Tensor:
        """`result`, which `product` made from `tensor`, plus what a LoRA adapter makes from it."""
        down, up = self._adapter(product, tensor.pieces, expert)
        rank, eager = self.config.lora_rank or 0, not self.code.fuses_all
        product = replace(product, quantized=False)
        if eager and self.config.quantized == "nf4":  # PEFT copies the result
            result = self.sweep([result], Sweeps(2), FREE)
        tensor = self.cast(tensor, down.value_bytes)
        tensor = self._dropped(tensor, is_fused=False) if self.config.lora_dropout else tensor
        (low,) = self.product(tensor, [down], replace(product, n=rank))
        (update,) = self.product(low, [up], replace(product, k=rank))
        if eager:
            update = self.sweep([update], Sweeps(2), Sweeps(2))
        return self.cast(self.add(result, update), result.value_bytes)

    @property
    def _skips_experts(self) -> bool:
        return (
            self.config.lora_targets == targets_of(ALL_LINEAR)
            and self.code.follows_family
            and not self.style.all_linear_has_experts
        )

    def _targets(self, widths: Mapping[str, int]) -> dict[str, int]:
        targets = adapted_names(self.config.lora_targets)
        return {name: width for name, width in widths.items() if name in targets}

    def _adapted(self, widths: Mapping[str, int]) -> dict[str, int]:
        """The adapters' widths. PEFT gives one adapter to a matrix that the family joins."""
        targets = self._targets(widths)
        if targets and self.code.follows_family:
            return {next(iter(targets)): sum(widths.values())}
        return targets

    def _adapter(self, product: Matmul, pieces: int, expert: bool, ranks: int = 1) -> list[Tensor]:
        rank, value_bytes = ranks * (self.config.lora_rank or 0), self.config.weight_bytes(trained=True)
        shapes = (product.batch * rank, product.k), (product.batch * product.n, rank)
        return [
            self.tape.weight(
                Parameter(one, expert=expert, matrices=product.batch, pieces=pieces), value_bytes
            )
            for one in shapes
        ]

    def _merged(self, matrix: Tensor, product: Matmul, targets: int) -> Tensor:
        """A copy of all the experts' weights with their adapters added in, whose whole gradient is taken."""
        adapter = self._adapter(product, 1, expert=True, ranks=targets)
        merged = Tensor(matrix.values, max(matrix.value_bytes, self.config.value_bytes), part="weights")
        adding = Matmul(product.n, product.k, targets * (self.config.lora_rank or 0), product.batch)
        forward: list[Step] = [Pointwise(matrix.size_bytes, launches=3), adding]
        backward = [adding.input_gradient(), adding.operand_gradient()]
        return self.tape.record(Operator([matrix, *adapter], [merged], forward, backward, adapter))

    def _dequantizing(
        self, matrix: Tensor, tensor: Tensor, outputs: Sequence[Tensor]
    ) -> tuple[list[Step], list[Step]]:
        """The kernels before a quantized matrix's product, in each direction."""
        whole_bytes, pieces = matrix.values * tensor.value_bytes, matrix.pieces
        if self.config.quantized == "nf4":  # its scales are quantized too, and are unpacked first
            unpack: list[Step] = [Dequantize(matrix.size_bytes + whole_bytes, 3 * pieces)]
            return unpack, unpack
        # The input is searched for outliers and quantized, and the 32-bit sums are scaled and cast.
        around_bytes = 8 * tensor.size_bytes + 7 * sum(one.size_bytes for one in outputs)
        widen = Pointwise(matrix.size_bytes + 3 * whole_bytes, 3 * pieces)
        return [Pointwise(around_bytes, 16 * pieces)], [widen]

    def _scaling_of(self, product: Matmul) -> BlockScaling | None:
        return self.config.scaling if product.quantized and not product.wide else None

    def _block_scaled(self, operator: Operator, product: Matmul) -> Operator:
        """A product's operator, with the casts and the copies of its operands if those are block-scaled."""
        scaling = self._scaling_of(product)
        if scaling is None:
            return operator
        tensor, matrix = operator.inputs[:2]
        pieces, trained = tensor.pieces, matrix.needs_gradient
        inputs, outputs = tensor.values / pieces, sum(one.values for one in operator.outputs) / pieces
        # Attention keeps its output anyway, so Megatron-Core 0.21 saves no copy (`transformer/attention.py`).
        saves_copy = trained and scaling.casts_both_ways and not self.tape.saves(tensor)
        forward, backward = scaling.casts(product, inputs, outputs, trained=trained, saves_copy=saves_copy)
        copy = Tensor(tensor.values, scaling.value_bytes, False, pieces=pieces)
        # The input's first copy, and the gradient's, last only while the products run.
        passing = copy.size_bytes, (1 + trained) * outputs * pieces * scaling.value_bytes
        return replace(
            operator,
            outputs=[*operator.outputs, *[copy] * saves_copy],
            forward=[*forward * pieces, *operator.forward],
            backward=[*backward * pieces, *operator.backward],
            saves=[copy, matrix] if saves_copy else operator.saves,
            scratch_bytes=(operator.scratch_bytes[0] + passing[0], operator.scratch_bytes[1] + passing[1]),
        )

    def _exchanging(self, product: Matmul, split: Split, trained: bool) -> tuple[list[Step], list[Step]]:
        """A product and its gradients, with the tensor ranks' exchanges around them or beside them."""
        inward, weights = product.input_gradient(), [product.operand_gradient()] * trained
        overlaps, scaling = self.config.tensor_overlap, self._scaling_of(product)
        share = 1.0
        if scaling and scaling.gathers_copies:  # one of an input, and of a gradient one for each product
            copies = 1 + (trained and split == "rows")
            share = copies * scaling.value_bytes / self.config.value_bytes
        gather = partial(self.gather, share=share)
        if split == "none":
            return [product], [inward, *weights]
        if split == "rows" and overlaps:
            return self.combine(product), [*gather(inward), *weights]
        if split == "rows":
            return [product, *self.combine()], [*gather(), inward, *weights]
        forward = gather(product) if overlaps else [*gather(), product]
        regather = gather if trained else lambda *kernels: list(kernels)
        if overlaps or self.code.overlaps_tensor_gradients:
            return forward, [*regather(inward), *self.combine(*weights)]
        return forward, [*regather(), inward, *self.combine(), *weights]
