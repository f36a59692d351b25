"""Checks simdist against real distributed training, on a cluster made of network namespaces.

    sudo .venv/bin/python benchmarks/namespace_cluster.py

Each rank is a node with one core, whose link to a bridge is throttled both ways. The bridge has a
namespace of its own, so the machine's network is never touched. Needs Linux, root, iproute2 and PyTorch.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

SIMDIST = sys.executable, "-m", "simdist"
NIC = "eth0"
BURST_S = 0.001  # of line rate that a link may send at once; any less and timer slack lowers its rate
LONGEST_RUN_S = 300


class Cluster(NamedTuple):
    ranks: int
    megabits_per_s: int
    models: str
    strategies: str


# With more ranks than cores, only trainings that mostly wait for the network say anything.
CLUSTERS = (
    Cluster(2, 1000, "cnn,transformer,mlp", "ddp,fsdp,1f1b,ps"),
    Cluster(2, 200, "transformer", "ddp,fsdp,gpipe,ps"),
    Cluster(4, 200, "mlp", "ddp,fsdp,ps"),
)


@contextmanager
def network(cluster: Cluster) -> Iterator[list[str]]:
    """A namespace for each rank. Deleting a namespace takes its devices with it."""
    switch, *nodes = (f"simdist-{os.getpid()}-{name}" for name in ("switch", *range(cluster.ranks)))
    with ExitStack() as cleanup:
        for namespace in (switch, *nodes):
            cleanup.callback(_remove, namespace)
            _run(f"ip netns add {namespace}")
        _run(f"ip -n {switch} link add name hub up type bridge")
        for rank, node in enumerate(nodes):
            _run(f"ip -n {switch} link add port{rank} type veth peer name {NIC} netns {node}")
            _run(f"ip -n {switch} link set port{rank} master hub up")
            _run(f"ip -n {node} address add {_address(rank)}/24 dev {NIC}")
            _run(f"ip -n {node} link set {NIC} up")
            _run(f"ip -n {node} link set lo up")
            _throttle(node, NIC, cluster.megabits_per_s)
            _throttle(switch, f"port{rank}", cluster.megabits_per_s)
        yield nodes


def _throttle(namespace: str, device: str, megabits_per_s: int) -> None:
    burst_bytes = round(megabits_per_s * 1e6 / 8 * BURST_S)
    limits = f"rate {megabits_per_s}mbit burst {burst_bytes} latency 50ms"
    _run(f"tc -n {namespace} qdisc add dev {device} root tbf {limits}")


def _address(rank: int) -> str:
    return f"10.0.0.{rank + 1}"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _remove(namespace: str) -> None:
    """It may not have been made yet."""
    subprocess.run(["ip", "netns", "delete", namespace], check=False, stderr=subprocess.DEVNULL)


def on_every_node(nodes: Sequence[str], *arguments: object) -> str:
    """Runs simdist with the variables that torchrun would set. Returns what rank 0 printed."""
    shared = {"WORLD_SIZE": len(nodes), "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "GLOO_SOCKET_IFNAME": NIC}
    shared |= {"MASTER_ADDR": _address(0), "MASTER_PORT": 29500}
    shared |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # the nodes have no names, and PyTorch would keep saying so
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as cleanup:
        printed, ranks = cleanup.enter_context(tempfile.TemporaryFile("w+")), []
        for rank, node in enumerate(nodes):
            variables = {name: str(value) for name, value in (shared | {"RANK": rank}).items()}
            pinned = "taskset", "--cpu-list", cores[rank % len(cores)]
            command = list(map(str, ("ip", "netns", "exec", node, *pinned, *SIMDIST, *arguments)))
            ranks.append(subprocess.Popen(command, env=os.environ | variables, stdout=printed))
            cleanup.callback(ranks[-1].wait)
            cleanup.callback(ranks[-1].kill)
        _wait_for(ranks)
        printed.seek(0)
        return printed.read()


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    """Gives up as soon as one fails, since the others would wait for it."""
    deadline = time.monotonic() + LONGEST_RUN_S
    while set(statuses := [rank.poll() for rank in ranks]) != {0}:
        if any(statuses) or time.monotonic() > deadline:
            sys.exit(f"The ranks failed or ran out of time; their exit statuses are {statuses}.")
        time.sleep(0.2)


def check(cluster: Cluster, kernels: Path, options: Sequence[str]) -> list[dict[str, Any]]:
    links = kernels.with_name(f"links-{cluster.ranks}-{cluster.megabits_per_s}.json")
    chosen = "--models", cluster.models, "--strategies", cluster.strategies
    with network(cluster) as nodes:
        on_every_node(nodes, "calibrate", "links", "--ranks-per-node", 1, "-o", links, *options)
        printed = on_every_node(nodes, "calibrate", "check", kernels, links, *chosen, "--json", *options)
    result = json.loads(printed)
    for warning in result["warnings"]:
        print(f"{cluster.ranks} ranks at {cluster.megabits_per_s} Mb/s: {warning}", file=sys.stderr)
    return [run | {"cluster": cluster} for run in result["runs"]]


def _error(run: dict[str, Any], source: str) -> float:
    return float(run[source]["step_s"] / run["measured"]["step_s"] - 1)


def markdown(coming: Iterable[dict[str, Any]]) -> Iterator[str]:
    """A row for each run as it comes, and then the errors of them all."""
    sources, runs = ("from_profile", "from_kernels"), []
    yield "| ranks | link | model | strategy | compute | measured | from a profile | from kernels |"
    yield "| ---: | ---: | --- | --- | ---: | ---: | ---: | ---: |"
    for run in coming:
        runs.append(run)
        cluster, measured_s = run["cluster"], run["measured"]["step_s"]
        cells = [cluster.ranks, f"{cluster.megabits_per_s:,} Mb/s", run["model"], run["strategy"]]
        cells += [f"{run['compute_share']:.0%}", f"{measured_s:.3f} s"]
        cells += [f"{run[source]['step_s']:.3f} s ({_error(run, source):+.1%})" for source in sources]
        yield f"| {' | '.join(map(str, cells))} |"
    for label, summary in (("mean error", mean), ("worst", max)):
        errors = (summary(abs(_error(run, source)) for run in runs) for source in sources)
        yield f"| | | {label} | | | | {' | '.join(f'{error:.1%}' for error in errors)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one tiny training, to see that it all works")
    quick = ["--quick"] if parser.parse_args().quick else []
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc", "taskset"))):
        sys.exit("Making network namespaces needs Linux, root, and the commands ip, tc and taskset.")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that these clean up too
        signal.signal(ending, signal.default_int_handler)
    os.environ["OMP_NUM_THREADS"] = "1"
    clusters = [Cluster(2, 1000, "mlp", "ddp")] if quick else CLUSTERS
    try:
        with tempfile.TemporaryDirectory() as folder:
            kernels = Path(folder, "kernels.json")
            calibrate = [*SIMDIST, "calibrate", "--device", "cpu", "-o", str(kernels), *quick]
            subprocess.run(calibrate, check=True, stdout=subprocess.DEVNULL)
            options = "--device", "cpu", *quick
            for line in markdown(run for cluster in clusters for run in check(cluster, kernels, options)):
                print(line, flush=True)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
