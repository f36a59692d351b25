"""Measures how fast simdist predicts, in CPU time: `python -m benchmarks.speed`.

Machines differ, so every time is also scaled to one on which the yardstick takes 0.06 s.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import simpy

import simdist
from simdist.scenario.settings import examples

Scenario = dict[str, Any]

REFERENCE_YARDSTICK_S = 0.06
ENOUGH_S, MOST_RUNS = 2.0, 7  # a call is repeated until it reaches either
COLD_ARGUMENTS = ["-m", "simdist", "predict", "--model", "resnet50", "--gpu", "v100-16gb-sxm"]


def changed(scenario: Scenario, **sections: dict[str, Any]) -> Scenario:
    return scenario | {name: scenario.get(name, {}) | keys for name, keys in sections.items()}


RESNET: Scenario = {
    "model": "resnet50",
    "cluster": {"preset": "dgx-1-v100", "nodes": 128},
    "training": {"micro_batch": 128, "precision": "fp16"},
}
FSDP: Scenario = {
    "model": "llama3-70b",
    "cluster": {"preset": "dgx-h100", "nodes": 32},
    "training": {"micro_batch": 1, "seq_len": 8192, "recompute": "full"},
    "sync": {"sharding": "zero3"},
}
GPT3: Scenario = {
    "model": {"layers": 96, "hidden": 12288, "heads": 96, "vocab": 50257},
    "cluster": {"preset": "dgx-a100", "nodes": 128},
    "training": {"micro_batch": 1, "accumulation": 192, "seq_len": 2048, "recompute": "full"},
    "parallel": {"tensor": 8, "pipeline": 16},
}
LLAMA: Scenario = {
    "model": "llama3-405b",
    "cluster": {"preset": "dgx-h100", "nodes": 2048},
    "training": {"micro_batch": 1, "accumulation": 16, "seq_len": 8192},
    "parallel": {"tensor": 8, "sequence": True, "pipeline": 16, "virtual_stages": 8},
    "sync": {"sharding": "zero1"},
}
ASYNCHRONOUS: Scenario = {
    "model": "resnet50",
    "cluster": {"gpu": "v100-16gb-sxm", "nodes": 64, "gpus_per_node": 1, "network": {"bandwidth": "25 Gb/s"}},
    "sync": {"kind": "ps", "mode": "async", "servers": 8, "colocated": False},
}
CROWDED = changed(ASYNCHRONOUS, cluster={"nodes": 256})


@dataclass(frozen=True)
class Case:
    name: str
    target_s: float
    scenario: Scenario
    exact_is_affordable: bool = False


CASES = (
    Case("ResNet-50, all-reduce, 1,024 GPUs", 0.01, RESNET, True),
    Case("Llama 3 70B, FSDP, 256 GPUs", 0.03, FSDP, True),
    Case("GPT-3 175B, 8 × 16 × 8, 192 micro-batches", 0.15, GPT3),
    Case("Llama 3 405B, interleaved, 16,384 GPUs", 0.5, LLAMA),
    Case("the same on 131,072", 1.5, changed(LLAMA, cluster={"nodes": 16384})),
    Case("16,384 GPUs with one slow GPU", 2, changed(LLAMA, cluster={"slow_gpus": {5000: 0.7}})),
    Case("64 asynchronous workers, 8 servers", 3, ASYNCHRONOUS, True),
    Case("256 asynchronous workers, 8 servers", 10, CROWDED),
    Case("the same, whole tensors in turn", 10, changed(CROWDED, sync={"placement": "round-robin"})),
)
EXPLAINED = (
    "slow-detector",
    "tiny-on-16-k80s",
    "titan-x-boxes --gpus 8,32 --efficiency 90%",
    "titan-x-boxes --gpus 8,32 --efficiency 90% --model vgg16",
)
SEARCHED = {
    "GPT-3 175B, 1,024 A100s, any framework": "gpt3-175b --set software=null",
    "the same, with Megatron of 2021": "gpt3-175b",
}
GROWTH = {
    "GPT-3 as above": GPT3,
    "10 × the layers": changed(GPT3, model={"layers": 960}),
    "10 × the micro-batches": changed(GPT3, training={"accumulation": 1920}),
    "10 × the GPUs": changed(GPT3, cluster={"nodes": 1280}),
}


def cpu_s(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def yardstick() -> None:
    """100,000 bare SimPy timeouts."""

    def tick() -> Generator[simpy.Event, None, None]:
        for _ in range(100_000):
            yield env.timeout(1)

    env = simpy.Environment()
    env.process(tick())
    env.run()


def best_beside_yardstick(measure: Callable[[], float]) -> tuple[float, float]:
    """The least of several runs of each. They take turns, because a shared machine's speed drifts."""
    times_s: list[float] = []
    yardsticks_s = [cpu_s(yardstick)]
    while len(times_s) < MOST_RUNS and sum(times_s) < ENOUGH_S:
        times_s.append(measure())
        yardsticks_s.append(cpu_s(yardstick))
    return min(times_s), min(yardsticks_s)


def predict_s(scenario: Scenario, *, exact: bool = False) -> float:
    return cpu_s(partial(simdist.predict, scenario, exact=exact))


def in_new_process(arguments: list[str]) -> tuple[float, str]:
    """The CPU time of a whole Python process, and what it printed."""
    before = sum(os.times()[2:4])
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)
    return sum(os.times()[2:4]) - before, done.stdout


def peak_memory(scenario: Scenario) -> str:
    """Of a process that makes this one prediction. Unlike `ru_maxrss`, Linux's figure is not inherited."""
    if sys.platform != "linux":
        return ""
    code = f"import simdist; simdist.predict({scenario!r}); print(open('/proc/self/status').read())"
    kib = in_new_process(["-c", code])[1].partition("VmHWM:")[2].split()[0]
    return f"{int(kib) * 1024 / 1e6:.0f} MB"


def timing_cells(measure: Callable[[], float], target_s: float) -> list[str]:
    seconds, yardstick_s = best_beside_yardstick(measure)
    scaled_s = seconds * REFERENCE_YARDSTICK_S / yardstick_s
    verdict = "" if scaled_s <= target_s else " (missed)"
    return [f"{seconds:.3g} s", f"{yardstick_s:.3f} s", f"{scaled_s:.3g} s", f"{target_s:g} s{verdict}"]


def speed_rows(*, exact: bool) -> Iterator[list[str]]:
    yield ["one prediction", "CPU time", "yardstick", "scaled", "target", "exact mode", "peak memory"]
    for case in CASES:
        cells = timing_cells(partial(predict_s, case.scenario), case.target_s)
        exact_cell = (
            f"{predict_s(case.scenario, exact=True):.3g} s" if exact and case.exact_is_affordable else ""
        )
        yield [case.name, *cells, exact_cell, peak_memory(case.scenario)]
    cold = timing_cells(lambda: in_new_process(COLD_ARGUMENTS)[0], 1)
    yield ["a cold `simdist predict` of a CNN, whole process", *cold, "", ""]


def growth_rows() -> Iterator[list[str]]:
    yield ["job", "CPU time", "yardstick", "growth", "peak memory"]
    base = 0.0
    for name, scenario in GROWTH.items():
        seconds, yardstick_s = best_beside_yardstick(partial(predict_s, scenario))
        base = base or seconds / yardstick_s
        growth = f"{seconds / yardstick_s / base:.1f} ×"
        yield [name, f"{seconds:.3g} s", f"{yardstick_s:.3f} s", growth, peak_memory(scenario)]


def explain_rows() -> Iterator[list[str]]:
    yield ["`simdist explain`, whole process", "CPU time", "yardstick", "scaled", "target"]
    for arguments in EXPLAINED:
        command = ["-m", "simdist", "explain", *arguments.split()]
        yield [f"`{arguments}`", *timing_cells(lambda command=command: in_new_process(command)[0], 5)]


def search_rows() -> Iterator[list[str]]:
    """On one core, so that CPU time is the time waited."""
    yield ["`simdist search`, whole process", "CPU time", "yardstick", "scaled", "target"]
    for name, arguments in SEARCHED.items():
        command = ["-m", "simdist", "search", "--workers", "1", *arguments.split()]
        yield [name, *timing_cells(lambda command=command: in_new_process(command)[0], 30)]


def plan_rows() -> Iterator[list[str]]:
    """In this process, so that its CPU time is all the work. The target is two minutes of two cores."""
    every_size = {"include": str(examples()["plan-70b"]), "plan": {"gpus": None, "max_gpus": 2048}}
    yield ["one plan", "CPU time", "yardstick", "scaled", "target"]
    cells = timing_cells(partial(cpu_s, partial(simdist.plan, every_size, workers=1)), 240)
    yield ["Llama 3 70B, three machines, 8 to 2,048 GPUs", *cells]


def print_table(rows: Iterator[list[str]]) -> None:
    header = next(rows)
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(row), "|", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-exact", action="store_true", help="leave out exact mode")
    print_table(speed_rows(exact=not parser.parse_args().no_exact))
    print_table(growth_rows())
    print_table(explain_rows())
    print_table(search_rows())
    print_table(plan_rows())


if __name__ == "__main__":
    main()
