import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from simdist import ScenarioError, SimulationError, workers
from simdist.workers import Packer, pool


def worker_processes(parent):
    return [child for child in parent.children() if "LokyProcess" in " ".join(child.cmdline())]


def test_little_work_stays_in_this_process():
    seen = []
    with pool() as running:
        results = running.map(lambda n: (n * n, os.getpid()), range(3), lambda *step: seen.append(step))
    assert results == [(0, os.getpid()), (1, os.getpid()), (4, os.getpid())]
    assert seen == [(0, 3), (1, 3), (2, 3), (3, 3)]


def test_much_work_moves_to_processes_and_survives_one_death(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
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
        with pytest.raises(SimulationError, match="a worker process died"):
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


@pytest.mark.parametrize("named_by", ["function", "task"])
def test_a_worker_refuses_work_whose_file_it_lacks_or_has_otherwise(tmp_path, named_by):
    config = tmp_path / "config.json"
    config.write_text("{}")
    function, task = (partial(max, str(config)), "") if named_by == "function" else (len, {"in": tmp_path})
    parcel = Packer(function, checked=True).pack(task)
    assert workers.unpack(pickle.loads(parcel)) == function(task)
    config.write_text("{ }")
    with pytest.raises(ScenarioError, match=f"has another {tmp_path}"):
        pickle.loads(parcel)
    config.unlink()
    with pytest.raises(ScenarioError, match=f"cannot read {tmp_path}"):
        pickle.loads(parcel)


def test_an_address_that_dask_cannot_read_is_refused():
    pytest.importorskip("distributed")
    with (
        pytest.raises(ScenarioError, match="expected an address such as"),
        pool(scheduler="no-such://scheme"),
    ):
        pass


def test_a_worker_refuses_work_for_another_simdist(monkeypatch):
    parcel = Packer(abs, checked=True).pack(-1)
    monkeypatch.setattr(workers, "build", lambda: "9.9+other")
    with pytest.raises(ScenarioError, match=r"has simdist 9\.9\+other"):
        pickle.loads(parcel)


@pytest.mark.parametrize(
    ("count", "scheduler", "cause"),
    [
        (0, None, "from 1 up"),
        (True, None, "from 1 up"),
        (2, "inproc://unused", "cannot be combined"),
        (None, 8786, "expected a Dask scheduler"),
        (None, "inproc://unused", r'pip install "dask\[distributed\]"'),
    ],
)
def test_a_pool_that_cannot_be_had_is_refused(monkeypatch, count, scheduler, cause):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ScenarioError, match=cause), pool(count, scheduler):
        pass
