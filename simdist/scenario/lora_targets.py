"""The matrices that LoRA adapts, as people name them."""

import re

from simdist.formatting import shown

ALL_LINEAR = "all-linear"

_TARGETS = ("q", "k", "v", "o", "gate", "up", "down", "head")
_SETS = {"qv": ("q", "v"), "attention": _TARGETS[:4], "mlp": _TARGETS[4:7], ALL_LINEAR: _TARGETS[:7]}
# The modules of transformers 5.27, as PEFT's target_modules names them, and the words of LLaMA-Factory and
# torchtune. The ending `_proj` is left off.
_OTHER_NAMES = {
    "all all_linear": _TARGETS[:7],
    "qkv wqkv c_attn query_key_value": _TARGETS[:3],
    "query": ("q",),
    "key": ("k",),
    "value": ("v",),
    "out output dense": ("o",),
    "c": ("o", "down"),  # GPT-2 has a c_proj in both halves of a block
    "gate_up": ("gate", "up"),
    "w1": ("gate",),
    "w3 fc1 c_fc dense_h_to_4h": ("up",),
    "w2 fc2 dense_4h_to_h": ("down",),
    "lm_head": ("head",),
}
_MEANINGS = {name: (name,) for name in _TARGETS} | _SETS
_MEANINGS |= {name: targets for names, targets in _OTHER_NAMES.items() for name in names.split()}
_CHOICES = f"{', '.join(_SETS)}, or some of {' '.join(_TARGETS)}"


def targets_of(text: str) -> frozenset[str]:
    """The matrices that these words name. Raises `ValueError` for a word that names none."""
    return frozenset(target for word in re.findall(r"[^\s,]+", text) for target in _named_by(word))


def standard_spelling(text: str) -> str:
    """The name of the set that `text` lists, or else its targets in order. Raises `ValueError`."""
    if not (targets := targets_of(text)):
        raise ValueError(f"expected {_CHOICES}")
    named = (name for name, members in _SETS.items() if targets == set(members))
    return next(named, " ".join(name for name in _TARGETS if name in targets))


def _named_by(word: str) -> tuple[str, ...]:
    if re.search(r"[*|()$]", word):
        raise ValueError(f"{shown(word)} is a pattern; name its matrices: {_CHOICES}")
    name = re.sub(r"^(self_attn|mlp)\.(?!c_proj)", "", word.lower()).removesuffix("_proj")
    if name in ("embed_tokens", "word_embeddings", "wte"):
        raise ValueError(f"an adapter on the embedding is not modelled; leave out {shown(word)}")
    if name not in _MEANINGS:
        raise ValueError(f"{shown(word)} is not a target; expected {_CHOICES}")
    return _MEANINGS[name]
