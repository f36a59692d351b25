"""The user's stack, which a search stays inside: what may vary in it beside the layout, and in what order."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from simdist.importing.trainers.table import trainer_named
from simdist.job.model import find_model, is_hugging_face
from simdist.job.stack import has_fine_tuning_code
from simdist.scenario.keys import value_at
from simdist.scenario.schema import Scenario, Sharding

Variant = tuple[tuple[str, Any], ...]  # dotted keys, and their values

FRAMEWORK = "software.framework"
_FUSED = "software.fused_loss", "software.fused_kernels"
_OFFLOADED = "training.offload", "training.offload_weights", "training.offload_activations"
_KEEP = "sync.keep_gradients"
STACK_KEYS = (FRAMEWORK, *_FUSED, *_OFFLOADED, _KEEP)
QUANTIZED_EXPERTS = "training.quantized_experts"
MATHEMATICS_KEYS = "training.optimizer", "training.lora_rank", "training.base_weights", QUANTIZED_EXPERTS

# The levels that Hugging Face's trainers reach through each library.
_SHARDINGS: dict[str, tuple[Sharding, ...]] = {
    "pytorch": ("none", "zero2", "zero3"),
    "deepspeed": ("zero1", "zero2", "zero3"),
}
_OF_ONE_LIBRARY = "sync.bucket", "sync.overlap", "sync.prefetch", "sync.every_pass"
_USUAL_LORA_RANK = 16


class Reach(NamedTuple):
    """How far a search goes to make a job fit."""

    offloads: bool = False
    mathematics: Variant = ()  # that it changes


def names_framework(scenario: Scenario) -> bool:
    """Whether its user chose one."""
    return scenario.software.framework is not None and not scenario.has_kept(FRAMEWORK)


def variants(written: Scenario, filled: Scenario, kept: Collection[str], reach: Reach) -> list[Variant]:
    """`filled` is the job without its layout. One that shows no stack at all may have any framework."""
    if not has_fine_tuning_code(filled.software):
        shows_stack = not names_framework(written) and (written.baselines or written.training.lora_rank)
        # Once it was no longer split, a checkpoint's model would fall to Hugging Face's code.
        may_fall = is_hugging_face(written.model) and not written.software.model_code
        pinned = {FRAMEWORK: shows_stack, "software.model_code": may_fall and filled.software.model_code}
        return [tuple((key, value_at(filled, key)) for key, is_pinned in pinned.items() if is_pinned)]

    def options(keys: tuple[str, ...], *values: tuple[Any, ...]) -> list[dict[str, Any]]:
        return [
            {
                key: value
                for key, value in zip(keys, one, strict=True)
                if key not in kept and value != value_at(filled, key)
            }
            for one in values
        ]

    own = filled.software.framework
    is_named = names_framework(written) and not written.software.trainer  # whose file always shows one
    is_free = own in _SHARDINGS and FRAMEWORK not in kept and not is_named
    moved: dict[str, Any] = dict.fromkeys(_OF_ONE_LIBRARY)
    if filled.training.master_weights == "fp32" and not filled.training.lora_rank:
        moved["training.master_weights"] = "fp32"  # which another library may not keep unasked
    others = [{FRAMEWORK: name, **moved} for name in _SHARDINGS if is_free and name != own]
    offloaded = [(True, False), (True, True), (False, False)] if reach.offloads else []
    axes = (
        [{}, *others],
        [{}, *options(_FUSED, (True, True), (True, False))],
        _offloading(kept, [(*both, too) for both in offloaded for too in (False, True) if any((*both, too))]),
        [{}] if _KEEP in kept else [{_KEEP: False if written.software.trainer else None}, {_KEEP: True}],
    )
    joined = (tuple(item for part in parts for item in part.items()) for parts in itertools.product(*axes))
    return [(*one, *reach.mathematics) for one in dict.fromkeys(joined)]


def shardings(framework: str, gpus: int, *, offloads: bool) -> tuple[Sharding, ...]:
    """Those worth trying for a fine-tune. One GPU has nothing to shard, but offloads only by sharding."""
    levels = _SHARDINGS.get(framework, ("none",))
    return tuple(one for one in levels if one != "none") if offloads else levels if gpus > 1 else levels[:1]


def ported(written: Scenario) -> dict[str, Any]:
    """The changes that move a job to Megatron-LM, and drop its tuning for the stack that it leaves."""
    dropped = [key for key in ("training.master_weights", *_OFFLOADED) if value_at(written, key)]
    return dict.fromkeys(["software", "sync", *dropped]) | {FRAMEWORK: "megatron"}


def other_mathematics(filled: Scenario) -> Iterator[Variant]:
    """Ways in which a fine-tune needs less memory by training differently, from the mildest on."""
    training = filled.training
    if not has_fine_tuning_code(filled.software):
        return
    adapters: Variant = ()
    if not training.lora_rank:
        if training.optimizer == "adam":
            yield (("training.optimizer", "adam-8bit"),)
        yield (adapters := (("training.lora_rank", _USUAL_LORA_RANK), ("training.master_weights", None)))
    if not training.quantized:
        yield (adapters := (*adapters, ("training.base_weights", "nf4")))
    if can_quantize_experts(filled) and not training.quantized_experts:
        yield (*adapters, (QUANTIZED_EXPERTS, True))


def can_quantize_experts(filled: Scenario) -> bool:
    """Whether the job has experts, and a script of its own or a trainer with a key for that."""
    trainer = filled.software.trainer
    has_key = not trainer or QUANTIZED_EXPERTS in trainer_named(trainer).copies
    return has_key and "expert" in find_model(filled.model)[1].features


def _offloading(kept: Collection[str], choices: list[tuple[bool, ...]]) -> list[dict[str, Any]]:
    return [
        {key: value or None for key, value in zip(_OFFLOADED, one, strict=True) if key not in kept}
        for one in choices or [(False,) * len(_OFFLOADED)]
    ]
