"""What should nccl-tests show on this cluster?"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast, get_args

import numpy as np

from simdist.cost.collectives import Collective, Collectives, bus_factor
from simdist.cost.transports import make_transport
from simdist.engine.ops import MAIN, Transfer, Workload
from simdist.engine.simulation import simulate
from simdist.hardware.fabric import Fabric
from simdist.hardware.groups import Groups
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.rates import cluster_spec, medium_of
from simdist.scenario.errors import suggest
from simdist.scenario.loading import load_cluster
from simdist.scenario.schema import Cluster, TransportName

ClusterSource = Mapping[str, Any] | str | Cluster


@dataclass(frozen=True)
class CollectiveTiming:
    size_bytes: float
    seconds: float
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float
    algorithm: str


def collective_time(cluster: ClusterSource, op: str, size_bytes: float, transport: str = "nccl") -> float:
    """Seconds for one collective over all the GPUs of `cluster`, sized as nccl-tests sizes it.

    The GPUs start together and the network is quiet: jitter, slow GPUs and variation play no part.
    """
    return collective_table(cluster, op, [size_bytes], transport)[0].seconds


def collective_table(
    cluster: ClusterSource, op: str, sizes: Iterable[float], transport: str = "nccl"
) -> list[CollectiveTiming]:
    notes, sizes = Notes(), list(sizes)
    filled, gpu = fill_cluster(load_cluster(cluster), notes)
    _check(op, sizes, transport, filled, notes)
    fabric = Fabric(cluster_spec(filled, gpu))
    collectives = Collectives(fabric, make_transport(cast(TransportName, transport), medium_of(filled, gpu)))
    return [_time(collectives, cast(Collective, op), float(size_bytes)) for size_bytes in sizes]


def _time(collectives: Collectives, op: Collective, size_bytes: float) -> CollectiveTiming:
    fabric, gpus = collectives.fabric, collectives.fabric.spec.gpus
    lowered = collectives.lower(op, Groups(gpus), size_bytes)
    program = {MAIN: [Transfer(op, op, message) for message in lowered.messages]}
    channels = list(dict.fromkeys(message.channel for message in lowered.messages))
    zeros = np.zeros(gpus)
    seconds = simulate(
        Workload([program], zeros.astype(int), np.ones((gpus, 1)), channels, fabric.capacities(), zeros)
    ).end
    rate = size_bytes / seconds if seconds else 0.0
    return CollectiveTiming(size_bytes, seconds, rate, rate * bus_factor(op, gpus), lowered.algorithm)


def _check(op: str, sizes: list[float], transport: str, cluster: Cluster, notes: Notes) -> None:
    for key, value, choices in (
        ("op", op, get_args(Collective)),
        ("transport", transport, get_args(TransportName)),
    ):
        if value not in choices:
            notes.refuse(key, f"unknown {key} {value!r}; {suggest(str(value), choices)}")
    for size in sizes:
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 <= size < math.inf:
            notes.refuse("size_bytes", f"{size!r} is not a number of bytes")
    if transport == "copy" and cluster.nodes > 1:
        notes.refuse("transport", "plain copies cannot leave a node")
    notes.stop_if_refused()
