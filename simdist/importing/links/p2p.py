"""The output of CUDA's sample p2pBandwidthLatencyTest."""

import re
from itertools import permutations
from statistics import median
from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import format_rate
from simdist.importing.imported_file import ImportedFile, measured_on
from simdist.scenario.calibration import Calibration, Copy

Table = dict[tuple[int, int], float]  # between different GPUs

UNEVEN = 1.3  # one pair this many times faster than another is joined differently
BRIDGE_GAIN, LEAST_BRIDGE_BYTES_PER_S = 1.8, 35e9  # which is more than PCIe 4 carries

_TITLE = re.compile(r"P2P=(?:En|Dis)abled (?:Bandwidth|Latency)|GPU Bandwidth Latency Test")
_COLUMNS = re.compile(r"(?:D\\+D|GPU)((?:\s+\d+)+)\s*$")
_VALUE = re.compile(r"\d{1,7}\.\d\d|[01]")
_DEVICE = re.compile(r"Device: \d+, (.+?), pciBusID")
_ACCESS = re.compile(r"Device=(\d{1,3}) (CAN|CANNOT) Access Peer Device=(\d{1,3})")


def recognises(file: SourceFile) -> bool:
    """Whether it has the title of the test or of one of its matrices."""
    return bool(_TITLE.search(file.text))


def read(file: SourceFile) -> ImportedFile:
    """A calibration with the one-way rate of copies between each pair of GPUs."""
    # This matrix is printed whether or not any pair has peer access.
    rates = _table(file, "Unidirectional P2P=Enabled", 1e9)
    if rates is None:
        raise file.refusal(
            "p2pBandwidthLatencyTest, but cut short before its unidirectional P2P=Enabled rates"
        )
    if not rates or min(rates.values()) < 1:
        raise file.refusal("p2pBandwidthLatencyTest, but with one GPU or a pair that copied nothing")
    staged = _table(file, "Unidirectional P2P=Disabled", 1e9)
    latencies = _table(file, "Enabled Latency", 1e-6)
    access, gpus = _access(file, rates, staged), max(rates)[0] + 1
    warnings = _warnings(file, rates, staged)
    device = measured_on(set(_DEVICE.findall(file.text)), warnings)
    facts = {
        "gpus": gpus,
        "min_bytes_per_s": min(rates.values()),
        "max_bytes_per_s": max(rates.values()),
        "staged_bytes_per_s": median(staged.values()) if staged else None,
        "latency_s": median(latencies.values()) if latencies else None,
        "pairs_without_p2p": list(access.values()).count(False),
    }
    settings: dict[str, Any] = {"cluster.gpu": device.listed_as} if device else {}
    settings["cluster.gpus_per_node"] = gpus
    if _is_bridged(rates):
        settings["cluster.interconnect.kind"] = "nvlink-bridge"
    copies = (
        Copy(source=a, target=b, bytes_per_s=rate, p2p=access.get((a, b))) for (a, b), rate in rates.items()
    )
    calibration = Calibration(source=file.path.name, device=device, copies=tuple(copies))
    low, high = format_rate(min(rates.values())), format_rate(max(rates.values()))
    summary = [f"Copies between {gpus} GPUs run at {low if low == high else f'{low} to {high}'} one way."]
    if facts["pairs_without_p2p"]:
        summary.append(f"{facts['pairs_without_p2p']} of {len(rates)} copies go through host memory.")
    return ImportedFile(
        "p2p", tuple(summary), facts, settings, calibration=calibration, warnings=tuple(warnings)
    )


def _table(file: SourceFile, title: str, unit: float) -> Table | None:
    """The first under this title, or None if it is missing or incomplete."""
    start = next((i for i, line in enumerate(file.lines) if title in line), len(file.lines))
    lines = filter(str.strip, file.lines[start + 1 :])
    if not (columns := _COLUMNS.search(next(lines, ""))):
        return None
    gpus, rows = len(columns[1].split()), []
    for gpu in range(gpus):
        words = next(lines, "").split()[-gpus - 1 :]  # a launcher's prefix may come first
        if len(words) <= gpus or words[0] != str(gpu) or not all(map(_VALUE.fullmatch, words[1:])):
            return None
        rows.append([float(word) * unit for word in words[1:]])
    return {(source, target): rows[source][target] for source, target in permutations(range(gpus), 2)}


def _access(file: SourceFile, rates: Table, staged: Table | None) -> dict[tuple[int, int], bool]:
    """Whether each pair has peer access. Where the file does not say, a gain from enabling it does."""
    if table := _table(file, "P2P Connectivity Matrix", 1):
        return {pair: bool(value) for pair, value in table.items()}
    if lines := _ACCESS.findall(file.text):
        return {(int(source), int(target)): word == "CAN" for source, word, target in lines}
    return {pair: True for pair, rate in (staged or {}).items() if rates.get(pair, 0) > UNEVEN * rate}


def _is_bridged(rates: Table) -> bool:
    """GPUs 0 and 1, 2 and 3 and so on are much faster than any other pair."""
    paired = [rate for (source, target), rate in rates.items() if source ^ target == 1]
    others = [rate for (source, target), rate in rates.items() if source ^ target != 1]
    return bool(others) and min(paired) > max(BRIDGE_GAIN * max(others), LEAST_BRIDGE_BYTES_PER_S)


def _warnings(file: SourceFile, rates: Table, staged: Table | None) -> list[str]:
    warnings = []
    if max(rates.values()) > UNEVEN * min(rates.values()):
        warnings.append(
            "The pairs differ. Each kind of path gets its own rate, by the node's usual wiring; "
            "import `nvidia-smi topo -m` too, so that this is the real one."
        )
    if staged and any(UNEVEN * rate < staged.get(pair, 0) for pair, rate in rates.items()):
        warnings.append("Some pairs copy more slowly with peer access than without; check ACS and the IOMMU.")
    if len(re.findall(r"Unidirectional P2P=Enabled Bandwidth (?!\(P2P Reads)", file.text)) > 1:
        warnings.append("The file holds several runs; the first is used.")
    return warnings
