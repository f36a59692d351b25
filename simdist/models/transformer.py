"""Decoders and encoders, by shape."""

import math
from dataclasses import dataclass

from simdist.models.blocks import Shape, ShardedBlock
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Exchange, Feature, Habits, Layer, Setting, Step, Tensor
from simdist.scenario.errors import Problem, ScenarioError

VOCAB_MULTIPLE = 128  # Megatron pads each tensor rank's part of the vocabulary to this
MASKED_SHARE = 0.15  # of an encoder's tokens are predicted
MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Transformer:
    shape: Shape
    habits: Habits

    @property
    def features(self) -> frozenset[Feature]:
        always: frozenset[Feature] = frozenset(
            {"tensor", "context", "sequence", "lora", "selective", "attention"}
        )
        return always | {"expert"} if self.shape.experts > 1 else always

    def parameters(self, setting: Setting) -> int:
        shape = self.shape
        block = ShardedBlock(shape, Setting(micro_batch=1, seq_len=1)).layer()
        tables = shape.vocab * (2 if shape.lm_head and not shape.tied else 1) + self._positions(setting)
        outside = tables * shape.hidden + sum(tensor.size for tensor in self._last_tensors())
        return shape.layers * sum(tensor.size for tensor in block.tensors) + outside

    def sample_bytes(self, setting: Setting) -> float:
        return 16.0 * setting.seq_len  # 64-bit tokens and labels

    def layers(self, setting: Setting) -> tuple[Layer, ...]:
        self._check(setting)
        block = ShardedBlock(self.shape, setting)
        return (self._embedding(block), *[block.layer()] * self.shape.layers, self._head(block))

    def _check(self, setting: Setting) -> None:
        shape, tensor, problems = self.shape, setting.tensor, []
        if shape.layers > MOST_LAYERS:
            problems.append(Problem("model.layers", f"at most {MOST_LAYERS:,} layers can be simulated"))
        if shape.heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads):
            heads = f"{shape.heads} heads" + f" ({shape.kv_heads} for keys)" * (shape.kv_heads != shape.heads)
            problems.append(Problem("parallel.tensor", f"{heads} do not divide among {tensor} GPUs"))
        if shape.experts % setting.expert:
            cause = f"{shape.experts} experts do not divide among {setting.expert} GPUs"
            problems.append(Problem("parallel.expert", cause))
        if setting.seq_len % setting.context:
            cause = f"{setting.seq_len} tokens do not divide among {setting.context} GPUs"
            problems.append(Problem("parallel.context", cause))
        if problems:
            raise ScenarioError(*problems)

    def _positions(self, setting: Setting) -> int:
        """Rows of learned positions, and of an encoder's two segments."""
        if self.shape.gated:
            return 0
        return max(self.shape.positions, setting.seq_len) + 2 * self.shape.encoder

    def _last_tensors(self, trained: bool = True) -> list[Tensor]:
        """The one norm outside the blocks, and an encoder's pooler."""
        hidden = self.shape.hidden
        shapes = [(hidden,)] * (1 if self.shape.gated else 2) + [
            (hidden, hidden),
            (hidden,),
        ] * self.shape.encoder
        return [Tensor(shape, trained) for shape in shapes]

    def _own_vocab(self, setting: Setting) -> int:
        multiple = VOCAB_MULTIPLE if setting.tensor > 1 else 8
        return math.ceil(self.shape.vocab / setting.tensor / multiple) * multiple

    def _embedding(self, block: ShardedBlock) -> Layer:
        shape, setting, trained = self.shape, block.setting, block.trained
        looked_up = None if shape.tied and shape.lm_head else block.tokens
        table = Tensor((self._own_vocab(setting), shape.hidden), trained, rows_used=looked_up)
        positions = [Tensor((rows, shape.hidden), trained) for rows in [self._positions(setting)] if rows]
        # The gradient is a dense table, zeroed and then scattered into.
        scatter = Pointwise(table.size * setting.value_bytes + 3 * block.full_bytes, launches=4)
        return Layer(
            name="embedding",
            forward=(Pointwise(2 * block.full_bytes + 3 * block.stream_bytes, launches=4), *block.combine()),
            backward=(*block.gather(), scatter) if trained else (),
            tensors=(table, *positions),
            output_bytes=block.full_bytes / setting.tensor,
            saved_bytes=block.stream_bytes / 2 * block.dropout,
        )

    def _head(self, block: ShardedBlock) -> Layer:
        shape, setting = self.shape, block.setting
        forward: list[Step] = [Pointwise(2 * block.stream_bytes)]
        backward: list[Step] = [Pointwise(3 * block.stream_bytes, launches=2)]
        passes, launches, saved, working = _loss(shape, setting)
        tensors, logit_bytes = self._last_tensors(block.trained), 0.0
        if shape.lm_head:
            tokens = math.ceil(block.tokens * (MASKED_SHARE if shape.encoder else 1))
            product = Matmul(tokens, self._own_vocab(setting), shape.hidden)
            logit_bytes = product.m * product.n * setting.value_bytes
            forward += [*block.gather(), product, Pointwise(passes * logit_bytes, launches)]
            if setting.tensor > 1:
                forward.append(Exchange("tensor", "all_reduce", 3 * 4.0 * tokens))
            gradients = [product.operand_gradient()] * block.trained
            loss = Pointwise(passes * logit_bytes, launches)
            backward = [loss, product.input_gradient(), *gradients, *block.combine(), *backward]
            tensors.append(Tensor((product.n, shape.hidden), block.trained, tied=shape.tied))
        return Layer(
            name="head",
            forward=tuple(forward),
            backward=tuple(backward),
            tensors=tuple(tensors),
            output_bytes=logit_bytes,
            saved_bytes=2 * block.stream_bytes + saved * logit_bytes,
            working_bytes=working * logit_bytes,
        )


def _loss(shape: Shape, setting: Setting) -> tuple[float, int, float, float]:
    """Passes over the logits each way, kernels each way, and copies of the logits saved and in use."""
    wide = 4 / setting.value_bytes
    if setting.fused_attention and not (shape.gated or shape.encoder):  # flash-attn brings a fused loss too
        return 2, 2, 1, 1
    if setting.compiled:  # a 32-bit softmax, which its gradient overwrites
        return 6, 4, wide, 1
    return 10, 8, wide, 1 + 2 * wide  # a cast, a softmax, and a gradient of each
