"""Asks a case's question once, as a user of the library, the command line or a notebook would."""

import gc
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import ON_DASK, WARM_UPS, Case, Scenario
from benchmarks.inputs import capture_command, write_inputs

INTERFACES = ("library", "command", "notebook")

_COMMANDS = {"scaling_curve": "predict", "import_files": "import"}  # the rest have their function's name
_FLAGS = {"settings": "set"}
_PLOTTED = ("predict", "scaling_curve", "explain", "sweep", "search", "plan")
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    cpu_s: float  # with that of the processes that it started and waited for
    elapsed_s: float
    peak_bytes: float  # of the largest process


def has_interface(case: Case, interface: str) -> bool:
    """Capturing is only a command."""
    return interface == "command" or case.function != "capture"


def prepare(case: Case) -> None:
    """Writes the files that it and its warm-ups read."""
    for one in (case, *_warm_ups(case)):
        write_inputs(one)


def ask(case: Case, interface: str) -> Usage:
    """Call it in a new process, so that no answer is cached. All but a command are warmed up first."""
    for stale in (*Path().glob("out.*"), *Path().glob("imported*")):  # a command would refuse to replace it
        stale.unlink()
    with _with_cluster(case) as case:
        if interface == "command":
            return usage(partial(run, [sys.executable, "-m", "simdist", *_arguments(case)]))
        answer = _call if interface == "library" else _show
        for warm_up in _warm_ups(case):
            answer(warm_up)
        return usage(partial(answer, case))


def usage(work: Callable[[], object]) -> Usage:
    """What doing it takes."""

    def so_far() -> Usage:
        both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        cpu_s = time.process_time() + both[1].ru_utime + both[1].ru_stime
        return Usage(cpu_s, time.perf_counter(), max(one.ru_maxrss for one in both) * _MAXRSS_BYTES)

    gc.collect()
    before = so_far()
    work()
    after = so_far()
    return Usage(after.cpu_s - before.cpu_s, after.elapsed_s - before.elapsed_s, after.peak_bytes)


def run(command: list[str]) -> str:
    """What it prints. Raises `ChildProcessError`, with its complaint, if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ChildProcessError(done.stderr.strip())
    return done.stdout


def _warm_ups(case: Case) -> list[Case]:
    return [one for one in WARM_UPS if one.function in ("predict", case.function)]


@contextmanager
def _with_cluster(case: Case) -> Iterator[Case]:
    """Its workers have loaded simdist, as those of a standing cluster have."""
    if case.options.get("scheduler") != ON_DASK:
        yield case
        return
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        address = {"scheduler": cluster.scheduler_address}
        warm_up = _warm_ups(case)[-1]
        _call(replace(warm_up, options=warm_up.options | address))
        yield replace(case, options=case.options | address)


def _call(case: Case) -> Any:
    import simdist

    result = getattr(simdist, case.function)(case.subject, **case.options)
    if case.function == "report":
        result.save("out.html")
    return result


def _show(case: Case) -> None:
    """The call, and what a kernel sends to the browser of its result and its figure."""
    from IPython.core.formatters import DisplayFormatter

    import simdist

    formatter, result = DisplayFormatter(), _call(case)
    formatter.format(result)
    if case.function in _PLOTTED:
        simdist.plot(result).to_json()


def _arguments(case: Case) -> list[str]:
    if case.function == "capture":
        return capture_command(case.subject, "out.yaml")
    subject = case.subject
    if isinstance(subject, dict):
        Path(subject := "job.json").write_text(json.dumps(_in_blocks(case.subject)))
    flags = [word for name, value in case.options.items() for word in _flag(name, value)]
    return [_COMMANDS.get(case.function, case.function), *filter(None, [subject]), *flags]


def _in_blocks(scenario: Scenario) -> Scenario:
    """In a file, a dotted key cannot override its block."""
    blocks: Scenario = {}
    for key, value in scenario.items():
        block, _, inner = key.partition(".")
        blocks[block] = blocks.get(block, {}) | {inner: value} if inner else value
    return blocks


def _flag(name: str, value: Any) -> list[str]:
    def spelled(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    flag = f"--{_FLAGS.get(name, name)}"
    if isinstance(value, dict):
        return [f"{flag}={key}={spelled(one)}" for key, one in value.items()]
    return [flag if value is True else f"{flag}={spelled(value)}"]
