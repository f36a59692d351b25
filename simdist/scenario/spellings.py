"""Other programs' words for our values. Each is short for the keys that it sets, wherever it is typed."""

import re
from typing import Any

Keys = dict[str, Any]

PRECISION, OPTIMIZER = "training.precision", "training.optimizer"
_MASTER, _FUSED = "training.master_weights", "software.fused_optimizer"
_PURE, _MIXED = {_MASTER: "none", "training.autocast": None}, {_MASTER: "fp32", "training.autocast": True}

# At any key that has the choice.
SYNONYMS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "adamw": "adam", "ib": "infiniband"}

# By key: the words, the value that they give it, and the other keys that they set.
_ROWS: dict[str, tuple[tuple[str, str | None, Keys], ...]] = {
    PRECISION: (  # Lightning 2.6: fabric/plugins/precision/precision.py
        ("bf16-true", "bf16", _PURE),
        ("bf16-mixed", "bf16", _MIXED),
        ("16-true", "fp16", _PURE),
        ("16-mixed 16", "fp16", _MIXED),
        ("32-true 32", "fp32", {_MASTER: "fp32"}),
    ),
    OPTIMIZER: (  # transformers 5.27 and 4.57: training_args.py, trainer_optimizer.py
        ("adamw_torch", "adam", {_FUSED: False}),
        ("adamw_torch_fused adamw_apex_fused paged_adamw_32bit", "adam", {_FUSED: True}),
        ("adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit", "adam-8bit", {}),
    ),
    "software.attention": (  # transformers' attn_implementation
        ("eager", "standard", {}),
        ("flash_attention_2", "flash2", {}),
        ("flash_attention_3", "flash3", {}),
        ("sdpa", None, {}),  # PyTorch picks a kernel by GPU, precision and model, as our default does
    ),
    "training.base_weights": (  # with LitGPT's names; fp4 has the size of nf4, and the same kernels
        ("4bit fp4 bnb.nf4 bnb.nf4-dq bnb.fp4 bnb.fp4-dq", "nf4", {}),
        ("8bit bnb.int8-training", "int8", {}),
    ),
    "sync.sharding": (  # FSDP's ShardingStrategy
        ("full_shard", "zero3", {}),
        ("shard_grad_op", "zero2", {}),
        ("no_shard", "none", {}),
    ),
    "software.model_code": (("hf huggingface", "transformers", {}),),
    "training.recompute": (("true yes on", "full", {}), ("false no off", "none", {})),
}

SPELLINGS: dict[str, dict[str, Keys]] = {
    key: {word: {key: value, **others} for words, value, others in rows for word in words.split()}
    for key, rows in _ROWS.items()
}

# Real settings of those programs that nothing here stands for. The nearest word would be another thing.
_NOT_MODELLED = {
    PRECISION: r"^64|^transformerengine",
    OPTIMIZER: r"lion|rmsprop|adagrad|ademamix|galore|apollo|lomo|grok|schedulefree|stable"
    r"|4bit|xla|npu|anyprecision",
    "software.attention": r"^flex|^paged|^flashattention[4-9]",
}


def meaning(key: str, value: object) -> Keys | None:
    """The keys that `value` sets if it is one of the spellings of `key`, or else None."""
    if key not in SPELLINGS or not isinstance(value, str | int):
        return None
    return next((keys for word, keys in SPELLINGS[key].items() if folded(word) == folded(value)), None)


def is_not_modelled(key: str, value: object) -> bool:
    """Whether `value` is another program's choice for `key` that has no counterpart here."""
    return key in _NOT_MODELLED and bool(re.search(_NOT_MODELLED[key], folded(value)))


def folded(word: object) -> str:
    """What `All-Reduce`, `all_reduce` and `allreduce` have in common."""
    return re.sub(r"(?<=.)[\s_-]", "", str(word).strip().lower())
