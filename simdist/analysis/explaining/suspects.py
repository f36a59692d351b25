"""The faults that can make a real run slower than its hardware should be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from simdist.analysis.baselines import is_measured
from simdist.analysis.explaining.case import Case, Changes
from simdist.analysis.explaining.parts import ranks_in_words
from simdist.analysis.steady_state import steady_state
from simdist.cost.constants import constants
from simdist.hardware.node import PEER_ISLAND
from simdist.job.factors import Factors, adjusted
from simdist.job.job import Feed, Job
from simdist.scenario.words import format_duration, format_number, format_rate

# Spreads of the logarithm of a slowness, where none was fitted. They are judgements.
_ONE_GPU_SPREAD, _WIDE_SPREAD = 0.3, 1.0
_SHARED_LOADER_SPREADS = 1.5  # most jobs have nothing of the kind


@dataclass(frozen=True)
class Suspect:
    name: str
    spread: float  # of the logarithm of its slowness, among real machines
    check: str  # how to look at it directly
    afflict: Callable[[Job, float], Job]  # makes it this many times slower
    claim: Callable[[float], str]  # what that slowness means
    passes: bool = True  # it may strike one run and spare another
    factor: str | None = None  # the baselines' factor that says the same
    cure: tuple[str, Changes] | None = None  # a run that would be rid of it
    as_keys: Callable[[float], Changes] | None = None  # that slowness, as a scenario would say it
    rarity: float = 0.0  # in spreads: how surprising it is however mild


class Fault(NamedTuple):
    """A suspect that is this many times as slow as it should be."""

    suspect: Suspect
    slowness: float

    @property
    def changes(self) -> dict[str, Any]:
        return dict(self.suspect.as_keys(self.slowness)) if self.suspect.as_keys else {}

    def afflict(self, job: Job) -> Job:
        return self.suspect.afflict(job, self.slowness)

    def step_s(self, case: Case) -> float:
        return steady_state(self.afflict(case.job)).step_s


def suspects_in(case: Case) -> Iterator[Suspect]:
    """`case` is the run as it should have been."""
    job, cluster = case.job, case.job.cluster
    fitted = constants("uncertainty", "default")
    # Published networks fall short by more than the fit's prior allows, so their own spread is taken.
    priors = fitted | {"network_prior": max(fitted["network_prior"], fitted["network_spread"])}

    def factor(name: str, title: str, check: str, claim: Callable[[float], str]) -> Suspect:
        def afflict(sound: Job, slowness: float) -> Job:
            return adjusted(sound, Factors(**{name: 1 / slowness}))

        return Suspect(
            title,
            priors[f"{name}_prior"],
            check,
            afflict,
            claim,
            passes=name in ("launch", "overhead"),
            factor=name,
        )

    if cluster.has_network:
        yield factor(
            "network",
            "the network",
            "the NICs' counters during the run, since it was faster when measured"
            if is_measured("network", case.resolved)
            else "iperf3 or nccl-tests between two nodes",
            lambda slowness: f"delivers {format_rate(job.node_bytes_per_s / slowness, bits=True)} a node",
        )
    if cluster.node.gpus > 1:
        check = "p2pBandwidthLatencyTest and nvidia-smi topo -m"
        yield factor("interconnect", "the links between GPUs", check, _at_share("run", "their usual rate"))
    if job.gradients.transport.access.all_peers and cluster.node.gpus > PEER_ISLAND:
        yield _staged_copies()
    check = "nvidia-smi -q -d CLOCK,PERFORMANCE during the run"
    yield factor("compute", "all GPUs", check, _at_share("compute", "the expected speed"))
    check = "top, for a training process that fills one core"
    yield factor("launch", "the host", check, _at_share("launches kernels", "the usual rate"))
    if job.step_overhead_s:
        yield factor(
            "overhead",
            "a pause between steps",
            "a profiler trace, for logging or copies to the host in each step",
            lambda slowness: f"lasts {format_duration(job.step_overhead_s * slowness)}",
        )
    yield _loader(case.prediction.samples_per_s / cluster.nodes, shared=False)
    if cluster.nodes > 1:
        yield _loader(case.prediction.samples_per_s, shared=True)
    if job.layout.gpus > 1:
        yield _slow_gpus(case.shared_ranks, job)


def _at_share(verb: str, whole: str) -> Callable[[float], str]:
    return lambda slowness: f"{verb} at {_share(slowness)} of {whole}"


def _share(slowness: float) -> str:
    return f"{100 / slowness:.2g}%" if slowness > 10 else f"{1 / slowness:.0%}"


def _rounded(figure: float) -> float:
    return round(figure) if figure >= 100 else float(f"{figure:.3g}")


def _staged_copies() -> Suspect:
    def afflict(job: Job, slowness: float) -> Job:
        node = replace(job.cluster.node, staged_efficiency=job.cluster.node.staged_efficiency / slowness)
        return replace(job, cluster=replace(job.cluster, node=node))

    return Suspect(
        "copies past CUDA's limit of eight peers",
        _WIDE_SPREAD,
        "p2pBandwidthLatencyTest, with P2P disabled",
        afflict,
        _at_share("go through the host", "the usual rate"),
        passes=False,
        cure=("Reduce with NCCL", {"sync.transport": "nccl"}),
    )


def _loader(enough_per_s: float, shared: bool) -> Suspect:
    def afflict(job: Job, slowness: float) -> Job:
        feed = job.feed or Feed(None, 0.0, prefetch=True, shared=False, rpc=None)
        return replace(job, feed=replace(feed, samples_per_s=enough_per_s / slowness, shared=shared))

    whose = "in all" if shared else "a node"
    return Suspect(
        "a shared loader" if shared else "the loader",
        _WIDE_SPREAD,
        "all nodes' loaders at once, for shared storage"
        if shared
        else "the loader on its own, with no model",
        afflict,
        lambda slowness: f"supplies {format_number(enough_per_s / slowness)} samples/s {whose}",
        cure=("Run on synthetic data", {"input": None}),
        as_keys=lambda slowness: {
            "input.samples_per_s": _rounded(enough_per_s / slowness),
            "input.shared": shared,
        },
        rarity=_SHARED_LOADER_SPREADS * shared,
    )


def _slow_gpus(shared: set[int], job: Job) -> Suspect:
    """Those that another job is known to share, or else any one."""
    ranks = shared or {job.layout.gpus - 1}

    def afflict(sound: Job, slowness: float) -> Job:
        speeds = sound.unevenness.speeds
        present = speeds if shared else range(sound.layout.gpus)
        slower = {rank: speeds.get(rank, 1.0) / slowness for rank in ranks if rank in present}
        return replace(sound, unevenness=replace(sound.unevenness, speeds=speeds | slower))

    if not shared:
        check = "nvidia-smi on every node, for a low clock or another process"
        return Suspect(
            "one GPU",
            _ONE_GPU_SPREAD,
            check,
            afflict,
            _at_share("computes", "the others' speed"),
            as_keys=lambda slowness: {"cluster.slow_gpus": dict.fromkeys(ranks, _rounded(1 / slowness))},
        )
    return Suspect(
        f"the other job on {ranks_in_words(ranks)}",
        _WIDE_SPREAD,
        "nvidia-smi pmon, for each process's share",
        afflict,
        lambda slowness: f"leaves them {_share(2 * slowness)} of the time, not half",
        cure=("Stop the other job", {"cluster.shared_gpus": None}),
    )
