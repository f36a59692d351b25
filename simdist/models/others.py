"""Built-in models that are neither CNNs nor transformers. They illustrate; none has been validated."""

from simdist.models.layer import Architecture, Habits
from simdist.models.locally_connected import LocallyConnected
from simdist.models.lstm import LstmLanguageModel
from simdist.models.mlp import Mlp

OTHER_MODELS: dict[str, Architecture] = {
    # The two nets of Dean et al., "Large Scale Distributed Deep Networks" (2012). Batch sizes are assumed.
    "distbelief-speech": Mlp((440, 2560, 2560, 2560, 2560, 8192), Habits(micro_batch=200, optimizer="sgd")),
    # Every size here is assumed, so that the total is the 1.7B parameters that they report.
    "distbelief-image": LocallyConnected(
        image_size=100,
        stages=3,
        maps=36,
        window=10,
        pool_window=5,
        summary_size=8,
        classes=21_000,
        habits=Habits(micro_batch=96, optimizer="sgd"),
    ),
    # Assumed: a vocabulary so large that the logits, not the weights, overflow a 12 GB GPU.
    "lstm-lm": LstmLanguageModel(
        vocab=200_000, hidden=1024, depth=2, habits=Habits(micro_batch=128, optimizer="sgd", seq_len=35)
    ),
}
