"""How fast each part of the hardware is taken to be, and whether anyone measured that."""

from collections.abc import Iterable, Iterator, Mapping

from simdist.analysis.explaining.case import Case
from simdist.analysis.reporting.assumptions import (
    ACHIEVED,
    PEER_RATE,
    Assumption,
    Origin,
    timed_profile,
    uses_network,
)
from simdist.job.calibration import measurements_of
from simdist.job.measured_links import curves_in_force
from simdist.scenario.words import format_number, format_rate

GPU, INSIDE, NETWORK = "Speed of a GPU", "Speed between a machine's GPUs", "Speed between machines"
DATA = "Supply of data"
_SUBJECTS = {
    "compute": GPU,
    "model": GPU,
    "interconnect": INSIDE,
    "network": NETWORK,
    "launch": "Speed of the CPU",
    "overhead": "Pause between steps",
    "evenness": "Evenness of the GPUs",
    "transport": "Speed of the transport",
    "loader": DATA,
    "shared_loader": DATA,
}


def speeds_of(case: Case, settings: Iterable[Assumption]) -> list[Assumption]:
    """What timed runs showed is laid over everything else, so it has the last word here too."""
    origins = {one.subject: one.origin for one in settings}
    speeds = {one.subject: one for one in (_gpu(case), *_links(case, origins), _data(case))}
    estimates = case.fit.estimates_for(case.resolved)
    for name, finding in case.prediction.factors.items():
        # One timing cannot measure three things: the fit only shares it out among them.
        is_measured = estimates[name].is_shown or len(case.prediction.factors) <= len(case.fit.runs)
        words = f"fitted to timed runs: {finding.meaning}"
        speeds[_SUBJECTS[name]] = Assumption(_SUBJECTS[name], words, "measured" if is_measured else "derived")
    return list(speeds.values())


def _gpu(case: Case) -> Assumption:
    if case.resolved.measured_here:
        return Assumption(GPU, "the model's layers, as they were timed", "measured")
    if timed_profile(case):
        return Assumption(
            GPU, "scaled from layers that were timed on another GPU, precision or batch", "derived"
        )
    if case.job.gpu.tuning(case.filled.training.precision or "fp32"):
        return Assumption(GPU, "fitted to a calibration of this GPU", "measured")
    return Assumption(GPU, "what GPUs of its kind usually reach of their rated speed", "default")


def _links(case: Case, origins: Mapping[str, Origin]) -> Iterator[Assumption]:
    cluster = case.filled.cluster
    curves = curves_in_force(cluster, measurements_of(cluster), case.job.gpu)

    def link(subject: str, key: str, rate: float | None) -> Assumption:
        if any((curve.nodes > 1) == (subject == NETWORK) for curve in curves):
            return Assumption(subject, "fitted to a test of these links", "measured")
        if rate:
            return Assumption(subject, format_rate(rate, bits=subject == NETWORK), origins[key])
        return Assumption(subject, "what links of their kind usually reach of their rated speed", "default")

    if case.job.cluster.node.gpus > 1:
        yield link(INSIDE, PEER_RATE, cluster.interconnect.bandwidth)
    if uses_network(case):
        yield link(NETWORK, ACHIEVED, cluster.network.achieved)


def _data(case: Case) -> Assumption:
    loader = case.filled.input
    if loader.samples_per_s is None:
        return Assumption(DATA, "storage and loading always keep up", "default")
    whose = "the whole job" if loader.shared else "each machine"
    return Assumption(DATA, f"{format_number(loader.samples_per_s)} samples a second for {whose}", "given")
