"""ZeRO, FSDP, shard groups and offload: what crosses the wire, and when."""

import pytest

from tests.schedules.rig import COMPUTE_S, FREE, FREE_NETWORK, GB, near, pinned

pytestmark = pytest.mark.usefixtures("ideal_software")

HALF_RING_S = 3 / 4  # to gather or to scatter the whole model
LAYER_S = HALF_RING_S / 4
SCATTERING = {"software": "other"}  # ZeRO as its paper has it


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("framework", "sharding", "each_step", "each_pass"),  # in halves of a ring all-reduce
    [
        ("pytorch", "none", 2, 0),
        ("megatron", "zero1", 2, 0),
        ("other", "zero2", 1, 1),
        ("pytorch", "zero1", 3, 0),  # these three all-reduce what they could reduce-scatter
        ("deepspeed", "zero1", 3, 0),
        ("deepspeed", "zero2", 1, 2),
        ("pytorch", "zero2", 0, 2),  # FSDP gathers for every micro-batch
        ("pytorch", "zero3", 0, 3 - 2 / 4),  # twice, but for the first and last of the four layers
        ("deepspeed", "zero3", 0, 2),  # which keeps a billion parameters between the passes
    ],
)
def test_bytes_on_the_wire(run, framework, sharding, each_step, each_pass, passes):
    sync = {"sharding": sharding, "overlap": False}
    with pinned("frameworks", hook_s=0.0):
        result = run({"software": framework, "sync": sync, "training.accumulation": passes})
    assert result.step_s == near(passes * COMPUTE_S + (each_step + each_pass * passes) * HALF_RING_S)


@pytest.mark.parametrize(
    ("gpu", "layer_s", "step_s"), [("cpu", 0.01, COMPUTE_S + 4 * 0.01), (None, 0.01, COMPUTE_S), (None, 2, 8)]
)
def test_fsdps_hooks_stop_a_cpu_and_hold_up_a_gpu_only_if_they_outlast_it(run, gpu, layer_s, step_s):
    changes = FREE_NETWORK | {"sync.sharding": "zero3"} | ({"cluster.gpu": gpu} if gpu else {})
    without = run(changes).step_s
    with pinned("frameworks", fsdp_layer_s=layer_s):
        assert run(changes).step_s - without == near(step_s - COMPUTE_S, rel=0.02)


def test_keeping_gradients_scatters_once_a_step(run):
    sync = {"sharding": "zero3", "overlap": False, "keep_gradients": True}
    result = run({"sync": sync, "training.accumulation": 3})
    assert result.step_s == near(3 * COMPUTE_S + (1 + 3 * (2 - 2 / 4)) * HALF_RING_S)


def test_zero1_can_scatter_on_every_pass(run):
    sync = {"sharding": "zero1", "overlap": False, "every_pass": True}
    assert run(SCATTERING | {"sync": sync, "training.accumulation": 3}).step_s == near(
        3 * COMPUTE_S + 4 * HALF_RING_S
    )


def test_mixed_precision_gathers_16_bit_weights_and_scatters_32_bit_gradients(run):
    changes = {
        "software": "megatron",
        "sync.sharding": "zero1",
        "sync.overlap": False,
        "training.precision": "bf16",
    }
    assert run(changes).breakdown_s["gradient_sync"] == near((1 / 2 + 1) * HALF_RING_S)
    assert run(changes | {"sync.compression": "fp16"}).breakdown_s["gradient_sync"] == near(HALF_RING_S)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_overlap_exposes_only_the_first_gather_and_the_last_scatter(run, sharding):
    assert run(SCATTERING | {"sync.sharding": sharding}).step_s == near(COMPUTE_S + 2 * LAYER_S)


def test_without_prefetch_every_gather_is_exposed(run):
    assert run({"sync": {"sharding": "zero3", "prefetch": 0}}).step_s >= COMPUTE_S + 8 * LAYER_S - 1e-6


def test_a_deeper_prefetch_hides_a_large_layer_behind_several_small_ones(run):
    def exposed_s(prefetch):
        result = run({"sync": {"sharding": "zero3", "prefetch": prefetch}}, gigabytes=[1e-6, 1e-6, 1e-6, 1])
        return result.breakdown_s["gradient_sync"]

    assert exposed_s(1) - exposed_s(3) >= 2 * 0.25 - 1e-3


@pytest.mark.parametrize(("every_pass", "all_reduces"), [(False, 1), (True, 4)])
def test_shard_groups_shard_inside_a_node_and_all_reduce_across(run, every_pass, all_reduces):
    sync = {"sharding": "zero3", "shard_group": 4, "overlap": False, "every_pass": every_pass}
    result = run({"sync": sync, "cluster.gpus_per_node": 4, "training.accumulation": 4})
    # A node's four quarter-sized rings share its NIC.
    assert result.step_s == near(4 * COMPUTE_S + all_reduces * 2 * HALF_RING_S)


def test_shard_groups_overlap_their_all_reduce_with_the_backward_pass(run):
    result = run({"sync": {"sharding": "zero3", "shard_group": 4}, "cluster.gpus_per_node": 4})
    assert result.step_s == near(COMPUTE_S + 2 * LAYER_S)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_under_a_pipeline_shards_move_once_a_step(run, sharding):
    changes = SCATTERING | {"parallel.pipeline": 2, "training.accumulation": 4, "sync.overlap": False}
    assert run(changes | {"sync.sharding": sharding}).step_s == near(5 * 1.5 + 2 * 0.5 / 2)


@pytest.mark.parametrize(("fused", "bytes_each"), [(False, 96), (True, 40)])  # with clipping
@pytest.mark.parametrize(("sharding", "owned"), [("none", 1), ("zero1", 1 / 4)])
def test_each_gpu_updates_only_its_shard(run, sharding, owned, fused, bytes_each):
    changes = {"sync.sharding": sharding, "training.optimizer": "adam", "cluster.gpu.mem_bw_gbs": 10}
    with pinned("kernels", memory_efficiency=1.0):
        result = run(changes | {"software.fused_optimizer": fused})
    assert result.breakdown_s["optimizer"] == near(owned * 0.25 * bytes_each / 10)


def test_offload_copies_gradients_out_updates_on_the_host_and_copies_weights_back(run):
    changes = {"sync.sharding": "zero1", "training": {"offload": True, "optimizer": "adam"}}
    with pinned("frameworks", host_optimizer_bytes_per_s=10 * GB):
        result = run(FREE_NETWORK | changes | {"cluster.interconnect.bandwidth": "2 GB/s"})
    assert result.breakdown_s["optimizer"] == near((1 / 2 + 0.25 * 28 / 10 + 1 / 2) / 4)


def test_offloaded_weights_cross_pcie_for_each_pass_and_gradients_once(run):
    changes = {
        "cluster": {"nodes": 1, "interconnect.bandwidth": "2 GB/s"},
        "training": {"offload": True, "offload_weights": True, "accumulation": 3},
        "sync.overlap": False,
    }
    with pinned("frameworks", host_optimizer_bytes_per_s=FREE):
        assert run(changes).step_s == near(3 * (COMPUTE_S + (2 - 2 / 4 + 1) / 2))


@pytest.mark.parametrize(("rate", "step_s"), [("100 GB/s", COMPUTE_S), ("0.1 GB/s", 0.25 + 6 * 10 + 0.5)])
def test_offloaded_activations_hide_behind_the_layers_until_pcie_is_the_limit(run, rate, step_s):
    changes = {"cluster": {"nodes": 1, "interconnect.bandwidth": rate}, "training.offload_activations": True}
    result = run(changes, output_bytes=GB)  # three layers' worth go out and come back
    assert result.step_s == pytest.approx(step_s, rel=0.02)
    assert result.host_memory_bytes == 3 * GB


def test_a_nodes_gpus_share_its_cpus_for_an_offloaded_step(run):
    changes = {
        "cluster.nodes": 1,
        "cluster.gpus_per_node": 4,
        "training": {"offload": True, "optimizer": "adam"},
    }
    with pinned("frameworks", host_optimizer_bytes_per_s=10 * GB):
        assert run(changes).breakdown_s["optimizer"] == near(4 * 0.25 * 28 / 10)
