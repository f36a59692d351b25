"""Times simdist, and prints the tables of docs/speed.md: `python -m benchmarks.speed [WORD ...]`.

Each run has a new process, so that nothing is cached from an identical question. Machines differ, so times
are scaled to one on which the yardstick takes 0.06 s. Targets and failures go to standard error.
"""

import argparse
import compileall
import contextlib
import importlib.util
import multiprocessing
import os
import shlex
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import simpy

from benchmarks import cases, sliders
from benchmarks.cases import ROOT, Case, Growth
from benchmarks.interfaces import INTERFACES, Usage, ask, has_interface, prepare, run, usage

T = TypeVar("T")

REFERENCE_YARDSTICK_S = 0.06
ENOUGH_S = 2.0  # a case is not run again once its runs add up to this


def yardstick_s() -> float:
    """The CPU time of 100,000 bare SimPy timeouts."""

    def tick() -> Generator[simpy.Event, None, None]:
        for _ in range(100_000):
            yield env.timeout(1)

    env = simpy.Environment()
    env.process(tick())
    return usage(env.run).cpu_s


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """This one stays small, since a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@dataclass
class Benchmark:
    """Each public method gives the cells of one row of a table, after its name."""

    interfaces: list[str]
    most_runs: int
    verdicts: list[str] = field(default_factory=list)
    yardsticks_s: list[float] = field(default_factory=list)

    def prediction(self, case: Case) -> list[str]:
        used = self._time(case, "library")
        self._judge(case.name, used.peak_bytes, cases.PEAK_TARGETS_BYTES.get(case.name), _megabytes)
        return [_seconds(used.cpu_s), _megabytes(used.peak_bytes)]

    def feature(self, case: Case) -> list[str]:
        used = {one: self._time(case, one) for one in self.interfaces if has_interface(case, one)}
        peak = _megabytes(used["command"].peak_bytes) if "command" in used else ""
        return [*(_seconds(used[one].cpu_s) if one in used else "" for one in INTERFACES), peak]

    def spread(self, case: Case) -> list[str]:
        spread = (replace(case, options=case.options | where) for where in cases.SPREAD_OVER.values())
        return [_seconds(self._time(one, "library").elapsed_s) for one in spread]

    def growth(self, growth: Growth) -> list[str]:
        case = growth.usual
        usual, larger = (self._time(one, "library") for one in (case, replace(case, subject=growth.larger)))
        self._judge(case.name, ratio := larger.cpu_s / usual.cpu_s, growth.target, _times)
        peaks = [_megabytes(one.peak_bytes) for one in (usual, larger)]
        return [_seconds(usual.cpu_s), _seconds(larger.cpu_s), _times(ratio), *peaks]

    def peer(self, command: list[str]) -> list[str]:
        """The command may end by printing the CPU seconds of its one prediction."""

        def one_prediction() -> Usage:
            return Usage(float(run(command).split()[-1]), 0, 0)

        whole = self._best(lambda: usage(partial(run, command)))
        try:
            call = self._best(one_prediction)
        except (ValueError, IndexError):
            call = None
        cells = []
        for theirs, interface in ((call, "library"), (whole, "command")):
            ours_s = self._time(cases.BESIDE_PEERS, interface).cpu_s
            versus = [_seconds(theirs.cpu_s), _times(ours_s / theirs.cpu_s)] if theirs else ["", ""]
            cells += [_seconds(ours_s), *versus]
        return cells

    def redraw(self, notebook: str) -> list[str]:
        before_s = yardstick_s()
        moves = in_new_process(sliders.redraws, notebook)
        scale = self._scale([before_s, yardstick_s()])
        figure_s, words_s, cpu_s = (
            statistics.median(times_s) * scale for times_s in zip(*moves, strict=True)
        )
        slowest_s = max(move.figure_s for move in moves) * scale
        self._judge(f"{notebook}, a redraw", figure_s, cases.REDRAW_TARGET_S, _seconds)
        return [str(len(moves)), *map(_seconds, (figure_s, slowest_s, words_s, cpu_s))]

    def _time(self, case: Case, interface: str) -> Usage:
        in_new_process(prepare, case)
        used = self._best(partial(in_new_process, ask, case, interface))
        self._judge(f"{case.name}, {interface}", used.cpu_s, case.targets_s.get(interface), _seconds)
        return used

    def _best(self, measure: Callable[[], Usage]) -> Usage:
        """The least of several runs, scaled. The yardstick runs between them, as machines drift."""
        runs: list[Usage] = []
        yardsticks_s = [yardstick_s()]
        while len(runs) < self.most_runs and sum(one.elapsed_s for one in runs) < ENOUGH_S:
            runs.append(measure())
            yardsticks_s.append(yardstick_s())
        cpu_s, elapsed_s, peak_bytes = map(min, zip(*runs, strict=True))
        scale = self._scale(yardsticks_s)
        return Usage(cpu_s * scale, elapsed_s * scale, peak_bytes)

    def _scale(self, yardsticks_s: list[float]) -> float:
        self.yardsticks_s.append(min(yardsticks_s))
        return REFERENCE_YARDSTICK_S / min(yardsticks_s)

    def _judge(self, name: str, value: float, target: float | None, shown: Callable[[float], str]) -> None:
        if target is not None:
            verdict = "met" if value <= target else "MISSED"
            self.verdicts.append(f"{verdict:6}  {name}: {shown(value)}, for a target of {shown(target)}")


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _megabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.0f} MB"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio < 10 else 0}f} ×"


def tables(
    benchmark: Benchmark, peers: dict[str, list[str]]
) -> Iterator[tuple[list[str], dict[str, Any], Any]]:
    """Each one's header, what its rows time by their names, and the function that times one."""

    def named(rows: tuple[Case, ...]) -> dict[str, Case]:
        return {case.name: case for case in rows}

    yield ["one prediction", "CPU time", "peak memory"], named(cases.PREDICTIONS), benchmark.prediction
    versus = ["simdist's call", "the peer's", "ratio", "simdist's process", "the peer's", "ratio"]
    yield ["GPT-3 beside a peer", *versus], peers, benchmark.peer
    yield ["feature, CPU time", *INTERFACES, "command's memory"], named(cases.FEATURES), benchmark.feature
    yield ["a sweep, elapsed time", *cases.SPREAD_OVER], named(cases.SPREAD), benchmark.spread
    growths = {growth.usual.name: growth for growth in cases.GROWTH}
    yield ["growth", "usual", "at 10 ×", "ratio", "usual memory", "at 10 ×"], growths, benchmark.growth
    redraw = ["a slider's redraw", "moves", "to the figure", "at worst", "to the last words", "CPU time"]
    yield redraw, cases.NOTEBOOKS_WITH_SLIDERS, benchmark.redraw


def parsed_arguments() -> argparse.Namespace:
    """Of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only rows that have one of these in their name or table's"
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--through", action="append", choices=INTERFACES, help="by default, each interface")
    parser.add_argument("--runs", type=int, default=5, help="the most runs of one case")
    parser.add_argument(
        "--llm-analysis",
        metavar="PYTHON",
        type=os.path.abspath,
        default=sys.executable if importlib.util.find_spec("llm_analysis") else None,
        help="a Python that has llm-analysis",
    )
    parser.add_argument(
        "--calculon",
        metavar="COMMAND",
        type=shlex.split,
        help="runs your checkout of Calculon on GPT-3, with absolute paths. It is timed as a whole process, "
        "and also as a call if the last thing that it prints is that call's CPU seconds",
    )
    return parser.parse_args()


def main() -> None:
    """Exits with status 1 if a row failed, or none was chosen."""
    arguments = parsed_arguments()
    script = str(ROOT / "benchmarks" / "llm_analysis_peer.py")
    peers = {
        "llm-analysis": arguments.llm_analysis and [arguments.llm_analysis, script],
        "Calculon": arguments.calculon,
    }
    benchmark, failures = Benchmark(arguments.through or list(INTERFACES), max(arguments.runs, 1)), []
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "calibration")))
    for package in ("simdist", "calibration"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip does on installing

    def is_chosen(title: str) -> bool:
        return any(word.lower() in title.lower() for word in arguments.words or [""])

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for header, rows, measure in tables(benchmark, peers):
            if not (names := [name for name in rows if rows[name] and is_chosen(f"{header[0]}: {name}")]):
                continue
            _print_row(header)
            _print_row(["---"] * len(header))
            for name in names:
                try:
                    _print_row([name, *([] if arguments.list else measure(rows[name]))])
                except Exception as error:  # such as a missing extra; the other rows are still worth having
                    failures.append(f"FAILED  {name}: {error!r}")
            print()
    if yardsticks_s := benchmark.yardsticks_s:
        print(f"The yardstick took {_seconds(min(yardsticks_s))} to {_seconds(max(yardsticks_s))}.")
    elif not (arguments.list or failures):
        failures.append("No row has any of these words; --list names the rows.")
    print(*dict.fromkeys(benchmark.verdicts), *failures, sep="\n", file=sys.stderr)
    sys.exit(bool(failures))


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
