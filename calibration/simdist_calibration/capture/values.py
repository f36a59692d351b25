"""Real values for the fake tensors that follow from the data alone: tokens, masks, counts and indices.

They steer the script as they would on a GPU. Whatever depends on a weight is not known, and is invented where
the script cannot do without it.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from simdist_calibration.nets.net import storage_of, tensors_in
from simdist_calibration.operators import name_of

CPU = torch.device("cpu")
SHAPED_BY = {  # operators whose result's shape depends on the values of an operand, and which one
    **dict.fromkeys(["nonzero", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"], 0),
    **dict.fromkeys(["masked_select", "repeat_interleave", "_pack_padded_sequence", "_ctc_loss"], -1),
}

_MOST_FLOATS, _MOST_INTEGERS, _MOST_STORAGE_BYTES = 2**18, 2**22, 2**25
_FILLING = ("copy_", "fill_", "zero_")
_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_CHOOSING = {
    "topk": 1,
    "sort": 1,
    "max": 1,
    "min": 1,
    "argmax": 0,
    "argmin": 0,
    "multinomial": 0,
}  # which result


def is_small(tensor: Tensor) -> bool:
    """Whether its values are worth computing."""
    return tensor.numel() <= (
        _MOST_FLOATS if tensor.is_floating_point() or tensor.is_complex() else _MOST_INTEGERS
    )


class Values:
    """They are kept by storage, so that views share them."""

    def __init__(self, is_fake: Callable[[Tensor], bool] = lambda one: isinstance(one, FakeTensor)) -> None:
        self._is_fake = is_fake
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._guessed: set[int] = set()  # those of the storages that follow from an invented number
        self.has_chosen = False  # it has invented a choice among scores, such as a router's

    def knows(self, tensor: Tensor) -> bool:
        """Whether it has values, real or invented."""
        return not self._is_fake(tensor) or storage_of(tensor) in self._storages

    def is_guessed(self, tensor: Tensor) -> bool:
        """Whether only real weights would tell its values. An even choice among scores is no mere guess."""
        is_fake = self._is_fake(tensor)
        return is_fake and (not self.knows(tensor) or storage_of(tensor) in self._guessed)

    def of(self, tensor: Tensor) -> Tensor:
        """On the CPU. Unknown numbers read as 1, and unknown indices and truths as 0."""
        if not self._is_fake(tensor):
            return tensor
        if (storage := self._storages.get(storage_of(tensor))) is None:
            return torch.full(tensor.shape, tensor.is_floating_point(), dtype=tensor.dtype)
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        """Does nothing for a view of a large storage."""
        if not self._is_fake(tensor) or self._make_known(tensor):
            with suppress(RuntimeError):  # as for a broadcast view
                self.of(tensor).copy_(values)

    def forget(self, tensor: Tensor) -> None:
        """Its whole storage is no longer known."""
        self._drop(storage_of(tensor))

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The operator, on the CPU."""
        args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs))
        return op(*args, **{**kwargs, "device": CPU} if kwargs.get("device") else kwargs)

    def follow(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: list[Tensor],
        written: list[Tensor],
    ) -> None:
        """Gives values to what an operator made or changed, or takes them away."""
        name, operands = name_of(op), [*tensors_in([args, kwargs])]
        if name.startswith("_amp_"):  # no gradient ever overflows, and the loss's scale stays
            return
        if (
            name in _FILLING
            and is_small(args[0])
            and self._are_data(operands[1:])
            and not args[0].requires_grad
        ):
            self._make_known(args[0])
        values: Sequence[Tensor | None] | None = None
        if all(map(is_small, results + written)) and (name in _LIKE or self._are_data(operands)):
            with suppress(RuntimeError, NotImplementedError, IndexError):
                blank = (
                    [torch.empty(args[0].shape * ("like" in name), dtype=args[0].dtype), *args[1:]]
                    if name in _LIKE
                    else args
                )
                values = [*tensors_in(self.run(op, blank, kwargs))]
        is_guess = name not in (*_LIKE, *_CHOOSING) and any(map(self.is_guessed, operands))
        if values is None:
            for tensor in written:
                self.forget(tensor)
            values = self._invent(name, args, kwargs, results)
        for tensor, known in zip(results, values, strict=False):
            if known is not None and self._is_fake(tensor) and not any(tensor is one for one in written):
                self.assign(tensor, known)
                if is_guess and self.knows(tensor):
                    self._guessed.add(storage_of(tensor))

    def _drop(self, key: int) -> None:
        self._storages.pop(key, None)
        self._guessed.discard(key)

    def _are_data(self, tensors: Sequence[Tensor]) -> bool:
        return all(self.knows(one) and not isinstance(one, torch.nn.Parameter) for one in tensors)

    def _invent(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: list[Tensor]
    ) -> list[Tensor | None]:
        """A loss is 1 and finite, and each candidate is chosen equally often."""
        values: list[Tensor | None] = [
            torch.tensor(name in ("all", "_is_all_true") or one.is_floating_point())
            if one.numel() == 1
            else None
            for one in results
        ]
        if (
            (at := _CHOOSING.get(name, len(results))) < len(results)
            and is_small(results[at])
            and args[0].ndim
        ):
            chosen, position = results[at], 2 if name == "topk" else 1
            dim = kwargs.get("dim", args[position] if len(args) > position and name != "multinomial" else -1)
            candidates = args[0].shape[dim if isinstance(dim, int) else -1]
            order = torch.arange(chosen.numel()).view(chosen.shape)
            rotation = order // candidates if name == "sort" else 0  # or every row would have the same winner
            values[at], self.has_chosen = (order + rotation) % max(candidates, 1), True
        return values

    def _make_known(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages and 0 < storage.nbytes() <= _MOST_STORAGE_BYTES:
            self._storages[storage._cdata] = torch.zeros(
                storage.nbytes(), dtype=torch.uint8
            ).untyped_storage()
            weakref.finalize(storage, self._drop, storage._cdata).atexit = False
        return storage._cdata in self._storages
