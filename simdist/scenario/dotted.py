"""A checked scenario's values by their dotted keys, without the cost of loading it again."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from simdist.scenario.keys import SECTIONS
from simdist.scenario.schema import Section

S = TypeVar("S", bound=Section)


def value_at(section: Section, key: str) -> Any:
    """None also where no block holds the key, as with a datasheet's beside a GPU's name."""
    value: Any = section
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


def with_values(section: S, values: Mapping[str, Any]) -> S:
    """A copy with these values, which are not checked."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = with_values(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: inner})
    return section


def differences(old: Section, new: Section, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each key whose value differs, with both values."""
    for name, one in vars(old).items():
        other = getattr(new, name)
        if isinstance(one, Section) and isinstance(other, Section):
            yield from differences(one, other, f"{prefix}{name}.")
        elif one != other:
            yield prefix + name, one, other


def as_written(key: str, value: Any) -> Any:
    """The value of a key in a block as a file would give it, such as a rate with its unit."""
    block, _, name = key.rpartition(".")
    return SECTIONS[block].model_construct(**{name: value}).model_dump(mode="json", include={name})[name]
