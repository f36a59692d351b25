"""The built-in models that have names of simdist's own."""

import re
from dataclasses import replace
from typing import Any

from simdist.formatting import letters
from simdist.models.cnns import CNNS
from simdist.models.fully_connected import Mlp
from simdist.models.layer import Architecture, TrainingDefaults
from simdist.models.locally_connected import LocallyConnected
from simdist.models.lstm import LstmLanguageModel
from simdist.models.transformer import MASKED_SHARE, Transformer
from simdist.models.transformer_shape import Shape


def language_defaults(seq_len: int, micro_batch: int = 1) -> TrainingDefaults:
    """How a decoder is usually trained: with Adam, in 16 bits."""
    return TrainingDefaults(micro_batch, "adam", mixed_precision=True, seq_len=seq_len)


def encoder_defaults() -> TrainingDefaults:
    """How BERT is usually trained: in batches of 32 short sequences."""
    return language_defaults(128, micro_batch=32)


def _bert(layers: int, hidden: int) -> Transformer:
    heads = hidden // 64
    shape = Shape(layers, hidden, heads, heads, 64, 4 * hidden, 30_522, positions=512, encoder=True)
    shape = replace(shape, extra_positions=2, pooler=True, scored_share=MASKED_SHARE)
    return Transformer(shape, encoder_defaults())


def _gpt(layers: int, hidden: int, heads: int, positions: int, micro_batch: int = 1) -> Transformer:
    shape = Shape(layers, hidden, heads, heads, hidden // heads, 4 * hidden, 50_257, positions=positions)
    return Transformer(shape, language_defaults(positions, micro_batch))


def _llama(
    layers: int,
    hidden: int,
    kv_heads: int,
    ffn: int,
    vocab: int,
    seq_len: int,
    experts: int = 1,
    top_k: int = 1,
) -> Transformer:
    sizes = layers, hidden, hidden // 128, kv_heads, 128, ffn, vocab
    return Transformer(
        Shape(*sizes, gated=True, tied=False, experts=experts, top_k=top_k), language_defaults(seq_len)
    )


MODELS: dict[str, Architecture] = {
    **CNNS,
    "bert-base": _bert(12, 768),
    "bert-large": _bert(24, 1024),
    "gpt2": _gpt(12, 768, 12, 1024, micro_batch=8),
    "gpt2-medium": _gpt(24, 1024, 16, 1024, micro_batch=4),
    "gpt2-xl": _gpt(48, 1600, 25, 1024),
    "gpt3-175b": _gpt(96, 12_288, 96, 2048),
    "llama2-7b": _llama(32, 4096, 32, 11_008, 32_000, 4096),
    "llama2-13b": _llama(40, 5120, 40, 13_824, 32_000, 4096),
    "llama2-70b": _llama(80, 8192, 8, 28_672, 32_000, 4096),
    "llama3-8b": _llama(32, 4096, 8, 14_336, 128_256, 8192),
    "llama3-70b": _llama(80, 8192, 8, 28_672, 128_256, 8192),
    "llama3-405b": _llama(126, 16_384, 8, 53_248, 128_256, 8192),
    "mixtral-8x7b": _llama(32, 4096, 8, 14_336, 32_000, 4096, experts=8, top_k=2),
    "mixtral-8x22b": _llama(56, 6144, 8, 16_384, 32_000, 4096, experts=8, top_k=2),
    # The two nets of Dean et al., "Large Scale Distributed Deep Networks" (2012). Batch sizes are assumed.
    "distbelief-speech": Mlp(
        (440, 2560, 2560, 2560, 2560, 8192), TrainingDefaults(micro_batch=200, optimizer="sgd")
    ),
    # Every size here is assumed, so that the total is the 1.7B parameters that they report.
    "distbelief-image": LocallyConnected(
        image_size=100,
        stages=3,
        maps=36,
        window=10,
        pool_window=5,
        summary_size=8,
        classes=21_000,
        training_defaults=TrainingDefaults(micro_batch=96, optimizer="sgd"),
    ),
    # Assumed: a vocabulary so large that the logits, not the weights, overflow a 12 GB GPU.
    "lstm-lm": LstmLanguageModel(
        vocab=200_000,
        hidden=1024,
        depth=2,
        training_defaults=TrainingDefaults(micro_batch=128, optimizer="sgd", seq_len=35),
    ),
}

_OTHER_NAMES = {
    "inception-v3": "inception3",
    "gpt3": "gpt3-175b",
    **{f"llama3.1-{size}": f"llama3-{size}" for size in ("8b", "70b", "405b")},
}
# What a hub's name adds to a model's, without changing its shape.
_HUB_AFFIXES = re.compile(r"^[\w-]+/(meta-)?|^meta-|(-(hf|chat|instruct|uncased|v0\.1))+$")
_BILLIONS = re.compile(r"[- ]([\d.]+b)$")


def catalog_name(name: str) -> str | None:
    """The name in `MODELS` that `name` spells, whatever its case and punctuation (`ResNet-50`)."""
    names = {one: one for one in MODELS} | _OTHER_NAMES
    bare = _HUB_AFFIXES.sub("", name.lower())
    listed = next((names[one] for one in names if letters(one) == letters(bare)), None)
    size = _BILLIONS.search(bare)  # Llama-3-18B has the letters of Llama-3.1-8B
    return None if listed and size and not listed.endswith(size[1]) else listed


def describe_models() -> list[dict[str, Any]]:
    """A row for each built-in model: its `name`, its `parameters`, and its usual `input` in words."""
    rows = []
    for name, model in MODELS.items():
        usual = model.training_defaults
        side, tokens = usual.image_size, usual.seq_len
        sample = f"{side} × {side} images" if side else f"{tokens:,} tokens" if tokens else "vectors"
        rows.append({"name": name, "parameters": model.parameters(usual.one_sample), "input": sample})
    return rows
