"""What the readers of link tests have in common."""

from collections.abc import Set
from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import shown
from simdist.hardware.gpus import identify_gpu
from simdist.importing.imported_file import unlisted_gpu
from simdist.scenario.calibration import MeasuredDevice
from simdist.scenario.values import unmistakable

ACHIEVED, NICS = "cluster.network.achieved", "cluster.network.nics"


def measured_on(names: Set[str], warnings: list[str]) -> MeasuredDevice | None:
    """The listed GPU that drivers call by these names. A file with none serves whichever the user names."""
    found = {name: identify_gpu(name, None, None) for name in sorted(names) if name}
    listed = set(found.values())
    if len(listed) == 1 and None not in listed:
        return MeasuredDevice(name=next(iter(found)), listed_as=listed.pop())
    if len(found) > 1:
        called = " and ".join(map(shown, list(found)[:3]))
        warnings.append(f"It ran on several kinds of GPU, {called}; name the slowest as cluster.gpu.")
    elif found:
        warnings.append(unlisted_gpu(next(iter(found))))
    return None


def node_rate(file: SourceFile, nic_bytes_per_s: float, warnings: list[str]) -> dict[str, Any]:
    """The settings for a rate that was measured through one NIC."""
    nics = file.given.get(NICS)
    if nics is None:
        warnings.append(
            "It timed one NIC, which is taken as the whole node's rate. If training uses several, import it "
            "with --set cluster.network.nics=N --force."
        )
    elif nics > 1:
        warnings.append(f"It timed one NIC; all {nics} are taken to reach that rate at once.")
    megabits = nic_bytes_per_s * (nics or 1) * 8e-6
    rate = f"{megabits / 1000:.4g} Gb/s" if megabits >= 1000 else f"{megabits:.4g} Mb/s"
    return {ACHIEVED: unmistakable(ACHIEVED, rate), NICS: nics or 1}
