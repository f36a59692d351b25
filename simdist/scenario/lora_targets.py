"""The matrices that LoRA adapts, as people name them."""

import re

from simdist.errors import suggest
from simdist.formatting import shown

ALL_LINEAR = "all-linear"

_TARGETS = ("q", "k", "v", "o", "gate", "up", "down", "head")
_SETS = {"qv": ("q", "v"), "attention": _TARGETS[:4], "mlp": _TARGETS[4:7], ALL_LINEAR: _TARGETS[:7]}
# As PEFT's target_modules, LLaMA-Factory and torchtune spell them, without the ending `_proj`.
_OTHER_NAMES = {
    "all": _TARGETS[:7],
    "all_linear": _TARGETS[:7],
    "qkv": _TARGETS[:3],
    "gate_up": ("gate", "up"),
    "output": ("o",),
    "lm_head": ("head",),
}


def targets_of(text: str) -> frozenset[str]:
    """The matrices that these words name. Raises `ValueError` for a word that names none."""
    meanings = {name: (name,) for name in _TARGETS} | _SETS | _OTHER_NAMES
    words = [word.removesuffix("_proj") for word in re.findall(r"[^\s,]+", text.lower())]
    if unknown := [word for word in words if word not in meanings]:
        raise ValueError(f"{shown(unknown[0])} is not a target; {suggest(unknown[0], [*_SETS, *_TARGETS])}")
    return frozenset(target for word in words for target in meanings[word])


def standard_spelling(text: str) -> str:
    """The name of the set that `text` lists, or else its targets in order. Raises `ValueError`."""
    if not (targets := targets_of(text)):
        raise ValueError(f"expected {', '.join(_SETS)}, or some of {' '.join(_TARGETS)}")
    named = (name for name, members in _SETS.items() if targets == set(members))
    return next(named, " ".join(name for name in _TARGETS if name in targets))
