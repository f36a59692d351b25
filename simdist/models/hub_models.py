"""The Hub's models that are built in, and the names that they go by."""

import json
import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from simdist.files.text import SourceFile
from simdist.models.hf_models import model_in
from simdist.models.transformer import Transformer

_SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
)
_MIRRORS = ("unsloth", "nousresearch")
_MIRRORS_FORMAT = re.compile(r"(-unsloth)?-bnb-4bit$|-bf16$")
_EIGHT_BITS = re.compile(r"int8|8-?bit|w8a")
_QUANTIZED = re.compile(r"(?<![a-z])(awq|gptq|aqlm|bnb|int[48]|[48]-?bit|fp8|(nv|mx)fp4|w[48]a\d+)(?![a-z])")
_ONLY_SPELLING = re.compile(r"^meta-|-hf$")
_VARIANT = re.compile(r"-(instruct|chat|thinking|it|pt|base|uncased|v0\.\d|\d{4})\b")
_WORD = re.compile(r"\d+(?:\.\d+)?(?:[bm](?![a-z]))?|[a-z]+")
_SIZE = re.compile(r"\db | mini | medium | lite | nemo ")
_NUMBER_FORMAT = re.compile(r"\d+|awq|gptq|bnb|bit|int|fp|bf|nvfp|dynamic")
# Beside a model's name, these tell of another size or architecture.
_OTHER_MODEL = re.compile(
    r"[\d.]+[bm]|x|vision|vl|llava|omni|audio|multimodal|guard|embed\w*|moe|mamba|prun\w*|sheared|"
    r"distil\w*|draft|eagle|tiny|nano|mini|small|lite|medium|large|xl|layers?"
)


@dataclass(frozen=True)
class HubModel:
    """A model's id, and as much of its `config.json` as simdist reads."""

    id: str
    config: dict[str, Any]
    is_checked: bool
    is_mirrored: bool

    @property
    def repository(self) -> str:
        """The id without its owner, in lower case."""
        return self.id.lower().partition("/")[2]

    @property
    def stem(self) -> str:
        """What it has in common with its variants, such as `-Instruct`."""
        return _VARIANT.sub("", self.repository)

    def transformer(self) -> Transformer:
        """What `model.hf_config` would make of the file."""
        model = model_in(SourceFile(Path(self.id), json.dumps(self.config)))
        if self.is_checked:
            return model
        caveat = (
            f"The built-in sizes of {self.id} were not checked against its config.json; "
            "to be sure, give that as model.hf_config."
        )
        return replace(model, caveats=(caveat, *model.caveats))


@cache
def hub_models() -> tuple[HubModel, ...]:
    """Every id in `hub_models.toml`, in its order."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(
        HubModel(
            hub_id,
            _config(table, row),
            is_checked=hub_id not in _expanded(table.get("unchecked", "")),
            is_mirrored=table.get("mirrored", True),
        )
        for table in tables.values()
        for ids, row in table["models"].items()
        for hub_id in _expanded(ids)
    )


def built_in(name: str) -> HubModel | None:
    """The model of this id or of a known mirror's, in any case. The owner may be left out."""
    owner, _, repository = name.lower().rpartition("/")
    saved_as = _MIRRORS_FORMAT.search(repository) if owner in _MIRRORS else None
    words = _words(repository[: saved_as.start()] if saved_as else repository)
    for model in _by_words().get(words, ()):
        is_own = owner in ("", model.id.lower().partition("/")[0])
        if is_own and not saved_as:
            return model
        if owner in _MIRRORS and model.is_mirrored:
            return replace(_saved_as(name, model), id=name)
    return None


def resembled(name: str) -> HubModel | None:
    """The model whose name is most fully part of this one, unless the rest tells of another model."""
    words = _words(name.lower().rpartition("/")[2])
    candidates = [
        (part, model)
        for model in hub_models()
        for part in (_words(model.repository), _words(model.stem))
        if part in words
    ]
    part, model = max(candidates, key=lambda pair: len(pair[0]), default=("", None))
    rest = words.replace(part, " ", 1).split()
    if not _SIZE.search(part):  # DeepSeek-R1-Medical may be any of its distilled models
        is_alike = all(map(_NUMBER_FORMAT.fullmatch, rest))
    else:
        is_alike = not any(map(_OTHER_MODEL.fullmatch, rest))
    return _saved_as(name, model) if model and is_alike else None


def _saved_as(name: str, model: HubModel) -> HubModel:
    """Quantized, if the name says so."""
    method = _QUANTIZED.search(name.lower().rpartition("/")[2])
    if not method:
        return model
    is_unpacked = method[0].endswith(("fp8", "fp4"))  # for training, where integers stay as they are
    bits = {} if is_unpacked else {"bits": 8 if _EIGHT_BITS.search(name.lower()) else 4}
    return replace(model, config=model.config | {"quantization_config": {"quant_method": method[0], **bits}})


@cache
def _by_words() -> dict[str, list[HubModel]]:
    index: dict[str, list[HubModel]] = {}
    for model in hub_models():
        index.setdefault(_words(model.repository), []).append(model)
    return index


def _words(repository: str) -> str:
    """Each between spaces. Numbers stay whole, so that 1.7b is not 17b."""
    return f" {' '.join(_WORD.findall(_ONLY_SPELLING.sub('', repository)))} "


def _config(table: dict[str, Any], row: list[Any]) -> dict[str, Any]:
    config = {"dtype": "bfloat16", **table["config"], **dict(zip(_SIZE_KEYS, row, strict=False))}
    config |= dict(*row[len(_SIZE_KEYS) :])
    return {**table["wrapper"], "text_config": config} if "wrapper" in table else config


def _expanded(patterns: str) -> list[str]:
    """`a{b,c} d` gives `ab`, `ac` and `d`."""
    names: list[str] = []
    for pattern in patterns.split():
        head, *rest = re.split(r"[{}]", pattern, maxsplit=2)
        names += _expanded(" ".join(head + one + rest[1] for one in rest[0].split(","))) if rest else [head]
    return names
