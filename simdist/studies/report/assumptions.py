"""Every setting and speed behind a prediction, and where its value came from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from simdist.formatting import format_count, format_number, format_rate
from simdist.hardware.presets import find_preset
from simdist.job.calibration import measurements_of
from simdist.job.defaults import fill
from simdist.job.measured_links import curves_in_force
from simdist.job.notes import Notes
from simdist.models.profile import Profile
from simdist.scenario.keys import VALUE_TYPES, is_within
from simdist.scenario.loading import to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import PATH_KEYS, Settings
from simdist.studies.explain.case import Case
from simdist.studies.plan.options import Option

Origin = Literal["measured", "given", "preset", "chosen", "derived", "default"]

ACHIEVED, PEER_RATE = "cluster.network.achieved", "cluster.interconnect.bandwidth"
_MEASUREMENTS = (ACHIEVED, PEER_RATE, "cluster.calibration", "cluster.interconnect.topology")
_OF_SERVERS = ("sync.colocated", "sync.server_replicas", "sync.mode", "sync.backup_workers")
_NOT_SETTINGS = ("name", "baselines", "compare", "plan")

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


class Authorship(NamedTuple):
    given: frozenset[str]
    chosen: frozenset[str] = frozenset()  # by a plan


def of_job(written: Scenario, resized: Scenario) -> Authorship:
    """A size that was asked for is as good as written."""
    own, now = set_keys(written), set_keys(resized)
    size = {key for key in ("cluster.nodes", "cluster.gpus_per_node") if key in now}
    return Authorship(frozenset(own.keys() & now.keys() | size))


def of_option(written: Scenario, option: Option) -> Authorship:
    plan, now = written.plan, set_keys(option.scenario)
    own = (
        set_keys(written)
        | plan.machines.get(option.machine, {})
        | plan.networks.get(option.network or "", {})
    )
    reset = ("cluster.gpus_per_node", "training.global_batch", "training.accumulation")
    chosen = {
        "cluster.nodes",
        *option.searched,
        *(key for key in reset if now.get(key) not in (None, own.get(key))),
    }
    return Authorship(frozenset((own.keys() & now.keys()) - chosen), frozenset(chosen))


def set_keys(scenario: Scenario) -> dict[str, Any]:
    values = Settings(scenario.model_dump(mode="json", exclude_unset=True)).values
    return {key: value for key, value in values.items() if value is not None and not scenario.has_kept(key)}


@dataclass(frozen=True)
class Assumption:
    subject: str  # a dotted key, or for a speed, words
    value: str
    origin: Origin


def settings_of(case: Case, authorship: Authorship) -> list[Assumption]:
    """Each key that has a value, but for those of links and blocks that this job does not use."""
    values, idle = dict(_flat(to_mapping(case.filled))), _idle_sections(case)
    # Each source in turn overrules those before it, as it does when the scenario is resolved.
    origins: dict[str, Origin] = {_derived_batch(authorship): "derived"}
    origins |= dict.fromkeys([*_from_files(case), *_MEASUREMENTS], "measured")
    origins |= dict.fromkeys(_from_preset(case, values), "preset")
    origins |= dict.fromkeys(_from_topology(case), "measured")
    origins |= {key: "measured" if key in _MEASUREMENTS else "given" for key in authorship.given}
    origins |= dict.fromkeys(authorship.chosen, "chosen")
    if case.filled.cluster.gpu is None:  # a calibration names it
        values["cluster.gpu"], origins["cluster.gpu"] = case.job.gpu.name, "measured"
    if achieved := case.filled.cluster.network.achieved:  # from a curve, it has all a float's digits
        values[ACHIEVED] = format_rate(achieved, bits=True)
    if timed_profile(case):
        origins["model.profile"] = "measured"
    values |= {
        key: words for key, words in case.prediction.assumed.items() if key.startswith(("run.", "price."))
    }
    return [
        Assumption(key, spelled(key, value), origins.get(key, "default"))
        for key, value in values.items()
        if value not in (None, [], {}) and not any(is_within(key, section) for section in idle)
    ]


def timed_profile(case: Case) -> Profile | None:
    """A profile that was captured without running holds no times."""
    model = fill(case.scenario, Notes()).architecture
    return model if isinstance(model, Profile) and not model.captured else None


def uses_network(case: Case) -> bool:
    return case.job.cluster.has_network


def _flat(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in block.items():
        key = prefix + name
        if isinstance(value, dict) and (key not in VALUE_TYPES or key == "cluster.gpu"):
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


def _idle_sections(case: Case) -> list[str]:
    job = case.job
    is_alone = job.layout.gpus == 1 and not job.gradients.servers
    idle = {
        "cluster.network": not uses_network(case),
        "cluster.interconnect": is_alone and not (job.feed or case.filled.training.offload),
        "sync": is_alone,
        **dict.fromkeys(_OF_SERVERS, case.filled.sync.kind != "ps"),
        "sync.block_momentum": case.filled.sync.kind != "local-sgd",
        "input": job.feed is None,
        "price": case.prediction.run is None,
    }
    return [*_NOT_SETTINGS, *(section for section, is_idle in idle.items() if is_idle)]


def _derived_batch(authorship: Authorship) -> str:
    """The global batch is the product of the others."""
    is_held = "training.global_batch" in authorship.given | authorship.chosen
    return "training.accumulation" if is_held else "training.global_batch"


def _from_files(case: Case) -> list[str]:
    """What a calibration or a profile fills in, where nothing else gives it."""
    cluster, profile = case.filled.cluster, timed_profile(case)
    measured = measurements_of(cluster)
    peers = measured.best_peers
    found = {
        "cluster.gpus_per_node": measured.curves,
        "cluster.interconnect.p2p": peers and peers.p2p is not None,
        "cluster.network.bandwidth": cluster.network.achieved and not case.scenario.cluster.network.achieved,
        "training.precision": profile and profile.precision,
        "training.micro_batch": profile and case.job.layout.micro_batch in profile.batches,
    }
    return [key for key, is_measured in found.items() if is_measured]


def _from_preset(case: Case, values: Mapping[str, Any]) -> list[str]:
    """Another kind of link does not inherit the preset's rate, even if its usual one is the same."""
    if not (name := case.filled.cluster.preset):
        return []
    preset = Settings({"cluster": find_preset(name).cluster}).values

    def is_inherited(key: str) -> bool:
        link, _, last = key.rpartition(".")
        kind = f"{link}.kind"
        return last not in ("bandwidth", "nics") or preset.get(kind) == values[kind]

    return list(filter(is_inherited, preset))


def _from_topology(case: Case) -> list[str]:
    if not case.filled.cluster.interconnect.topology:
        return []
    shows_nics = "cluster.network.nics" in case.prediction.assumed
    return ["cluster.gpus_per_node", "cluster.interconnect.kind", *["cluster.network.nics"] * shows_nics]


def spelled(key: str, value: Any) -> str:
    """A report is sent on, so it names files without the folders that they are in."""
    if isinstance(value, list):
        return ", ".join(spelled(key, one) for one in value)
    if isinstance(value, dict):
        return ", ".join(f"{name}: {one}" for name, one in value.items())
    if key in PATH_KEYS or key == "cluster.calibration":
        return Path(value).name
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str) or key.endswith((".year", "seed")):
        return str(value)
    if value >= 1e6 and float(f"{value:.3g}") == value:
        return format_count(value)
    return f"{value:,.12g}"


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
