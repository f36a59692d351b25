"""Every setting behind a prediction, and where its value came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from simdist.analysis.explaining.case import Case
from simdist.analysis.reporting.authorship import Authorship
from simdist.hardware.presets import find_preset
from simdist.job.calibration import measurements_of
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.models.profile import Profile
from simdist.scenario.keys import VALUE_TYPES, is_within
from simdist.scenario.loading import to_mapping
from simdist.scenario.settings import PATH_KEYS, Settings
from simdist.scenario.words import format_count, format_rate

Origin = Literal["measured", "given", "preset", "chosen", "derived", "default"]

ACHIEVED, PEER_RATE = "cluster.network.achieved", "cluster.interconnect.bandwidth"
_MEASUREMENTS = (ACHIEVED, PEER_RATE, "cluster.calibration", "cluster.interconnect.topology")
_OF_SERVERS = ("sync.colocated", "sync.server_replicas", "sync.mode", "sync.backup_workers")
_NOT_SETTINGS = ("name", "baselines", "compare", "plan")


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
