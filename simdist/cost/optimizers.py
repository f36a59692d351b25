"""What each optimizer keeps, and what its step moves and launches."""

from dataclasses import dataclass

from simdist.models.kernels import Matmul
from simdist.models.layer import Parameter
from simdist.scenario.schema import Optimizer

_CLIPPING_PASSES = 3  # the gradients' norm, and their scaling
_EIGHT_BIT_BYTES = 1 + 4 / 256  # with a 32-bit scale for each block
_NEWTON_SCHULZ_ROUNDS = 5


@dataclass(frozen=True)
class OptimizerKind:
    """Passes and copies are of all the trained weights, in the type that they are updated in."""

    states: int  # as a checkpoint or a server holds them
    fused_passes: float
    unfused_passes: float  # of PyTorch's for-each kernels, or of a loop over the tensors
    clips: bool = True  # as the trainers of transformers do
    unfused_copies: int = 0
    launches_per_tensor: float = 1 / 8  # multi-tensor kernels take dozens each, but a step is several of them
    loop_copies: int = 0  # of the one tensor in hand, in 32 bits

    def passes(self, *, fused: bool) -> float:
        """Of a whole step on a GPU."""
        return (self.fused_passes if fused else self.unfused_passes) + _CLIPPING_PASSES * self.clips


OPTIMIZERS: dict[Optimizer, OptimizerKind] = {
    # torch 2.13: optim/sgd.py and adam.py
    "sgd": OptimizerKind(0, 3, 3, clips=False),
    "momentum": OptimizerKind(1, 5, 8, clips=False),
    "adam": OptimizerKind(2, 7, 21, unfused_copies=1),
    "lamb": OptimizerKind(2, 10.5, 21, unfused_copies=1),  # it passes twice, for its norms
    # bitsandbytes 0.51: optim/optimizer.py. The host waits for the GPU after each tensor.
    "adam-8bit": OptimizerKind(2, 5, 5, launches_per_tensor=4),
    # transformers 5.27: optimization.py
    "adafactor": OptimizerKind(0, 30, 30, launches_per_tensor=24, loop_copies=3),
    # torch 2.13: optim/_muon.py. Adam takes what is not a block's matrix.
    "muon": OptimizerKind(1, 15, 15, launches_per_tensor=23, loop_copies=2),
}


def state_bytes(optimizer: Optimizer, tensor: Parameter, value_bytes: int) -> float:
    """What the optimizer keeps for a whole tensor whose values it updates in `value_bytes`."""
    if optimizer == "adam-8bit":  # the Trainer exempts embeddings
        return 2 * tensor.size * (4 if tensor.role == "embedding" else _EIGHT_BIT_BYTES)
    if optimizer == "adafactor":  # a sum for each row and each column
        return 4 * (tensor.shape[0] + tensor.size / tensor.shape[0])
    states = OPTIMIZERS[
        "adam" if optimizer == "muon" and not _is_orthogonalised(tensor) else optimizer
    ].states
    return states * tensor.size * value_bytes


def update_products(optimizer: Optimizer, tensor: Parameter) -> list[Matmul]:
    """The matrix products that a tensor's update takes: Muon's, which orthogonalise it."""
    if optimizer != "muon" or not _is_orthogonalised(tensor):
        return []
    short, long = sorted((tensor.shape[0] // tensor.matrices, tensor.size // tensor.shape[0]))
    sizes = (short, short, long), (short, short, short), (short, long, short)
    return [Matmul(*one, tensor.matrices) for one in sizes] * _NEWTON_SCHULZ_ROUNDS


def _is_orthogonalised(tensor: Parameter) -> bool:
    return len(tensor.shape) > 1 and tensor.role is None
