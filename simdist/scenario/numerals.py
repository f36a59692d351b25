"""Numbers as people write them: with a decimal point or comma, and perhaps in groups of thousands."""

import re
from collections.abc import Iterable

_LEADING = re.compile(r"[+-]?[.,]?\d(?:[., \u202f'\u2019]?\d)*(?:[eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., \u202f'\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")


def plain(text: str, decimal_mark: str | None) -> str:
    """`text` with the number that begins it as Python writes one: `1.250,5 MB` gives `1250.5 MB`.

    Raises `ValueError` for `1,250` or `1.250` unless `decimal_mark` says which it is.
    """
    if not (found := _LEADING.match(text)):
        return text
    number, rest = found[0], text[found.end() :]
    if decimal_mark is None and _MAYBE_THOUSANDS.fullmatch(number):
        whole, fraction = re.sub("[.,]", "", number), number.replace(",", ".")
        raise ValueError(f"{number} may mean {whole} or {fraction}; write {whole} or {fraction}0")
    if (grouped := _GROUPED.fullmatch(number)) and grouped[1] != decimal_mark:
        number = number.replace(grouped[1], "")
    return number.replace(",", ".") + rest


def typed(text: str) -> str:
    """`plain` for a value in YAML or in an argument, where a lone point is a decimal point."""
    return plain(text, None if "," in text else ".")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those of the unmistakable fractions."""
    fractions = (_FRACTION.fullmatch(text) for text in texts if not _MAYBE_THOUSANDS.fullmatch(text))
    return {fraction[1] for fraction in fractions if fraction}
