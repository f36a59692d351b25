"""The output of perftest's ib_write_bw, and of ib_read_bw and ib_send_bw, which print alike."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from simdist.files.text import SourceFile
from simdist.formatting import format_rate, format_size
from simdist.importing.imported_file import NETWORK_KIND, ImportedFile, node_rate

FULL_RATE_BYTES = 2**16  # smaller messages are limited by their number, not by the wire

_TITLE = re.compile(r"\b(?:RDMA_Write|RDMA_Read|Send|Atomic)\b[\w ]{0,40}? (BW|Latency) Test")
_HEADER = re.compile(r"#bytes\s+#iterations\s.*?(?:BW average\[(\w+)/sec\]|t_(?:min|avg)\[usec\])")
_DECIMAL = r"\d{1,9}\.\d+"
_ROW = re.compile(rf"(?<![\w.])(\d{{1,12}})\s+\d+\s+{_DECIMAL}\s+({_DECIMAL})(?:\s+({_DECIMAL}))?(?!\S)")
_UNITS = {"MB": (2**20, 1e6), "MiB": (2**20,), "Gb": (1e9 / 8,)}  # its MB has nearly always been a MiB
_KINDS = {"IB": "infiniband", "Ethernet": "roce"}


def recognises(file: SourceFile) -> bool:
    """Whether it has the title or header of any of perftest's tests, even one of latency."""
    return bool(_TITLE.search(file.text) or _HEADER.search(file.text))


def read(file: SourceFile) -> ImportedFile:
    """The one-way rate at the best message size, as the network's achieved rate."""
    by_size = defaultdict(list)
    for size, rate in _rows(file):
        by_size[size].append(rate)
    if not by_size:
        raise file.refusal(_why_empty(file))
    rate, size = max((median(rates), size) for size, rates in by_size.items())
    link, queues = _field(file, "Link type"), _field(file, "Number of qps")
    facts: dict[str, Any] = {
        "bytes_per_s": rate,
        "size_bytes": size,
        "sizes": len(by_size),
        "rows": sum(map(len, by_size.values())),
        "link": link[0] if link else None,
        "queue_pairs": int(queues[0]) if queues and queues[0].isdecimal() else None,
    }
    warnings = _warnings(file, size, by_size[size])
    settings = node_rate(file, rate, warnings)
    if kind := _KINDS.get(facts["link"]):
        settings[NETWORK_KIND] = kind
    at = format_size(size, binary=True)
    summary = (f"One NIC carried {format_rate(rate, bits=True)} one way over RDMA, in messages of {at}.",)
    return ImportedFile("ib-write-bw", summary, facts, settings, warnings=tuple(warnings))


def _rows(file: SourceFile) -> Iterator[tuple[int, float]]:
    """Sizes, with their average rates in one direction."""
    units: tuple[float, ...] = ()
    directions, is_wanted, counts_messages = 1, True, False
    for line in file.lines:
        if title := _TITLE.search(line):
            directions, is_wanted = 1 + ("Bidirectional" in line), "Atomic" not in title[0]
        elif header := _HEADER.search(line):
            units, counts_messages = _UNITS.get(header[1], ()), "MsgRate" in line
        elif units and is_wanted and (row := _ROW.search(line)):
            size, rates = int(row[1]), [float(row[2]) * unit for unit in units]
            if counts_messages:  # which tells the units apart, and shows up a damaged row
                sent = size * float(row[3] or 0) * 1e6
                rates = [rate for rate in rates if math.isclose(rate, sent, rel_tol=0.02, abs_tol=size)]
            if rates and size and rates[0] >= 1:
                yield size, rates[0] / directions


def _why_empty(file: SourceFile) -> str:
    title = _TITLE.search(file.text)
    if "[usec]" in file.text or (title and (title[1] == "Latency" or "Atomic" in title[0])):
        return "this is perftest's test of latency or of atomics, which shows no link's rate; run ib_write_bw"
    return "ib_write_bw, but with no whole row of results: the run failed or the file is cut short"


def _field(file: SourceFile, name: str) -> list[str]:
    """The different values that the runs print for it."""
    return list(dict.fromkeys(re.findall(rf"\b{name}\s*: (\w{{1,20}})", file.text)))


def _warnings(file: SourceFile, size: int, rates: list[float]) -> list[str]:
    warnings = []
    if size < FULL_RATE_BYTES:
        warnings.append("Messages this small may not fill the link; run it with -a, or -s 1048576.")
    if max(rates) > 1.1 * min(rates):
        low, high = (format_rate(rate, bits=True) for rate in (min(rates), max(rates)))
        warnings.append(f"The file's runs range from {low} to {high}; their median is used.")
    if "Bidirectional" in file.text:
        warnings.append("A bidirectional run prints the sum of both directions, so half of it is used.")
    if "ON" in _field(file, "Dual-port"):
        warnings.append("The rate is that of both of the card's ports, which therefore count as one NIC.")
    if _is_loopback(file):
        warnings.append("Both ends have one address: a loopback times the NIC and its PCIe, not the network.")
    return warnings


def _is_loopback(file: SourceFile) -> bool:
    lids = {int(lid, 16) for lid in re.findall(r"address: LID (?:0x)?([0-9a-f]+)", file.text)}
    gids = re.findall(r"GID: ([\d:]+)", file.text)
    if gids:
        return len(gids) > 1 and len(set(gids)) == 1
    return "remote address" in file.text and len(lids) == 1 and lids != {0}
