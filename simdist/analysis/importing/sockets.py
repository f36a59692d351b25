"""Logs in which NCCL ran over TCP sockets: the machine's only network, or a fault?"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from simdist.hardware.presets import find_preset
from simdist.job.cluster import fill_cluster
from simdist.job.notes import Notes
from simdist.readers.found import Found
from simdist.readers.links.common import NICS
from simdist.readers.merging import Entry, Files, Merged, merge
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import OVERRIDES, load, load_cluster
from simdist.scenario.schema import Network
from simdist.scenario.words import format_rate

KIND, BANDWIDTH = "cluster.network.kind", "cluster.network.bandwidth"

_CHECKS = (
    "Check that `ibv_devinfo` shows active ports where the job runs (a container needs /dev/infiniband and "
    "the verbs libraries), that NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA do not rule them out, and on EFA "
    "or Slingshot that NCCL finds its OFI plugin."
)


def merge_minding_sockets(files: Files, given: Mapping[str, Any]) -> tuple[dict[Path, Found], Merged]:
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


def _without_network(found: Found) -> Found:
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


def _remark(found: Found, witness: str | None) -> str:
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
