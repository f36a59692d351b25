"""What a GPU and its host hold all through a step: weights, optimizer state and buffers for gradients."""

from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from simdist.cost.optimizers import state_bytes
from simdist.job.job import Job, TimedLayer
from simdist.models.footprint import Part


class Held(NamedTuple):
    """One layer's parameters on one GPU. Those without a unit are counts."""

    trained: float
    updated: float  # this GPU's share of the trained ones
    largest: float  # of its shares of single tensors
    stored_bytes: float  # its share of all the weights
    gathered_bytes: float  # all of them, as the layer uses them
    arriving_bytes: float  # their gradients, as the backward pass makes them
    state_bytes: float  # its share of the optimizer's, with any master copy


def held_by(job: Job, layer: TimedLayer) -> Held:
    """The sums over a layer's tensors."""
    numerics, shards = job.numerics, {kind: job.optimizer_shards(kind) for kind in (False, True)}
    trained = updated = largest = stored = gathered = states = 0.0
    for tensor in layer.tensors:
        size, among = tensor.size, shards[tensor.expert]
        stored += size * numerics.stored_bytes(tensor) / (among if job.gradients.shards_weights else 1)
        gathered += size * numerics.gathered_bytes(tensor)
        if tensor.trained:
            trained, updated = trained + size, updated + size / among
            largest = max(largest, size / among / tensor.pieces)
            states += state_bytes(numerics.optimizer, tensor, numerics.update_bytes) / among
    states += updated * numerics.update_bytes * numerics.has_master
    if shards[False] == 1 and stored == gathered and not job.offload.weights:
        gathered = 0.0  # the stored weights are used as they are
    stored += sum(one.size * one.scaling.extra_weight_bytes for one in layer.tensors if one.scaling)
    return Held(trained, updated, largest, stored, gathered, trained * numerics.layer_bytes, states)


def resident(job: Job, layers: Mapping[Held, int]) -> dict[Part, float]:
    """On a GPU that has so many of each layer, in bytes by part."""
    total, numerics, gradients = total_of(layers), job.numerics, job.gradients
    summed = total.trained
    if gradients.sums == "ready" and job.syncs_every_pass and gradients.zero_stage > 1:
        summed = 0.0 if job.offloads_gradients else total.updated
    buffers = summed * numerics.gradient_bytes * (gradients.sums == "ready" or gradients.has_bucket_copies)
    wide_copies = total.updated * numerics.update_bytes * job.update.keeps_wide_gradients
    is_elsewhere = gradients.servers or job.update.host_bytes_per_s
    return {
        "weights": 0.0 if job.offload.weights else total.stored_bytes,
        "gradients": buffers + gradients.standing_bytes,
        "optimizer": 0.0 if is_elsewhere else total.state_bytes + wide_copies,
        # Under a pipeline, sharded weights stay gathered for the whole step.
        "gathered": total.gathered_bytes * (gradients.shards_weights and not job.gathers_every_pass),
    }


def host_bytes(job: Job) -> float:
    """What the fullest node holds in host memory for its GPUs; 0 if nothing is offloaded."""
    if not (job.update.host_bytes_per_s or any(job.offload)):
        return 0.0
    layout, ranks = job.layout, np.arange(job.layout.gpus)
    by_stage = np.array([_offloaded_bytes(job, job.stage_layers(stage)) for stage in range(layout.pipeline)])
    return float(np.bincount(ranks // job.cluster.node.gpus, by_stage[ranks // layout.stage_gpus]).max())


def _offloaded_bytes(job: Job, layers: list[TimedLayer]) -> float:
    total, numerics = total_of(Counter(map(cache(partial(held_by, job)), layers))), job.numerics
    size_bytes = total.stored_bytes * job.offload.weights
    if job.offload.activations:
        size_bytes += sum(layer.offloaded_bytes for layer in layers[:-1])
    if job.update.host_bytes_per_s:  # narrower gradients land in a buffer of their own
        gradient_bytes = sum({numerics.gradient_bytes, numerics.update_bytes})
        size_bytes += total.state_bytes + total.updated * gradient_bytes
    return size_bytes


def total_of(layers: Mapping[Held, int]) -> Held:
    """The sums over so many of each layer."""
    return Held(*(sum(held[at] * count for held, count in layers.items()) for at in range(len(Held._fields))))
