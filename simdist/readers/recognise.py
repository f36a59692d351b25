"""Which tool wrote a file, going by its content alone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from simdist.readers import deepspeed, hf_config, pipedream, trace
from simdist.readers.found import Found
from simdist.readers.links import ib_write_bw, iperf3, nccl_tests, p2p, topology
from simdist.readers.logs import hf_trainer, horovod, megatron, mxnet, tf_cnn, torchtitan
from simdist.readers.source import SourceFile, open_source
from simdist.scenario.calibration import KIND as CALIBRATION
from simdist.scenario.errors import ScenarioError
from simdist.scenario.loading import load
from simdist.scenario.schema import LONGEST_STEP_S, SHORTEST_STEP_S

_SCENARIO = re.compile(r"^(model|cluster|baselines|include)(\.[\w.]+)?:(\s|$)", re.MULTILINE)
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)
# With NCCL_DEBUG=INFO, any log may have these.
_ON_SOCKETS = ("Using network Socket", "Using internal Network Socket", "via NET/Socket")
_SMALLEST_SCENARIO = {"model": "gpt2", "cluster.gpu": "cpu"}


class Reader(Protocol):
    """A module that knows one tool's files. It may recognise a lookalike, so as to refuse it by name."""

    def recognises(self, file: SourceFile) -> bool: ...

    def read(self, file: SourceFile) -> Found: ...


# The first that recognises a file reads it.
READERS: list[Reader] = [
    # JSON
    deepspeed,
    trace,
    hf_config,
    iperf3,  # or text
    # text
    nccl_tests,
    topology,
    p2p,
    ib_write_bw,
    pipedream,
    megatron,
    torchtitan,
    tf_cnn,
    horovod,
    mxnet,
    hf_trainer,
]


def read_file(path: Path, given: Mapping[str, Any] | None = None) -> Found:
    """`given` holds dotted keys that settle what the file leaves open. Raises `ScenarioError`."""
    file = open_source(path, given)
    reader = next((reader for reader in READERS if reader.recognises(file)), None)
    if reader is None:
        raise file.refusal(_why_unknown(file))
    found = reader.read(file)
    _check(found, file)
    return replace(found, on_sockets=any(mark in file.text for mark in _ON_SOCKETS))


def _why_unknown(file: SourceFile) -> str:
    document = file.json if isinstance(file.json, dict) else {}
    header = file.text[:10_000].partition("\n")[0].lower()
    if header.startswith("version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    if _WEB_PAGE.match(file.text):
        return "a web page, not the file that it shows; download the raw file"
    if document.get("kind") == CALIBRATION:
        return "a calibration file needs no importing; name it in a scenario as cluster.calibration"
    if "breakdown_s" in document:
        return "a prediction of simdist's, not a measurement"
    if "cluster" in document or _SCENARIO.search(file.text):
        return "this looks like a scenario, which needs no importing; predict it, or name it under `include`"
    if "forward_s" in header and "backward_s" in header:
        return "a profile needs no importing; name it in a scenario as model.profile"
    if "measured." in header:
        return "a table of runs needs no importing; `simdist validate` scores it"
    return file.json_fault or "not a file that simdist can import; `simdist import --help` lists the kinds"


def _check(found: Found, file: SourceFile) -> None:
    """Holds what was read to the limits of what a user may write, so that a damaged file stops here."""
    try:
        for settings in (found.settings, *(run.settings for run in found.runs)):
            load(_SMALLEST_SCENARIO, settings)
    except ScenarioError as error:
        key, cause = error.problems[0].key, error.problems[0].cause
        raise file.refusal(f"it gives a {key} that cannot be right: {cause}") from None
    for run in found.runs:
        if run.step_s and not SHORTEST_STEP_S <= run.step_s <= LONGEST_STEP_S:
            raise file.refusal(f"a step of {run.step_s:.3g} s cannot be right")
