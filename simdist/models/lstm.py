"""A word-level LSTM language model with a full softmax. `seq_len` is the unroll."""

from dataclasses import dataclass

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, TrainingDefaults, simple_layer

_GATES = 4
_TOKEN_BYTES = 8
_LONGEST_UNROLL = 10_000  # every time step is a kernel of its own


@dataclass(frozen=True)
class LstmLanguageModel:
    """An embedding, `depth` LSTM layers of the same width, and an untied output projection."""

    vocab: int
    hidden: int
    depth: int
    training_defaults: TrainingDefaults
    features: frozenset[Feature] = frozenset()

    def parameters(self, config: LayerConfig) -> int:
        """As PyTorch counts them, with two biases in each cell."""
        cell = 2 * _GATES * self.hidden * (self.hidden + 1)
        return self.vocab * (2 * self.hidden + 1) + self.depth * cell

    def sample_bytes(self, config: LayerConfig) -> float:
        """A 64-bit token for each step."""
        return _TOKEN_BYTES * config.seq_len

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """The embedding, the cells and the softmax. Raises `ScenarioError` for too long an unroll."""
        if config.seq_len > _LONGEST_UNROLL:
            cause = f"an LSTM can be unrolled for at most {_LONGEST_UNROLL:,} steps, not {config.seq_len:,}"
            raise ScenarioError(Problem("training.seq_len", cause))
        tokens = config.micro_batch * config.seq_len
        state_bytes = tokens * self.hidden * config.value_bytes
        cell = self._cell(config, state_bytes)
        head = self._head(config, tokens, state_bytes, tokens * self.vocab * config.value_bytes)
        return self._embedding(config, tokens, state_bytes), *[cell] * self.depth, head

    def _embedding(self, config: LayerConfig, tokens: int, state_bytes: int) -> Layer:
        return simple_layer(
            config,
            "embedding",
            forward=(Pointwise(2 * state_bytes),),
            backward=(Pointwise(3 * state_bytes, launches=2),),
            tensors=(Parameter((self.vocab, self.hidden), rows_used=min(tokens, self.vocab)),),
            output_bytes=state_bytes,
            saved_bytes=_TOKEN_BYTES * tokens,
        )

    def _cell(self, config: LayerConfig, state_bytes: int) -> Layer:
        """As cuDNN runs it: only the product with the previous state has to go step by step."""
        steps, width = config.seq_len, _GATES * self.hidden
        all_steps = Matmul(config.micro_batch * steps, width, self.hidden)
        one_step = Matmul(config.micro_batch, width, self.hidden)
        gating = Pointwise((3 * _GATES + 3) * state_bytes, launches=steps)
        return simple_layer(
            config,
            "lstm",
            forward=(all_steps, *[one_step] * steps, gating),
            backward=(
                gating,
                *[one_step.input_gradient()] * steps,
                all_steps.input_gradient(),
                *[all_steps.operand_gradient()] * 2,
            ),
            tensors=(*[Parameter((width, self.hidden))] * 2, *[Parameter((width,))] * 2),
            output_bytes=state_bytes,
            saved_bytes=(_GATES + 2) * state_bytes,  # the gates, the cell state and the input
            working_bytes=_GATES * state_bytes,
            input_bytes=state_bytes,
        )

    def _head(self, config: LayerConfig, tokens: int, state_bytes: int, logit_bytes: int) -> Layer:
        product = Matmul(tokens, self.vocab, self.hidden)
        return simple_layer(
            config,
            "softmax",
            forward=(product, Pointwise(3 * logit_bytes, launches=2)),
            backward=(
                Pointwise(5 * logit_bytes, launches=4),
                product.input_gradient(),
                product.operand_gradient(),
            ),
            tensors=(Parameter((self.vocab, self.hidden)), Parameter((self.vocab,))),
            output_bytes=0.0,
            saved_bytes=state_bytes + logit_bytes,  # the log-probabilities
            working_bytes=2 * logit_bytes,  # their gradient, and the logits'
            part="logits",
        )
