"""Numbers, rates, sizes and times: read as people write them, and written so that they read back."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer

_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([^\d.,]*)", re.ASCII)
_DATA_UNIT = re.compile(r"(|[kmgtp]i?|kilo|mega|giga|tera)(b|bits?|bytes?)?", re.IGNORECASE)
_PER_SECOND = re.compile(r"(/s|/sec|/second|ps)$", re.IGNORECASE)

DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50}
_PREFIXES = {prefix.lower(): prefix for prefix in DECIMAL | BINARY}
_PREFIXES |= {"kilo": "k", "mega": "M", "giga": "G", "tera": "T"}

_BYTES = {f"{prefix}B": Decimal(scale) for prefix, scale in (DECIMAL | BINARY).items()}
_BITS = {f"{prefix}b": Decimal(scale) / 8 for prefix, scale in (DECIMAL | BINARY).items()}
_TIMES = {"ns": Decimal("1e-9"), "us": Decimal("1e-6"), "ms": Decimal("1e-3"), "s": Decimal(1)}
_TIMES |= {"min": Decimal(60), "h": Decimal(3600)}
_TIME_SPELLINGS = {"\u00b5s": "us", "\u03bcs": "us", "usec": "us", "msec": "ms", "sec": "s", "seconds": "s"}

HOUR_S, DAY_S, YEAR_S = 3600, 86_400, 31_557_600  # a year of 365.25 days
SPANS = {"s": 1, "min": 60, "h": HOUR_S, "days": DAY_S, "years": YEAR_S}
_SPAN_SPELLINGS = {
    "ms": Decimal("1e-3"),
    "s sec secs second seconds": Decimal(1),
    "min mins minute minutes": Decimal(60),
    "h hr hrs hour hours": Decimal(HOUR_S),
    "d day days": Decimal(DAY_S),
    "week weeks": Decimal(7 * DAY_S),
    "month months": Decimal(YEAR_S) / 12,
    "y yr year years": Decimal(YEAR_S),
}
_POWERS = {"W": Decimal(1), "kW": Decimal(1000)}

_LEADING = re.compile(r"[+-]?[.,]?\d(?:[., \u202f'\u2019]?\d)*(?:[eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., \u202f'\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")

_SPACED = re.compile(r"[1-9]\d{0,2}( 0\d\d)*( [1-9]\d\d)( \d{3})*(?![ \d])")
_BEFORE_ZERO = re.compile(r"\d+,0\d\d(?!\d)")  # 1,024
_BEFORE_UNIT = re.compile(r"[1-9]\d{0,2},\d{3} ?[^\W\d]")  # 1,400B
_BEFORE_THREE = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")  # 2,560, where other commas have a space after them


@dataclass(frozen=True)
class _Quantity:
    """A quantity split into its number and its unit. Decimals keep `0.1 ms` free of rounding."""

    number: Decimal
    unit: str

    @classmethod
    def read(cls, value: object, example: str) -> "_Quantity":
        text = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
        if not (match := _QUANTITY.fullmatch(typed(text))):
            raise ValueError(f"expected a number with its unit, such as {example}, not {text[:40] or 'this'}")
        if (number := Decimal(match[1])) < 0:
            raise ValueError(f"{text} is negative")
        return cls(number.copy_abs(), match[2].replace(" ", ""))

    def times(self, scale: Decimal) -> float:
        if not math.isfinite(product := float(self.number * scale)):
            raise ValueError(f"{self.number} {self.unit} is too large")
        return product


def parse_rate(value: object) -> float:
    """Bytes per second in `100 Gb/s`, `25Gbps` or `13 GB/s`. Raises ValueError for anything unclear."""
    written = _Quantity.read(value, "100 Gb/s or 13 GB/s")
    number, data_unit = written.number, _PER_SECOND.sub("", written.unit)
    if not written.unit:
        raise ValueError(f"{number} has no unit; write {number} Gb/s for bits or {number} GB/s for bytes")
    prefix, in_bits = _read_data_unit(data_unit, written.unit, "Gb/s, Mb/s, GB/s or GiB/s")
    # `gbps` is how networks are sold, in any case but with a capital B.
    if written.unit.endswith("bps"):
        in_bits = True
    if in_bits is None or data_unit == written.unit or written.unit.endswith("BPS"):
        readings = f"{number} {prefix}b/s for bits or {number} {prefix}B/s for bytes"
        raise ValueError(f"{number} {written.unit} is ambiguous; write {readings}")
    return written.times(_BITS[f"{prefix}b"] if in_bits else _BYTES[f"{prefix}B"])


def parse_size(value: object) -> float:
    """Bytes in `25 MiB`, `1.5 GB` or `0 B`. Raises ValueError for anything unclear."""
    written = _Quantity.read(value, "25 MB")
    number = written.number
    if not written.unit:
        raise ValueError(f"{number} has no unit; write {number} B for bytes or {number} MB for megabytes")
    prefix, in_bits = _read_data_unit(written.unit, written.unit, "B, kB, MB, GB, KiB, MiB or GiB")
    # Sizes are seldom meant in bits, so `25 Mb` is as likely a slip as a choice.
    if in_bits is None or written.unit.endswith("b"):
        readings = f"{number} {prefix}B for bytes or {number} {prefix}bit for bits"
        raise ValueError(f"{number} {written.unit} is ambiguous; write {readings}")
    return written.times(_BITS[f"{prefix}b"] if in_bits else _BYTES[f"{prefix}B"])


def parse_duration(value: object) -> float:
    """Seconds in `5 us`, `0.2 ms` or `1 s`. Raises ValueError for anything unclear."""
    written = _Quantity.read(value, "50 us")
    number, unit = written.number, written.unit.lower()
    if not unit:
        raise ValueError(
            f"{number} has no unit; write {number} us for microseconds or {number} s for seconds"
        )
    if (scale := _TIMES.get(_TIME_SPELLINGS.get(unit, unit))) is None:
        raise ValueError(f"{written.unit[:40]} is not a unit of time; use {', '.join(_TIMES)}")
    return written.times(scale)


def parse_span(value: object) -> float:
    """Seconds in `90 s`, `30 days` or `4 years`. Raises ValueError for anything unclear."""
    written = _Quantity.read(value, "30 days")
    if not written.unit:
        raise ValueError(f"{written.number} has no unit; write {written.number} days, h, min or s")
    for spellings, scale in _SPAN_SPELLINGS.items():
        if written.unit.lower() in spellings.split():
            if (seconds := written.times(scale)) > 100 * YEAR_S:
                raise ValueError(f"{written.number} {written.unit} is over 100 years")
            return seconds
    raise ValueError(
        f"{written.unit[:40]} is not a unit of time; use s, min, h, days, weeks, months or years"
    )


def parse_power(value: object) -> float:
    """Watts in `700 W` or `10.2 kW`. Raises ValueError for anything unclear."""
    written = _Quantity.read(value, "10.2 kW")
    for unit, scale in _POWERS.items():
        if written.unit.lower() == unit.lower():
            return written.times(scale)
    raise ValueError(f"expected a power; write {written.number} W or {written.number} kW")


def parse_count(value: object) -> object:
    """`340M` and `7B` as numbers. Anything else is left for the schema to judge."""
    text = typed(value.strip().upper()) if isinstance(value, str) else ""
    match = re.fullmatch(r"(\d+\.?\d*) ?([KMBT])", text)
    return float(Decimal(match[1]) * 1000 ** ("KMBT".index(match[2]) + 1)) if match else value


def parse_share(value: object) -> object:
    """`60%` and `0.6` as numbers. Anything else is left for the schema to judge."""
    text = typed(value.strip()) if isinstance(value, str) else ""
    match = re.fullmatch(r"(-?(?:\d+\.?\d*|\.\d+)) ?(%?)", text, re.ASCII)
    return float(Decimal(match[1]) / (100 if match[2] else 1)) if match else value


def _read_data_unit(unit: str, as_written: str, choices: str) -> tuple[str, bool | None]:
    """The prefix, and whether the unit counts bits; None where the spelling does not say."""
    if not (match := _DATA_UNIT.fullmatch(unit)):
        raise ValueError(f"{as_written[:40]} is not a known unit here; use {choices}")
    prefix, noun = _PREFIXES[match[1].lower()], match[2] or ""
    if len(noun) > 1:
        return prefix, noun.lower().startswith("bit")
    # Someone who writes `gb` is not using letter case to tell bits from bytes.
    careless = noun == "b" and match[1].islower() and match[1] != "k"
    return prefix, None if careless or not noun else noun == "b"


def _exactly(value: float, scales: Mapping[str, Decimal]) -> str:
    """The shortest spelling of `value` that reads back as the same float, at any key."""
    exact = Decimal(repr(float(value)))
    numbers = {unit: (exact / scale).normalize() for unit, scale in scales.items()}
    spellings = [f"{n:f} {unit}" for unit, n in numbers.items() if float(n * scales[unit]) == value]
    shortest = min(spellings, key=lambda text: (text.startswith("0."), len(text.split()[0])))
    return readings.fraction + readings.unit if (readings := two_readings(shortest)) else shortest


def _write_rate(bytes_per_s: float) -> str:
    # Networks are sold in bits and GPU links in bytes; the rounder figure is the one that was meant.
    in_bits = {f"{unit}/s": _BITS[unit] for unit in ("Mb", "Gb")}
    in_bytes = {f"{unit}/s": _BYTES[unit] for unit in ("B", "kB", "MB", "GB", "GiB")}
    is_network_speed = bytes_per_s * 8 / 1e9 in (10, 40, 56, 200, 400, 800)
    return _exactly(bytes_per_s, in_bits if is_network_speed else in_bytes | in_bits)


def _write_network_rate(bytes_per_s: float) -> str:
    """`20.8 Gb/s` rather than `2.6 GB/s`: a fraction is no sign that bytes were meant."""
    written, gigabits = _write_rate(bytes_per_s), bytes_per_s * 8 / 1e9
    in_bits = f"{gigabits:.3g} Gb/s"
    is_exact = 1 <= gigabits < 1000 and parse_rate(in_bits) == bytes_per_s
    return in_bits if "." in written and is_exact else written


def _write_size(size_bytes: float) -> str:
    return _exactly(size_bytes, _BYTES)


def _write_duration(seconds: float) -> str:
    return _exactly(seconds, {unit: _TIMES[unit] for unit in ("s", "ms", "us", "ns")})


def _write_span(seconds: float) -> str:
    return _exactly(seconds, {unit: Decimal(scale) for unit, scale in SPANS.items()})


def _write_power(watts: float) -> str:
    return _exactly(watts, _POWERS)


_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[_Amount, BeforeValidator(parse_rate), PlainSerializer(_write_rate, when_used="json")]
NetworkRate = Annotated[
    _Amount, BeforeValidator(parse_rate), PlainSerializer(_write_network_rate, when_used="json")
]
Size = Annotated[_Amount, BeforeValidator(parse_size), PlainSerializer(_write_size, when_used="json")]
Duration = Annotated[
    _Amount, BeforeValidator(parse_duration), PlainSerializer(_write_duration, when_used="json")
]
Span = Annotated[_Amount, BeforeValidator(parse_span), PlainSerializer(_write_span, when_used="json")]
Power = Annotated[_Amount, BeforeValidator(parse_power), PlainSerializer(_write_power, when_used="json")]
Ratio = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False), BeforeValidator(parse_share)]
Large = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(parse_count)]


class Readings(NamedTuple):
    """Of a number such as `1.250`, whose one mark may part the thousands or begin a fraction."""

    number: str  # as written
    unit: str  # whatever follows it

    @property
    def whole(self) -> str:
        return re.sub("[.,]", "", self.number)

    @property
    def fraction(self) -> str:
        """Spelled so that it has no other reading: `1.25`, or `1.2340`."""
        pointed = self.number.replace(",", ".")
        return pointed.rstrip("0").rstrip(".") if pointed.endswith("0") else f"{pointed}0"

    @property
    def is_as_programs_write(self) -> bool:
        """They write a decimal point, and no zero at the end of a fraction."""
        return "." in self.number and not self.number.endswith("0")

    def refusal(self) -> ValueError:
        """The error that shows both readings, and how to write each."""
        number, unit = self
        return ValueError(
            f"{number}{unit} is ambiguous: it may mean {self.whole} or {number.replace(',', '.')} "
            f"with a decimal point; write {self.whole}{unit} without separators, or {self.fraction}{unit}"
        )


def two_readings(text: str) -> Readings | None:
    """The readings of the number that begins `text`, or None if it has only one."""
    match = _LEADING.match(text)
    return Readings(match[0], text[match.end() :]) if match and _MAYBE_THOUSANDS.fullmatch(match[0]) else None


def plain(text: str, decimal_mark: str | None) -> str:
    """`text` with the number that begins it as Python writes one: `1.250,5 MB` gives `1250.5 MB`.

    Raises `ValueError` for `1,250` or `1.250` unless `decimal_mark` says which it is.
    """
    if not (match := _LEADING.match(text)):
        return text
    if decimal_mark is None and (readings := two_readings(text)):
        raise readings.refusal()
    number, rest = match[0], text[match.end() :]
    if (grouped := _GROUPED.fullmatch(number)) and (grouped[1] != decimal_mark or grouped[2]):
        number = number.replace(grouped[1], "")
    return number.replace(",", ".") + rest


def typed(text: str) -> str:
    """`plain` for a value whose reading is settled, so that a lone point is a decimal point."""
    return plain(text, None if "," in text else ".")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The decimal marks that the unmistakable fractions among `texts` use."""
    fractions = (_FRACTION.fullmatch(text) for text in texts if not _MAYBE_THOUSANDS.fullmatch(text))
    return {fraction[1] for fraction in fractions if fraction}


def check_list(items: Sequence[str]) -> None:
    """Raises `ValueError` where what parts a list's numbers may as well group one number's thousands.

    `items` are the list split at each comma, with any space that followed the comma.
    """
    for item in items:
        if spaced := _SPACED.match(item.strip()):
            raise _one_or_more(spaced[0], " ")
    has_spaces = any(item[:1].isspace() for item in items[1:])
    for left, right in itertools.pairwise(items):
        pair = f"{left.strip()},{right.rstrip()}"
        if _BEFORE_ZERO.match(pair) or (_BEFORE_THREE if has_spaces else _BEFORE_UNIT).match(pair):
            raise _one_or_more(pair, ",")


def _one_or_more(number: str, mark: str) -> ValueError:
    parts = number.split(mark)
    return ValueError(
        f"{number} may be one number or {'two' if len(parts) == 2 else 'several'}; "
        f"write {''.join(parts)} without thousands separators, or {', '.join(parts)}"
    )
