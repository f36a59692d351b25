"""Each thing that timed runs can show to be slower, or faster, than simdist assumes."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simdist.cost.constants import constants
from simdist.formatting import format_duration, format_number, format_rate, ranks_in_words
from simdist.hardware.node import PEER_ISLAND
from simdist.job.calibration import measurements_of
from simdist.job.factors import Factors
from simdist.job.job import Job
from simdist.job.measured_links import scaled_up_curve
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Datasheet

MEASURED_LINK_SPREAD_SHARE = 0.5
ENDLESS_SAMPLES_PER_S = 1e12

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
    rating: Callable[[Resolved], float | None] = lambda own: None  # a figure of what it describes
    # Its speed at a new rating, from that at an old one: (speed, old, new). None if it lapses.
    rerated: Callable[[float, float, float], float | None] = lambda speed, old, new: None
    repair: str = ""
    cure: tuple[str, Mapping[str, Any]] | None = None  # a run that would be rid of it
    as_keys: Callable[[float, Job], dict[str, Any]] = field(default=lambda speed, job: {})


class Slot(NamedTuple):
    """A factor, and the hardware or the model that it was measured on."""

    name: str
    of: Hashable
    rating: float | None

    @property
    def factor(self) -> Factor:
        return FACTORS[self.name]

    def nearest_among(self, slots: Iterable["Slot"]) -> "Slot | None":
        """Itself, or else the one that differs from it least, and only in its rating."""
        rating = self.rating
        alike = [slot for slot in slots if slot == self or (slot[:2] == self[:2] and slot.rating and rating)]
        return min(alike, key=lambda slot: abs(math.log((slot.rating or 1) / (rating or 1))), default=None)

    def speed_in(self, speeds: "Speeds") -> float | None:
        """What was found of it, even at another rating. None if it is usual."""
        if self in speeds:
            return speeds[self]
        near = self.nearest_among(speeds)
        return self.factor.rerated(speeds[near], near.rating or 1, self.rating or 1) if near else None


Speeds = Mapping[Slot, float]


def slots_of(resolved: Resolved) -> list[Slot]:
    """The factors that can matter to a job, in the order of `FACTORS`."""
    described = ((name, factor.describes(resolved), factor.rating) for name, factor in FACTORS.items())
    return [Slot(name, of, rating(resolved)) for name, of, rating in described if of]


def factors_among(speeds: Speeds, slots: list[Slot]) -> Factors:
    """Those of `speeds` that describe a job with these slots. The rest are usual."""
    return Factors(**{slot.name: speed for slot in slots if (speed := slot.speed_in(speeds))})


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
    has_curve = any(one.nodes == 1 for one in resolved.job.gradients.transport.corrections)
    return name == "interconnect" and (has_curve or bool(cluster.interconnect.bandwidth))


def shared_ranks(resolved: Resolved) -> frozenset[int]:
    """The job's GPUs that another job uses too."""
    return frozenset(
        rank for rank in resolved.scenario.cluster.shared_gpus if rank < resolved.job.layout.gpus
    )


def chip_of(resolved: Resolved) -> Hashable:
    """What decides how well a GPU's kernels run. A what-if on a datasheet's figure leaves it as it is."""
    gpu = resolved.job.gpu
    figures = gpu.fp32_flops, gpu.fp16_flops, gpu.memory_bytes_per_s
    return gpu.generation, gpu.tunings, not isinstance(resolved.scenario.cluster.gpu, Datasheet) and figures


def family_of(resolved: Resolved) -> Hashable:
    """What names a job's model, whatever its shape keys then change."""
    model = resolved.scenario.model
    return model.name, model.hf_config, model.profile, model.capture, bool(model.mlp), bool(model.parameters)


def _network(resolved: Resolved) -> Hashable:
    network = resolved.scenario.cluster.network
    return resolved.job.cluster.has_network and (network.kind, bool(network.achieved))


def _network_rate(resolved: Resolved) -> float | None:
    """Where a rate was measured, another rating alone changes nothing."""
    network = resolved.scenario.cluster.network
    return network.achieved or network.bandwidth


def _interconnect(resolved: Resolved) -> Hashable:
    inside = resolved.scenario.cluster.interconnect
    links = inside.kind, inside.topology, inside.p2p, inside.lanes
    return resolved.job.cluster.node.gpus > 1 and (chip_of(resolved), *links)


def _rate_that_stays(rate: float, old: float, new: float) -> float | None:
    """A lower rating never beats what was measured, and a higher one never falls short of it."""
    return rate if (rate < new) == (new < old) else None


def _rerated_link(speed: float, old: float, new: float) -> float | None:
    if speed > 1:  # no link beats its rating, so it is the software that does better than assumed
        return speed
    rate = _rate_that_stays(speed * old, old, new)
    return rate and rate / new


def _transport(resolved: Resolved) -> Hashable:
    links = _network(resolved) or _interconnect(resolved)
    return links and (resolved.scenario.sync.transport, links)


def _staged_copies(resolved: Resolved) -> Hashable:
    job = resolved.job
    is_staged = job.gradients.transport.access.all_peers and job.cluster.node.gpus > PEER_ISLAND
    return is_staged and _interconnect(resolved)


def _loader(resolved: Resolved) -> Hashable:
    return family_of(resolved), resolved.scenario.input.sample_size


def _loader_rate(resolved: Resolved) -> float | None:
    return resolved.scenario.input.samples_per_s


def _shared_loader(resolved: Resolved) -> Hashable:
    return not resolved.scenario.input.shared and _loader(resolved)


def _share(speed: float) -> str:
    return f"{100 * speed:.2g}%" if speed < 0.1 else f"{speed:.0%}"


def _at_share(verb: str, whole: str) -> Callable[[float, Job], str]:
    return lambda speed, job: f"{verb} at {_share(speed)} of {whole}"


def _delivery(speed: float, job: Job) -> str:
    rated = job.cluster.node.nics * job.rated_nic_bytes_per_s
    connection = job.gradients.transport.access.connection_bytes_per_s
    rate, where = min((job.node_bytes_per_s, ""), (connection, " to one connection"))
    return f"delivers {format_rate(rate, bits=True)} of its {format_rate(rated, bits=True)}{where}"


def _supply(rate: float, job: Job) -> str:
    if rate == ENDLESS_SAMPLES_PER_S:
        return "is faster than input.samples_per_s says, and is taken to keep up"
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
        rating=_network_rate,
        rerated=_rerated_link,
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
        rating=lambda own: own.scenario.cluster.interconnect.bandwidth,
        rerated=_rerated_link,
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
        rating=_network_rate,
        rerated=lambda speed, old, new: min(speed * old / new, max(speed, 1.0)),  # no card mends software
        repair="Bring this transport up to its usual rate",
    ),
    "compute": Factor(
        "all GPUs",
        lambda own: not own.scenario.model.parameters and (chip_of(own), family_of(own)),
        _at_share("compute", "the expected speed"),
        "a profiler trace, for the kernels that run; nvidia-smi -q -d CLOCK,PERFORMANCE",
        can_break=True,
    ),
    "model": Factor(
        "one micro-batch",
        lambda own: bool(own.scenario.model.parameters),
        lambda speed, job: f"computes for {format_duration(sum(layer.seconds for layer in job.layers))}",
        spread=4.0,  # a parameter count says next to nothing about compute time
        rating=lambda own: own.parameters * own.job.layout.micro_batch,
        rerated=lambda speed, old, new: speed,
    ),
    "launch": Factor(
        "the host",
        chip_of,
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
        rating=_loader_rate,
        rerated=_rate_that_stays,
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
        rating=_loader_rate,
        rerated=_rate_that_stays,
        cure=_SYNTHETIC_DATA,
        as_keys=_loader_keys,
    ),
}
LOADERS = ("loader", "shared_loader")
