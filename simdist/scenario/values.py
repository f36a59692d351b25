"""Reads a value as its key's type: from text in a file or an argument, or from a Python object.

Ranges and units are the schema's business.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from simdist.scenario.errors import suggest
from simdist.scenario.keys import alternatives
from simdist.scenario.numerals import plain, typed

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_OTHER_WORDS = {"fsdp": "zero3", "ddp": "allreduce", "amp": "fp16", "hogwild": "async"}
SYNONYMS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "adamw": "adam", "ib": "infiniband"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_value(value: Any, kind: Any) -> Any:
    """`value` as a JSON-like instance of `kind`. Raises ValueError with the cause."""
    if hasattr(value, "tolist"):  # numpy's scalars and arrays, as sweeps produce them
        value = value.tolist()
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is tuple:
        return _read_list(value, next(alternatives(arguments[0])))
    if origin is dict:
        return _read_mapping(value, *(next(alternatives(argument)) for argument in arguments))
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"expected a single value, not {shown(value)}")
    if origin is Literal:
        return _read_choice(value, arguments)
    return _SCALAR_READERS[kind](value)


def shown(value: object) -> str:
    """A value as an error message quotes it: short, and with control characters escaped."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def letters(name: str) -> str:
    """What every spelling of a name has in common: `ResNet-50` gives `resnet50`."""
    return "".join(filter(str.isalnum, name.lower()))


def _read_list(value: object, item_kind: Any) -> list[Any]:
    if not isinstance(value, list | tuple | range):
        raise ValueError(f"expected a list in brackets, such as [1, 2], not {shown(value)}")
    return [read_value(item, item_kind) for item in value]


def _read_mapping(value: object, key_kind: Any, item_kind: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a mapping in braces, such as {{3: 0.5}}, not {shown(value)}")
    mapping = {read_value(key, key_kind): read_value(item, item_kind) for key, item in value.items()}
    if len(mapping) < len(value):
        raise ValueError("one entry is given twice")
    return mapping


def _read_choice(value: object, choices: tuple[Any, ...]) -> Any:
    by_spelling = {_spelling(choice): choice for choice in choices}
    by_spelling |= {word: choice for word, choice in SYNONYMS.items() if choice in choices}
    if _spelling(value) not in by_spelling:
        words = [str(choice) for choice in choices]
        hint = suggest(_OTHER_WORDS.get(_spelling(value), str(value)[:100]), words)
        others = "" if hint.startswith("choose") else f" (one of {', '.join(words)})"
        raise ValueError(f"{shown(value)} is not a valid choice; {hint}{others}")
    return by_spelling[_spelling(value)]


def _spelling(word: object) -> str:
    """What `All-Reduce`, `all_reduce` and `allreduce` have in common."""
    return re.sub(r"(?<=.)[\s_-]", "", str(word).strip().lower())


def _read_truth(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _TRUTH:
        raise ValueError(f"expected true or false, not {shown(value)}")
    return _TRUTH[word]


def _read_whole(value: object) -> int:
    number = _read_number(plain(value.strip(), None) if isinstance(value, str) else value)
    if isinstance(number, float) and number.is_integer():
        return int(number)
    if type(number) is not int:
        raise ValueError(f"expected a whole number, not {shown(value)}")
    return number


def _read_number(value: Any) -> Any:
    """Text that is a plain number becomes one; any other, such as `1 Gb/s`, is left to the schema."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := typed(value.strip())):
        number = float(text.replace("_", ""))
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return value


def _read_text(value: object) -> str:
    return str(value).strip()


_SCALAR_READERS = {bool: _read_truth, int: _read_whole, float: _read_number, str: _read_text}
