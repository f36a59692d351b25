"""The most that any GPU has allocated, by part."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from simdist.cost.memory import needed_bytes
from simdist.job.job import Job, TimedLayer
from simdist.scenario.schema import Scenario

PARTS = ("weights", "gradients", "optimizer", "activations", "gathered", "logits")


@dataclass(frozen=True)
class MemoryUse:
    """Of the fullest GPU, in whole bytes."""

    by_part: dict[str, int]
    needed_bytes: int  # with the allocator's and the runtime's share
    capacity_bytes: int

    @classmethod
    def of(cls, job: Job, stages: Iterable[int] | None = None) -> "MemoryUse":
        """On the fullest of these stages, or of all."""
        each = (_stage_memory(job, stage) for stage in stages or range(job.layout.pipeline))
        fullest = max(each, key=lambda parts: sum(parts.values()))
        by_part = {part: round(size_bytes) for part, size_bytes in fullest.items()}
        needed = needed_bytes(sum(by_part.values()), job.gpu, job.layout.gpus)
        return cls(by_part, round(needed), round(job.gpu.memory_bytes))

    @property
    def is_too_large(self) -> bool:
        return self.needed_bytes > self.capacity_bytes


def fits(scenario: Scenario, memory: MemoryUse) -> bool | None:
    """None if that cannot be known: a parameter count gives the weights, but not the activations."""
    return None if scenario.model.parameters and not memory.is_too_large else not memory.is_too_large


def _stage_memory(job: Job, stage: int) -> dict[str, float]:
    layers = Counter(job.stage_layers(stage))
    parts = model_memory(job, layers)
    parts["gathered"] = _gathered_bytes(job, list(layers))
    parts["activations"], parts["logits"] = _activation_bytes(job, stage)
    return parts


def model_memory(job: Job, layers: Mapping[TimedLayer, int]) -> dict[str, float]:
    """What a GPU holds all through the step, for so many of each layer."""
    parts = dict.fromkeys(PARTS, 0.0)
    # Under a pipeline, sharding the weights and gradients saves nothing until the step's end.
    zero_stage = job.gradients.zero_stage if job.layout.pipeline == 1 else min(job.gradients.zero_stage, 1)
    for layer, count in layers.items():
        for tensor in layer.tensors:
            shards = job.layout.shards(tensor.expert).size
            held = job.numerics.held(count * tensor.size, tensor.trained, zero_stage, shards)
            for part, size_bytes in held.items():
                parts[part] += size_bytes
    if job.gradients.servers or job.update.host_bytes_per_s:
        parts["optimizer"] = 0.0
    if job.update.host_bytes_per_s and zero_stage >= 2:
        parts["gradients"] = 0.0  # each shard of them leaves once it is summed
    return parts


def _gathered_bytes(job: Job, layers: list[TimedLayer]) -> float:
    """Whole copies of sharded layers: the one that runs, those prefetched, and a gradient being scattered."""
    if job.gradients.zero_stage < 2 or job.layout.pipeline > 1 or job.layout.shards(expert=False).size == 1:
        return 0.0
    held = max(sum(tensor.size for tensor in layer.tensors) for layer in layers)
    trained = max(sum(tensor.size for tensor in layer.tensors if tensor.trained) for layer in layers)
    copies = 1 + job.gradients.prefetch if job.gathers_every_pass else 0
    return copies * held * job.numerics.value_bytes + trained * (
        job.numerics.value_bytes + job.numerics.gradient_bytes
    )


def _activation_bytes(job: Job, stage: int) -> tuple[float, float]:
    """At their peak in the stage's order: what all but the logits take, and what they do."""
    layout, last = job.layout, job.chunks[-1][-1]
    chunks = layout.chunks_of(stage)
    saved = {chunk: sum(layer.layer.saved_bytes for layer in job.chunks[chunk]) for chunk in chunks}
    extra = {chunk: _most_beyond_saved(job.chunks[chunk]) for chunk in chunks}
    schedule, frees = layout.schedule, layout.schedule.last_kind
    held = peak = logits = 0.0
    for kind, chunk, _ in schedule.order(schedule.shortened(layout.position(stage))):
        if kind == "forward":
            held += saved[chunk]
        if held + extra[chunk][0] > peak:
            peak = held + extra[chunk][0]
            at_the_end = chunk == layout.chunks - 1 and extra[chunk][1] is last and last.layer.holds_logits
            logits = last.layer.saved_bytes + last.layer.working_bytes if at_the_end else 0.0
        if kind == frees:
            held -= saved[chunk]
    return peak - logits, logits


def _most_beyond_saved(chunk: tuple[TimedLayer, ...]) -> tuple[float, TimedLayer]:
    """A layer's working memory counts on top of what the layers up to it have saved, not those after it."""
    freed, most = 0.0, (0.0, chunk[-1])
    for layer in reversed(chunk):
        if layer.layer.working_bytes - freed > most[0]:
            most = layer.layer.working_bytes - freed, layer
        freed += layer.layer.saved_bytes
    return most
