"""Scripts in many styles are captured unchanged, and take the paths that they take on CUDA."""

import json
import subprocess
import sys

import pytest

from simdist import ScenarioError, predict, scaling_curve
from simdist.job.resolve import resolve
from tests.support.capturing import SCRIPTS, captured, flops, names, operators, run_capture, sent_bytes

pytest.importorskip("torch")

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 1024,
    "vocab_size": 2048,
}


@pytest.fixture
def model_folder(tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_a_first_script_harms_none_of_its_users_files(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "net.pt").write_text("a week of training")
    job, file = captured(tmp_path, "python mlp.py")
    assert (tmp_path / "out" / "net.pt").read_text() == "a week of training"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.capture", "job.yaml", "out"]
    assert flops(file) == 2 * 64 * 2048 * (2 * 784 + 3 * 10)  # the images need no gradient
    assert sent_bytes(file) == {"from_host": 64 * 784 * 4}
    result = predict(job)
    assert result.parameters == 785 * 2048 + 2049 * 10
    assert result.samples_per_s == pytest.approx(64 / result.step_s)


def test_ddp_under_torchrun_resizes_to_what_a_new_capture_gives(tmp_path):
    job, file = captured(tmp_path, "torchrun --nnodes 2 --nproc-per-node 4 convnet.py", gpus=None)
    assert (file.gpus, file.resizable_from, file.groups) == (8, 1, (tuple(range(8)),))
    assert sent_bytes(file)["all_reduce"] == 4 * file.parameters + 4  # and the loss
    assert {one.precision for one in operators(file) if "convolution" in one.name} == {"fp16"}
    assert names(file)["_amp_foreach_non_finite_check_and_unscale_"] == 1
    (other := tmp_path / "other").mkdir()
    again, _ = captured(other, "torchrun --nproc-per-node 4 convnet.py", gpus=16)
    resized, new = predict(job, gpus=16), predict(again)
    assert (resized.step_s, resized.memory_bytes) == (new.step_s, new.memory_bytes)
    assert scaling_curve(job, [1, 2, 64])["samples_per_s"].is_monotonic_increasing


def test_a_script_that_divides_its_batch_must_be_captured_again_for_another_size(tmp_path):
    job, _ = captured(tmp_path, "python convnet.py --total", gpus=4)
    with pytest.raises(ScenarioError, match=r"simdist capture --gpus 8 --gpu h100-sxm .*convnet.py --total"):
        predict(job, gpus=8)


def test_a_script_that_needs_a_rank_gets_one_on_a_single_gpu(tmp_path):
    _, file = captured(tmp_path, "python convnet.py")
    assert (file.gpus, file.groups) == (1, ())


def test_accumulation_sends_once_and_autocast_attention_and_dropout_are_cudas(tmp_path):
    _, file = captured(tmp_path, "python gpt.py --checkpoint", gpus=2)
    assert (file.micro_batch, file.accumulation, file.seq_len) == (4, 2, 256)
    assert sent_bytes(file)["all_reduce"] == 4 * file.parameters
    counts = names(file)
    assert counts["_scaled_dot_product_flash_attention"] == counts["native_dropout"] == 2 * 2 * 2
    assert (counts["_scaled_dot_product_flash_attention_backward"], counts["_fused_adamw_"]) == (4, 1)


def test_compiling_is_named_and_widens_the_interval(tmp_path):
    eager = predict(captured(tmp_path, "python gpt.py")[0])
    (other := tmp_path / "other").mkdir()
    compiled = predict(captured(other, "python gpt.py --compile")[0])
    assert eager.estimated_share == 0 < compiled.estimated_share
    assert compiled.step_s_high > eager.step_s_high
    assert any("torch.compile" in text and "software.compiled" in text for text in compiled.warnings)


def test_tensor_parallel_ranks_share_their_samples(tmp_path):
    job, file = captured(tmp_path, "python tensor_parallel.py", gpus=16)
    assert set(file.groups) == {(0, 1, 2, 3), (0, 4, 8, 12)}
    assert file.parameters == 6 * 1024 * 4096
    result = predict(job)
    assert result.samples_per_s * result.step_s == pytest.approx(4 * 32)
    transfers = resolve(result.scenario).job.replay.transfers
    causes = {(one.groups.stride, one.facts.cause) for one in transfers}
    assert causes == {(1, "model_traffic"), (4, "gradient_sync")}


def test_a_u_net_counts_its_moving_average_among_the_weights(tmp_path):
    job, file = captured(tmp_path, "python unet.py")
    assert predict(job).memory_by_part["weights"] == pytest.approx(2 * 4 * file.parameters, rel=0.02)
    assert names(file)["convolution_backward"] == 5


def test_a_router_chooses_each_expert_equally_often(tmp_path):
    _, file = captured(tmp_path, "python experts.py")
    assert flops(file) == 2 * 2 * 4096 * 256 * (8 + 2 * 256)  # the tokens need no gradient
    assert any("equally often" in text for text in file.warnings)


def test_a_step_includes_each_optimizer(tmp_path):
    _, file = captured(tmp_path, "python gan.py")
    assert (names(file)["_foreach_addcdiv_"], file.micro_batch, file.accumulation) == (2, 128, 1)


def test_a_script_that_starts_its_own_ranks(tmp_path):
    _, file = captured(tmp_path, "python spawned.py", gpus=4)
    assert sent_bytes(file)["all_reduce"] == sent_bytes(file)["broadcast"] == 4 * file.parameters
    assert any("cuDNN" in text for text in file.warnings)


def test_accelerate_launch_sets_the_precision(tmp_path):
    pytest.importorskip("accelerate")
    line = "accelerate launch --multi_gpu --num_processes 2 --mixed_precision bf16 accelerated.py"
    job, file = captured(tmp_path, line, gpus=None)
    assert (file.gpus, file.accumulation, predict(job).scenario.training.precision) == (2, 4, "bf16")


def test_the_trainer_with_peft_needs_no_weights_and_saves_nothing(model_folder):
    _, file = captured(model_folder, "python trainer.py .")
    assert file.trained_parameters == 2 * 8 * (512 + 512 + 512 + 128)  # on the queries and the values
    assert (file.micro_batch, file.accumulation) == (2, 2)
    assert not (model_folder / "out").exists()


def test_the_first_fsdp_gathers_twice_and_scatters_once(model_folder):
    _, file = captured(model_folder, "python causal_lm.py . --parallel fsdp1", gpus=8)
    ends = 2 * 2048 * 512 + 512  # the root unit stays gathered
    assert sent_bytes(file)["all_gather"] == 2 * (2 * file.parameters - ends)
    assert sent_bytes(file)["reduce_scatter"] == 2 * file.parameters


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_flops_and_bytes_equal_those_of_a_real_run_over_gloo(tmp_path, monkeypatch, strategy):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    printed = subprocess.check_output(
        [sys.executable, *launcher, SCRIPTS / "counted.py", strategy], text=True
    )
    _, file = captured(tmp_path, f"python counted.py {strategy}", gpus=2)
    sent = {op.replace("_", ""): size_bytes for op, size_bytes in sent_bytes(file).items()}
    assert {"flops": flops(file), **sent} == json.loads(printed)


HABITS = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

net, other = (nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8))).cuda() for _ in "12")
optimizer = torch.optim.SGD(net.parameters())
def learn(rows=4096, model=None):
    (model or net)(torch.randn(rows, 2048, device="cuda")).sum().backward()
%s
"""
DDP = "dist.init_process_group(); net = nn.parallel.DistributedDataParallel(net)\n"
STEPS = "\nfor _ in range(9): learn(); optimizer.step(); optimizer.zero_grad()"


def habit(folder, lines, gpus=1):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(HABITS % lines)
    return captured(folder, "python train.py", gpus)


def test_a_step_waits_for_an_optimizer_that_has_only_every_fifth_turn(tmp_path):
    lines = """
rare = torch.optim.SGD(other.parameters())
for step in range(1, 99):
    learn(64); optimizer.step()
    if step % 5 == 0: learn(32, other); rare.step()"""
    _, file = habit(tmp_path, lines)
    assert (file.micro_batch, file.accumulation) == (64, 5)
    assert flops(file) == (5 * 64 + 32) * 2 * 2048**2 * (3 * 8 - 1)


def test_two_optimizers_of_one_model_share_its_samples(tmp_path):
    lines = """
first, second = torch.optim.SGD(net[:4].parameters()), torch.optim.Adam(net[4:].parameters())
for _ in range(9): learn(8); learn(8); first.step(); second.step()"""
    _, file = habit(tmp_path, lines)
    assert (file.micro_batch, file.accumulation) == (8, 2)


def test_two_like_batches_in_a_row_are_no_proof_where_others_differed(tmp_path):
    _, file = habit(tmp_path, "for rows in 512, 256, 64, 64, 2048, 128: learn(rows); optimizer.step()")
    assert file.micro_batch == 2048


def test_a_closures_passes_are_compute(tmp_path):
    parts = predict(habit(tmp_path, "for _ in range(9): optimizer.step(learn)")[0]).breakdown_s
    assert parts["compute"] > 10 * parts["optimizer"]


def test_replicas_that_sum_an_activation_still_have_samples_of_their_own(tmp_path):
    summing = "net.register_forward_hook(lambda _, __, out: dist.all_reduce(out.detach()))\n"
    assert habit(tmp_path, summing + DDP + STEPS, gpus=2)[1].lockstep == 1


def test_a_compressing_hook_still_overlaps_the_backward_pass(tmp_path):
    slow = {"cluster.gpus_per_node": 1, "cluster.nodes": 2, "cluster.network": {"bandwidth": "50 Gb/s"}}
    plain, halved = (
        predict({"include": str(habit(tmp_path / name, DDP + hook + STEPS, gpus=2)[0])} | slow).breakdown_s
        for name, hook in (("plain", ""), ("halved", "net.register_comm_hook(None, bf16_compress_hook)"))
    )
    assert 0 < halved["gradient_sync"] < plain["gradient_sync"]


def test_time_may_be_the_first_dimension(tmp_path):
    lines = """
net = nn.Sequential(nn.Embedding(99, 64), nn.TransformerEncoderLayer(64, 4)).cuda()
optimizer = torch.optim.SGD(net.parameters())
for _ in range(9): net(torch.randint(99, (35, 20)).cuda()).sum().backward(); optimizer.step()"""
    _, file = habit(tmp_path, lines)
    assert (file.micro_batch, file.seq_len) == (20, 35)


LOOP = """
import torch
from torch import nn
net = nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(net.parameters())
for _ in range(5):
    hidden = net(torch.randn(256, 256, device="cuda"))
    %s
    hidden.sum().backward()
    optimizer.step()
"""
COUNTING = "net.register_forward_hook(lambda _, __, out: out[: int((out > 0).sum())])"
TRITON = "import triton; triton.jit(lambda: None)[(1,)]()"
CUSTOM = """torch.library.define("my::op", "(Tensor x) -> Tensor"); hidden = torch.ops.my.op(hidden)"""


@pytest.mark.parametrize(
    ("line", "gpus", "said"),
    [
        ("1 / 0", 1, 'train.py", line 8'),
        ("hidden = hidden[hidden > 0]", 1, "train.py:8 depends on values"),
        (COUNTING, 1, "depends on values"),
        (TRITON, 1, "software.fused_kernels"),
        (CUSTOM, 1, "my::op at train.py:8"),
        ("import deepspeed; deepspeed.initialize()", 1, "software.framework: deepspeed"),
        ("import bitsandbytes; bitsandbytes.nn.Linear4bit(8, 8)", 1, "training.base_weights"),
        ("hidden = hidden.to('cuda:1')", 1, "parallel.pipeline"),
        ("torch.distributed.init_process_group(); torch.distributed.send(hidden, 1)", 2, "parallel.pipeline"),
        ("pass", 8, "--gpus 1"),
        ("break", 1, "0 steps"),
    ],
)
def test_what_cannot_be_captured_is_named_and_leaves_no_file(tmp_path, line, gpus, said):
    (tmp_path / "train.py").write_text(LOOP % line)
    result = run_capture(tmp_path, "python train.py", gpus)
    assert (result.returncode, [path.name for path in tmp_path.iterdir()]) == (2, ["train.py"])
    assert said in result.stderr


def test_older_idioms_and_rarer_layers_run(tmp_path):
    _, file = captured(tmp_path, "python idioms.py", gpus=2)
    assert {"batch_norm_stats", "_thnn_fused_gru_cell", "_ctc_loss_backward"} <= names(file).keys()


def test_an_earlier_job_is_replaced_only_by_force(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    assert "--force" in run_capture(tmp_path, "python gan.py").stderr
    assert (tmp_path / "job.yaml").read_text() == "mine"
    result = run_capture(
        tmp_path,
        "HF_TOKEN=secret python gan.py --hub_token secret --api-key=secret",
        options=["--preset", "dgx-a100", "--force"],
    )
    assert result.returncode == 0
    assert predict(tmp_path / "job.yaml").scenario.cluster.preset == "dgx-a100"
    assert "secret" not in (tmp_path / "job.yaml").read_text()


def test_a_torch_that_fails_the_self_test_is_named(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import torch; del torch._C._ensureCUDADeviceGuardSet")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run_capture(tmp_path, "python gan.py")
    assert result.returncode == 2
    assert "torch 2.13" in result.stderr.splitlines()[-1]
