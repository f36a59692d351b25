"""Every setting and speed behind a prediction, and where its value came from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from simdist.formatting import format_count, format_number, format_rate
from simdist.hardware.presets import find_preset
from simdist.job.calibration import measurements_of
from simdist.job.defaults import fill
from simdist.job.measured_links import crosses_network, curves_in_force
from simdist.job.notes import Notes
from simdist.models.profile import Profile
from simdist.scenario.keys import KEYS, VALUE_TYPES, is_named
from simdist.scenario.loading import to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import LENGTHS, PATH_KEYS, Settings
from simdist.studies.explain.case import Case
from simdist.studies.plan.options import Option

Origin = Literal["measured", "given", "example", "preset", "chosen", "derived", "default"]

_ACHIEVED, _PEER_RATE = "cluster.network.achieved", "cluster.interconnect.bandwidth"
_MEASUREMENTS = (_ACHIEVED, _PEER_RATE, "cluster.calibration", "cluster.interconnect.topology")
_OF_SERVERS = ("sync.colocated", "sync.server_replicas", "sync.mode", "sync.backup_workers")
_NOT_SETTINGS = ("name", "baselines", "compare", "plan")

_GPU, _INSIDE, _NETWORK = "Speed of a GPU", "Speed between a machine's GPUs", "Speed between machines"
_DATA = "Supply of data"
_SUBJECTS = {
    "compute": _GPU,
    "model": _GPU,
    "interconnect": _INSIDE,
    "network": _NETWORK,
    "launch": "Speed of the CPU",
    "overhead": "Pause between steps",
    "evenness": "Evenness of the GPUs",
    "transport": "Speed of the transport",
    "loader": _DATA,
    "shared_loader": _DATA,
}


@dataclass(frozen=True)
class Assumption:
    subject: str  # a dotted key, or for a speed, words
    value: str
    origin: Origin


class Authorship(NamedTuple):
    given: frozenset[str]
    chosen: frozenset[str] = frozenset()  # by a plan
    of_example: frozenset[str] = frozenset()  # prices that are still a shipped example's


def of_job(written: Scenario, resized: Scenario) -> Authorship:
    """Who set each key of a job. A size that was asked for is as good as written."""
    given, now = _set_keys(written), _set_keys(resized)
    size = {key for key in ("cluster.nodes", "cluster.gpus_per_node") if key in now}
    return Authorship(frozenset(given.keys() & now.keys() | size))


def of_option(written: Scenario, option: Option) -> Authorship:
    """Who set each key of a plan's option: the scenario, or the plan's search."""
    plan, now = written.plan, _set_keys(option.scenario)
    given = (
        _set_keys(written)
        | plan.machines.get(option.machine, {})
        | plan.networks.get(option.network or "", {})
    )
    reset = ("cluster.gpus_per_node", "training.global_batch", "training.accumulation")
    chosen = {
        "cluster.nodes",
        *option.searched,
        *(key for key in reset if now.get(key) not in (None, given.get(key))),
    }
    return Authorship(frozenset((given.keys() & now.keys()) - chosen), frozenset(chosen))


def settings_of(case: Case, authorship: Authorship) -> list[Assumption]:
    """Each key that has a value, but for those of links and blocks that this job does not use."""
    values, idle = dict(_flat(to_mapping(case.filled))), _idle_sections(case)
    # Each source in turn overrules those before it, as it does when the scenario is resolved.
    origins: dict[str, Origin] = {_derived_batch(authorship): "derived", "run.dataset_samples": "derived"}
    origins |= dict.fromkeys([*_from_files(case), *_MEASUREMENTS], "measured")
    origins |= dict.fromkeys(_from_preset(case, values), "preset")
    origins |= dict.fromkeys(_from_topology(case), "measured")
    origins |= {key: "measured" if key in _MEASUREMENTS else "given" for key in authorship.given}
    origins |= dict.fromkeys(authorship.chosen, "chosen")
    origins |= dict.fromkeys(authorship.of_example, "example")
    if case.filled.cluster.gpu is None:  # a calibration names it
        values["cluster.gpu"], origins["cluster.gpu"] = case.job.gpu.name, "measured"
    if achieved := case.filled.cluster.network.achieved:  # from a curve, it has all a float's digits
        values[_ACHIEVED] = format_rate(achieved, bits=True)
    if _timed_profile(case):
        origins["model.profile"] = "measured"
    values |= {
        key: words for key, words in case.prediction.assumed.items() if key.startswith(("run.", "price."))
    }
    return [
        Assumption(key, spelled(key, value), origins.get(key, "default"))
        for key, value in values.items()
        if value not in (None, [], {}) and not is_named(key, idle)
    ]


def speeds_of(case: Case, settings: Iterable[Assumption]) -> list[Assumption]:
    """How fast each part of the hardware is taken to be. What timed runs showed has the last word."""
    origins = {one.subject: one.origin for one in settings}
    speeds = {one.subject: one for one in (_gpu(case), *_links(case, origins), _data(case))}
    estimates = case.fit.estimates_for(case.resolved)
    for name, finding in case.prediction.factors.items():
        # One timing cannot measure three things: the fit only shares it out among them.
        is_measured = estimates[name].is_shown or len(case.prediction.factors) <= len(case.fit.runs)
        words = f"fitted to timed runs: {finding.meaning}"
        speeds[_SUBJECTS[name]] = Assumption(_SUBJECTS[name], words, "measured" if is_measured else "derived")
    return list(speeds.values())


def spelled(key: str, value: Any) -> str:
    """A value in words. A report is sent on, so it names files without their folders."""
    if key == LENGTHS and isinstance(value, list):
        return f"{min(value):,} to {max(value):,}, {format_number(sum(value) / len(value))} on average"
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


def _set_keys(scenario: Scenario) -> dict[str, Any]:
    values = Settings(scenario.model_dump(mode="json", exclude_unset=True)).values
    return {key: value for key, value in values.items() if value is not None and not scenario.has_kept(key)}


def _timed_profile(case: Case) -> Profile | None:
    """A profile that was captured without running holds no times."""
    return fill(case.scenario, Notes()).timed_profile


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
        "cluster.network": not case.job.cluster.has_network,
        "cluster.interconnect": is_alone and not (job.feed or case.prediction.host_memory_bytes),
        "sync": is_alone,
        **dict.fromkeys(_OF_SERVERS, case.filled.sync.kind != "ps"),
        "sync.block_momentum": case.filled.sync.kind != "local-sgd",
        "input": job.feed is None,
        "price": case.prediction.run is None,
    }
    if job.replay:  # the script settles these, and they are only placeholders
        batch = ("training.micro_batch", "training.accumulation", "training.global_batch", "training.seq_len")
        of_script = (key for key in KEYS if is_named(key, ("software", "training", "parallel", "sync")))
        idle |= {key: True for key in of_script if "." in key and key not in (*batch, "training.precision")}
    return [*_NOT_SETTINGS, *(section for section, is_idle in idle.items() if is_idle)]


def _derived_batch(authorship: Authorship) -> str:
    """The global batch is the product of the others."""
    is_held = "training.global_batch" in authorship.given | authorship.chosen
    return "training.accumulation" if is_held else "training.global_batch"


def _from_files(case: Case) -> list[str]:
    """What a calibration or a profile fills in, where nothing else gives it."""
    cluster, profile = case.filled.cluster, _timed_profile(case)
    measured = measurements_of(cluster)
    evidence = {
        "cluster.gpus_per_node": measured.curves,
        "cluster.interconnect.p2p": any(copy.p2p is not None for copy in measured.peer_copies),
        "cluster.network.bandwidth": cluster.network.achieved and not case.scenario.cluster.network.achieved,
        "training.precision": profile and profile.precision,
        "training.micro_batch": profile and case.job.layout.micro_batch in profile.batches,
    }
    if case.job.replay:
        evidence |= {
            f"training.{name}": True for name in ("precision", "micro_batch", "accumulation", "seq_len")
        }
    return [key for key, is_measured in evidence.items() if is_measured]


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


def _gpu(case: Case) -> Assumption:
    if case.resolved.measured_here:
        return Assumption(_GPU, "the model's layers, as they were timed", "measured")
    if _timed_profile(case):
        return Assumption(
            _GPU, "scaled from layers that were timed on another GPU, precision or batch", "derived"
        )
    if case.job.gpu.tuning(case.filled.training.precision or "fp32"):
        return Assumption(_GPU, "fitted to a calibration of this GPU", "measured")
    return Assumption(_GPU, "what GPUs of its kind usually reach of their rated speed", "default")


def _links(case: Case, origins: Mapping[str, Origin]) -> Iterator[Assumption]:
    cluster = case.filled.cluster
    curves = curves_in_force(cluster, measurements_of(cluster), case.job.gpu)

    def link(subject: str, key: str, rate: float | None) -> Assumption:
        if any(crosses_network(curve, cluster) == (subject == _NETWORK) for curve in curves):
            return Assumption(subject, "fitted to a test of these links", "measured")
        if rate:
            return Assumption(subject, format_rate(rate, bits=subject == _NETWORK), origins[key])
        return Assumption(subject, "what links of their kind usually reach of their rated speed", "default")

    if case.job.cluster.node.gpus > 1:
        yield link(_INSIDE, _PEER_RATE, cluster.interconnect.bandwidth)
    if case.job.cluster.has_network:
        yield link(_NETWORK, _ACHIEVED, cluster.network.achieved)


def _data(case: Case) -> Assumption:
    loader = case.filled.input
    if loader.samples_per_s is None:
        return Assumption(_DATA, "storage and loading always keep up", "default")
    whose = "the whole job" if loader.shared else "each machine"
    return Assumption(_DATA, f"{format_number(loader.samples_per_s)} samples a second for {whose}", "given")
