"""A word-level LSTM language model with a full softmax. `seq_len` is the unroll."""

from dataclasses import dataclass

from simdist.errors import Problem, ScenarioError
from simdist.models.kernels import Matmul, Pointwise
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, TrainingDefaults

GATES = 4
TOKEN_BYTES = 8
LONGEST_UNROLL = 10_000  # every time step is a kernel of its own


@dataclass(frozen=True)
class LstmLanguageModel:
    """An embedding, `depth` LSTM layers of the same width, and an untied output projection."""

    vocab: int
    hidden: int
    depth: int
    training_defaults: TrainingDefaults
    features: frozenset[Feature] = frozenset()

    def parameters(self, setting: LayerConfig) -> int:
        cell = 2 * GATES * self.hidden * (self.hidden + 1)
        return self.vocab * (2 * self.hidden + 1) + self.depth * cell

    def sample_bytes(self, setting: LayerConfig) -> float:
        return TOKEN_BYTES * setting.seq_len

    def layers(self, setting: LayerConfig) -> tuple[Layer, ...]:
        if setting.seq_len > LONGEST_UNROLL:
            cause = f"an LSTM can be unrolled for at most {LONGEST_UNROLL:,} steps, not {setting.seq_len:,}"
            raise ScenarioError(Problem("training.seq_len", cause))
        tokens = setting.micro_batch * setting.seq_len
        state_bytes = tokens * self.hidden * setting.value_bytes
        cell = self._cell(setting, state_bytes)
        if setting.recompute == "full":
            cell = cell.checkpointed(state_bytes)
        head = self._head(tokens, state_bytes, tokens * self.vocab * setting.value_bytes)
        return self._embedding(tokens, state_bytes), *[cell] * self.depth, head

    def _embedding(self, tokens: int, state_bytes: int) -> Layer:
        return Layer(
            name="embedding",
            forward=(Pointwise(2 * state_bytes),),
            backward=(Pointwise(3 * state_bytes, launches=2),),
            tensors=(Parameter((self.vocab, self.hidden), rows_used=min(tokens, self.vocab)),),
            output_bytes=state_bytes,
            saved_bytes=TOKEN_BYTES * tokens,
        )

    def _cell(self, setting: LayerConfig, state_bytes: int) -> Layer:
        """As cuDNN runs it: only the product with the previous state has to go step by step."""
        steps, width = setting.seq_len, GATES * self.hidden
        all_steps = Matmul(setting.micro_batch * steps, width, self.hidden)
        one_step = Matmul(setting.micro_batch, width, self.hidden)
        gating = Pointwise((3 * GATES + 3) * state_bytes, launches=steps)
        return Layer(
            name="lstm",
            forward=(all_steps, *[one_step] * steps, gating),
            backward=(
                gating,
                *[one_step.input_gradient()] * steps,
                all_steps.input_gradient(),
                *[all_steps.operand_gradient()] * 2,
            ),
            tensors=(*[Parameter((width, self.hidden))] * 2, *[Parameter((width,))] * 2),
            output_bytes=state_bytes,
            saved_bytes=(GATES + 2) * state_bytes,  # the gates, the cell state and the input
            working_bytes=GATES * state_bytes,
        )

    def _head(self, tokens: int, state_bytes: int, logit_bytes: int) -> Layer:
        product = Matmul(tokens, self.vocab, self.hidden)
        return Layer(
            name="softmax",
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
            holds_logits=True,
        )
