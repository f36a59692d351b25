"""Kernels as JSON, so that a table's cell can hold a layer's shapes.

Stored profiles hold the kernels' field names. If one is renamed, translate the old name here.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache

from pydantic import TypeAdapter

from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise
from simdist.scenario.values import shown

_KINDS = {"matmul": Matmul, "conv": Conv, "attention": Attention, "pointwise": Pointwise}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_MAY_BE_ZERO = ("padding", "size_bytes")
_EXAMPLE = '[{"matmul": {"m": 8, "n": 64, "k": 32}}]'


def write_kernels(kernels: Iterable[Kernel]) -> str:
    return json.dumps([{_NAMES[type(one)]: asdict(one)} for one in kernels], separators=(",", ":"))


def read_kernels(text: str) -> tuple[Kernel, ...]:
    """Raises `ValueError` with a cause that is fit to show."""
    try:
        entries = [entry for one in json.loads(text) for entry in one.items()]
        kernels = tuple(_reader(kind).validate_python(fields) for kind, fields in entries)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"is not a list of kernels, such as {_EXAMPLE}") from None
    for (kind, fields), kernel in zip(entries, kernels, strict=True):
        if unknown := sorted(fields.keys() - asdict(kernel).keys()):  # or a default would take its place
            raise ValueError(f"holds a {kind} with the unknown field {shown(unknown[0])}")
    if not all(map(_is_possible, kernels)):
        raise ValueError("holds a kernel of an impossible size")
    return kernels


@cache
def _reader(kind: str) -> TypeAdapter[Kernel]:
    return TypeAdapter(_KINDS[kind])


def _is_possible(kernel: Kernel) -> bool:
    sizes_fit = all(
        (name not in _MAY_BE_ZERO) <= size <= 1e18
        for name, field in asdict(kernel).items()
        for size in (field if isinstance(field, tuple) else (field,))
        if not isinstance(size, bool | str)
    )
    return sizes_fit and not (isinstance(kernel, Conv) and min(kernel.output) < 1)
