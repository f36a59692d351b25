"""Each thing that timed runs can show to be slower, or faster, than simdist assumes."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from simdist.cost.constants import constants
from simdist.hardware.gpus import Gpu
from simdist.hardware.node import PEER_ISLAND
from simdist.job.calibration import measurements_of
from simdist.job.factors import Factors
from simdist.job.job import Job
from simdist.job.measured_links import scaled_up_curve
from simdist.job.resolve import Resolved
from simdist.scenario.words import format_duration, format_number, format_rate, ranks_in_words

MEASURED_LINK_SPREAD_SHARE = 0.5

SIZE_KEYS = ("cluster.nodes", "cluster.gpus_per_node")
# Settings that change how much a job sends for each sample, or how much of that it waits for.
_BATCH = ("training.micro_batch", "training.accumulation")
_TRAFFIC = (*_BATCH, "parallel", "sync")


@dataclass(frozen=True)
class Factor:
    """One field of `job.factors.Factors`: what it describes, which runs can show it, and how to say it."""

    subject: str
    describes: Callable[[Resolved], Hashable]  # it lapses when this changes; falsy if the job has none
    claim: Callable[[float, Job], str]  # what a speed means, given the job that runs at it
    check: str = ""  # how to look at it directly; without that, it is never a suspect
    shown_by: tuple[str, ...] = ()  # two runs that differ in one of these keys can measure it
    spread: float | None = None  # of its logarithm among real machines: a judgement, where none is fitted
    is_rare: bool = False  # most jobs have nothing of the kind, so the fit leaves it out until it must
    can_break: bool = False  # it is sometimes many times slower than its spread suggests
    is_link: bool = False
    repair: str = ""
    cure: tuple[str, Mapping[str, Any]] | None = None  # a run that would be rid of it
    as_keys: Callable[[float, Job], dict[str, Any]] = field(default=lambda speed, job: {})


class Slot(NamedTuple):
    """A factor, and the hardware or the model that it was measured on."""

    name: str
    of: Hashable

    @property
    def factor(self) -> Factor:
        return FACTORS[self.name]


Speeds = Mapping[Slot, float]


def slots_of(resolved: Resolved) -> list[Slot]:
    """The factors that can matter to a job, in the order of `FACTORS`."""
    return [Slot(name, of) for name, factor in FACTORS.items() if (of := factor.describes(resolved))]


def factors_among(speeds: Speeds, slots: list[Slot]) -> Factors:
    """Those of `speeds` that describe a job with these slots. The rest are usual."""
    return Factors(**{slot.name: speeds[slot] for slot in slots if slot in speeds})


def subject_of(name: str, resolved: Resolved) -> str:
    """What a factor is called in this job."""
    where = f" on {ranks_in_words(shared_ranks(resolved))}" if name == "other_job" else ""
    return FACTORS[name].subject + where


def spread_of(name: str, resolved: Resolved) -> float:
    """The standard deviation of a factor's logarithm, before any run is timed."""
    usual = FACTORS[name].spread or constants("uncertainty", "default")[f"{name}_prior"]
    return usual * (MEASURED_LINK_SPREAD_SHARE if is_measured(name, resolved) else 1)


def is_measured(name: str, resolved: Resolved) -> bool:
    """Whether the link that this factor describes has a measured rate. One that was scaled up is a guess."""
    cluster = resolved.scenario.cluster
    if name == "network" and cluster.network.achieved:
        return scaled_up_curve(cluster, measurements_of(cluster), resolved.job.gpu) is None
    return name == "interconnect" and bool(cluster.interconnect.bandwidth)


def shared_ranks(resolved: Resolved) -> frozenset[int]:
    """The job's GPUs that another job uses too."""
    return frozenset(
        rank for rank in resolved.scenario.cluster.shared_gpus if rank < resolved.job.layout.gpus
    )


def chip_of(resolved: Resolved) -> Gpu:
    """The job's GPU, less what has no bearing on its speed."""
    return replace(resolved.job.gpu, memory_bytes=0.0)


def _network(resolved: Resolved) -> Hashable:
    """Where a rate was measured, another rating alone changes nothing."""
    network = resolved.scenario.cluster.network
    rate = network.achieved or network.bandwidth
    return resolved.job.cluster.has_network and (network.kind, rate, bool(network.achieved))


def _interconnect(resolved: Resolved) -> Hashable:
    inside, job = resolved.scenario.cluster.interconnect, resolved.job
    links = inside.kind, inside.topology, inside.bandwidth, inside.p2p, inside.lanes
    return job.cluster.node.gpus > 1 and (chip_of(resolved), *links)


def _transport(resolved: Resolved) -> Hashable:
    links = _network(resolved) or _interconnect(resolved)
    return links and (resolved.scenario.sync.transport, links)


def _staged_copies(resolved: Resolved) -> Hashable:
    job = resolved.job
    is_staged = job.gradients.transport.access.all_peers and job.cluster.node.gpus > PEER_ISLAND
    return is_staged and _interconnect(resolved)


def _loader(resolved: Resolved) -> Hashable:
    given = resolved.scenario.input
    return resolved.scenario.model, given.samples_per_s, given.sample_size


def _shared_loader(resolved: Resolved) -> Hashable:
    return not resolved.scenario.input.shared and _loader(resolved)


def _share(speed: float) -> str:
    return f"{100 * speed:.2g}%" if speed < 0.1 else f"{speed:.0%}"


def _at_share(verb: str, whole: str) -> Callable[[float, Job], str]:
    return lambda speed, job: f"{verb} at {_share(speed)} of {whole}"


def _delivery(speed: float, job: Job) -> str:
    rated = job.cluster.node.nics * job.rated_nic_bytes_per_s
    return f"delivers {format_rate(job.node_bytes_per_s, bits=True)} of its {format_rate(rated, bits=True)}"


def _supply(rate: float, job: Job) -> str:
    return (
        f"supplies {format_number(rate)} samples/s {'in all' if job.feed and job.feed.shared else 'a node'}"
    )


def _loader_keys(rate: float, job: Job) -> dict[str, Any]:
    return {"input.samples_per_s": _rounded(rate), "input.shared": bool(job.feed and job.feed.shared)}


def _rounded(figure: float) -> float:
    return round(figure) if figure >= 100 else float(f"{figure:.3g}")


_SYNTHETIC_DATA = "Run on synthetic data", {"input": None}

# In the order in which suspects are listed: what the scenario points to, the links, and then the rest.
FACTORS = {
    "other_job": Factor(
        "the other job",
        shared_ranks,
        lambda speed, job: f"leaves them {_share(speed / 2)} of the time, not half",
        "nvidia-smi pmon, for each process's share",
        spread=1.0,
        is_rare=True,
        cure=("Stop the other job", {"cluster.shared_gpus": None}),
    ),
    "staged_copies": Factor(
        "copies past CUDA's limit of eight peers",
        _staged_copies,
        _at_share("go through the host", "the usual rate"),
        "p2pBandwidthLatencyTest, with P2P disabled",
        spread=1.0,
        is_rare=True,
        is_link=True,
        cure=("Reduce with NCCL", {"sync.transport": "nccl"}),
    ),
    "network": Factor(
        "the network",
        _network,
        _delivery,
        "nccl-tests between two nodes, started as the job is",
        shown_by=(*_TRAFFIC, *SIZE_KEYS, "cluster.network"),
        can_break=True,
        is_link=True,
        repair="Bring the network up to its usual rate",
    ),
    "interconnect": Factor(
        "the links between GPUs",
        _interconnect,
        _at_share("run", "their usual rate"),
        "p2pBandwidthLatencyTest and nvidia-smi topo -m",
        shown_by=(*_TRAFFIC, "cluster.gpus_per_node", "cluster.interconnect"),
        can_break=True,
        is_link=True,
        repair="Bring the links between a node's GPUs up to their usual rate",
    ),
    "transport": Factor(
        "this transport",
        _transport,
        _at_share("moves data", "the expected rate"),
        "the transport's log, for the interface and the protocol that it chose",
        shown_by=("sync.transport",),
        spread=1.0,
        can_break=True,
        is_rare=True,
        is_link=True,
        repair="Bring this transport up to its usual rate",
    ),
    "compute": Factor(
        "all GPUs",
        lambda own: not own.scenario.model.parameters and (chip_of(own), own.scenario.model),
        _at_share("compute", "the expected speed"),
        "a profiler trace, for the kernels that run; nvidia-smi -q -d CLOCK,PERFORMANCE",
        can_break=True,
    ),
    "model": Factor(
        "one micro-batch",
        lambda own: bool(own.scenario.model.parameters),
        lambda speed, job: f"computes for {format_duration(sum(layer.seconds for layer in job.layers))}",
        spread=4.0,  # a parameter count says next to nothing about compute time
    ),
    "launch": Factor(
        "the host",
        lambda own: chip_of(own),
        _at_share("launches kernels", "the usual rate"),
        "top, for a training process that fills one core",
        shown_by=("training.micro_batch", "software.launcher"),
    ),
    "overhead": Factor(
        "a pause between steps",
        lambda own: own.job.step_overhead_s and chip_of(own),
        lambda speed, job: f"lasts {format_duration(job.step_overhead_s)}",
        "a profiler trace, for logging or copies to the host in each step",
        shown_by=_BATCH,
        repair="Shorten the pause between steps to the usual",
    ),
    "evenness": Factor(
        "the wait for the slowest GPU",
        lambda own: own.job.layout.gpus > 1 and own.job.unevenness.usual_spread and chip_of(own),
        lambda speed, job: f"is {1 / speed:.0%} as long as usual",
    ),
    "one_gpu": Factor(
        "one GPU",
        lambda own: own.job.layout.gpus > 1 and not shared_ranks(own) and own.job.layout.gpus,
        _at_share("computes", "the others' speed"),
        "nvidia-smi on every node, for a low clock or another process",
        spread=0.3,
        is_rare=True,
        as_keys=lambda speed, job: {"cluster.slow_gpus": {job.layout.gpus - 1: _rounded(speed)}},
    ),
    "loader": Factor(
        "the loader",
        _loader,
        _supply,
        "the loader on its own, with no model",
        shown_by=("input",),
        spread=math.inf,
        is_rare=True,
        cure=_SYNTHETIC_DATA,
        as_keys=_loader_keys,
    ),
    "shared_loader": Factor(
        "a shared loader",
        _shared_loader,
        _supply,
        "all nodes' loaders at once, for shared storage",
        spread=math.inf,
        is_rare=True,
        repair="Give each node a loader, and storage, that keep up",
        cure=_SYNTHETIC_DATA,
        as_keys=_loader_keys,
    ),
}
LOADERS = ("loader", "shared_loader")
