"""`simdist calibrate model`."""

import csv
import re
import time
from pathlib import Path

import pytest

from simdist import ScenarioError, predict
from simdist.models.kernels import Attention, Matmul
from simdist.models.layer import LayerConfig
from simdist.models.profile import read_profile

torch = pytest.importorskip("torch")

OWN = "calibrate model tests.calibration.own_models"
ON_CPU = "--device cpu --quick -o net.csv"


def rows():
    with Path("net.csv").open() as file:
        return list(csv.DictReader(file))


def words(text):
    return " ".join(text.split())


@pytest.fixture
def exact_clock(monkeypatch):
    """Only sleeping takes time."""
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "perf_counter", lambda: float(sum(slept)))
    return slept


def test_a_built_in_model_is_profiled_for_a_scenario(simdist):
    printed = simdist(f"calibrate model ResNet-18 --image-size 32 --batches 2,4 {ON_CPU}").stdout
    assert "sum of layers" in printed
    profile = read_profile(Path("net.csv"))
    assert (profile.batches, profile.gpu, profile.precision) == ((2, 4), "cpu", "fp32")
    result = predict({"model.profile": "net.csv", "cluster.gpu": "cpu", "training.micro_batch": 4})
    assert result.parameters == 11_689_512
    layers_s = sum(row.forward_s + row.backward_s for row in profile.timings[4])
    assert result.breakdown_s["compute"] == pytest.approx(layers_s)


def test_times_go_to_the_layers_that_took_them_in_running_order(simdist, exact_clock):
    printed = simdist(f"{OWN}:shuffled --batches 2 {ON_CPU}").stdout
    found = [(row["name"], float(row["forward_s"]), float(row["backward_s"])) for row in rows()]
    assert found == [("first", 1, 2), ("twice", 3, 4), ("twice", 3, 4), ("last", 10 + 5, 20 + 6)]
    assert "+0.0%" in printed
    assert "off the whole" not in words(printed)


def test_what_the_hooks_cost_is_shown_and_not_scaled_away(simdist, exact_clock, monkeypatch):
    from simdist_calibration.profiling.layers import Walk

    leave = Walk._leave
    monkeypatch.setattr(Walk, "_leave", lambda *arguments: time.sleep(2.9) or leave(*arguments))
    assert "+20% off the whole pass" in words(simdist(f"{OWN}:shuffled --batches 2 {ON_CPU}").stdout)
    assert sum(float(row["forward_s"]) + float(row["backward_s"]) for row in rows()) == pytest.approx(
        58 * 1.2
    )


def test_a_shared_layer_counts_once_and_an_unused_one_is_frozen(simdist, exact_clock):
    simdist(f"{OWN}:shuffled --batches 2 {ON_CPU}")
    found = [(int(row["param_bytes"]), sum(map(int, row["gradient_bytes"].split()))) for row in rows()]
    assert found == [(80 + 200, 80), (80, 80), (0, 0), (80, 80)]


def test_gradients_are_listed_as_they_become_ready(simdist):
    simdist(f"{OWN}:pairs --batches 3 {ON_CPU}")
    pair, frozen = rows()
    assert (pair["gradient_bytes"], frozen["gradient_bytes"]) == (f"{4 * 48} {4 * 24}", "")
    assert (int(pair["output_bytes"]), int(pair["saved_bytes"])) == (4 * 3 * 8, 4 * 3 * (4 + 6))


def test_a_batch_that_runs_out_of_memory_is_left_out(simdist):
    assert re.search("Batch 8 .*memory", simdist(f"{OWN}:limited --batches 2,8,9 {ON_CPU}").stdout)
    assert read_profile(Path("net.csv")).batches == (2, 9)


def test_nothing_is_written_if_no_batch_runs(simdist):
    assert "--shapes-only" in simdist(f"{OWN}:limited --batches 8 {ON_CPU}", status=2).stderr
    assert not list(Path().iterdir())


def test_an_interruption_keeps_both_what_was_measured_and_the_earlier_file(simdist):
    Path("net.csv").write_text("earlier")
    assert "--force" in simdist(f"{OWN}:limited --batches 2 {ON_CPU}", status=2).stderr
    simdist(f"{OWN}:limited --batches 2,4,16 --force {ON_CPU}", status=130)
    assert Path("net.csv").read_text() == "earlier"
    assert read_profile(Path("net-2.csv")).batches == (2, 4)


@pytest.mark.parametrize("gpu", ["a100-80gb-sxm", "h100-sxm"])
def test_captured_shapes_are_timed_for_any_gpu_much_as_the_description_is(simdist, gpu):
    simdist("calibrate model llama3-8b --shapes-only --batches 1 --precision bf16 -o net.csv")
    keys = {"cluster.gpu": gpu, "sync.sharding": "zero3"}
    by_shapes, described = (
        predict({"model.profile": "net.csv"} | keys),
        predict({"model": "llama3-8b"} | keys),
    )
    assert by_shapes.parameters == described.parameters
    assert by_shapes.step_s == pytest.approx(described.step_s, rel=0.1)
    assert by_shapes.memory_bytes == pytest.approx(described.memory_bytes, rel=0.1)
    with pytest.raises(ScenarioError, match="capture 2 as well"):
        predict({"model.profile": "net.csv", "training.micro_batch": 2} | keys)


def test_attention_is_found_inside_pytorchs_own_layers(simdist):
    assert "warning" not in simdist(f"{OWN}:encoder --shapes-only --batches 2 -o net.csv").stdout
    layers = read_profile(Path("net.csv")).layers(LayerConfig(2))
    assert [layer.name for layer in layers] == ["layers.0", "layers.1", "layers.2"]
    assert Attention(2, 4, 4, 10, 10, 16, causal=False) in layers[0].forward


def test_only_one_of_a_captured_layers_two_backward_products_is_its_weight_gradient(simdist):
    simdist(f"{OWN}:encoder --shapes-only --batches 2 -o net.csv")
    last = read_profile(Path("net.csv")).layers(LayerConfig(2))[-1]
    products = [kernel.weight_gradient for kernel in last.backward if isinstance(kernel, Matmul)]
    assert products.count(True) == products.count(False) == 4


def test_operations_that_are_not_understood_draw_a_warning(simdist):
    printed = words(simdist(f"{OWN}:odd --shapes-only --batches 2 -o net.csv").stdout)
    assert "linalg_inv_ex" in printed
    assert "convolutions" in printed
    assert Matmul(2 * 4 * 4, 8, 9) in read_profile(Path("net.csv")).layers(LayerConfig(2))[0].forward


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("calibrate model mixtral-8x7b --shapes-only", "MODEL: mixtral-8x7b"),
        ("calibrate model lstm-lm --device cpu", "MODEL: lstm-lm"),
        ("calibrate model resnet5 --device cpu", "resnet50"),
        ("calibrate model resnet18 --seq-len 8 --device cpu", "--seq-len"),
        ("calibrate model alexnet --image-size 8 --device cpu", "too small"),
        ("calibrate model alexnet --batches 1,024", "--batches"),
        ("calibrate model alexnet --precision fp8", "--precision"),
        ("calibrate model alexnet --precision bf16 --device cpu", "--precision"),
        ("calibrate model alexnet --device cpu -o absent/net.csv", "absent/net.csv"),
        ("calibrate model no.such.module:make --device cpu", "no.such.module"),
        (f"{OWN}:absent --device cpu", "'absent'"),
        (f"{OWN}:bare --device cpu", "(module, inputs)"),
        (f"{OWN}:peeking --shapes-only", "meta"),
    ],
)
def test_refusals(simdist, arguments, cause):
    assert cause in simdist(arguments, status=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_on_a_gpu_the_layers_sum_to_the_pass():
    from simdist_calibration.device import open_device
    from simdist_calibration.profiling.command import ProfileRequest
    from simdist_calibration.profiling.layers import THOROUGH, time_layers

    device = open_device()
    timed = time_layers(
        ProfileRequest("resnet50", [], "fp32").build(device.torch_device), 32, device, THOROUGH
    )
    assert timed.layers_s == pytest.approx(timed.pass_s, rel=0.05)


def test_a_fault_in_a_factory_is_shown_by_its_own_line(simdist, tmp_path):
    (tmp_path / "faulty_nets.py").write_text("def small():\n    return Nett(), None\n")
    error = simdist("calibrate model faulty_nets:small --device cpu --quick", status=2).stderr
    assert "faulty_nets.py:2: NameError" in error


def test_a_profile_never_replaces_the_code_that_it_measures(simdist):
    Path("kept_net.py").write_text(code := "def small(): ...\n")
    result = simdist("calibrate model kept_net:small --device cpu -o kept_net.py --force", status=2)
    assert "inputs" in result.stderr and Path("kept_net.py").read_text() == code
