from pathlib import Path

import pytest

from simdist import ScenarioError
from simdist.models.cnns import CNNS
from simdist.models.kernels import Measured
from simdist.models.layer import LayerConfig
from simdist.models.profile import read_profile

SHIPPED = Path(__file__).parents[2] / "scenarios" / "profiles"
HEADER = "batch,forward_s,backward_s,param_bytes,output_bytes"


@pytest.fixture
def read(tmp_path):
    def read(*rows, extra=""):
        path = tmp_path / "net.csv"
        path.write_text("\n".join([HEADER + extra, *rows]))
        return read_profile(path)

    return read


@pytest.mark.parametrize("name", ["vgg16", "resnet50"])
def test_a_shipped_profile_agrees_with_the_built_in_model(name):
    profile, config = read_profile(SHIPPED / f"{name}-v100.csv"), LayerConfig(128, image_size=224)
    assert (profile.gpu, profile.precision, profile.batches) == ("v100-16gb-sxm", "fp32", (128,))
    assert profile.parameters(config) == CNNS[name].parameters(config)
    saved, true = (sum(layer.saved_bytes for layer in m.layers(config)) for m in (profile, CNNS[name]))
    assert saved == pytest.approx(true, rel=0.2)


def test_a_cut_after_a_row_without_activations_costs_its_input():
    layers = {layer.name: layer for layer in read_profile(SHIPPED / "vgg16-v100.csv").layers(LayerConfig(64))}
    assert layers["size 31"].output_bytes == 64 * 512 * 7 * 7 * 4


def test_only_a_layer_with_parameters_has_a_weight_gradient(read):
    dense, plain = read("8,1,4,400,80", "8,1,3,0,80").layers(LayerConfig(8))
    assert dense.backward == (Measured(2), Measured(2, weight_gradient=True))
    assert (plain.backward, plain.tensors) == ((Measured(3),), ())


@pytest.mark.parametrize(
    ("batch", "seconds", "warned"), [(8, 3, 0), (16, 4, 0), (32, 6, 0), (64, 12, 1), (4, 1.5, 1)]
)
def test_batches_are_interpolated_and_beyond_them_scaled(read, batch, seconds, warned):
    profile = read("32,6,1,400,320", "8,3,1,400,80")
    (layer,) = profile.layers(LayerConfig(batch))
    assert (layer.forward[0].seconds, layer.output_bytes) == pytest.approx((seconds, 10 * batch))
    assert len(profile.warnings(LayerConfig(batch))) == warned
    assert profile.training_defaults.micro_batch == 32


def test_one_batch_is_scaled_with_a_warning(read):
    assert "batch 8" in read("8,3,1,400,80").warnings(LayerConfig(16))[0]


@pytest.mark.parametrize(
    ("precision", "parameters", "output"), [("", 100, 80), ("fp32", 100, 40), ("BF16", 200, 80)]
)
def test_bytes_are_in_the_files_precision(read, precision, parameters, output):
    profile, config = read(f"8,1,1,400,80,{precision}", extra=",precision"), LayerConfig(8, value_bytes=2)
    assert (profile.parameters(config), profile.layers(config)[0].output_bytes) == (parameters, output)


@pytest.mark.parametrize(
    ("extra", "rows", "faults"),
    [
        ("", ["8,-1,nan,0,8", "0.5,1,1,x,"], [(2, "-1"), (2, "nan"), (3, "'x'"), (3, "empty"), (3, "whole")]),
        (",model", ["8,1,1,0,8,a", "8,1,1,0,8,b"], [(3, "mixes a, b")]),
        (",gpu", ["8,1,1,0,8,t4", "8,1,1,0,8,l4"], [(3, "mixes t4, l4")]),
        (",precision", ["8,1,1,0,8,bf61"], [(2, "did you mean bf16")]),
        (",name", ["8,1,1,0,8,fc", "8,1,1,0,8,Total"], [(3, "a total")]),
        ("", ["8,1,1,0,8", "8,1,1,0,8", "4,1,1,0,8"], [(4, "batch 4 has 1 layers, but batch 8 has 2")]),
        ("", ["8,1,1,40,8", "4,1,1,80,8"], [(3, "param_bytes differs")]),
        ("", ["8,0,0,40,8"], [(2, "every time at batch 8 is zero")]),
    ],
)
def test_every_fault_is_named_with_its_line(read, extra, rows, faults):
    with pytest.raises(ScenarioError) as refusal:
        read(*rows, extra=extra)
    for problem, (line, cause) in zip(refusal.value.problems, faults, strict=True):
        assert problem.key == "model.profile"
        assert problem.where.endswith(f"net.csv:{line}")
        assert cause in problem.cause


def test_listed_gradients_become_tensors_and_the_rest_is_frozen(read):
    (layer,) = read("8,1,2,400,80,40 240", extra=",gradient_bytes").layers(LayerConfig(8))
    assert [(tensor.size, tensor.trained) for tensor in layer.tensors] == [
        (30, False),
        (60, True),
        (10, True),
    ]


def test_measured_activations_are_interpolated(read):
    profile = read("2,1,2,4,80,200,20", "6,1,2,4,80,600,60", extra=",saved_bytes,working_bytes")
    (layer,) = profile.layers(LayerConfig(3))
    assert (layer.saved_bytes, layer.memory.forward.peak_bytes) == (300, 330)


@pytest.mark.parametrize(
    ("row", "extra", "cause"),
    [
        ("8,1,2,400,80,400 4", ",gradient_bytes", "more than param_bytes"),
        ("8,1,2,400,80,-4", ",gradient_bytes", "whole numbers"),
        ("8,1,2,400,80,", ",saved_bytes", "saved_bytes is empty"),
        ("8,1,2,400,80,[],[]", ",forward_kernels,backward_kernels", "both times and kernels"),
        ("8,,,400,80,[],[3]", ",forward_kernels,backward_kernels", "not a list of kernels"),
        (
            '8,,,4,8,[],"[{""pointwise"":{""size_bytes"":-1}}]"',
            ",forward_kernels,backward_kernels",
            "impossible",
        ),
    ],
)
def test_faults_in_the_optional_columns(read, row, extra, cause):
    with pytest.raises(ScenarioError, match=cause):
        read(row, extra=extra)


def test_outputs_that_ignore_the_batch_draw_a_warning(tmp_path):
    path = tmp_path / "fixed.csv"
    path.write_text("forward_s,backward_s,param_bytes,output_bytes,batch\n1,2,400,640,8\n1,2,400,640,16\n")
    (warning,) = read_profile(path).warnings(LayerConfig(micro_batch=8))
    assert "same at every batch" in warning


def test_a_profile_is_read_again_once_it_changes(read):
    for tenths in range(1, 10):  # faster than a file system's clock, and always of one size
        assert read(f"8,0.{tenths},0.2,400,800").timings[8][0].forward_s == tenths / 10
