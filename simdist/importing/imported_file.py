"""What a reader makes of a file, and the parts of it that several readers build alike."""

import tomllib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from simdist.advice import Blank, importing_again
from simdist.files.tables import csv_text
from simdist.files.text import SourceFile
from simdist.files.versions import PROFILE
from simdist.formatting import shown
from simdist.hardware.gpus import find_gpu, gpus_like, identify_gpu
from simdist.scenario.calibration import Calibration, MeasuredDevice
from simdist.scenario.schema import USUAL_GPUS_PER_NODE
from simdist.scenario.values import unmistakable

NODES, NODE_SIZE = "cluster.nodes", "cluster.gpus_per_node"
HF_CONFIG = "model.hf_config"
NETWORK_KIND, NICS, ACHIEVED = "cluster.network.kind", "cluster.network.nics", "cluster.network.achieved"

_OFF = ("", "none", "false", "0", "0.0", "[]", "{}", "auto")


@dataclass(frozen=True)
class ImportedRun:
    """A timed training run: either rate or both, and the dotted keys that the file reveals of it."""

    step_s: float | None = None
    samples_per_s: float | None = None  # of the whole job
    gpus: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # None unsets a key
    nodes: int | None = None  # that its GPUs were spread over


@dataclass(frozen=True)
class ImportedFile:
    """All that one file says."""

    kind: str
    summary: tuple[str, ...]  # sentences
    facts: dict[str, Any]  # JSON values, printed beside the kind
    settings: dict[str, Any] = field(default_factory=dict)  # dotted keys, as a person would write them
    runs: tuple[ImportedRun, ...] = ()  # become baselines
    calibration: Calibration | None = None  # becomes a file of `cluster.calibration`
    profile: str | None = None  # the text of a CSV for `model.profile`
    config: str | None = None  # the text of a config.json for `model.hf_config`, which its runs share
    lengths: Sequence[int] = ()  # become a file of `training.lengths`
    warnings: tuple[str, ...] = ()
    on_sockets: bool = False  # NCCL says that it used TCP between nodes


Files = Mapping[Path, ImportedFile]


def known(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without those that are None."""
    return {key: value for key, value in values.items() if value is not None}


def is_on(value: object) -> bool:
    """Whether a setting, as another tool prints it, is switched on."""
    return str(value).lower() not in _OFF


def unsupported(tool: str, value_of: Callable[[str], object]) -> list[str]:
    """A warning that names the `tool`'s settings in `unsupported.toml` that are in use, or none.

    `value_of` gives a setting as the file has it, or None.
    """
    named = []
    for name, row in _table()[tool].items():
        what, usual = (row, ()) if isinstance(row, str) else (row["what"], row["usual"])
        if is_on(value := value_of(name)) and str(value).lower() not in usual:
            named.append(f"{what} ({name})")
    return [f"These change speed or memory, and are not carried over: {'; '.join(named)}."] if named else []


def unlisted_gpu(name: str) -> str:
    """The warning for a GPU that is not built in, which names the nearest that are."""
    nearest = " or ".join(gpus_like(name))
    choice = f"the nearest ({nearest})" if nearest else "one of `simdist list gpus`"
    return (
        f"Its GPU, {shown(name)}, is no single built-in one. Name {choice} with "
        f"{importing_again({'cluster.gpu': Blank('NAME')})}, or give its datasheet's figures as cluster.gpu."
    )


def measured_on(names: Set[str], warnings: list[str]) -> MeasuredDevice | None:
    """The one built-in GPU that drivers call by these names, or None, adding to `warnings` why not."""
    by_name = {name: identify_gpu(name, None, None) for name in sorted(names) if name}
    listed = set(by_name.values())
    if len(listed) == 1 and None not in listed:
        return MeasuredDevice(name=next(iter(by_name)), listed_as=listed.pop())
    if len(by_name) > 1:
        called = " and ".join(map(shown, list(by_name)[:3]))
        warnings.append(f"It ran on several kinds of GPU, {called}; name the slowest as cluster.gpu.")
    elif by_name:
        warnings.append(unlisted_gpu(next(iter(by_name))))
    return None


def usual_node_size(keys: Mapping[str, Any], seen_gpu: str | None = None) -> int:
    """The GPUs in a usual node of the built-in GPU that `keys` name, or else that a file shows."""
    name = keys.get("cluster.gpu") or seen_gpu
    return find_gpu(name).usual_gpus_per_node if isinstance(name, str) else USUAL_GPUS_PER_NODE


def node_rate(file: SourceFile, nic_bytes_per_s: float, warnings: list[str]) -> dict[str, Any]:
    """The node's settings for a rate measured through one NIC. It adds what it assumed to `warnings`."""
    nics = file.given.get(NICS)
    if nics is None:
        warnings.append(
            "It timed one NIC, which is taken as the whole node's rate. If training uses several, import it "
            f"with {importing_again({NICS: Blank('N')})}."
        )
    elif nics > 1:
        warnings.append(f"It timed one NIC; all {nics} are taken to reach that rate at once.")
    megabits = nic_bytes_per_s * (nics or 1) * 8e-6
    rate = f"{megabits / 1000:.4g} Gb/s" if megabits >= 1000 else f"{megabits:.4g} Mb/s"
    return {ACHIEVED: unmistakable(ACHIEVED, rate), NICS: nics or 1}


def profile_text(rows: Sequence[Mapping[str, object]]) -> str:
    """A CSV for `model.profile`, with the rows' keys as columns. Floats are seconds, to the nanosecond."""
    rows = [{**row, **PROFILE.stamp} for row in rows]
    figures = ([f"{v:.9f}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    return csv_text([rows[0], *figures])


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((files("simdist.importing") / "unsupported.toml").read_text(encoding="utf-8"))
