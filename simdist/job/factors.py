"""The few things about a machine that its owner's timed runs may correct."""

from dataclasses import dataclass, replace
from functools import cache

from simdist.cost.transports import Transport
from simdist.hardware.node import NodeSpec
from simdist.job.job import Job, Timed, TimedLayer, Work


@dataclass(frozen=True)
class Factors:
    """Each is a speed relative to simdist's own assumption, so that below 1 is always slower."""

    compute: float = 1.0
    model: float = 1.0  # of a model known only by its parameter count, whose layers' times are placeholders
    launch: float = 1.0
    overhead: float = 1.0
    evenness: float = 1.0
    interconnect: float = 1.0
    network: float = 1.0


def adjusted(job: Job, factors: Factors) -> Job:
    if factors == Factors():
        return job
    uneven = job.unevenness
    feed = job.feed and replace(job.feed, rpc=job.feed.rpc and _over_network(job.feed.rpc, factors.network))
    return replace(
        job,
        chunks=_chunks(job, factors),
        stream_bytes_per_s=job.stream_bytes_per_s * factors.compute,
        update=replace(job.update, launch_s=job.update.launch_s / factors.launch),
        step_overhead_s=job.step_overhead_s / factors.overhead,
        unevenness=replace(
            uneven,
            usual_spread=uneven.usual_spread / factors.evenness,
            usual_delay_s=uneven.usual_delay_s / factors.evenness,
        ),
        cluster=replace(job.cluster, node=_node(job.cluster.node, factors, job.rated_nic_bytes_per_s)),
        model_transport=_over_network(job.model_transport, factors.network),
        gradients=replace(job.gradients, transport=_over_network(job.gradients.transport, factors.network)),
        feed=feed,
    )


def _chunks(job: Job, factors: Factors) -> tuple[tuple[TimedLayer, ...], ...]:
    def faster(timed: Timed) -> Timed:
        speed = factors.compute * factors.model
        work = tuple(
            Work(seconds / speed, exchange, beside_s / speed) for seconds, exchange, beside_s in timed.work
        )
        return Timed(work, timed.launch_s / factors.launch)

    @cache
    def layer(one: TimedLayer) -> TimedLayer:
        return TimedLayer(
            one.layer, one.tensors, faster(one.forward), faster(one.backward), faster(one.weights)
        )

    return tuple(tuple(map(layer, chunk)) for chunk in job.chunks)


def _node(node: NodeSpec, factors: Factors, rated_nic_bytes_per_s: float) -> NodeSpec:
    """Only the link that carries traffic between GPUs is corrected; no NIC is taken past its rating."""
    names = (
        ["nvlink"] if node.wiring in ("mesh", "switch") else ["nvlink", "pcie", "uplink", "socket", "memory"]
    )
    rates = {
        f"{name}_bytes_per_s": getattr(node, f"{name}_bytes_per_s") * factors.interconnect for name in names
    }
    nic_bytes_per_s = min(node.nic_bytes_per_s * factors.network, rated_nic_bytes_per_s)
    return replace(node, nic_bytes_per_s=nic_bytes_per_s, **rates)


def _over_network(transport: Transport, factor: float) -> Transport:
    """A timed run cannot tell a slow wire from slow software on it, so both are corrected."""
    access = transport.access
    rates = {name: getattr(access, name) * factor for name in ("node_bytes_per_s", "connection_bytes_per_s")}
    return replace(transport, access=replace(access, **rates))
