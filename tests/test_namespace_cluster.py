"""The benchmark of real training: its scores, and that its cluster ends with it. No figure is judged here."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

TWO_WAITING_RANKS = """
import sys
from namespaces import isolate, network, on_every_node

isolate()
with network(2, 100) as nodes:
    on_every_node(nodes, ["sh", "-c", "touch started-$RANK; sleep 60 & wait"])
"""


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return __import__("namespace_cluster")


def made_up(benchmark, ranks, strategy, measured_s, predicted_s):
    result = {"model": "even-1.csv", "strategy": strategy, "samples_per_step": ranks}
    steps_s = {"measured": measured_s, "from_profile": measured_s, "from_kernels": predicted_s}
    return benchmark.Run(
        ranks, 100, result | {k: {"step_s": s, "staleness": None} for k, s in steps_s.items()}
    )


def test_the_scores_notice_a_wrong_order_and_a_wrong_size(benchmark):
    rows = [(1, "alone", 1, 1), (2, "ddp", 1.25, 1.25), (2, "ps", 2.5, 1)]
    scores = benchmark.scores([made_up(benchmark, *row) for row in rows])

    def score(words):
        [found] = (one for label, one in scores.items() if label.startswith(words))
        return found("from_profile"), found("from_kernels")

    assert score("step time, 3 runs") == ("0.0%; 0.0%", "20.0%; 60.0%")
    assert [one[:6] for one in score("servers against all-reduce")] == ["1 of 1", "0 of 1"]
    assert score("even-1, ps: the last size that pays is 1") == ("1", "2")


def processes_in(folder):
    def is_there(process):
        try:
            return (process / "cwd").readlink() == folder
        except OSError:
            return False

    return list(filter(is_there, Path("/proc").glob("[0-9]*")))


def comes_true(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def can_make_namespaces():
    if sys.platform != "linux" or not all(map(shutil.which, ("unshare", "ip", "tc", "nsenter", "setpriv"))):
        return False
    trial = ["unshare", "--net", "--pid", "--fork", "--mount-proc", *["--map-root-user"] * bool(os.geteuid())]
    return subprocess.run([*trial, "true"], capture_output=True, check=False).returncode == 0


@pytest.mark.skipif(not can_make_namespaces(), reason="needs Linux's namespaces, and iproute2")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_cluster_leaves_no_process_and_so_no_namespace(tmp_path, name):
    def names():
        return sorted(Path("/sys/class/net").iterdir()), sorted(Path("/run/netns").glob("*"))

    before, variables = names(), os.environ | {"PYTHONPATH": str(BENCHMARKS)}
    # A shell makes its background jobs ignore Ctrl-C.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){TWO_WAITING_RANKS}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=variables) as started:
        are_running = comes_true(lambda: len(list(tmp_path.glob("started-*"))) == 2)
        count = len(processes_in(tmp_path))
        started.send_signal(getattr(signal, name))
    assert are_running and count > 5
    assert comes_true(lambda: not processes_in(tmp_path))
    assert names() == before
