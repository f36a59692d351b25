import os
import shlex
import sys
from pathlib import Path

import pytest

from simdist import ScenarioError

pytest.importorskip("torch")

from simdist_calibration.capture.launch import Launch, read_launch, torchrun_environment

FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 8
fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("train.py").touch()
    Path("pkg").mkdir()
    Path("pkg/__init__.py").write_text("raise SystemExit")


@pytest.fixture
def _accelerate(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("accelerate.commands.launch"), "default_config_file", "none")
    Path("fsdp.yaml").write_text(FSDP)


def read(line, gpus=None, gpus_per_node=None):
    return read_launch(shlex.split(line), gpus, gpus_per_node)


@pytest.mark.parametrize("start", ["", "python", "python3.11 -u -W ignore -Xdev", "env python -uB"])
def test_a_plain_script(start):
    assert read(f"{start} train.py -m 1") == Launch("train.py", arguments=("-m", "1"))


def test_a_module_its_python_and_its_variables():
    launch = read(f"A=1 env B=x=y CUDA_VISIBLE_DEVICES=0,1 {sys.executable} -um pkg.train x")
    assert launch == Launch("pkg.train", True, ("x",), {"A": "1", "B": "x=y"}, interpreter=sys.executable)


def test_a_console_script(tmp_path, monkeypatch):
    (tmp_path / "trainer").write_text("#!/usr/bin/env python3")
    (tmp_path / "trainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read("trainer sft") == Launch(str(tmp_path / "trainer"), arguments=("sft",))


@pytest.mark.parametrize(
    ("line", "given", "counts"),
    [
        ("python train.py", (64, None), (64, 8)),
        ("python train.py", (4, 8), (4, 4)),
        ("torchrun train.py", (None, None), (1, 1)),
        ("torchrun train.py", (64, None), (64, 8)),
        ("torchrun --nproc_per_node 4 --nnodes 1:3 train.py", (None, None), (12, 4)),
        ("torchrun --nproc-per-node=4 train.py", (64, None), (64, 4)),
        ("torchrun --nproc-per-node=8 train.py", (2, None), (2, 2)),
        ("python -m torch.distributed.run --nproc-per-node 8 -m pkg.train", (None, 4), (8, 4)),
        ("CUDA_VISIBLE_DEVICES=1,2 torchrun --nproc-per-node gpu train.py", (None, None), (2, 2)),
    ],
)
def test_counts(line, given, counts):
    launch = read(line, *given)
    assert (launch.gpus, launch.gpus_per_node, launch.is_distributed) == (*counts, True)
    assert launch.environment == torchrun_environment(*counts)
    assert launch.environment["WORLD_SIZE"] == str(counts[0])


def test_the_old_launcher_passes_the_rank_as_an_argument():
    assert read("python -m torch.distributed.launch train.py x").arguments == ("--local-rank=0", "x")
    assert read("python -m torch.distributed.launch --use_env train.py x").arguments == ("x",)


@pytest.mark.usefixtures("_accelerate")
def test_accelerate_reads_its_file_and_flags_win():
    before = dict(os.environ)
    launch = read(
        "A=1 accelerate launch --config_file fsdp.yaml --fsdp_reshard_after_forward false train.py x"
    )
    assert (launch.script, launch.arguments, launch.gpus, launch.gpus_per_node) == ("train.py", ("x",), 8, 4)
    expected = {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "FSDP_VERSION": "2",
        "FSDP_RESHARD_AFTER_FORWARD": "false",
    }
    assert launch.environment.items() >= (expected | {"A": "1", "WORLD_SIZE": "8"}).items()
    assert "PATH" not in launch.environment
    assert dict(os.environ) == before


@pytest.mark.usefixtures("_accelerate")
@pytest.mark.parametrize(
    ("line", "gpus", "counts"),
    [
        ("accelerate launch", None, (1, 1)),
        ("accelerate launch", 16, (16, 8)),
        ("accelerate launch --num_processes 4", None, (4, 4)),
        ("accelerate launch --num_processes 1", 16, (16, 8)),
        ("CUDA_VISIBLE_DEVICES=0,1,2 accelerate launch", None, (3, 3)),
        ("python -m accelerate.commands.launch --multi_gpu --gpu_ids 2,3", None, (2, 2)),
    ],
)
def test_accelerate_counts(line, gpus, counts):
    launch = read(f"{line} train.py", gpus)
    assert (launch.gpus, launch.gpus_per_node) == counts
    assert ("RANK" in launch.environment) == launch.is_distributed == (counts[0] > 1)
    assert "CUDA_VISIBLE_DEVICES" not in launch.environment


@pytest.mark.usefixtures("_accelerate")
@pytest.mark.parametrize(
    ("flags", "named"), [("--use_deepspeed", "sync.sharding"), ("--config_file gone.yaml", "gone.yaml")]
)
def test_accelerate_refusals(flags, named):
    with pytest.raises(ScenarioError, match=named):
        read(f"accelerate launch {flags} train.py")


@pytest.mark.parametrize(
    ("line", "gpus", "named"),
    [
        ("", None, "python train.py"),
        ("python", None, "script"),
        ("python missing.py", None, "missing.py"),
        ("torchrun -m missing.train", None, "missing.train"),
        ("/missing/python train.py", None, "/missing/python"),
        ("python -c pass", None, "file"),
        ("deepspeed train.py", None, "sync.sharding"),
        ("srun python train.py", None, "--gpus"),
        ("./train.sh", None, "torchrun"),
        ("torchrun --nonsense train.py", None, "--nonsense"),
        ("torchrun --nproc-per-node many train.py", None, "many"),
        ("torchrun --nproc-per-node gpu train.py", None, "--gpus"),
        ("python train.py", 12, "12"),
        ("python train.py", 0, "at least 1"),
    ],
)
def test_refusals_name_the_cause_or_the_way_round(line, gpus, named):
    with pytest.raises(ScenarioError, match=named):
        read(line, gpus)
