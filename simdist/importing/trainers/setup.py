"""A trainer's files, and the job that it runs with them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import either, shown
from simdist.importing import deepspeed
from simdist.importing.imported_file import ImportedFile, known
from simdist.importing.trainers.arithmetic import Keys, shape_of, work_out
from simdist.importing.trainers.document import BLOCK, Document, as_text, is_on
from simdist.importing.trainers.table import Trainer, filled_in, trainer_named
from simdist.scenario.keys import VALUE_TYPES

ACCELERATE = "accelerate"

_COUNTS = {key for key, kind in VALUE_TYPES.items() if kind is int} | {
    f"derived.{name}"
    for name in (
        "gpus",
        "nodes",
        "shards",
        "replicas",
        "replica_batch",
        "recompute_every",
        "layers_per_stage",
        "pad_multiple",
        "epoch_steps",
    )
}
_VERSION_KEYS = ("software.trainer", "software.year")
_AUTOMATIC = (-1, "auto")
_MOST_COUNTED = 10**9
_MOST_LISTED = 12


@dataclass(frozen=True)
class Reading:
    """What a trainer does with its files."""

    keys: Keys  # the scenario's, and those under `derived.`
    caveats: tuple[str, ...]
    obstacles: tuple[str, ...]  # why its newest version would refuse to run this

    @property
    def settings(self) -> Keys:
        """The scenario's keys."""
        return {key: value for key, value in self.keys.items() if key in VALUE_TYPES}


@dataclass(frozen=True)
class Setup:
    """A trainer's own file, with accelerate's and DeepSpeed's configurations where it has them."""

    trainer: Trainer
    document: Document
    accelerate: Document | None = None
    deepspeed: ImportedFile | None = None
    deepspeed_keys: Mapping[str, Any] = field(default_factory=dict)  # as the user wrote them
    local_model: str | None = None  # the config.json of a model that the file names as a folder
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's dotted keys, as hints

    def value(self, key: str) -> Any:
        """As the trainer sees it: the file's, or else its default."""
        return self.document.values.get(key, self.trainer.defaults.get(key))

    @cached_property
    def reading(self) -> Reading:
        """Raises `ValueError` for a file that is wrong, or that describes something that is not modelled."""
        keys: Keys = known({"model.hf_config": self.local_model})
        caveats: list[str] = []
        if self.accelerate:
            launcher = Setup(trainer_named(ACCELERATE), self.accelerate)
            caveats += launcher._apply_table(keys)[0]
        own, obstacles = self._apply_table(keys)
        if self.trainer.name != ACCELERATE:
            keys |= {"software.model_code": self.trainer.code, "software.trainer": self.trainer.name}
        caveats += [*own, *work_out(keys, self.trainer.builders, self.given)]
        caveats += self._apply_bucket(keys)
        return Reading(keys, tuple(caveats), tuple(obstacles))

    def left_out(self) -> Iterator[str]:
        """Sentences that name each key in use that no scenario key stands for, or that the tables lack."""
        values, names = self.document.values, self.document.names
        in_use = [key for key, value in values.items() if is_on(value) and not key.startswith("file.")]
        unsupported = self.trainer.unsupported
        if listed := [f"{unsupported[key]} ({names[key]})" for key in in_use if key in unsupported]:
            yield f"These change speed or memory, and are not carried over: {'; '.join(listed)}."
        leaves = (key for key in in_use if values[key] is not BLOCK)
        if unknown := [names[key] for key in leaves if not self.trainer.knows(key)]:
            more = ", ..." * (len(unknown) > _MOST_LISTED)
            yield f"These keys are unknown, and are ignored: {', '.join(unknown[:_MOST_LISTED])}{more}."
        if self.accelerate:
            yield from Setup(trainer_named(ACCELERATE), self.accelerate).left_out()
        if self.deepspeed:
            yield from self.deepspeed.warnings

    def version_caveat(self) -> Iterator[str]:
        """A sentence, if the file is taken for an old version, and a later one would run another job."""
        if not self.trainer.newer:
            return
        newer = replace(self, trainer=trainer_named(self.trainer.newer))
        ours, theirs = self.reading.settings, newer.reading.settings
        keys = (key for key in ours | theirs if key not in _VERSION_KEYS and ours.get(key) != theirs.get(key))
        if unlike := [f"{key}: {as_text(theirs.get(key, 'unset'))}" for key in keys]:
            old = (name for name in self.document.names.values() if re.fullmatch(self.trainer.old_keys, name))
            yield (
                f"It is read as for {self.trainer.title}, since {newer.trainer.title} has no "
                f"{next(old, 'such keys')}. The later version would run it with {', '.join(unlike)}."
            )

    def _apply_table(self, keys: Keys) -> tuple[list[str], list[str]]:
        def lookup(key: str) -> Any:
            return keys.get(key) if (value := self.value(key)) is None else value

        for key, choices in self.trainer.choices.items():
            if (word := as_text(self.value(key))) and word.lower() not in choices.split():
                name, words = self.document.names.get(key, key), either(choices.split())
                raise ValueError(f"{name}: expected {words}, not {shown(word)}")
        caveats, obstacles = [], []
        for key, name in self.trainer.copies.items():
            if name in self.document.values or key not in keys:
                self._assign(keys, key, self.value(name), name)
        for rule in self.trainer.rules:
            if not rule.applies(self.value, keys.get):
                continue
            if rule.refuse:
                raise ValueError(filled_in(rule.refuse, lookup))
            for key, template in rule.assignments.items():
                self._assign(keys, key, filled_in(template, lookup), str(template).strip("{}"))
            if rule.reads_deepspeed:
                self._apply_deepspeed(keys)
            caveats += [filled_in(rule.caveat, lookup)] if rule.caveat else []
            obstacles += [rule.cannot] if rule.cannot else []
        return caveats, obstacles

    def _assign(self, keys: Keys, key: str, value: Any, name: str) -> None:
        name = self.document.names.get(name, name)
        is_automatic = key in _COUNTS and value in _AUTOMATIC
        if value in (None, "None") or is_automatic or (key, value) == ("training.lora_rank", 0):
            keys.pop(key, None)
        elif key in _COUNTS and (type(value) is not int or not 1 <= value <= _MOST_COUNTED):
            raise ValueError(f"{name}: expected a whole number from 1 up, not {shown(as_text(value))}")
        elif key == "derived.epochs" and (type(value) not in (int, float) or not 0 <= value <= _MOST_COUNTED):
            raise ValueError(f"{name}: expected a number, not {shown(as_text(value))}")
        elif VALUE_TYPES.get(key) is bool and not isinstance(value, bool):
            raise ValueError(f"{name}: expected true or false, not {shown(as_text(value))}")
        else:
            keys[key] = as_text(value) if key == "model.name" else value

    def _apply_deepspeed(self, keys: Keys) -> None:
        """Its configuration wins over the Trainer's, but for a precision that it leaves out."""
        if self.deepspeed:
            keys.update(
                one for one in self.deepspeed.settings.items() if one != ("training.precision", "fp32")
            )

    def _apply_bucket(self, keys: Keys) -> list[str]:
        if not self.deepspeed or self.deepspeed.facts["reduce_bucket_size"] != deepspeed.AUTO:
            return []
        if shape := shape_of(keys):
            bucket = deepspeed.auto_bucket(self.deepspeed, shape.hidden, keys.get("training.precision"))
            keys |= known({"sync.bucket": bucket})
            return []
        return [
            'DeepSpeed\'s "auto" bucket depends on the model, which is not known here; its default is timed.'
        ]


def deepspeed_config(config: Mapping[str, Any], path: Path = Path("deepspeed")) -> ImportedFile:
    """What a DeepSpeed configuration that is no file says. Raises `ScenarioError`, naming `path`."""
    return deepspeed.read(SourceFile(path, json.dumps(config, default=str)))
