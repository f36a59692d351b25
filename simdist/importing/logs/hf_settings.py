"""The stack that a log of the Hugging Face Trainer shows (transformers 5.27 and 4.57: training_args.py)."""

import re
from typing import Any, get_args

from simdist.advice import Blank, importing_again
from simdist.importing.imported_file import NODE_SIZE, is_on
from simdist.importing.logs.timed_runs import NUMBER, Log
from simdist.scenario.lora_targets import standard_spelling
from simdist.scenario.schema import Optimizer
from simdist.scenario.spellings import OPTIMIZER, meaning

# Members of OptimizerNames that are not called by their value, and the AdamW that transformers once had.
_OPTIMIZERS = {"adamw_bnb": "adamw_bnb_8bit", "paged_adamw": "paged_adamw_32bit", "adamw_hf": "adam"}
_OWN_OPTIMIZER = "Using DeepSpeed Optimizer param name"  # it takes the place of the Trainer's


def logged_settings(log: Log, passes: int | None, warnings: list[str]) -> dict[str, Any]:
    """The keys of a run that accumulates `passes`, from what its script, PEFT and DeepSpeed print.

    What is not shown is None. What cannot be carried over is added to `warnings`.
    """
    stage = log.last(r"(?:zero_optimization_stage \.*|Creating \S+ ZeRO stage) *(\d)")
    has_liger = is_on(argument("use_liger_kernel", log)) or None
    settings = {
        "software.framework": "deepspeed" if stage else None,
        "software.model_code": "transformers",
        "software.compiled": log.last(r"\b(torch_compile)=True") and True,
        "software.fused_loss": has_liger,
        "software.fused_kernels": has_liger,
        "training.precision": log.last(r"\b(bf16|fp16)=True"),
        "training.recompute": log.last(r"(\bgradient_checkpointing=|'activation_checkpointing': )True")
        and "full",
        "sync.sharding": stage and ("none" if stage == "0" else f"zero{stage}"),
    }
    return settings | _optimizer(log, warnings) | _adapters(log, warnings) | _fsdp(log, passes, warnings)


def argument(name: str, log: Log) -> str | None:
    """A field of the printed TrainingArguments, up to its first comma."""
    return log.last(rf"(?<![\w.-]){name}=(?:<?OptimizerNames\.)?([^,\n]{{1,100}}),")


def _optimizer(log: Log, warnings: list[str]) -> dict[str, Any]:
    if _OWN_OPTIMIZER in log.text or not (printed := argument("optim", log)):
        return {}
    name = printed.partition(":")[0].strip("'").lower()
    name = _OPTIMIZERS.get(name, name)
    if name in get_args(Optimizer):
        return {OPTIMIZER: name}
    if not (keys := meaning(OPTIMIZER, name)):
        warnings.append(f"Its optimizer (optim={name}) is not modelled; the scenario's stands in for it.")
    return keys or {}


def _adapters(log: Log, warnings: list[str]) -> dict[str, Any]:
    """From PEFT's LoraConfig, which many scripts print."""
    config = Log(log.last(r"LoraConfig\((.*)") or "", log.given)
    if not (rank := config.whole(r"\br=(\d+)")):
        if "trainable params: " in log.text and "training.lora_rank" not in log.given:
            advice = importing_again({"training.lora_rank": Blank("R")})
            warnings.append(f"It uses PEFT, and does not show the rank; add {advice}.")
        return {}
    named = config.last(r"target_modules=(\{.*?\}|\[.*?\]|'.*?')") or ""
    try:
        targets = standard_spelling(" ".join(re.findall(r"'(.*?)'", named)))
    except ValueError:
        targets = None
        warnings.append("Its adapters' targets are not carried over; name them as training.lora_targets.")
    return {
        "training.lora_rank": rank,
        "training.lora_targets": targets,
        "training.lora_dropout": config.number(rf"lora_dropout=({NUMBER})"),
    }


def _fsdp(log: Log, passes: int | None, warnings: list[str]) -> dict[str, Any]:
    """Version 4 lists its options in `fsdp`, and 5 in `fsdp_config`."""
    if not (listed := log.last(r"(?<![\w.-])fsdp=(True|\[[^\]\n]+\])")):
        return {}
    options = f"{listed} {log.last(r'fsdp_config=(.*)')}".lower()
    if "no_shard" in options:
        return {"software.framework": "pytorch", "sync.sharding": "none"}
    stays_gathered = re.search(r"shard_grad_op|hybrid_shard_zero2|'reshard_after_forward': false", options)
    offloads = bool(re.search(r"'offload'|'cpu_offload': true", options))
    is_hybrid = "hybrid_shard" in options
    if is_hybrid and NODE_SIZE not in log.given:
        warnings.append(f"It shards within each node; add {importing_again({NODE_SIZE: Blank('N')})}.")
    return {
        "software.framework": "pytorch",
        "training.offload": offloads,
        "training.offload_weights": offloads,
        "sync.sharding": "zero2" if stays_gathered else "zero3",
        "sync.shard_group": log.given.get(NODE_SIZE) if is_hybrid else None,
        "sync.keep_gradients": (passes or 1) > 1,  # trainer.py runs all passes but the last under no_sync
    }
