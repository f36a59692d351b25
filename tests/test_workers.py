import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from simdist import ScenarioError, SimulationError, predict, sweep, workers
from simdist.workers import pool


def worker_processes(parent):
    return [child for child in parent.children() if "LokyProcess" in " ".join(child.cmdline())]


class Elsewhere(ThreadPoolExecutor):
    """Stands for another machine: `differ` is called after a task is sent, and before it runs."""

    def __init__(self, differ):
        super().__init__(1)
        self.differ = differ

    def submit(self, *call):
        self.differ()
        return super().submit(*call)


def test_little_work_stays_in_this_process():
    seen = []
    with pool() as running:
        results = running.map(lambda n: (n * n, os.getpid()), range(3), lambda *step: seen.append(step))
    assert results == [(0, os.getpid()), (1, os.getpid()), (4, os.getpid())]
    assert seen == [(0, 3), (1, 3), (2, 3), (3, 3)]


def test_much_work_moves_to_processes_and_survives_one_death(monkeypatch, tmp_path):
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    here = os.getpid()

    def work(n):
        if os.getpid() == here:
            time.sleep(0.25)
        elif n == 20 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return n, os.getpid() == here

    with pool() as running:
        numbers, at_home = zip(*running.map(work, range(40)), strict=True)
        assert numbers == tuple(range(40)) and (tmp_path / "died").exists()
        assert at_home[0] and not any(at_home[2:])
        with pytest.raises(SimulationError):
            running.map(os._exit, [1, 1])
    assert not worker_processes(psutil.Process())


def test_results_come_as_they_finish_and_an_executor_stays_open(tmp_path):
    def work(n):
        while n == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return 10 // (2 - n)

    with ThreadPoolExecutor(2) as executor:
        with pool(scheduler=executor) as running:
            results = running.as_finished(work, [0, 1])
            first = next(results)
            (tmp_path / "go").touch()
            assert [first, *results] == [(1, 10), (0, 5)]
            with pytest.raises(ZeroDivisionError):
                running.map(work, [2])
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_a_script_needs_no_guard_and_leaves_no_process(tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(
        "import signal, time\n"
        "from simdist.workers import pool\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print('started', flush=True)\n"
        "with pool(2) as running:\n"
        "    for index, _ in running.as_finished(time.sleep, [0, 100, 100]):\n"
        "        print('finished', index, flush=True)\n"
    )
    with subprocess.Popen(
        [sys.executable, script],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["started\n", "finished 0\n"]
            assert len(worker_processes(psutil.Process(process.pid))) == 2
            os.killpg(process.pid, signal.SIGINT) if ending == "ctrl-c" else process.kill()
            _, errors = process.communicate(timeout=50)  # the pipes stay open while any worker lives
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert errors.count("Traceback") == (ending == "ctrl-c")  # the script's own, and none from a worker


@pytest.mark.parametrize("differ", [Path.unlink, lambda path: path.write_text("{ }")])
@pytest.mark.parametrize("named_by", ["function", "task"])
def test_a_worker_refuses_work_whose_file_it_lacks_or_has_otherwise(tmp_path, named_by, differ):
    config = tmp_path / "config.json"
    config.write_text("{}")
    function, task = (partial(max, str(config)), "") if named_by == "function" else (len, {"in": tmp_path})
    with Elsewhere(lambda: None) as executor, pool(scheduler=executor) as running:
        assert running.map(function, [task]) == [function(task)]
        executor.differ = lambda: differ(config)
        with pytest.raises(ScenarioError, match=re.escape(str(tmp_path))):
            running.map(function, [task])


def test_a_worker_needs_no_copy_of_the_scenario_s_own_file(tmp_path):
    (job := tmp_path / "job.yaml").write_text("model: alexnet\ncluster: {gpu: t4, gpus_per_node: 1}")
    step_s = predict(job).step_s
    with Elsewhere(job.unlink) as executor:
        assert list(sweep(job, {"gpus": [1]}, scheduler=executor)["step_s"]) == [step_s]


def test_many_tasks_keep_their_order_and_a_failure_leaves_the_pool_usable():
    with pool(2) as running:
        with pytest.raises(ZeroDivisionError):
            running.map(lambda n: 1 / n, range(3000))
        assert running.map(abs, range(0, -3000, -1)) == list(range(3000))
    assert not worker_processes(psutil.Process())


def test_an_address_that_dask_cannot_read_is_refused():
    pytest.importorskip("distributed")
    with (
        pytest.raises(ScenarioError, match="no-such://scheme"),
        pool(scheduler="no-such://scheme"),
    ):
        pass


def test_a_worker_refuses_work_for_another_simdist(monkeypatch):
    with (
        Elsewhere(lambda: monkeypatch.setattr(workers, "build", lambda: "9.9+other")) as executor,
        pytest.raises(ScenarioError, match=r"9\.9\+other"),
    ):
        sweep("resnet50", {"gpus": [1]}, scheduler=executor)


@pytest.mark.parametrize(
    ("count", "scheduler", "cause"),
    [
        (0, None, "^workers"),
        (True, None, "^workers"),
        (2, "inproc://unused", "^workers.*scheduler"),
        (None, 8786, "^scheduler.*8786"),
        (None, "inproc://unused", r'pip install "dask\[distributed\]"'),
    ],
)
def test_a_pool_that_cannot_be_had_is_refused(monkeypatch, count, scheduler, cause):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ScenarioError, match=cause), pool(count, scheduler):
        pass


def test_quick_tasks_share_a_message_and_slow_ones_do_not_hold_the_others(monkeypatch, tmp_path):
    messages = []

    def work(n):
        with (tmp_path / "runs").open("a") as runs:
            print(n, file=runs)
        return -n

    def sent():
        messages.clear()
        (tmp_path / "runs").write_text("")
        with Elsewhere(lambda: messages.append(1)) as executor, pool(scheduler=executor) as running:
            assert running.map(work, range(640)) == [-n for n in range(640)]
        assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(640))
        return len(messages)

    monkeypatch.setattr(workers, "_LONGEST_BATCH_S", float("inf"))
    assert sent() == 64
    monkeypatch.setattr(workers, "_LONGEST_BATCH_S", -1)
    assert sent() == 640
