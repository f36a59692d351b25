"""`simdist calibrate capture`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from simdist import predict
from simdist.models.capture_file import CapturedOperator
from simdist.models.kernels import Matmul
from simdist.scenario.calibration import read_calibration, write_calibration

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode

from simdist_calibration.calls import StoredCall, written_call
from simdist_calibration.kernels import captured as timing
from simdist_calibration.timing import Effort
from tests.calibration.simulated_cuda import SimulatedGpu
from tests.support.capturing import captured

CPU = torch.device("cpu")
SCRIPT = """
import torch
from torch import nn
words, mix = nn.Embedding(50, 32).cuda(), nn.Linear(32, 64).cuda()
optimizer = torch.optim.AdamW([*words.parameters(), *mix.parameters()])
for _ in range(5):
    tokens = torch.randint(50, (2, 24), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        heads = mix(words(tokens)).unflatten(2, (2, 32)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        nn.functional.cross_entropy(mixed.reshape(48, 64), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def stored(name, call):
    return StoredCall.of(
        CapturedOperator(name=name, operands=(), precision="fp32", kernels=(), call=call), CPU
    )


def test_every_operator_is_timed_and_the_prediction_is_their_sum(simdist, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "QUICK", Effort(0.0, 1e-5, 2))
    (tmp_path / "train.py").write_text(SCRIPT)
    job, file = captured(tmp_path, "python train.py")
    simdist(f"calibrate capture {job} --device cpu --quick")
    timed = read_calibration("operators.json")
    assert timed.complete and not timed.skipped
    seconds = {one.call: one.seconds for one in timed.operators}
    total_s = sum(count * seconds[one.digest] for one, count in file.runs())
    keys = {"model.capture": str(job.with_suffix(".capture")), "cluster.gpus_per_node": 1}
    result = predict(keys | {"cluster.calibration": "operators.json"})
    assert result.step_s == pytest.approx(total_s, rel=0.01)

    on_h100 = timed.device.model_copy(update={"name": "H100", "listed_as": "h100-sxm", "threads": None})
    slow = [one.model_copy(update={"seconds": 1.0}) for one in timed.operators]
    write_calibration(
        timed.model_copy(update={"device": on_h100, "operators": tuple(slow)}), Path("h100.json")
    )
    there, modelled = predict(keys | {"cluster.calibration": "h100.json"}), predict(job)
    assert there.step_s == pytest.approx(sum(count for _, count in file.runs()), rel=0.01)
    assert there.mfu * there.step_s == pytest.approx(modelled.mfu * modelled.step_s)
    elsewhere = keys | {"cluster.gpu": "a100-80gb-sxm"}
    assert predict(elsewhere | {"cluster.calibration": "h100.json"}).step_s == predict(elsewhere).step_s


def test_a_gpu_gives_its_own_time_and_skips_what_it_cannot_hold(monkeypatch):
    def product(side):
        operand = torch.empty(side, side, device="meta")
        call, kernels = (
            written_call(torch.ops.aten.mm.default, (operand,) * 2, {}),
            (Matmul(side, side, side),),
        )
        return CapturedOperator(name="aten::mm", operands=(), precision="fp32", kernels=kernels, call=call)

    gpu, small, huge = SimulatedGpu(launch_s=2e-4), product(64), product(2**18)
    monkeypatch.setattr(StoredCall, "work", lambda _: gpu.kernel(5e-5))
    file = SimpleNamespace(runs=lambda: [(small, 3), (huge, 1)])
    timed = timing.time_capture(file, gpu.install(monkeypatch), quick=True)
    assert [(one.call, one.seconds) for one in timed.operators] == [(small.digest, pytest.approx(5e-5))]
    assert timed.complete and timed.skipped == ("aten::mm: out of memory",)


def test_a_call_is_made_again_with_its_layouts_and_without_its_data():
    left, right = torch.full((24, 8), 7.25).mT, torch.ones(24, 16)
    call = written_call(torch.ops.aten.mm.default, (left, right), {})
    work = stored("aten::mm", call).work()
    with FlopCounterMode(display=False) as counter:
        work()
    assert counter.get_total_flops() == 2 * 8 * 24 * 16
    assert work.args[0].stride() == left.stride() and "7.25" not in call


def test_an_optimizers_call_that_is_too_large_for_the_card_is_cut_up():
    tensors = [torch.empty(2**28, device="meta")] * 7
    call = written_call(
        torch.ops.aten._foreach_addcmul_.ScalarList, (tensors, tensors, tensors, [0.5] * 7), {}
    )
    parts = list(stored("aten::_foreach_addcmul_", call).parts(6 * 2**30))
    assert sum(part.size_bytes for part in parts) == 21 * 2**30
    assert max(part.size_bytes for part in parts) <= 6 * 2**30
    assert all(len(part.arguments["scalars"]) == len(part.arguments["self"]) for part in parts)


@pytest.mark.parametrize("name", ["aten::from_file", "my::own", "aten::repeat_interleave"])
def test_only_plain_kernels_are_run(name):
    with pytest.raises(ValueError, match="it "):
        stored(name, json.dumps(["default", {}]))


def test_a_job_without_calls_to_time_is_refused(simdist):
    Path("job.yaml").write_text("model: gpt2\ncluster: {gpu: t4}")
    assert "model.capture" in simdist("calibrate capture job.yaml --device cpu", status=2).stderr
    older = Path(__file__).parents[1] / "stored" / "v1" / "step.capture"
    assert "again" in simdist(f"calibrate capture {older} --device cpu", status=2).stderr
