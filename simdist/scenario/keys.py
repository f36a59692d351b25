"""The schema as a table of dotted keys: their values, and what to say of a key that is not in it."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from simdist.scenario.schema import Scenario, Section

NETWORK = "cluster.network"
_FILE_KEYS = ["version", "include"]  # they describe the file, so the schema lacks them

# What other tools call our keys, where the spelling alone would point to the wrong one.
_OTHER_NAMES = {
    "batch": "training.micro_batch or training.global_batch",
    "batch_size": "training.micro_batch or training.global_batch",
    "gpus": "cluster.nodes and cluster.gpus_per_node",
    "dtype": "training.precision",
    "includes": "include",
    "import": "include",
    "extends": "include",
    "strategy": "sync.kind",
    "tp": "parallel.tensor",
    "pp": "parallel.pipeline",
    "zero": "sync.sharding",
    "fsdp": "sync.sharding",
    "per_device_train_batch_size": "training.micro_batch",
    "gradient_accumulation_steps": "training.accumulation",
    "gradient_checkpointing": "training.recompute",
    "max_length": "training.seq_len",
    "load_in_4bit": "training.base_weights",
    "load_in_8bit": "training.base_weights",
    "target_modules": "training.lora_targets",
    "use_liger_kernel": "software.fused_kernels and software.fused_loss",
}
_WITHOUT_EFFECT = ("lora_alpha", "learning_rate", "lr", "weight_decay")

S = TypeVar("S", bound=Section)


def alternatives(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows, without constraints and without None."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    elif annotation is not NoneType:
        yield annotation


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        for allowed in alternatives(field.annotation):
            yield prefix + name, allowed
            if _is_section(allowed):
                yield from _walk(allowed, f"{prefix}{name}.")


def _is_section(allowed: Any) -> bool:
    return isinstance(allowed, type) and issubclass(allowed, Section)


# `cluster.gpu` is in both: a name, or a block of datasheet figures.
SECTIONS: dict[str, type[Section]] = {key: kind for key, kind in _walk(Scenario, "") if _is_section(kind)}
VALUE_TYPES: dict[str, Any] = {key: kind for key, kind in _walk(Scenario, "") if not _is_section(kind)}
KEYS = list(SECTIONS | VALUE_TYPES)


def set_choices(key: str, names: Iterable[str]) -> None:
    """Limits a key to these words, where they are the names of records that a later package holds."""
    VALUE_TYPES[key] = Literal[*names]


def parent(key: str) -> str:
    """The section that holds a dotted key, which is empty at the top."""
    return key.rpartition(".")[0]


def any_within(keys: Iterable[str], *sections: str) -> bool:
    """Whether any of the keys is one of the sections, or lies inside one."""
    return any(is_within(key, section) for key in keys for section in sections)


def is_named(key: str, names: Iterable[str]) -> bool:
    """Whether `names` has this key, or a section around it."""
    return f"{key}.".startswith(tuple([f"{name}." for name in names]))


def is_within(key: str, section: str) -> bool:
    """Whether the key is the section, or lies inside it at any depth."""
    return key == section or key.startswith(f"{section}.")


def keys_of(section: str) -> list[str]:
    """The names that may stand directly in a section."""
    return [_last(key) for key in KEYS if parent(key) == section]


def why_unknown(key: str) -> str:
    """The cause to show for a key that the schema lacks, with the nearest one that it has."""
    section, name = parent(key), _last(key)
    if section in VALUE_TYPES and section not in SECTIONS:
        return f"unknown key; {section} is set as a whole"
    if namesakes := [known for known in KEYS if _last(known) == name]:
        if nearest := _nearest(key, namesakes, cutoff=0.85):
            return f"unknown key; did you mean {nearest}?"
        return f"unknown key here; did you mean {' or '.join(namesakes)}?"
    if name in _WITHOUT_EFFECT:
        return "unknown key; it changes neither time nor memory, so leave it out"
    if guess := _OTHER_NAMES.get(name) or _guess(section, name):
        return f"unknown key; did you mean {guess}?"
    while section and section not in SECTIONS:
        section = parent(section)
    return f"unknown key; {section or 'a scenario'} takes {', '.join(keys_of(section))}"


def value_at(section: Section, key: str) -> Any:
    """A dotted key's value; None also where no block holds it, as with a datasheet's beside a GPU's name."""
    value: Any = section
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


def with_values(section: S, values: Mapping[str, Any]) -> S:
    """A copy with these values, which are not checked."""
    update: dict[str, Any] = {}
    for key, value in values.items():
        name, _, rest = key.partition(".")
        update[name] = (
            with_values(update.get(name) or getattr(section, name), {rest: value}) if rest else value
        )
    return section.model_copy(update=update)


@cache
def default_of(key: str) -> Any:
    """What a key of a block holds when it is not given."""
    return SECTIONS[parent(key)].model_fields[_last(key)].default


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


def _guess(section: str, name: str) -> str | None:
    siblings = keys_of(section) + ([] if section else _FILE_KEYS)
    if (sibling := _nearest(name, siblings, cutoff=0.6)) and sibling != name:
        return f"{section}.{sibling}".lstrip(".")
    if nearest := _nearest(name, map(_last, KEYS), cutoff=0.75):
        return _nearest(f"{section}.{name}", [key for key in KEYS if _last(key) == nearest], cutoff=0)
    return None


def _nearest(word: str, choices: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=cutoff)), None)


def _last(key: str) -> str:
    return key.rpartition(".")[2]
