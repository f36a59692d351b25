"""Numbers as people write them: with a decimal point or comma, and perhaps in groups of thousands."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LEADING = re.compile(r"[+-]?[.,]?\d(?:[., \u202f'\u2019]?\d)*(?:[eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., \u202f'\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")

_SPACED = re.compile(r"[1-9]\d{0,2}( 0\d\d)*( [1-9]\d\d)( \d{3})*(?![ \d])")
_BEFORE_ZERO = re.compile(r"\d+,0\d\d(?!\d)")  # 1,024
_BEFORE_UNIT = re.compile(r"[1-9]\d{0,2},\d{3} ?[^\W\d]")  # 1,400B
_BEFORE_THREE = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")  # 2,560, where other commas have a space after them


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
        number, unit = self
        return ValueError(
            f"{number}{unit} is ambiguous: it may mean {self.whole} or {number.replace(',', '.')} "
            f"with a decimal point; write {self.whole}{unit} without separators, or {self.fraction}{unit}"
        )


def two_readings(text: str) -> Readings | None:
    """Those of the number that begins `text`, or None if it has only one."""
    found = _LEADING.match(text)
    return Readings(found[0], text[found.end() :]) if found and _MAYBE_THOUSANDS.fullmatch(found[0]) else None


def plain(text: str, decimal_mark: str | None) -> str:
    """`text` with the number that begins it as Python writes one: `1.250,5 MB` gives `1250.5 MB`.

    Raises `ValueError` for `1,250` or `1.250` unless `decimal_mark` says which it is.
    """
    if not (found := _LEADING.match(text)):
        return text
    if decimal_mark is None and (readings := two_readings(text)):
        raise readings.refusal()
    number, rest = found[0], text[found.end() :]
    if (grouped := _GROUPED.fullmatch(number)) and (grouped[1] != decimal_mark or grouped[2]):
        number = number.replace(grouped[1], "")
    return number.replace(",", ".") + rest


def typed(text: str) -> str:
    """`plain` for a value that `readings.settled` has passed, in which a lone point is a decimal point."""
    return plain(text, None if "," in text else ".")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those of the unmistakable fractions."""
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
