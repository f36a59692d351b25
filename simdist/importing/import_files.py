"""Other tools' files as one scenario."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError
from simdist.formatting import format_rate
from simdist.hardware.gpus import find_gpu
from simdist.hardware.presets import find_preset
from simdist.importing.imported_file import ImportedFile
from simdist.importing.links.link_tests import NICS
from simdist.importing.merging import Entry, Files, Merged, merge, model_warnings
from simdist.importing.read_files import read_together
from simdist.importing.saving import SavedImport, write_scenario
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.job.resolve import NAME_CHECKS
from simdist.prediction.display import Displayed
from simdist.scenario.loading import OVERRIDES, load, load_cluster
from simdist.scenario.schema import Network
from simdist.scenario.settings import Settings

PathLike = str | os.PathLike[str]

KIND, BANDWIDTH = "cluster.network.kind", "cluster.network.bandwidth"

_CHECKS = (
    "Check that `ibv_devinfo` shows active ports where the job runs (a container needs /dev/infiniband and "
    "the verbs libraries), that NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA do not rule them out, and on EFA "
    "or Slingshot that NCCL finds its OFI plugin."
)


@dataclass(frozen=True, repr=False)
class Imported(Displayed):
    files: dict[Path, ImportedFile]
    merged: Merged
    inputs: frozenset[Path]  # absolute: the files, and those that the settings name

    @property
    def is_empty(self) -> bool:
        """Whether the files had facts only, and nothing for a scenario."""
        return not any(
            one.settings or one.runs or one.calibration or one.profile for one in self.files.values()
        )

    def to_dicts(self) -> list[dict[str, Any]]:
        """For each file, its `kind` and its facts."""
        return [
            {"kind": found.kind, "file": str(path), **found.facts}
            | {"settings": found.settings, "warnings": list(found.warnings)}
            for path, found in self.files.items()
        ]

    def save(self, out: PathLike, *, force: bool = False) -> Path:
        """Writes the scenario, and beside it the files that it needs. `force` replaces any but an input."""
        return self.write(Path(out), force=force).paths[0]

    def write(self, out: Path, *, force: bool = False) -> SavedImport:
        """As `save`, and tells how ready the scenario is."""
        return write_scenario(self.files, self.merged, out, force, self.inputs)


def import_files(paths: PathLike | Iterable[PathLike], settings: Mapping[str, Any] | None = None) -> Imported:
    """Recognises and reads each file. `settings` are dotted keys that the files leave open, or get wrong."""
    given = _checked(settings or {})
    hints = {key: value for key, value in given.items() if value is not None}
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files, merged = merge_minding_sockets(read_together(map(Path, listed), hints), given)
    merged.warnings += model_warnings(files, merged)
    return Imported(files, merged, frozenset(map(Path.resolve, files)).union(Settings(given).files))


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = Settings(settings, OVERRIDES).values
    try:
        load({}, settings, NAME_CHECKS)
    except ScenarioError as error:  # what they lack, the files may have
        if problems := [problem for problem in error.problems if not problem.cause.startswith("missing")]:
            raise ScenarioError(*problems) from None
    if isinstance(gpu := values.get("cluster.gpu"), str):  # as listed, or it would disagree with a file's
        values["cluster.gpu"] = find_gpu(gpu).name
    return values


def merge_minding_sockets(files: Files, given: Mapping[str, Any]) -> tuple[dict[Path, ImportedFile], Merged]:
    """A network that NCCL failed to use keeps its kind and rating, so that the shortfall shows as a fault."""
    on_sockets = [path for path, found in files.items() if found.on_sockets]
    witness = _rdma_witness(files, given) if on_sockets else None
    remarks = {path: _remark(files[path], witness) for path in on_sockets}
    misleading = [path for path, found in files.items() if witness and found.settings.get(KIND) == "ethernet"]
    amended = dict(files) | {path: _without_network(files[path]) for path in misleading}
    for path, remark in remarks.items():
        amended[path] = replace(amended[path], warnings=(remark, *files[path].warnings))
    merged = merge(amended, given)
    merged.comments += [f"{path.name}: {remark}" for path, remark in remarks.items()]
    if misleading:
        with suppress(ScenarioError):  # such as a missing GPU, which saving reports
            _keep_rating(merged)
    return amended, merged


def _without_network(found: ImportedFile) -> ImportedFile:
    """What TCP reached stands, but it does not describe the machine's NICs."""
    return replace(
        found, settings={key: one for key, one in found.settings.items() if key not in (KIND, NICS)}
    )


def _rdma_witness(files: Files, given: Mapping[str, Any]) -> str | None:
    """What says that the machine has an RDMA network, as a clause."""
    if kind := given.get(KIND):
        return None if kind == "ethernet" else f"{OVERRIDES} says that the network is {kind}"
    if preset := given.get("cluster.preset"):
        kind = load_cluster(find_preset(preset).cluster).network.kind
        if kind not in (None, "ethernet"):
            return f"{preset} has {kind}"
    for path, found in files.items():
        if found.kind == "topology" and found.facts["nics"]:
            return f"{path.name} lists RDMA ports"
        if not found.on_sockets and (kind := found.settings.get(KIND)) not in (None, "ethernet"):
            return f"{path.name} ran on {kind}"
    return None


def _remark(found: ImportedFile, witness: str | None) -> str:
    harmless = " This run was on one node, so it lost nothing by it." * (found.facts.get("nodes") == 1)
    if witness:
        return (
            f"NCCL fell back to TCP sockets, although {witness}. That is the classic cause of a job that is "
            f"slow on two nodes or more.{harmless} {_CHECKS}"
        )
    return (
        f"NCCL ran over TCP sockets, not RDMA.{harmless} If the machine has InfiniBand, RoCE or EFA, that "
        f"is a fault: import it with `--set {KIND}=KIND --force` to see what it costs and what to check."
    )


def _keep_rating(merged: Merged) -> None:
    """Where nothing rates the NICs, the rate that was measured over sockets would pass for their rating."""
    keys = {key: value for key, value in merged.values.items() if key.startswith("cluster.")}
    keys.pop("cluster.calibration", None)
    notes = Notes()
    network = _filled_network(keys, notes)
    if "cluster.network" not in notes.assumed:
        return
    if network.kind == "ethernet":  # usual for the GPU, but this machine has RDMA
        network = _filled_network({BANDWIDTH: "100 Gb/s"} | keys | {KIND: "infiniband"}, notes)
    assert network.bandwidth
    rating = format_rate(network.bandwidth, bits=True)
    usual = {KIND: network.kind, BANDWIDTH: rating, NICS: network.nics}
    merged.entries |= {key: Entry(value, "assumed") for key, value in usual.items() if key not in keys}
    merged.warnings.append(
        f"The network that NCCL left unused is taken to be {network.kind}, {network.nics} × {rating} a node. "
        "If it is not, correct cluster.network in the scenario."
    )


def _filled_network(keys: Mapping[str, Any], notes: Notes) -> Network:
    return fill_cluster(load({"model": "gpt2"}, keys).cluster, notes)[0].network
