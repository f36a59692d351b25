"""The output of iperf3, as text or JSON, from the client or the server."""

import re
from statistics import median

from simdist.readers.found import Found
from simdist.readers.links.common import node_rate
from simdist.readers.links.iperf3_trials import BEGINS, LINE, Trial, documents, json_tests, text_tests
from simdist.readers.source import SourceFile, value_at
from simdist.scenario.words import counted, format_rate

UDP_DEFAULT_BYTES_PER_S = 1.1e6 / 8  # of each stream, with a margin
FULL_LOSS = 0.01  # a path that drops this share of a UDP run was full
ONE_STREAM_BYTES_PER_S = 4e9 / 8  # from about here, a single TCP stream may be held by a core or a cloud
UNSTEADY = 0.1

_ERROR = re.compile(r"iperf3: (?:error|interrupt) - (.{1,100})")
_IPERF2 = re.compile(r"Client connecting to \S+, (?:TCP|UDP) port|Server listening on (?:TCP|UDP) port")


def recognises(file: SourceFile) -> bool:
    if found := documents(file):
        return any(isinstance(one, dict) and {"start", "intervals"} <= one.keys() for one in found)
    return any(pattern.search(file.text) for pattern in (BEGINS, _ERROR, _IPERF2, LINE))


def read(file: SourceFile) -> Found:
    tests = [test for test in (json_tests(file) if documents(file) else text_tests(file)) if test.rate >= 1]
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
        return Found("iperf3", summary, facts, warnings=(f"This sets nothing, because {cause}.",))
    warnings = _doubts(test, len(tests))
    settings = {"cluster.network.kind": "ethernet"} | node_rate(file, test.rate, warnings)
    return Found("iperf3", summary, facts, settings, warnings=tuple(warnings))


def _why_empty(file: SourceFile) -> str:
    if _IPERF2.search(file.text):
        return "this is iperf 2, whose output differs; run iperf3"
    reported = _ERROR.findall(file.text) or [value_at(one, "error") for one in documents(file)]
    if error := next(filter(None, reported), None):
        return f"iperf3 failed: {str(error)[:100]!r}"
    return "iperf3, but without its closing totals: the run was stopped or the file is cut short"


def _why_no_capacity(test: Trial) -> str | None:
    if test.is_loopback:
        return "both ends were one machine; run it between two nodes"
    if test.loss is not None and test.loss < FULL_LOSS:
        return "UDP that loses nothing shows only how fast it was sent; run it without -u"
    if test.asked and test.loss is None and test.rate > 0.95 * test.asked:
        return "it reached the rate that -b held it to; run it without -b"
    return None


def _doubts(test: Trial, runs: int) -> list[str]:
    doubts = []
    if runs > 1:
        doubts.append(f"The file holds {runs} runs or directions; the fastest is used.")
    if test.processes > 1:
        doubts.append(f"{test.processes} processes ran at once from one address, so their rates are added.")
    if not test.received:
        doubts.append("The receiver's total is missing, so the sender's is used, which can be a little high.")
    if test.streams == 1 and test.rate > ONE_STREAM_BYTES_PER_S:
        doubts.append("One stream seldom fills so fast a link, and training opens several; try iperf3 -P 8.")
    steady = median(test.intervals) if len(test.intervals) > 2 and test.loss is None else test.rate
    if abs(steady / test.rate - 1) > UNSTEADY:
        doubts.append(
            f"The rate was unsteady: the median interval ran at {format_rate(steady, bits=True)}. A longer "
            "run (-t 60 -O 10) shows what training would get."
        )
    return doubts
