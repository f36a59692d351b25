"""The few things about a machine that its owner's timed runs may correct."""

from dataclasses import dataclass, replace
from functools import cache

from simdist.cost.transports import Transport
from simdist.hardware.node import NodeSpec
from simdist.job.job import Feed, Job, TimedLayer, Unevenness


@dataclass(frozen=True)
class Factors:
    """Speeds, so that less is always slower. All but the loaders' are relative to what simdist assumes."""

    compute: float = 1.0
    model: float = 1.0  # of a model known only by its parameter count, whose layers' times are placeholders
    launch: float = 1.0
    overhead: float = 1.0
    evenness: float = 1.0
    interconnect: float = 1.0
    network: float = 1.0
    transport: float = 1.0  # of the outermost links, under one transport alone
    staged_copies: float = 1.0
    other_job: float = 1.0  # of the GPUs that are slow already
    one_gpu: float = 1.0
    loader: float | None = None  # in samples a second, in place of the scenario's rate
    shared_loader: float | None = None  # likewise, of one loader for all nodes


def adjusted(job: Job, factors: Factors) -> Job:
    """`job` as it runs on a machine with these factors."""
    if factors == Factors():
        return job
    network = factors.network * (factors.transport if job.cluster.has_network else 1)
    inside = factors.interconnect * (1 if job.cluster.has_network else factors.transport)
    node = _node(job, inside, network, factors.staged_copies)
    return replace(
        job,
        chunks=_chunks(job, factors),
        stream_bytes_per_s=job.stream_bytes_per_s * factors.compute,
        update=replace(job.update, launch_s=job.update.launch_s / factors.launch),
        step_overhead_s=job.step_overhead_s / factors.overhead,
        unevenness=_unevenness(job, factors),
        cluster=replace(job.cluster, node=node),
        model_transport=_over_network(job.model_transport, network),
        gradients=replace(job.gradients, transport=_over_network(job.gradients.transport, network)),
        feed=_feed(job.feed, factors),
    )


def _unevenness(job: Job, factors: Factors) -> Unevenness:
    uneven, last = job.unevenness, job.layout.gpus - 1
    speeds = {rank: speed * factors.other_job for rank, speed in uneven.speeds.items()}
    if factors.one_gpu != 1:
        speeds[last] = speeds.get(last, 1.0) * factors.one_gpu
    return replace(
        uneven,
        speeds=speeds,
        usual_spread=uneven.usual_spread / factors.evenness,
        usual_delay_s=uneven.usual_delay_s / factors.evenness,
    )


def _feed(feed: Feed | None, factors: Factors) -> Feed | None:
    if rate := factors.shared_loader or factors.loader:
        feed = feed or Feed(None, 0.0, prefetch=True, shared=False, rpc=None)
        feed = replace(feed, samples_per_s=rate, shared=feed.shared or bool(factors.shared_loader))
    return feed and replace(feed, rpc=feed.rpc and _over_network(feed.rpc, factors.network))


def _chunks(job: Job, factors: Factors) -> tuple[tuple[TimedLayer, ...], ...]:
    layer = cache(lambda one: one.scaled(1 / (factors.compute * factors.model), 1 / factors.launch))
    return tuple(tuple(map(layer, chunk)) for chunk in job.chunks)


def _node(job: Job, inside: float, network: float, staged: float) -> NodeSpec:
    """Only the link that carries traffic between GPUs is corrected; no NIC is taken past its rating."""
    node = job.cluster.node
    names = ["nvlink"]
    if node.wiring not in ("mesh", "switch"):
        names += ["pcie", "uplink", "socket", "memory"]
    rates = {f"{name}_bytes_per_s": getattr(node, f"{name}_bytes_per_s") * inside for name in names}
    return replace(
        node,
        nic_bytes_per_s=min(node.nic_bytes_per_s * network, job.rated_nic_bytes_per_s),
        staged_efficiency=node.staged_efficiency * staged,
        **rates,
    )


def _over_network(transport: Transport, factor: float) -> Transport:
    """A timed run cannot tell a slow wire from slow software on it, so both are corrected."""
    access = transport.access
    rates = {name: getattr(access, name) * factor for name in ("node_bytes_per_s", "connection_bytes_per_s")}
    return replace(transport, access=replace(access, **rates))
