"""Checks simdist against real distributed training, on a cluster made of network namespaces.

    .venv/bin/python benchmarks/namespace_cluster.py

Each rank is a node, whose link to a bridge is throttled both ways. The machine's own network is never
touched, and nothing outlasts this process. Needs Linux, iproute2, PyTorch, and root or user namespaces.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from namespaces import isolate, network, on_every_node

from simdist.prediction.verdict import last_paying_size

SIMDIST = sys.executable, "-m", "simdist"
SOURCES = "from_profile", "from_kernels"
TIE = 0.05  # two runs whose measured rates are this close have no order
MIB = 2**20

# Where ranks outnumber cores, timed waits stand in for a GPU. Each layer's forward time, and its weights.
STAND_INS = {
    "even-1": [(0.012, MIB // 8)] * 8,
    "even-3": [(0.016, MIB // 2)] * 6,
    "even-8": [(0.005, MIB)] * 8,
    "even-32": [(0.008, 4 * MIB)] * 8,
    "wide-head": [(0.025, MIB // 32)] * 3 + [(0.004, MIB), (0.002, MIB // 4)],  # like VGG
    "wide-input": [(0.002, 8 * MIB)] + [(0.012, MIB)] * 5,  # like a model with a large embedding
}


class Launch(NamedTuple):
    ranks: int
    models: str
    strategies: str


class Links(NamedTuple):
    """They are calibrated once, on `ranks`, whatever the size of the launches."""

    ranks: int
    launches: Sequence[Launch]


_CURVES = "ddp ps ps+overlap ps+sharded"
LINKS = {
    100: Links(
        3,
        [
            Launch(
                3,
                "wide-head",
                "ddp fsdp local-sgd ps ps+sharded+whole+overlap ps+dedicated+overlap+fp16 "
                "ps+overlap+slow+backup ps+dedicated+async+uneven ps+sharded+bounded+slow",
            )
        ],
    ),
    # At twice this rate, eight ranks would need three cores for their traffic alone.
    250: Links(4, [Launch(n, "even-1 even-3", _CURVES if n > 1 else "alone") for n in (1, 2, 4, 8)]),
    1000: Links(
        4,
        [
            Launch(
                4,
                "even-8",
                "ddp ddp+fp16 fsdp local-sgd ps ps+fp16 ps+overlap ps+sharded ps+sharded+overlap "
                "ps+dedicated ps+sharded+dedicated ps+dedicated+slow ps+dedicated+slow+backup "
                "ps+async+uneven ps+dedicated+async+uneven+slow ps+dedicated+bounded+uneven "
                "ps+dedicated+bounded+slow",
            )
        ],
    ),
    1500: Links(2, [Launch(2, "cnn transformer mlp", "ddp fsdp 1f1b local-sgd ps ps+sharded+overlap")]),
    2500: Links(
        5,
        [
            Launch(
                5,
                "wide-input",
                "ddp ddp+slow fsdp local-sgd+slow ps+overlap ps+sharded+fp16 ps+sharded+dedicated+whole "
                "ps+dedicated+overlap+slow+backup ps+dedicated+overlap+async+uneven "
                "ps+overlap+bounded+uneven",
            )
        ],
    ),
    10_000: Links(
        2,
        [Launch(2, "even-32", "ddp fsdp gpipe local-sgd ps ps+dedicated ps+sharded+overlap ps+async+uneven")],
    ),
}
QUICK = {1000: Links(2, [Launch(2, "even-8", "ddp ps+dedicated")])}


class Run(NamedTuple):
    ranks: int
    megabits_per_s: int
    result: dict[str, Any]  # as `simdist calibrate check --json` prints it

    @property
    def model(self) -> str:
        return Path(self.result["model"]).stem

    @property
    def strategy(self) -> str:
        return str(self.result["strategy"])

    def error(self, source: str, quantity: str = "step_s") -> float:
        """Of one of the `SOURCES`."""
        return float(self.result[source][quantity] / self.result["measured"][quantity] - 1)

    def samples_per_s(self, source: str) -> float:
        """As `measured`, or by one of the `SOURCES`."""
        return float(self.result["samples_per_step"] / self.result[source]["step_s"])


def check(megabits_per_s: int, links: Links, options: Sequence[str]) -> Iterator[Run]:
    """Calibrates the links, and then predicts and makes each run. The kernels are calibrated already."""
    path = f"links-{megabits_per_s}.json"
    with network(links.ranks, megabits_per_s) as nodes:
        on_every_node(nodes, [*SIMDIST, "calibrate", "links", "--ranks-per-node", 1, "-o", path, *options])
    for ranks, models, strategies in links.launches:
        models = ",".join(_stand_in(name) if name in STAND_INS else name for name in models.split())
        chosen = "--models", models, "--strategies", strategies, "--json", *options
        with network(ranks, megabits_per_s) as nodes:
            text = on_every_node(nodes, [*SIMDIST, "calibrate", "check", "kernels.json", path, *chosen])
        Path(f"runs-{megabits_per_s}-{ranks}.json").write_text(text)
        printed = json.loads(text)
        for warning in [*printed["warnings"], f"The machine's load is {os.getloadavg()[0]:.1f}."]:
            print(f"{ranks} ranks at {megabits_per_s} Mb/s: {warning}", file=sys.stderr)
        yield from (Run(ranks, megabits_per_s, result) for result in printed["runs"])


def _stand_in(name: str) -> str:
    rows = "".join(f"{forward_s},{2 * forward_s},{size},65536,8\n" for forward_s, size in STAND_INS[name])
    Path(f"{name}.csv").write_text(f"forward_s,backward_s,param_bytes,output_bytes,batch\n{rows}")
    return f"{name}.csv"


def markdown(coming: Iterable[Run]) -> Iterator[str]:
    """A row for each run as it comes, and then the scores of them all."""
    yield "| link | ranks | model | strategy | step | from a profile | from kernels | staleness | predicted |"
    yield "| ---: | ---: | --- | --- | ---: | ---: | ---: | ---: | ---: |"
    runs = []
    for run in coming:
        runs.append(run)
        cells = [f"{run.megabits_per_s:,} Mb/s", run.ranks, run.model, run.strategy]
        cells += [f"{run.result['measured']['step_s']:.3f} s", *(f"{run.error(one):+.1%}" for one in SOURCES)]
        yield _row(*cells, *(_staleness(run.result[source]) for source in ("measured", "from_profile")))
    yield "\n| score | from a profile | from kernels |\n| --- | --- | --- |"
    for label, score in scores(runs).items():
        yield _row(label, *map(score, SOURCES))


def scores(runs: Sequence[Run]) -> dict[str, Callable[[str], str]]:
    """By what it says, each score that these runs allow, as a function of the source of predictions."""
    waiting = [run for run in runs if run.model in STAND_INS]
    stale = [run for run in runs if run.result["measured"]["staleness"]]
    errors = {
        "step time": (runs, "step_s"),
        "step time of stand-ins": (waiting, "step_s"),
        "step time of real nets": ([run for run in runs if run not in waiting], "step_s"),
        "mean staleness": (stale, "staleness"),
        "the worst worker's staleness": (stale, "staleness_worst"),
    }
    found: dict[str, Callable[[str], str]] = {
        f"{label}, {len(own)} runs: mean error; worst": partial(_mean_and_worst, own, quantity)
        for label, (own, quantity) in errors.items()
        if own
    }
    found["servers against all-reduce: pairs in the right order"] = partial(_right_orders, runs)
    for (model, strategy), curve in _curves(runs).items():
        measured = _last_paying(curve, "measured")
        found[f"{model}, {strategy}: the last size that pays is {measured}"] = partial(_last_paying, curve)
    return found


def _mean_and_worst(runs: Sequence[Run], quantity: str, source: str) -> str:
    errors = [abs(run.error(source, quantity)) for run in runs]
    return f"{mean(errors):.1%}; {max(errors):.1%}"


def _right_orders(runs: Sequence[Run], source: str) -> str:
    """Each run of servers is set against DDP on the same machines, with the same slow or uneven workers."""

    def setting(run: Run) -> object:
        return run.ranks, run.megabits_per_s, run.model, "slow" in run.strategy, "uneven" in run.strategy

    def gain(pair: tuple[Run, Run], source: str) -> float:
        return pair[0].samples_per_s(source) / pair[1].samples_per_s(source) - 1

    served, summed = ([run for run in runs if run.strategy.startswith(kind)] for kind in ("ps", "ddp"))
    pairs = [pair for pair in itertools.product(served, summed) if setting(pair[0]) == setting(pair[1])]
    right = {n for n, pair in enumerate(pairs) if gain(pair, source) * gain(pair, "measured") > 0}
    clear = {n for n, pair in enumerate(pairs) if abs(gain(pair, "measured")) > TIE}
    return f"{len(right)} of {len(pairs)}; {len(right & clear)} of the {len(clear)} over {TIE:.0%} apart"


def _curves(runs: Sequence[Run]) -> dict[tuple[str, str], list[Run]]:
    alone = {(run.model, run.megabits_per_s): run for run in runs if run.ranks == 1}
    curves: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        if run.ranks > 1 and (first := alone.get((run.model, run.megabits_per_s))):
            curves.setdefault((run.model, run.strategy), [first]).append(run)
    return curves


def _last_paying(curve: Sequence[Run], source: str) -> str:
    return str(last_paying_size({run.ranks: run.samples_per_s(source) for run in curve}))


def _staleness(result: dict[str, Any]) -> str:
    return f"{result['staleness']:.2f} ({result['staleness_worst']:.2f})" if result["staleness"] else ""


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--links", type=int, nargs="+", choices=LINKS, default=LINKS, help="only these, in Mb/s"
    )
    parser.add_argument("--quick", action="store_true", help="two brief trainings, to see that it all works")
    parser.add_argument("--keep", type=Path, help="a new folder for the calibrations and the results")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} is there already")
    isolate()
    chosen = QUICK if arguments.quick else {rate: LINKS[rate] for rate in arguments.links}
    options = "--device", "cpu", *["--quick"] * arguments.quick
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = arguments.keep or Path(tempfile.gettempdir(), "results")
    folder.mkdir(parents=True)
    os.chdir(folder)
    subprocess.run(
        [*SIMDIST, "calibrate", "-o", "kernels.json", *options], check=True, stdout=subprocess.DEVNULL
    )
    for line in markdown(run for rate, links in chosen.items() for run in check(rate, links, options)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
