"""Ways to make a job fit, each taken only as far as it has to be."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from simdist.formatting import counted, uncapitalised
from simdist.scenario.lora_targets import ALL_LINEAR
from simdist.scenario.schema import is_32_bit
from simdist.studies.explain.case import Case, Changes, Remedies, Remedy, batches, rebatched, relaid
from simdist.studies.search.stack import QUANTIZED_EXPERTS, can_quantize_experts

Ladder = Callable[[Case], Remedies]  # one way to save memory, from its mildest form up

USUAL_LORA_RANK, _LEAST_LORA_RANK = 16, 8
_MOST_DOUBLINGS = 6

FUSED_LOSS = Remedy("Use a fused or chunked loss", {"software.fused_loss": True})
FUSED_KERNELS = Remedy("Fuse norms and activations, as Liger does", {"software.fused_kernels": True})
FUSED_OPTIMIZER = Remedy("Use the fused optimizer", {"software.fused_optimizer": True})
_RECOMPUTE = Remedy("Recompute every layer", {"training.recompute": "full"})
_SHARD = Remedy("Shard everything (ZeRO-3)", {"sync.sharding": "zero3", "sync.shard_group": None})
_REDUCE_EVERY_PASS = Remedy(
    "Reduce gradients after every micro-batch (sync_each_batch)", {"sync.keep_gradients": False}
)
_OFFLOAD = Remedy("Offload the optimizer to the host", {"training.offload": True})
_OFFLOAD_ALL = Remedy(
    "Offload the optimizer and the weights to the host",
    {"training.offload": True, "training.offload_weights": True},
)
_OFFLOAD_ACTIVATIONS = Remedy("Offload activations to the host", {"training.offload_activations": True})


def memory_remedies_for(case: Case, *, keep_layout: bool = False) -> list[Remedy]:
    """The first rung of each ladder that fits. If none is free, also those that fit on top of free savings.

    With `keep_layout`, the GPUs, degrees, batch, sharding and recomputation stay as they are.
    """
    ladders = _SAVINGS if keep_layout else (*_SAVINGS, *_LAYOUTS)
    remedies = _first_that_fit(case, ladders, [])
    if not any(one.kind == "setting" for one in remedies):
        free = [FUSED_LOSS, FUSED_KERNELS, FUSED_OPTIMIZER]
        if not keep_layout:
            free += [_RECOMPUTE, rebatched(case, 1), *[_SHARD] * (case.job.layout.data > 1)]
        free = [one for one in (*free, _OFFLOAD_ACTIVATIONS) if _applies(case, one)]
        if _SHARD in free and _applies(case.changed(_SHARD.changes), _REDUCE_EVERY_PASS):
            free.insert(free.index(_SHARD) + 1, _REDUCE_EVERY_PASS)
        if _fits(case, free):  # then only some of them are tried with each ladder
            remedies.append(_together(enough := _fewest(case, free)))
            free = enough[:-1]
        remedies += _first_that_fit(case, ladders, free) if free else []
        if (one_pass := [one for one in free if "training.accumulation" not in one.changes]) != free:
            remedies += _first_that_fit(case, [_update_in_backward], one_pass)  # it cannot accumulate
    return list({repr(sorted(one.changes.items())): one for one in remedies}.values())


def _first_that_fit(case: Case, ladders: Sequence[Ladder], beside: list[Remedy]) -> list[Remedy]:
    """Each with as few of the savings `beside` it as it needs."""
    if not (base := case.if_possible(_together(beside).changes)):
        return []
    firsts = (
        next((rung for rung in ladder(base) if _applies(base, rung) and _fits(case, [*beside, rung])), None)
        for ladder in ladders
    )
    return [_together(_fewest(case, [*beside, rung])) for rung in firsts if rung]


def _applies(case: Case, remedy: Remedy) -> bool:
    """Whether simdist and the job's trainer accept it, and it is not how the job runs already."""
    if not (variant := case.if_possible(remedy.changes)) or variant.filled == case.filled:
        return False
    return not (_is_idle(variant, remedy) or case.leaves_its_trainer(variant))


def _is_idle(variant: Case, remedy: Remedy) -> bool:
    return any(
        text.startswith(f"{key} has no effect")
        for key in remedy.changes
        for text in variant.resolved.notes.warnings
    )


def _fits(case: Case, steps: Sequence[Remedy]) -> bool:
    variant = case.if_possible(_together(steps).changes)
    return bool(variant and not variant.is_too_large)


def _fewest(case: Case, steps: list[Remedy]) -> list[Remedy]:
    """Without the savings that it fits without. The later ones cost more, and so go first."""
    for step in reversed(steps):
        if _fits(case, fewer := [one for one in steps if one is not step]):
            steps = fewer
    return steps


def _together(steps: Sequence[Remedy]) -> Remedy:
    """It is of the last one's kind, unless an earlier one is more than a setting."""
    action = "; ".join(uncapitalised(one.action) if index else one.action for index, one in enumerate(steps))
    changes = {key: value for one in steps for key, value in one.changes.items()}
    return Remedy(action, changes, next((one.kind for one in steps if one.kind != "setting"), "setting"))


def _just(*remedies: Remedy) -> Ladder:
    return lambda case: iter(remedies)


def _doublings() -> Iterator[int]:
    return (2**power for power in range(1, _MOST_DOUBLINGS + 1))


def _smaller_micro_batches(case: Case) -> Remedies:
    size = case.job.layout.micro_batch
    return (rebatched(case, smaller) for smaller in range(size - 1, 0, -1) if size % smaller == 0)


def _adapters(case: Case) -> Remedies:
    rank = case.filled.training.lora_rank
    lora = {"training.lora_rank": rank or USUAL_LORA_RANK}
    use = "Use" if case.filled.software.trainer else "If this is fine-tuning, use"
    yield Remedy(f"{use} LoRA", lora, "mathematics")
    action = "Keep the frozen weights in 4 bits (QLoRA)" if rank else f"{use} QLoRA"
    yield Remedy(action, qlora := {**lora, "training.base_weights": "nf4"}, "mathematics")
    if can_quantize_experts(case.filled):
        action = "Quantize" if case.filled.training.quantized else f"{action}, and quantize"
        yield Remedy(f"{action} the experts too", {**qlora, QUANTIZED_EXPERTS: True}, "mathematics")


def _smaller_adapters(case: Case) -> Remedies:
    rank = case.filled.training.lora_rank or 0
    for lower in filter(lambda lower: lower >= _LEAST_LORA_RANK, (rank // parts for parts in _doublings())):
        yield Remedy(f"Lower the adapters' rank to {lower}", {"training.lora_rank": lower}, "mathematics")


def _fewer_adapters(case: Case) -> Remedies:
    if case.filled.training.lora_targets == ALL_LINEAR:
        yield Remedy("Adapt only the attention", {"training.lora_targets": "attention"}, "mathematics")


def _eight_bit_base(case: Case) -> Remedies:
    if case.filled.training.lora_rank and not case.filled.training.base_weights:
        yield Remedy("Keep the frozen weights in 8 bits", {"training.base_weights": "int8"}, "mathematics")


def _smaller_optimizers(case: Case) -> Remedies:
    if case.filled.training.optimizer in ("adam", "lamb"):
        for name, optimizer in ("8-bit Adam", "adam-8bit"), ("Adafactor", "adafactor"):
            yield Remedy(f"Use {name}", {"training.optimizer": optimizer}, "mathematics")


def _muon(case: Case) -> Remedies:
    if case.filled.training.optimizer in ("adam", "lamb") and not case.filled.training.lora_rank:
        yield Remedy("Use Muon", {"training.optimizer": "muon"}, "mathematics")


def _update_in_backward(case: Case) -> Remedies:
    action = "Update each weight as its gradient arrives, without clipping"
    yield Remedy(action, {"training.optimizer_in_backward": True}, "mathematics")


def _shorter_sequences(case: Case) -> Remedies:
    tokens = case.filled.training.seq_len or 0
    for shorter in filter(None, (tokens // parts for parts in _doublings())):
        yield Remedy(f"Shorten sequences to {shorter:,} tokens", {"training.seq_len": shorter}, "mathematics")


def _recomputation(case: Case) -> Remedies:
    yield Remedy("Recompute selectively", {"training.recompute": "selective"})
    yield _RECOMPUTE


def _some_recomputation(case: Case) -> Remedies:
    """The fewest layers that make it fit, unless that is nearly all."""

    def recomputing(count: int) -> Remedy:
        each = " in each stage" * (case.job.layout.pipeline > 1)
        return Remedy(f"Recompute {counted(count, 'layer')}{each}", {"training.recompute_layers": count})

    counts = range(1, len(case.job.stage_layers(0)) - 2)
    if counts and case.filled.training.recompute != "full" and _fits(case, [recomputing(counts[-1])]):
        yield recomputing(
            counts[bisect_left(counts, True, key=lambda count: _fits(case, [recomputing(count)]))]
        )


def _narrower_numbers(case: Case) -> Remedies:
    narrow = case.resolved.job.gpu.mixed_precision
    if narrow and is_32_bit(case.filled.training.precision):
        yield Remedy(f"Train in {narrow} mixed precision", {"training.precision": narrow}, "mathematics")
    if narrow == "bf16":
        pure = {"training.precision": narrow, "training.master_weights": "none"}
        yield Remedy("Train in pure bf16, without 32-bit weights", pure, "mathematics")


def _sharding(case: Case) -> Remedies:
    if case.job.layout.data > 1:
        for stage, what in enumerate(("the optimizer", "the optimizer and the gradients", "everything"), 1):
            changes = {"sync.sharding": f"zero{stage}", "sync.shard_group": None}
            yield Remedy(f"Shard {what} (ZeRO-{stage})", changes)


def _deeper(case: Case, axis: str) -> Remedies:
    for times in _doublings():
        degree = getattr(case.filled.parallel, axis) * times
        yield Remedy(f"Raise {axis} parallelism to {degree}", relaid(case, {f"parallel.{axis}": degree}))


def _more_gpus(case: Case, times: int) -> Changes:
    cluster, usual = case.filled.cluster, case.job.gpu.usual_gpus_per_node
    gpus = (cluster.gpus_per_node or 1) * times
    if cluster.nodes == 1 and gpus <= usual:
        return {"cluster.gpus_per_node": gpus}
    if cluster.nodes == 1 and gpus % usual == 0 and gpus // times < usual:
        return {"cluster.gpus_per_node": usual, "cluster.nodes": gpus // usual}
    return {"cluster.nodes": cluster.nodes * times}


def _more_replicas(case: Case) -> Remedies:
    layout = case.job.layout
    for times in _doublings():
        size = layout.micro_batch // times
        if layout.micro_batch % times == 0:
            changes = {**_more_gpus(case, times), **batches(size, layout.micro_batches)}
            yield Remedy(f"Divide the batch among {layout.gpus * times:,} GPUs", changes, "hardware")


def _more_shards(case: Case) -> Remedies:
    for times in _doublings():
        sharded = {"sync.sharding": "zero3", "sync.shard_group": None}
        action = f"Shard everything over {case.job.layout.gpus * times:,} GPUs"
        grows = case.scenario.training.global_batch is None
        yield Remedy(
            action + ", with a larger batch" * grows, {**_more_gpus(case, times), **sharded}, "hardware"
        )


def _more_stages(case: Case) -> Remedies:
    layout = case.job.layout
    for times in _doublings():
        changes = relaid(case, {**_more_gpus(case, times), "parallel.pipeline": layout.pipeline * times})
        action = f"Cut the model into {layout.pipeline * times} stages, on {layout.gpus * times:,} GPUs"
        yield Remedy(action, changes, "hardware")


_SAVINGS: tuple[Ladder, ...] = (
    _just(FUSED_LOSS),
    _just(FUSED_KERNELS),
    _just(FUSED_OPTIMIZER),
    _just(Remedy("Free the model's outputs before the backward pass", {"software.keeps_outputs": False})),
    _just(_REDUCE_EVERY_PASS),
    _just(_OFFLOAD_ACTIVATIONS),
    _just(_OFFLOAD, _OFFLOAD_ALL),
    _just(
        Remedy(
            "Offload nothing", dict.fromkeys([*_OFFLOAD_ALL.changes, *_OFFLOAD_ACTIVATIONS.changes], False)
        )
    ),
    _update_in_backward,
    _narrower_numbers,
    _smaller_optimizers,
    _muon,
    _adapters,
    _smaller_adapters,
    _fewer_adapters,
    _eight_bit_base,
    _shorter_sequences,
)
_LAYOUTS: tuple[Ladder, ...] = (
    _smaller_micro_batches,
    _recomputation,
    _some_recomputation,
    _sharding,
    lambda case: _deeper(case, "tensor"),
    lambda case: _deeper(case, "pipeline"),
    lambda case: _deeper(case, "context"),
    _more_replicas,
    _more_shards,
    _more_stages,
)
