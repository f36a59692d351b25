"""ZeRO, FSDP, shard groups and offload: what crosses the wire, and when."""

import pytest

from tests.schedules.rig import COMPUTE_S, FREE_NETWORK, GB, near, pinned

pytestmark = pytest.mark.usefixtures("ideal_software")

HALF_RING_S = 3 / 4  # to gather or to scatter the whole model
LAYER_S = HALF_RING_S / 4


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("sharding", "each_step", "each_pass"),
    # ZeRO-3 gathers twice and scatters once, but keeps the last of the four layers between its passes.
    [("none", 2, 0), ("zero1", 2, 0), ("zero2", 1, 1), ("zero3", 0, 3 - 1 / 4)],
)
def test_bytes_on_the_wire(run, sharding, each_step, each_pass, passes):
    result = run({"sync.sharding": sharding, "sync.overlap": False, "training.accumulation": passes})
    assert result.step_s == near(passes * COMPUTE_S + (each_step + each_pass * passes) * HALF_RING_S)


def test_zero1_can_scatter_on_every_pass(run):
    sync = {"sharding": "zero1", "overlap": False, "every_pass": True}
    assert run({"sync": sync, "training.accumulation": 3}).step_s == near(3 * COMPUTE_S + 4 * HALF_RING_S)


def test_mixed_precision_gathers_16_bit_weights_and_scatters_32_bit_gradients(run):
    changes = {"sync.sharding": "zero1", "sync.overlap": False, "training.precision": "bf16"}
    assert run(changes).breakdown_s["gradient_sync"] == near((1 / 2 + 1) * HALF_RING_S)
    assert run(changes | {"sync.compression": "fp16"}).breakdown_s["gradient_sync"] == near(HALF_RING_S)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_overlap_exposes_only_the_first_gather_and_the_last_scatter(run, sharding):
    assert run({"sync.sharding": sharding}).step_s == near(COMPUTE_S + 2 * LAYER_S)


def test_without_prefetch_every_gather_is_exposed(run):
    assert run({"sync": {"sharding": "zero3", "prefetch": 0}}).step_s >= COMPUTE_S + 8 * LAYER_S - 1e-6


def test_a_deeper_prefetch_hides_a_large_layer_behind_several_small_ones(run):
    def exposed_s(prefetch):
        result = run({"sync": {"sharding": "zero3", "prefetch": prefetch}}, gigabytes=[1e-6, 1e-6, 1e-6, 1])
        return result.breakdown_s["gradient_sync"]

    assert exposed_s(1) - exposed_s(3) >= 2 * 0.25 - 1e-3


def test_shard_groups_shard_inside_a_node_and_all_reduce_across(run):
    sync = {"sharding": "zero3", "shard_group": 4, "overlap": False}
    result = run({"sync": sync, "cluster.gpus_per_node": 4, "training.accumulation": 2})
    # Once a step, a node's four quarter-sized rings share its NIC.
    assert result.step_s == near(2 * COMPUTE_S + 2 * HALF_RING_S)


def test_shard_groups_overlap_their_all_reduce_with_the_backward_pass(run):
    result = run({"sync": {"sharding": "zero3", "shard_group": 4}, "cluster.gpus_per_node": 4})
    assert result.step_s == near(COMPUTE_S + 2 * LAYER_S)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_under_a_pipeline_shards_move_once_a_step(run, sharding):
    changes = {"parallel.pipeline": 2, "training.accumulation": 4, "sync.overlap": False}
    assert run(changes | {"sync.sharding": sharding}).step_s == near(5 * 1.5 + 2 * 0.5 / 2)


@pytest.mark.parametrize(("sharding", "owned"), [("none", 1), ("zero1", 1 / 4)])
def test_each_gpu_updates_only_its_shard(run, sharding, owned):
    changes = {"sync.sharding": sharding, "training.optimizer": "adam", "cluster.gpu.mem_bw_gbs": 10}
    with pinned("kernels", memory_efficiency=1.0), pinned("frameworks", optimizer_traffic=1.0):
        assert run(changes).breakdown_s["optimizer"] == near(owned * 0.25 * 28 / 10)


def test_offload_copies_gradients_out_updates_on_the_host_and_copies_weights_back(run):
    changes = {"sync.sharding": "zero2", "training": {"offload": True, "optimizer": "adam"}}
    with pinned("frameworks", host_optimizer_bytes_per_s=10 * GB):
        result = run(FREE_NETWORK | changes | {"cluster.interconnect.bandwidth": "2 GB/s"})
    assert result.breakdown_s["optimizer"] == near((1 / 2 + 0.25 * 28 / 10 + 1 / 2) / 4)


def test_a_nodes_gpus_share_its_cpus_for_an_offloaded_step(run):
    changes = {
        "cluster.nodes": 1,
        "cluster.gpus_per_node": 4,
        "training": {"offload": True, "optimizer": "adam"},
    }
    with pinned("frameworks", host_optimizer_bytes_per_s=10 * GB):
        assert run(changes).breakdown_s["optimizer"] == near(4 * 0.25 * 28 / 10)
