"""The output of iperf3, as text or JSON, from the client or the server."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from simdist.files.text import SourceFile, value_at
from simdist.formatting import counted, format_rate
from simdist.importing.imported_file import NETWORK_KIND, ImportedFile, node_rate

UDP_DEFAULT_BYTES_PER_S = 1.1e6 / 8  # of each stream, with a margin
FULL_LOSS = 0.01  # a path that drops this share of a UDP run was full
ONE_STREAM_BYTES_PER_S = 4e9 / 8  # from about here, a single TCP stream may be held by a core or a cloud
UNSTEADY = 0.1

_LINE = re.compile(
    r"\[\s*(?P<stream>\d+|SUM)\](?:\[(?P<way>[TR]X-[CS])\])?\s+[\d.]+\s*-\s*[\d.]+\s+sec\s+[\d.]+ \w?Bytes\s+"
    r"(?P<rate>\d{1,12}(?:\.\d+)?) (?P<prefix>[KMGT]?)(?P<unit>bits|Bytes)/sec(?P<rest>.*)"
)
_LOST = re.compile(r"\bms\s+(\d{1,15})/\s*(\d{1,15})")
_BEGINS = re.compile(r"Connecting to host \S+, port|Accepted connection from \S+, port")
_ENDS = re.compile(r"local (\S+) port \d+ connected to (\S+) port")
_LABEL = re.compile(r"([^\s\[]+): ")  # from -T, or from a launcher
_ERROR = re.compile(r"iperf3: (?:error|interrupt) - (.{1,100})")
_IPERF2 = re.compile(r"Client connecting to \S+, (?:TCP|UDP) port|Server listening on (?:TCP|UDP) port")


@dataclass(frozen=True)
class _IperfTest:
    """Rates are in bytes per second, of all streams together."""

    received: float | None
    sent: float | None
    streams: int
    intervals: tuple[float, ...]  # past those that it omitted
    loss: float | None  # None for TCP
    is_loopback: bool
    asked: float = 0.0  # by -b
    processes: int = 1

    @property
    def rate(self) -> float:
        return self.received or (self.sent or 0.0) * (1 - (self.loss or 0.0))


class _IperfLine(NamedTuple):
    stream: str
    way: str | None
    rate: float
    rest: str


def recognises(file: SourceFile) -> bool:
    """Whether it is iperf3's text or JSON, or that of iperf 2, which is refused by name."""
    if documents := _documents(file):
        return any(isinstance(one, dict) and {"start", "intervals"} <= one.keys() for one in documents)
    return any(pattern.search(file.text) for pattern in (_BEGINS, _ERROR, _IPERF2, _LINE))


def read(file: SourceFile) -> ImportedFile:
    """The fastest run's received rate, as the network's, unless the run cannot have filled the link."""
    printed = _json_tests(file) if _documents(file) else _text_tests(file)
    tests = [test for test in printed if test.rate >= 1]
    if not tests:
        raise file.refusal(_why_empty(file))
    test = max(tests, key=lambda test: (not _why_no_capacity(test), test.rate))
    if test.loss is not None and test.loss < FULL_LOSS and test.rate < UDP_DEFAULT_BYTES_PER_S * test.streams:
        raise file.refusal("a UDP run at iperf3's default 1 Mb/s, which is no capacity; run it without -u")
    protocol = "TCP" if test.loss is None else "UDP"
    facts = {
        "bytes_per_s": test.rate,
        "sent_bytes_per_s": test.sent,
        "protocol": protocol,
        "streams": test.streams,
        "intervals": len(test.intervals),
        "runs": len(tests),
    }
    streams = counted(test.streams, f"{protocol} stream")
    summary = (f"{format_rate(test.rate, bits=True)} arrived over {streams}.",)
    if cause := _why_no_capacity(test):
        return ImportedFile("iperf3", summary, facts, warnings=(f"This sets nothing, because {cause}.",))
    warnings = list(_warnings(test, len(tests)))
    settings = {NETWORK_KIND: "ethernet"} | node_rate(file, test.rate, warnings)
    return ImportedFile("iperf3", summary, facts, settings, warnings=tuple(warnings))


def _why_empty(file: SourceFile) -> str:
    if _IPERF2.search(file.text):
        return "this is iperf 2, whose output differs; run iperf3"
    reported = _ERROR.findall(file.text) or [value_at(one, "error") for one in _documents(file)]
    if error := next(filter(None, reported), None):
        return f"iperf3 failed: {str(error)[:100]!r}"
    return "iperf3, but without its closing totals: the run was stopped or the file is cut short"


def _why_no_capacity(test: _IperfTest) -> str | None:
    if test.is_loopback:
        return "both ends were one machine; run it between two nodes"
    if test.loss is not None and test.loss < FULL_LOSS:
        return "UDP that loses nothing shows only how fast it was sent; run it without -u"
    if test.asked and test.loss is None and test.rate > 0.95 * test.asked:
        return "it reached the rate that -b held it to; run it without -b"
    return None


def _warnings(test: _IperfTest, runs: int) -> Iterator[str]:
    if runs > 1:
        yield f"The file holds {runs} runs or directions; the fastest is used."
    if test.processes > 1:
        yield f"{test.processes} processes ran at once from one address, so their rates are added."
    if not test.received:
        yield "The receiver's total is missing, so the sender's is used, which can be a little high."
    if test.streams == 1 and test.rate > ONE_STREAM_BYTES_PER_S:
        yield "One stream seldom fills so fast a link, and training opens several; try iperf3 -P 8."
    steady = median(test.intervals) if len(test.intervals) > 2 and test.loss is None else test.rate
    if abs(steady / test.rate - 1) > UNSTEADY:
        yield (
            f"The rate was unsteady: the median interval ran at {format_rate(steady, bits=True)}. A longer "
            "run (-t 60 -O 10) shows what training would get."
        )


def _text_tests(file: SourceFile) -> list[_IperfTest]:
    """Processes whose labelled lines alternate ran at once. From one address, they are one test."""
    labelled = [(match[1] if (match := _LABEL.match(line)) else "", line) for line in file.lines]
    turns = [label for label, _ in groupby(label for label, line in labelled if _LINE.search(line))]
    if len(turns) == len(set(turns)):
        return list(_tests_in(file.lines))
    by_label = defaultdict(list)
    for label, line in labelled:
        by_label[label].append(line)
    tests = [test for lines in by_label.values() for test in _tests_in(lines)]
    is_one_each = len(tests) == len(set(turns)) and all(test.loss is None for test in tests)
    addresses = {local for local, _ in _ENDS.findall(file.plain)}
    return [_together(tests)] if is_one_each and len(addresses) == 1 else tests


def _together(tests: list[_IperfTest]) -> _IperfTest:
    return _IperfTest(
        received=sum(test.rate for test in tests) if all(test.received for test in tests) else None,
        sent=sum(test.sent or test.rate for test in tests),
        streams=sum(test.streams for test in tests),
        intervals=tuple(map(sum, zip(*(test.intervals for test in tests), strict=False))),
        loss=None,
        is_loopback=any(test.is_loopback for test in tests),
        processes=len(tests),
    )


def _tests_in(printed: list[str]) -> Iterator[_IperfTest]:
    """One for each run, and for each direction of `--bidir`."""
    runs: list[list[str]] = [[]]
    for line in printed:
        if _BEGINS.search(line):
            runs.append([])
        runs[-1].append(line)
    for run in runs:
        lines = [_line(match) for match in map(_LINE.search, run) if match]
        is_loopback = any(match[1] == match[2] for match in map(_ENDS.search, run) if match)
        for way in dict.fromkeys(line.way for line in lines):
            test = _text_test([line for line in lines if line.way == way], any("- - - -" in x for x in run))
            yield replace(test, is_loopback=is_loopback)


def _line(match: re.Match[str]) -> _IperfLine:
    power = " KMGT".index(match["prefix"] or " ")
    unit = 1000**power / 8 if match["unit"] == "bits" else 1024**power
    return _IperfLine(match["stream"], match["way"], float(match["rate"]) * unit, match["rest"])


def _text_test(lines: list[_IperfLine], has_totals: bool) -> _IperfTest:
    streams = len({line.stream for line in lines} - {"SUM"})
    if streams != 1:
        lines = [line for line in lines if line.stream == "SUM"]
    totals = {side: [line for line in lines if side in line.rest] for side in ("receiver", "sender")}
    received, sent = (max((line.rate for line in side), default=None) for side in totals.values())
    intervals = tuple(line.rate for line in lines if not re.search("sender|receiver|omitted", line.rest))
    losses = [match for match in (_LOST.search(line.rest) for line in lines) if match]
    loss = min(int(losses[-1][1]) / max(int(losses[-1][2]), 1), 1.0) if losses else None
    if received is None and sent is None and losses and has_totals:  # before 3.2, UDP had a single total
        is_client = len(losses) == 1
        received, sent = (None, lines[-1].rate) if is_client else (lines[-1].rate, None)
    return _IperfTest(received, sent, max(streams, 1), intervals, loss, False)


def _documents(file: SourceFile) -> list[Any]:
    """Empty for text. `--logfile` appends each run's JSON to the last one's."""
    if file.json is not None:
        return file.json if isinstance(file.json, list) else [file.json]
    documents = []
    rest = file.text.lstrip() if '"intervals"' in file.text else ""
    with suppress(ValueError, RecursionError):
        while rest.startswith("{"):
            document, end = json.JSONDecoder(strict=False).raw_decode(rest)
            documents.append(document)
            rest = rest[end:].lstrip()
    return documents


def _json_tests(file: SourceFile) -> Iterator[_IperfTest]:
    for document in _documents(file):
        start, end = value_at(document, "start.test_start"), value_at(document, "end")
        intervals = _list(value_at(document, "intervals"))
        ends = _list(value_at(document, "start.connected"))
        is_udp, streams = value_at(start, "protocol") == "UDP", int(_number(start, "num_streams") or 1)
        sent = _rate(end, "sum_sent") or _rate(end, "sum")
        yield _IperfTest(
            received=_rate(end, "sum_received"),
            sent=sent,
            streams=max(streams, 1),
            intervals=tuple(
                _rate(one, "sum") or 0.0 for one in intervals if not value_at(one, "sum.omitted")
            ),
            loss=min((_number(end, "sum.lost_percent") or 0.0) / 100, 1.0) if is_udp else None,
            is_loopback=any(
                value_at(one, "local_host") == (value_at(one, "remote_host") or "") for one in ends
            ),
            asked=(_number(start, "target_bitrate") or 0.0) / 8 * streams,
        )


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _number(value: Any, path: str) -> float | None:
    number = value_at(value, path)
    return float(number) if type(number) in (int, float) and 0 <= number < 1e15 else None


def _rate(value: Any, path: str) -> float | None:
    bits = _number(value, f"{path}.bits_per_second")
    return bits and bits / 8
