"""How many samples each backward pass is for, going by what the script hands to its modules."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from simdist_calibration.capture.recorder import Recorder
from simdist_calibration.nets.net import tensors_in

_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features", "sample")
_REPEATED = (
    "The model runs several times before one backward pass, and only the first run's samples are counted. "
    "If each run has samples of its own, the rate is that many times higher."
)


class Batch(NamedTuple):
    samples: int = 1
    tokens: int | None = None  # in each


class SampleCounter:
    """The first input of the first trained module in a pass holds its batch."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._batch: Batch | None = None
        self._first: tuple[nn.Module, torch.Size] | None = None
        self._is_repeated = False

    def note_root(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Of a module that the script calls itself."""
        if not (torch.is_grad_enabled() and any(one.requires_grad for one in module.parameters())):
            return
        if self._first:
            self._is_repeated |= module is self._first[0]
        elif (given := next(_inputs(args, kwargs), None)) is not None:
            has_tokens = given.ndim == 2 and not given.is_floating_point()
            self._first = module, given.shape
            self._batch = Batch(len(given), given.shape[1] if has_tokens else None)

    def note_inner(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A layer that takes time as its first dimension shows whether the script's own input does."""
        is_timed = isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first
        if is_timed and self._first and self._batch and args and isinstance(args[0], Tensor):
            shape = self._first[1]
            if len(shape) > 1 and args[0].ndim == 3 and args[0].shape[:2] == shape[:2]:
                self._batch = Batch(shape[1], self._batch.tokens and shape[0])

    def end_pass(self) -> Batch | None:
        """None if no module has run since the last one."""
        if self._is_repeated:
            self._recorder.warn(_REPEATED)
        batch, self._batch, self._first, self._is_repeated = self._batch, None, None, False
        return batch


def _inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """Those that hold a batch, the likeliest first."""
    mappings = [one for one in (kwargs, *args) if isinstance(one, Mapping)]
    given = [*tensors_in([[mapping.get(name) for mapping in mappings for name in _INPUTS], args, kwargs])]
    yield from (one for one in given if one.ndim > 1)
    yield from (one for one in given if one.ndim == 1)
