from dataclasses import replace
from typing import get_args

import pytest

from simdist.cost.constants import constants, read_table, trying
from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import find_gpu, gpu_names
from simdist.models.kernels import Attention, Conv, Matmul, Measured, Pointwise
from simdist.scenario.schema import Precision

LARGE = Matmul(8192, 8192, 8192, quantized=True)
CONV = Conv(64, 256, 256, (56, 56), (3, 3), padding=(1, 1))
ATTENTION = Attention(8, 32, 32, 4096, 4096, 128, causal=False)


def seconds(kernel, gpu="a100-80gb-sxm", precision="bf16", **options):
    return KernelTimer.of(find_gpu(gpu), precision, **options).seconds(kernel)


def rate(kernel, *setup, **options):
    return kernel.flops / seconds(kernel, *setup, **options)


@pytest.mark.parametrize("name", gpu_names())
def test_no_gpu_beats_its_datasheet_or_falls_far_below_it(name):
    gpu = find_gpu(name)
    for precision in get_args(Precision):
        assert 0.25 < rate(LARGE, name, precision) / gpu.peak_flops(precision) < 1
    assert 0.1 < rate(ATTENTION, name, "bf16") / gpu.peak_flops("bf16") < 1
    assert 0.5 < 1e9 / seconds(Pointwise(1e9), name) / gpu.memory_bytes_per_s < 1


def test_every_constant_is_described_and_within_its_range():
    table = read_table("kernels")
    assert set(table["values"]) >= {find_gpu(name).generation for name in gpu_names()}
    for row in ["default", *table["values"]]:
        for name, value in constants("kernels", row).items():
            spec = table["constants"][name]
            assert spec["means"] and spec["unit"]
            assert spec["range"][0] <= value <= spec["range"][1], (row, name)


def test_streaming_is_launches_plus_bytes_at_the_constants_being_tried():
    with trying({("kernels", "ampere", "memory_efficiency"): 0.5, ("kernels", "ampere", "floor_s"): 1e-5}):
        assert seconds(Pointwise(2039e6, launches=10)) == pytest.approx(2e-3 + 1e-4)


def test_measured_work_takes_its_time():
    assert seconds(Measured(0.25)) == 0.25


def test_a_matrix_times_a_vector_is_bound_by_reading_the_matrix():
    assert 1 < seconds(Matmul(1, 16384, 16384)) / (2 * 16384**2 / 2039e9) < 1.5


def test_one_tile_beyond_a_full_wave_costs_more_than_its_share():
    full, over = Matmul(256, 128, 8192, batch=108), Matmul(256, 128, 8192, batch=109)
    assert rate(over, "a100-80gb-sxm", "fp32") < 0.95 * rate(full, "a100-80gb-sxm", "fp32")


def test_a_low_power_limit_slows_the_same_die():
    assert rate(LARGE, "t4", "fp32") / 8.14e12 < 0.7 * rate(LARGE, "rtx2080ti", "fp32") / 13.45e12


def test_misaligned_rows_slow_tensor_cores_only():
    odd, even = Matmul(4096, 50257, 1024), Matmul(4096, 50304, 1024)
    assert seconds(odd) > 1.5 * seconds(even)
    assert seconds(odd, precision="fp32") <= seconds(even, precision="fp32")
    assert seconds(Matmul(2048, 2048, 108, batch=64)) > 3 * seconds(Matmul(2048, 2048, 112, batch=64))


def test_an_odd_number_of_tokens_is_harmless():
    product = Matmul(4095, 4096, 4096)
    for kernel in product, product.input_gradient(), product.operand_gradient():
        assert seconds(kernel) == pytest.approx(seconds(Matmul(4096, 4096, 4096)), rel=0.01)


def test_fp8_pays_only_on_large_quantized_products_on_gpus_that_have_it():
    def gain(kernel, gpu="h100-sxm"):
        return seconds(kernel, gpu, "bf16") / seconds(kernel, gpu, "fp8")

    assert 1.2 < gain(LARGE) < 2
    assert gain(Matmul(8192, 256, 1024, quantized=True)) < 1
    assert gain(replace(LARGE, quantized=False)) == gain(LARGE, "a100-80gb-sxm") == 1


def test_winograd_beats_the_datasheet_unless_there_is_a_stride():
    v100 = "v100-16gb-sxm", "fp32"
    assert rate(replace(CONV, stride=2), *v100) < 15.67e12 < rate(CONV, *v100) < 4 * 15.67e12


def test_only_tensor_cores_care_for_channels_last():
    assert seconds(CONV, channels_last=True) < seconds(CONV)
    assert seconds(CONV, precision="fp32", channels_last=True) == seconds(CONV, precision="fp32")


def test_later_attention_kernels_are_faster():
    one, two, three = (seconds(ATTENTION, "h100-sxm", attention=f"flash{n}") for n in (1, 2, 3))
    assert one > two > three


def test_attention_skips_masked_blocks_and_needs_enough_heads():
    assert 0.5 < seconds(replace(ATTENTION, causal=True)) / seconds(ATTENTION) < 0.55
    assert 2.3 < seconds(replace(ATTENTION, backward=True)) / seconds(ATTENTION) < 3.3
    assert rate(replace(ATTENTION, batch=1, heads=1, kv_heads=1)) < 0.4 * rate(ATTENTION)
