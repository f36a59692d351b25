"""Kernels as JSON, so that a table's cell can hold a layer's shapes."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache

from pydantic import TypeAdapter

from simdist.models.kernels import Attention, Conv, Kernel, Matmul, Pointwise

_KINDS = {kind.__name__.lower(): kind for kind in (Matmul, Conv, Attention, Pointwise)}
_MAY_BE_ZERO = ("padding", "size_bytes")
_EXAMPLE = '[{"matmul": {"m": 8, "n": 64, "k": 32}}]'


def write_kernels(kernels: Iterable[Kernel]) -> str:
    return json.dumps([{type(one).__name__.lower(): asdict(one)} for one in kernels], separators=(",", ":"))


def read_kernels(text: str) -> tuple[Kernel, ...]:
    """Raises `ValueError` with a cause that is fit to show."""
    try:
        entries = [entry for one in json.loads(text) for entry in one.items()]
        kernels = tuple(_reader(kind).validate_python(fields) for kind, fields in entries)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"is not a list of kernels, such as {_EXAMPLE}") from None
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
