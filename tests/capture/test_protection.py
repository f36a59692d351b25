"""Each test runs a script under `protect`, in a process of its own and in a folder with a user's files."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parents[2]
START = """
import json, os, shutil, subprocess, sys
from pathlib import Path
from pytest import raises
from simdist import ScenarioError
from simdist_calibration.capture.protection import protect
"""


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {', '.join(modules)}")


def snapshot(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "home"
    (home / "out/old").mkdir(parents=True)
    (home / "out/model.pt").write_text("real")
    (home / "out/old/log.txt").write_text("first\n")
    (home / "latest").symlink_to("out/old")
    return home


@pytest.fixture
def run(tmp_path, home):
    """Runs a script, checks that the user's files are as they were, and gives what was held back."""

    def run(script, is_protected=True, **variables):
        start = f"held = protect(Path({str(tmp_path / 'scratch')!r}))" if is_protected else "held = ()"
        code = f"{START}\n{start}\n{dedent(script)}\nprint(json.dumps(list(held)))"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "calibration", tmp_path / "site-packages"])),
            "HOME": str(home),
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0" if "HF_ENDPOINT" in variables else "1",
        }
        before = snapshot(home)
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=home,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert not is_protected or snapshot(home) == before
        return set(json.loads(done.stdout.splitlines()[-1]))

    return run


@pytest.fixture
def server():
    """Stands for the Hub and any other site. It serves one small file under every name."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            seen.append((self.command, self.path))
            body = b'{"a": 1}'
            self.send_response(200)
            for name, value in {"Content-Length": len(body), "ETag": "e", "X-Repo-Commit": "a" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", seen
        site.shutdown()


def test_a_script_reads_back_what_it_wrote(run, home):
    (home / "helper.py").write_text("")
    held = run("""
        import helper, logging, tarfile, tempfile, numpy as np
        Path("out/model.pt").write_text("fake")
        assert Path("out/model.pt").read_text() == "fake"
        logging.basicConfig(filename="latest/log.txt", format="%(message)s")
        logging.error("second")
        assert Path("out/old/log.txt").read_text() == "first\\nsecond\\n"
        os.makedirs("new/run")
        np.save("new/run/a.npy", np.arange(3))
        assert np.load("new/run/a.npy", mmap_mode="r").sum() == 3
        with tarfile.open("new/all.tar", "w") as archive:
            archive.add("out")
        with tempfile.NamedTemporaryFile(dir="out") as file:
            assert os.path.exists(file.name)
        assert sorted(os.listdir("out")) == ["model.pt", "old"]
        with open(os.devnull, "w") as file, open("/dev/stderr", "w") as errors:
            print(file=file), print(file=errors)
        os.chdir("new/run")
        assert Path.cwd() == Path.home().resolve() / "new/run"
        assert Path("../../out/model.pt").read_text() == "fake"
    """)
    assert str(home.resolve() / "out/model.pt") in held


def test_file_calls_behave_as_on_the_real_disk(run):
    """The same random calls give the same results and errors with the overlay and, after it, without."""
    script = """
        import random
        names = ["out", "out/old", "out/model.pt", "out/old/log.txt", "latest/log.txt", "a", "a/old", "a/b"]
        def append(a, b):
            with open(a, "a") as file:
                file.write(b)
        calls = [
            append, append, os.rename, os.replace, shutil.copy2, os.rename,
            lambda a, b: Path(a).write_text(b), lambda a, b: Path(a).touch(exist_ok=False),
            lambda a, b: os.mkdir(a), lambda a, b: os.makedirs(a), lambda a, b: os.remove(a),
            lambda a, b: os.rmdir(a), lambda a, b: shutil.rmtree(a), lambda a, b: os.chmod(a, 0o700),
        ]
        held = []
        for case in range(150):
            os.chdir(Path.home() / f"cases/{case}")
            choose = random.Random(case).choice
            for step in range(15):
                call, a, b = choose(calls), choose(names), choose(names)
                try:
                    failed = call(a, b) and False
                except OSError:
                    failed = True
                tree = sorted((str(p), p.is_file() and p.read_text()) for p in Path().rglob("*"))
                held.append(str((100 + case, 10 + step, a, b, bool(failed), tree)))
    """
    copies = """
        for case in range(150):
            shutil.copytree("out", f"cases/{case}/out")
            os.symlink("out/old", f"cases/{case}/latest")
    """
    run(copies, is_protected=False)
    assert sorted(run(script)) == sorted(run(script, is_protected=False))


def test_a_write_that_is_not_redirected_is_refused(run):
    run("""
        import io, posix
        raises(PermissionError, io.FileIO, "out/model.pt", "w").match("capture")
        raises(PermissionError, posix.remove, "out/model.pt").match("capture")
    """)


def test_the_kernel_refuses_writes_of_native_code(run):
    import ctypes

    if sys.platform != "linux" or ctypes.CDLL(None).syscall(444, None, 0, 1) < 2:
        pytest.skip("needs Landlock")
    run("""
        import ctypes
        assert ctypes.CDLL(None).unlink(b"out/model.pt") == ctypes.CDLL(None).creat(b"new", 0o600) == -1
    """)


def test_a_database_is_changed_only_in_its_copy(run):
    run("import sqlite3; sqlite3.connect('runs.db').execute('create table runs(loss)')", is_protected=False)
    run("""
        import sqlite3
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (1)")
        assert sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall()
    """)


@needs("torch", "safetensors", "tokenizers")
def test_checkpoints_of_fake_weights(run, tmp_path):
    run("""
        import torch, tokenizers, torch.distributed.checkpoint as dcp
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file, save_model
        from torch._subclasses import FakeTensorMode
        torch.save(torch.arange(3), "data.pt"), save_file({"a": torch.arange(3)}, "data.safetensors")
        assert torch.load("data.pt").tolist() == load_file("data.safetensors")["a"].tolist() == [0, 1, 2]
        with FakeTensorMode():
            net = torch.nn.Linear(8192, 4096)
            torch.save({"net": net.state_dict(), "step": 3}, "out/model.pt")
            save_model(net, "out/model.safetensors")
            dcp.save(net.state_dict(), checkpoint_id="out/step-1")
            dcp.async_save(net.state_dict(), checkpoint_id="out/step-2").result()
        saved = torch.load("out/model.pt")
        assert saved["step"] == 3 and saved["net"]["weight"].shape == (4096, 8192)
        assert safe_open("out/model.safetensors", "pt").get_slice("weight").get_shape() == [4096, 8192]
        assert os.path.isdir("out/step-2")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        tokenizer.save("out/tokenizer.json"), tokenizer.model.save("out")
        assert tokenizers.Tokenizer.from_file("out/tokenizer.json").get_vocab() == {"a": 0}
        raises(ScenarioError, torch.hub.download_url_to_file, "file:///net.pth", "net.pth").match("net.pth")
    """)
    assert sum(path.stat().st_blocks * 512 for path in (tmp_path / "scratch").rglob("*")) < 1e6


@needs("h5py")
def test_hdf5(run):
    run("""
        import h5py
        with h5py.File("out/model.pt", "w") as file:
            file["a"] = [1, 2]
        assert list(h5py.File("out/model.pt")["a"]) == [1, 2]
    """)


def test_programs_seem_to_succeed_and_only_queries_run(run):
    held = run("""
        assert os.system("rm -rf out") == os.system("uname; rm -rf out") == 0
        assert subprocess.check_output(["echo", "ran"]) == b""
        assert subprocess.check_output("uname\\necho ran", shell=True) == b""
        subprocess.run(["tee", "out/model.pt"], input=bytes(10**6), check=True)
        assert subprocess.check_output(["uname", "-s"], text=True).strip() == os.uname().sysname
        raises(PermissionError, os.execv, "/bin/echo", ["echo"])
    """)
    assert {"the program rm", "the program tee"} <= held


def test_workers_run_and_are_protected(run):
    run("""
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(Path.write_text, (Path("out/model.pt"), "fake"))
        assert Path("out/model.pt").read_text() == "fake"
    """)


@needs("requests")
def test_nothing_is_sent(run, server):
    url, seen = server
    held = run(f"""
        import requests, socket, urllib.request
        assert requests.post("{url}/hook", json=[1]).json() == {{}}
        assert urllib.request.urlopen("{url}/hook", b"loss").status == 200
        raises(requests.ConnectionError, requests.get, "{url}/ping")
        raises(ScenarioError, urllib.request.urlretrieve, "{url}/net.ckpt").match("net.ckpt")
        assert socket.socket().connect_ex(("127.0.0.1", {url.rpartition(":")[2]})) != 0
    """)
    assert not seen
    assert "a post to 127.0.0.1" in held


@needs("huggingface_hub")
def test_the_hub_gives_configurations_but_no_weights_and_takes_nothing(run, server, tmp_path):
    url, seen = server
    script = """
        from huggingface_hub import HfApi, create_repo, hf_hub_download, upload_folder
        config = Path(hf_hub_download("a/b", "config.json"))
        assert json.loads(config.read_text()) == {"a": 1}
        config.write_text("overwritten by the script")
        assert Path(hf_hub_download("a/c", "config.json", local_dir="out")).read_text() == '{"a": 1}'
        raises(ScenarioError, hf_hub_download, "a/b", "model.safetensors").match("a/b/model.safetensors")
        assert create_repo("a/new").repo_id == "a/new"
        upload_folder(repo_id="a/new", folder_path="out", run_as_future=True).result()
        HfApi().delete_repo("a/b")
    """
    run(script, HF_ENDPOINT=url)
    assert {method for method, _ in seen} == {"HEAD", "GET"}
    assert not any("safetensors" in path for _, path in seen)
    assert [path.read_text() for path in (tmp_path / "hf/hub").rglob("config.json")] == ['{"a": 1}']


@needs("datasets", "aiohttp")
def test_data_sets_are_cached_but_not_what_is_computed_from_them(run, server, tmp_path):
    script = """
        import datasets, pyarrow.parquet as parquet
        data = datasets.load_dataset("json", data_files=os.environ["SITE"] + "/a.json")["train"]
        data.map(lambda row: {"b": 2}).save_to_disk("out/data")
        assert datasets.load_from_disk("out/data").map(lambda row: {"c": 3})[0] == {"a": 1, "b": 2, "c": 3}
        data.push_to_hub("a/b")
        parquet.write_table(data.data.table, "out/model.pt")
        assert parquet.read_table("out/model.pt").num_rows == 1
    """
    run(script, SITE=server[0], HF_ENDPOINT=f"{server[0]}/hub", HF_UPDATE_DOWNLOAD_COUNTS="0")
    assert [path.name for path in (tmp_path / "hf").rglob("*.arrow")] == ["json-train.arrow"]


def test_trackers_are_stand_ins_that_hand_settings_back(run, tmp_path, home):
    (tmp_path / "site-packages").mkdir()
    for name in ("swanlab", "clearml"):
        (tmp_path / f"site-packages/{name}.py").write_text("raise SystemExit('the real one ran')")
    (home / "aim.py").write_text("target = 3")
    held = run("""
        import aim, swanlab
        from clearml.task import Task
        with raises(KeyError), swanlab.init(config={"batch": 8}) as run:
            run["loss"].append(1.0)
            assert swanlab.config.batch == run.config["batch"] == 8
            raise KeyError
        assert Task.init().connect({"batch": 4}) == {"batch": 4}
        assert aim.target == 3
    """)
    assert held == {"swanlab", "clearml"}


@needs("wandb")
def test_wandb_is_disabled_whatever_the_script_asks(run, server):
    script = """
        import wandb
        assert wandb.login(key="0" * 40)
        run = wandb.init(mode="online", config={"batch": 8})
        wandb.log({"loss": 1.0})
        assert wandb.config.batch == 8 and run.disabled
        wandb.finish()
    """
    assert "wandb" in run(script, WANDB_BASE_URL=server[0])
    assert not server[1]


@needs("transformers", "mlflow", "wandb", "tensorboard")
def test_a_trainer_that_logs_saves_and_pushes(run, server):
    script = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        net = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8))
        arguments = TrainingArguments(
            "out", max_steps=3, save_steps=1, save_total_limit=1, logging_steps=1, push_to_hub=True,
            hub_model_id="a/b", report_to=["mlflow", "wandb", "tensorboard"],
        )
        Trainer(net, arguments, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8).train()
        assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]
    """
    url, seen = server
    assert {"mlflow", "wandb"} <= run(script, HF_ENDPOINT=url, MLFLOW_TRACKING_URI=url, WANDB_BASE_URL=url)
    assert {method for method, _ in seen} <= {"GET", "HEAD"}


@needs("lightning", "mlflow", "wandb", "tensorboard")
def test_lightning_with_its_loggers_and_a_loader_with_workers(run, server):
    script = """
        import lightning, torch
        from lightning.pytorch import loggers
        from lightning.pytorch.demos.boring_classes import BoringModel
        logs = [loggers.CSVLogger("out"), loggers.TensorBoardLogger("out"), loggers.WandbLogger()]
        trainer = lightning.Trainer(max_epochs=2, logger=[*logs, loggers.MLFlowLogger()], log_every_n_steps=1)
        trainer.fit(BoringModel(), torch.utils.data.DataLoader(torch.ones(4, 32), num_workers=1))
        assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 8
    """
    url, seen = server
    run(script, MLFLOW_TRACKING_URI=url, WANDB_BASE_URL=url)
    assert not seen


def test_a_module_is_patched_once_whenever_it_is_imported(run, home):
    (home / "late.py").write_text("patches = []")
    run("""
        from importlib.util import find_spec
        from simdist_calibration.capture.importing import when_imported
        when_imported("late", lambda module: module.patches.append(1))
        when_imported("late", lambda module: module.patches.append(2))
        assert find_spec("late") and "late" not in sys.modules
        from late import patches
        assert patches == [1, 2]
        when_imported("late", lambda module: module.patches.append(3))
        assert patches == [1, 2, 3]
    """)
