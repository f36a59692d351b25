"""Merges files when NCCL ran over TCP sockets, perhaps on a machine that has a faster network."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from simdist.advice import Blank, importing_again
from simdist.errors import ScenarioError
from simdist.formatting import format_rate
from simdist.importing.imported_file import NETWORK_KIND, NICS, Files, ImportedFile
from simdist.importing.merging import Entry, Merged, merge, preset_cluster
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.scenario.loading import load
from simdist.scenario.schema import Network

_BANDWIDTH = "cluster.network.bandwidth"

_CHECKS = (
    "Check that `ibv_devinfo` shows active ports where the job runs (a container needs /dev/infiniband and "
    "the verbs libraries), that NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA do not rule them out, and on EFA "
    "or Slingshot that NCCL finds its OFI plugin."
)


def merge_minding_sockets(files: Files, given: Mapping[str, Any]) -> tuple[dict[Path, ImportedFile], Merged]:
    """As `merge`, and also returns the files, with a warning on each that shows sockets.

    A network that NCCL failed to use keeps its kind and rating, so that the shortfall shows as a fault.
    """
    on_sockets = [path for path, file in files.items() if file.on_sockets]
    witness = _rdma_witness(files, given) if on_sockets else None
    remarks = {path: _remark(files[path], witness) for path in on_sockets}
    misleading = [
        path for path, file in files.items() if witness and file.settings.get(NETWORK_KIND) == "ethernet"
    ]
    amended = dict(files) | {path: _without_network(files[path]) for path in misleading}
    for path, remark in remarks.items():
        amended[path] = replace(amended[path], warnings=(remark, *files[path].warnings))
    merged = merge(amended, given)
    merged.comments += [f"{path.name}: {remark}" for path, remark in remarks.items()]
    if misleading:
        with suppress(ScenarioError):  # such as a missing GPU, which saving reports
            _keep_rating(merged)
    return amended, merged


def _without_network(file: ImportedFile) -> ImportedFile:
    """What TCP reached stands, but it does not describe the machine's NICs."""
    return replace(
        file, settings={key: one for key, one in file.settings.items() if key not in (NETWORK_KIND, NICS)}
    )


def _rdma_witness(files: Files, given: Mapping[str, Any]) -> str | None:
    """What says that the machine has an RDMA network, as a clause."""
    if kind := given.get(NETWORK_KIND):
        return None if kind == "ethernet" else f"you gave the network as {kind}"
    if (preset := preset_cluster(given)) and preset.network.kind not in (None, "ethernet"):
        return f"{given['cluster.preset']} has {preset.network.kind}"
    for path, file in files.items():
        if file.kind == "topology" and file.facts["nics"]:
            return f"{path.name} lists RDMA ports"
        if not file.on_sockets and (kind := file.settings.get(NETWORK_KIND)) not in (None, "ethernet"):
            return f"{path.name} ran on {kind}"
    return None


def _remark(file: ImportedFile, witness: str | None) -> str:
    harmless = " This run was on one node, so it lost nothing by it." * (file.facts.get("nodes") == 1)
    if witness:
        return (
            f"NCCL fell back to TCP sockets, although {witness}. That is the classic cause of a job that is "
            f"slow on two nodes or more.{harmless} {_CHECKS}"
        )
    return (
        f"NCCL ran over TCP sockets, not RDMA.{harmless} If the machine has InfiniBand, RoCE or EFA, that "
        f"is a fault: import it with {importing_again({NETWORK_KIND: Blank('KIND')})} to see what it costs "
        "and what to check."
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
        network = _filled_network({_BANDWIDTH: "100 Gb/s"} | keys | {NETWORK_KIND: "infiniband"}, notes)
    assert network.bandwidth
    rating = format_rate(network.bandwidth, bits=True)
    usual = {NETWORK_KIND: network.kind, _BANDWIDTH: rating, NICS: network.nics}
    merged.entries |= {key: Entry(value, "assumed") for key, value in usual.items() if key not in keys}
    merged.warnings.append(
        f"The network that NCCL left unused is taken to be {network.kind}, {network.nics} × {rating} a node. "
        "If it is not, correct cluster.network in the scenario."
    )


def _filled_network(keys: Mapping[str, Any], notes: Notes) -> Network:
    return fill_cluster(load({"model": "gpt2"}, keys).cluster, notes)[0].network
