"""Figures and phrases, the way people read them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from simdist.units import BINARY, DAY_S, DECIMAL, SPANS

T = TypeVar("T")


class Aside(str):
    """A warning that is unlikely to change a decision, and so gives way to the others."""


def format_rate(bytes_per_s: float, bits: bool = False) -> str:
    """`12.5 GB/s`, or with `bits`, `100 Gb/s`."""
    return _scaled(bytes_per_s * 8, DECIMAL, " {}b/s") if bits else _scaled(bytes_per_s, DECIMAL, " {}B/s")


def format_size(size_bytes: float, binary: bool = False) -> str:
    """`553 MB`, or with `binary`, as GPU memory is counted, `528 MiB`."""
    return _scaled(size_bytes, {"": 1} | BINARY if binary else DECIMAL, " {}B")


def format_duration(seconds: float) -> str:
    """`278 ms`, `1.52 s`."""
    scales = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}
    return _scaled(seconds, scales, " {}") if seconds else "0 s"


def format_span(seconds: float) -> str:
    """`45 s`, `1.5 h`, `28.4 days`, `4 years`."""
    span = _scaled(seconds, SPANS, " {}")
    return {"1 days": "1 day", "1 years": "1 year"}.get(span, span)


def format_days(days: float) -> str:
    """As `format_span`, from days."""
    return format_span(days * DAY_S)


def format_count(count: float) -> str:
    """`950`, `138M`, `70.6B`."""
    return _scaled(count, {"": 1, "k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}, "{}")


def counted(count: int, noun: str) -> str:
    """`1 node`, `2,048 GPUs`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_gpus(gpus: int) -> str:
    """`1 GPU`, `2,048 GPUs`."""
    return counted(gpus, "GPU")


def sizes_in_words(gpus: Sequence[int]) -> str:
    """`1 GPU`, or `1, 2 and 4 GPUs`."""
    return _listed([*(f"{size:,}" for size in gpus[:-1]), count_gpus(gpus[-1])], "and")


def ranks_in_words(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0–7`, or `ranks 1, 4, 9 and 2 more`."""
    first, *rest = sorted(ranks)
    if not rest:
        return f"rank {first}"
    if rest[-1] - first == len(rest):
        return f"ranks {first}–{rest[-1]}"
    more = f" and {len(rest) - 2} more" if len(rest) > 2 else ""
    return f"ranks {', '.join(map(str, [first, *rest[:2]]))}{more}"


def either(names: Sequence[str]) -> str:
    """`a, b or c`."""
    return _listed(names, "or")


def spaced(key: str) -> str:
    """`gradient_sync` as `gradient sync`."""
    return key.replace("_", " ")


def by_remark(subjects: Iterable[T], remarks: Callable[[T], Iterable[str]]) -> dict[str, list[T]]:
    """Each remark once, in order of first appearance, with the subjects that it was made about."""
    about: dict[str, list[T]] = {}
    for subject in subjects:
        for remark in dict.fromkeys(remarks(subject)):
            about.setdefault(remark, []).append(subject)
    return about


def scoped_remarks(
    subjects: Iterable[T], remarks: Callable[[T], Iterable[str]], scope: Callable[[list[T]], str]
) -> list[str]:
    """Each remark once, after its `scope` in brackets. The scope is empty where it holds for all."""
    return [in_scope(scope(about), remark) for remark, about in by_remark(subjects, remarks).items()]


def gravest_first(*warnings: str) -> tuple[str, ...]:
    """Each once, in their order, but with the asides last."""
    return tuple(sorted(dict.fromkeys(warnings), key=lambda warning: isinstance(warning, Aside)))


def in_scope(scope: str, remark: str) -> str:
    """`(on 8 GPUs) remark`, or with no scope, the remark alone."""
    return type(remark)(f"({scope}) {remark}") if scope else remark


def format_number(value: float) -> str:
    """Three significant digits, or every whole digit: `0.0123`, `7.5`, `12,346`."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def capitalised(words: str) -> str:
    """Only the first letter changes, so that `GPU` stays as it is."""
    return f"{words[0].upper()}{words[1:]}"


def uncapitalised(words: str) -> str:
    """Only the first letter changes, for a sentence that goes inside another."""
    return f"{words[0].lower()}{words[1:]}"


def printable(words: str) -> str:
    """Text from a user's file, without the control characters that a terminal would obey."""
    if words.isprintable():
        return words
    return "".join(letter if letter.isprintable() else " " for letter in words)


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


def tidy_key(key: object) -> str:
    """`Training. Micro-Batch` as `training.micro_batch`."""
    return ".".join("_".join(part.replace("-", " ").split()) for part in str(key).lower().split("."))


def _listed(names: Sequence[str], joiner: str) -> str:
    return f" {joiner} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _scaled(value: float, scales: Mapping[str, float], suffix: str) -> str:
    """`value` in the largest of the ascending `scales` that it reaches once rounded."""
    reached = [name for name, scale in scales.items() if abs(value) >= 0.9995 * scale]
    name = reached[-1] if reached else next(iter(scales))
    return format_number(value / scales[name]) + suffix.format(name)
