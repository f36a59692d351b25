"""Reads a value as its key's type: from text in a file or an argument, or from a Python object.

Ranges and units are the schema's business.

A number such as `1.250` has two readings. It is a fraction where its key could not sensibly be the thousands,
as with `step_s`, and is otherwise refused. A number that Python has already read is never in doubt.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from simdist.errors import suggest
from simdist.formatting import shown
from simdist.scenario.keys import alternatives
from simdist.scenario.spellings import SPELLINGS, SYNONYMS, folded, is_not_modelled
from simdist.units import (
    Readings,
    parse_count,
    parse_duration,
    parse_power,
    parse_rate,
    parse_share,
    parse_size,
    parse_span,
    plain,
    two_readings,
    typed,
)

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_OTHER_WORDS = {"fsdp": "zero3", "ddp": "allreduce", "amp": "fp16", "hogwild": "async"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Sensible:
    """Generous bounds on what people have. They choose between readings, and refuse no clear number."""

    parse: Callable[[str], Any] = str
    least: str | None = None
    most: str | None = None
    most_unless_round: str | None = None  # 230.125 is a fraction, though 195.000 may be thousands

    def is_too_small(self, text: str) -> bool:
        """Whether the quantity is below `least`."""
        return self.least is not None and self._amount(text) < self._amount(self.least)

    def is_too_large(self, text: str) -> bool:
        """Whether the quantity is above the upper bound that applies to it."""
        most = self.most if text.endswith("0") else self.most_unless_round or self.most
        return most is not None and self._amount(text) > self._amount(most)

    def _amount(self, text: str) -> float:
        try:
            return float(self.parse(text))
        except ValueError:  # beyond every limit, or with a wrong unit, which the schema will say
            return math.inf


_ANY = Sensible()  # for counts, and any other key without a row: both readings stand
_SMALL = Sensible(most="999")
_SHARE = Sensible(parse_share, most="1")
_HOURLY = Sensible(parse_count, most="999")  # clouds quote three decimals
_SAMPLE_RATE = Sensible(most_unless_round="99999")
_PAUSE = Sensible(parse_span, most="1 day")
_PURCHASE = Sensible(parse_count, "1000", "100M")

MESSAGE_SIZE = "size_bytes"  # of a collective; it is no key of a scenario

SENSIBLE = {
    "model.parameters": Sensible(parse_count, "10k", "3T"),
    "cluster.gpu.memory_gib": Sensible(most="2048"),
    "cluster.gpu.mem_bw_gbs": Sensible(least="20", most="25000"),
    "cluster.gpu.fp32_tflops": _SMALL,
    "cluster.gpu.tf32_tflops": Sensible(least="3", most="3000"),
    "cluster.gpu.fp16_tflops": Sensible(least="3", most="6000"),
    "cluster.gpu.fp8_tflops": Sensible(least="20", most="20000"),
    "cluster.gpu.nvlink_gbs_per_direction": Sensible(least="10", most="4000"),
    "cluster.gpu.fp4_tflops": Sensible(least="100", most="100000"),
    "cluster.gpu.tdp_w": Sensible(least="5", most="5000"),
    "cluster.host_memory": Sensible(parse_size, "4 GB", "32 TiB"),
    "cluster.interconnect.bandwidth": Sensible(parse_rate, "100 MB/s", "4 TB/s"),
    "cluster.network.bandwidth": Sensible(parse_rate, most="3.2 Tb/s"),
    "cluster.network.achieved": Sensible(parse_rate, most="6.4 Tb/s"),
    "cluster.network.latency": Sensible(parse_duration, most="1 s"),
    "cluster.network.oversubscription": _SMALL,
    "cluster.network.variation": _SHARE,
    "cluster.network.other_traffic": _SHARE,
    "cluster.slow_gpus": _SHARE,
    "cluster.jitter": _SHARE,
    "sync.drag": _SHARE,
    "training.lora_dropout": _SHARE,
    "training.expert_imbalance": _SMALL,
    "sync.bucket": Sensible(parse_size, most="10 GB"),
    "sync.compression.ratio": _SHARE,
    "input.samples_per_s": _SAMPLE_RATE,
    "input.sample_size": Sensible(parse_size, most="1 GB"),
    "baselines.step_s": _SMALL,
    "baselines.samples_per_s": _SAMPLE_RATE,
    "run.tokens": Sensible(parse_count, "10k", "100T"),
    "run.samples": Sensible(parse_count, "1000", "100B"),
    "run.dataset_samples": Sensible(parse_count, "1000", "100B"),
    "run.epochs": Sensible(most="2000"),
    "run.checkpoint_time": _PAUSE,
    "run.restart_time": _PAUSE,
    "run.checkpoint_interval": Sensible(parse_span, most="30 days"),
    "run.storage_rate": Sensible(parse_rate, most="5 TB/s"),
    "run.failures_per_gpu_year": _SMALL,
    "price.gpu_hour": _HOURLY,
    "price.node_hour": _HOURLY,
    "price.network_node_hour": _HOURLY,
    "price.kwh": _HOURLY,
    "price.purchase": _PURCHASE,
    "price.network_purchase": _PURCHASE,
    "price.lifetime": Sensible(parse_span, most="20 years"),
    "price.utilisation": _SHARE,
    "price.power": Sensible(parse_power, "20 W", "200 kW"),
    "price.server_share": Sensible(parse_share, most="10"),
    "plan.deadline": Sensible(parse_span, most="5 years"),
    "plan.budget": Sensible(parse_count, "1000", "10B"),
    MESSAGE_SIZE: Sensible(parse_size, most="100 GB"),
}


def read_value(value: Any, kind: Any, key: str = "") -> Any:
    """`value` as a JSON-like instance of `kind`. Raises ValueError with the cause, and a hint for `key`."""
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
        return _read_choice(value, arguments, key)
    return _SCALAR_READERS[kind](value)


def settled(key: str, value: Any, *, is_stored: bool = False) -> Any:
    """`value`, in a form that leaves no doubt at `key`. Raises `ValueError` if it has two readings there.

    `is_stored` says that a program may have written it: `1.234` is then a fraction, if that is sensible.
    """
    if isinstance(value, Mapping):
        return {name: settled(key, item, is_stored=is_stored) for name, item in value.items()}
    if not isinstance(value, str) or not (readings := _in_doubt(key, value)):
        return value
    if not (is_stored and _is_stored_fraction(key, readings)):
        raise readings.refusal()
    return readings.fraction + readings.unit


def unmistakable(key: str, value: Any, *, is_stored: bool = False) -> Any:
    """What to write for `value` so that `settled` takes it: `value` itself, or text such as `1.2340`."""
    readings = _in_doubt(key, str(value)) if key in SENSIBLE else None
    if not readings or (is_stored and _is_stored_fraction(key, readings)):
        return value
    return readings.fraction + readings.unit


def is_sensible(key: str, number: float) -> bool:
    """Whether the fraction that a table's decimal mark gives could be what was meant at `key`."""
    return key not in SENSIBLE or not SENSIBLE[key].is_too_small(str(number))


def _in_doubt(key: str, text: str) -> Readings | None:
    readings = two_readings(text.strip())
    if (
        readings
        and "." in readings.number
        and SENSIBLE.get(key, _ANY).is_too_large(readings.whole + readings.unit)
    ):
        return None
    return readings


def _is_stored_fraction(key: str, readings: Readings) -> bool:
    return (
        key in SENSIBLE
        and readings.is_as_programs_write
        and not SENSIBLE[key].is_too_small(readings.fraction + readings.unit)
    )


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


def _read_choice(value: object, choices: tuple[Any, ...], key: str) -> Any:
    by_spelling = {folded(choice): choice for choice in choices}
    by_spelling |= {word: choice for word, choice in SYNONYMS.items() if choice in choices}
    if folded(value) in by_spelling:
        return by_spelling[folded(value)]
    words = [str(choice) for choice in choices]
    listed = ", ".join(words)
    if is_not_modelled(key, value):
        raise ValueError(f"{shown(value)} is not modelled; those that are: {listed}")
    hint = suggest(_OTHER_WORDS.get(folded(value), str(value)[:100]), [*words, *SPELLINGS.get(key, ())])
    hint = f"choose from {listed}" if hint.startswith("choose") else f"{hint} (one of {listed})"
    raise ValueError(f"{shown(value)} is not a valid choice; {hint}")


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
