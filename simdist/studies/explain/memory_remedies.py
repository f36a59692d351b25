"""Ways to make a job fit, each taken only as far as it has to be."""

from collections.abc import Iterator

from simdist.formatting import uncapitalised
from simdist.studies.explain.case import Case, Changes, Remedies, Remedy, batches, rebatched, relaid

USUAL_LORA_RANK = 16
_MOST_DOUBLINGS = 6


def memory_remedies_for(case: Case) -> list[Remedy]:
    """The first rung of each ladder that fits. Until one is free, the same on top of more savings."""
    remedies, beside = _first_that_fit(case, Remedy("", {})), Remedy("", {})
    for saving in (Remedy("Recompute every layer", {"training.recompute": "full"}), rebatched(case, 1)):
        if not any(one.kind == "setting" for one in remedies) and case.needed(saving.changes):
            beside = _both(beside, saving)
            remedies += _first_that_fit(case, beside)
    return remedies


def _first_that_fit(case: Case, beside: Remedy) -> list[Remedy]:
    def fits(remedy: Remedy) -> bool:
        return bool((variant := case.if_possible(remedy.changes)) and not variant.is_too_large)

    base = case.changed(beside.changes)
    firsts = (next(filter(fits, (_both(beside, rung) for rung in ladder(base))), None) for ladder in _LADDERS)
    return list(filter(None, firsts))


def _both(first: Remedy, second: Remedy) -> Remedy:
    action = f"{first.action}; {uncapitalised(second.action)}" if first.action else second.action
    return Remedy(
        action, {**first.changes, **second.changes}, second.kind if first.kind == "setting" else first.kind
    )


def _doublings() -> Iterator[int]:
    return (2**power for power in range(1, _MOST_DOUBLINGS + 1))


def _smaller_micro_batches(case: Case) -> Remedies:
    size = case.job.layout.micro_batch
    return (rebatched(case, smaller) for smaller in range(size - 1, 0, -1) if size % smaller == 0)


def _adapters(case: Case) -> Remedies:
    yield Remedy("If this is fine-tuning, use LoRA", {"training.lora_rank": USUAL_LORA_RANK}, "mathematics")


def _shorter_sequences(case: Case) -> Remedies:
    tokens = case.filled.training.seq_len or 0
    for shorter in filter(None, (tokens // parts for parts in _doublings())):
        yield Remedy(f"Shorten sequences to {shorter:,} tokens", {"training.seq_len": shorter}, "mathematics")


def _recomputation(case: Case) -> Remedies:
    yield Remedy("Recompute selectively", {"training.recompute": "selective"})
    yield Remedy("Recompute every layer", {"training.recompute": "full"})


def _narrower_numbers(case: Case) -> Remedies:
    if narrow := case.resolved.job.gpu.mixed_precision:
        yield Remedy(f"Train in {narrow} mixed precision", {"training.precision": narrow}, "mathematics")


def _sharding(case: Case) -> Remedies:
    if case.job.layout.data > 1:
        for stage, what in enumerate(("the optimizer", "the optimizer and the gradients", "everything"), 1):
            changes = {"sync.sharding": f"zero{stage}", "sync.shard_group": None}
            yield Remedy(f"Shard {what} (ZeRO-{stage})", changes)


def _offload(case: Case) -> Remedies:
    yield Remedy("Offload the optimizer to the host", {"training.offload": True})


def _deeper(case: Case, axis: str) -> Remedies:
    for times in _doublings():
        degree = getattr(case.filled.parallel, axis) * times
        yield Remedy(f"Raise {axis} parallelism to {degree}", relaid(case, {f"parallel.{axis}": degree}))


def _more_gpus(case: Case, times: int) -> Changes:
    cluster = case.filled.cluster
    if cluster.nodes == 1 and (gpus := (cluster.gpus_per_node or 1) * times) <= 8:
        return {"cluster.gpus_per_node": gpus}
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


_LADDERS = (
    _smaller_micro_batches,
    _shorter_sequences,
    _recomputation,
    _narrower_numbers,
    _adapters,
    _sharding,
    _offload,
    lambda case: _deeper(case, "tensor"),
    lambda case: _deeper(case, "pipeline"),
    lambda case: _deeper(case, "context"),
    _more_replicas,
    _more_shards,
    _more_stages,
)
