"""Sending less, or sooner: overlap, compression, local SGD, sparse gradients and priority."""

import pytest

import simdist
from simdist.cost.compression import Codec
from simdist.models.layer import Parameter
from tests.schedules.rig import COMPUTE_S, FREE_NETWORK, GB, near, on_the_rig, pinned

pytestmark = pytest.mark.usefixtures("ideal_software")

SERIAL = {"sync.overlap": False, "sync.algorithm": "ring"}
RING_S = 2 * 3 / 4
MATRIX, BIAS = Parameter((1000, 4000)), Parameter((1000,))


def test_without_overlap_the_ring_follows_the_backward_pass(run):
    assert run(SERIAL).step_s == near(COMPUTE_S + RING_S)


@pytest.mark.parametrize(("bucket", "exposed"), [("0 B", 1 / 4), ("500 MB", 1 / 2), ("1 GB", 1)])
def test_with_overlap_only_the_last_bucket_is_exposed(run, bucket, exposed):
    assert run({"sync.bucket": bucket}).step_s == near(COMPUTE_S + exposed * RING_S)


def test_overlapped_traffic_slows_the_kernels_beside_it(run):
    with pinned("transports", drag=0.25):
        result = run({})
    # Three buckets run beside kernels, which meanwhile get 1 / 1.25 of their work done.
    assert result.step_s == near(COMPUTE_S + RING_S / 4 + 3 * RING_S / 4 * (1 - 1 / 1.25))


@pytest.mark.parametrize(("every_pass", "rings"), [(False, 1), (True, 3)])
def test_accumulation_synchronises_once_unless_told_otherwise(run, every_pass, rings):
    result = run(SERIAL | {"training.accumulation": 3, "sync.every_pass": every_pass})
    assert result.step_s == near(3 * COMPUTE_S + rings * RING_S)


@pytest.mark.parametrize(
    ("codec", "collectives"),
    [
        (Codec("none", 4), [("all_reduce", 16_004_000)]),
        (Codec("fp16", 4), [("all_reduce", 8_002_000)]),
        (Codec("int8", 4), [("all_to_all", 4_001_008), ("all_gather", 4_001_008)]),
        (Codec("1bit", 4), [("all_to_all", 500_133), ("all_gather", 500_133)]),
        (Codec("topk", 4, ratio=0.01), [("all_gather", 8 * 40_010 * (4 + 4))]),
        # The bias goes whole, with the first factor.
        (Codec("powersgd", 4, rank=2), [("all_reduce", 4 * (2000 + 1000)), ("all_reduce", 4 * 8000)]),
    ],
)
def test_each_compression_needs_its_own_collectives(codec, collectives):
    assert codec.collectives([MATRIX, BIAS], ranks=8) == collectives


@pytest.mark.parametrize(
    ("compression", "wire_s"),
    [
        ("fp16", RING_S / 2),
        ("int8", RING_S / 4),
        ("1bit", RING_S / 32),
        ({"kind": "topk", "ratio": 0.05}, 3 * 0.05 * 2),  # values and indices, from three others
    ],
)
def test_compression_shortens_the_time_on_the_wire(run, compression, wire_s):
    assert run(SERIAL | {"sync.compression": compression}).breakdown_s["gradient_sync"] == near(wire_s)


def test_top_k_is_dearer_than_dense_among_many_workers(run):
    result = run(SERIAL | {"sync.compression": "topk", "cluster.nodes": 201})
    assert result.breakdown_s["gradient_sync"] == near(200 * 0.01 * 2)


def test_servers_get_compressed_gradients_but_send_whole_weights(run):
    servers = {"kind": "ps", "servers": 1, "colocated": False, "overlap": False, "compression": "int8"}
    assert run({"sync": servers}, gigabytes=[1]).step_s == near(COMPUTE_S + 4 * (1 / 4 + 1))


def test_encoding_costs_memory_traffic_on_the_gpu(run):
    changes = SERIAL | FREE_NETWORK | {"sync.compression": "fp16", "cluster.gpu.mem_bw_gbs": 10}
    with pinned("kernels", memory_efficiency=1.0):
        # Read 4 bytes and write 2; then back. DDP also copies them into its buckets and out.
        assert run(changes).breakdown_s["gradient_sync"] == near(0.25 * (12 + 16) / 10)


@pytest.mark.parametrize(
    ("compression", "to_host", "from_host"),
    [("none", 1, 1), ({"kind": "topk", "ratio": 0.05}, 0.1, 0.4), ("int8", 0.25 + 0.0625, 0.0625 + 0.25)],
)
def test_summing_on_the_cpu_copies_only_what_each_gpu_has(run, compression, to_host, from_host):
    changes = {"sync.local_reduce": "cpu", "sync.compression": compression, "sync.overlap": False}
    result = run(FREE_NETWORK | changes | {"cluster.interconnect.bandwidth": "10 MB/s"})
    assert result.breakdown_s["gradient_sync"] == near(100 * (to_host + from_host), rel=0.01)


@pytest.mark.parametrize("period", [1, 10])
def test_local_sgd_pays_for_one_ring_a_period(run, period):
    assert run({"sync": {"kind": "local-sgd", "period": period}}).step_s == near(COMPUTE_S + RING_S / period)


def test_block_momentum_adds_a_pass_over_the_weights_to_each_averaging(run):
    changes = {"sync": {"kind": "local-sgd", "period": 2}, "cluster.gpu.mem_bw_gbs": 10}
    with pinned("kernels", memory_efficiency=1.0):
        plain, filtered = (run(changes | {"sync.block_momentum": on}).step_s for on in (False, True))
    # It reads the average, the last weights and their momentum, and writes those and the next start.
    assert filtered - plain == near(0.25 * 7 * 4 / 10 / 2)


def test_local_sgd_evens_out_jitter_over_its_period(run):
    noisy = FREE_NETWORK | {
        "cluster.nodes": 8,
        "cluster.jitter": 0.1,
        "sync": {"kind": "local-sgd", "period": 16},
    }
    assert run(noisy).breakdown_s["straggler"] == near(COMPUTE_S * 1.42 * 0.1 / 4, rel=0.2)


def test_local_sgd_averages_each_stage_of_a_pipeline_apart(run):
    changes = {"sync": {"kind": "local-sgd", "period": 2}, "parallel.pipeline": 2, "training.accumulation": 4}
    assert run(changes).step_s == near(5 * 1.5 + 0.5 / 2)


TABLE_GB = 200_000 * 1024 * 4 / GB  # lstm-lm's embedding
ROWS_GB = 128 * 35 * (1024 * 4 + 4) / GB  # what one micro-batch looks up in it, with the indices


@pytest.mark.parametrize(
    ("changes", "saved_s"),
    [
        ({}, RING_S * TABLE_GB - 3 * ROWS_GB),
        ({"training.accumulation": 2}, RING_S * TABLE_GB - 3 * 2 * ROWS_GB),
        ({"training.accumulation": 2, "sync.every_pass": True}, 2 * (RING_S * TABLE_GB - 3 * ROWS_GB)),
        ({"sync.kind": "local-sgd"}, 0),  # it averages weights, which are dense
    ],
)
def test_sparse_gradients_gather_only_the_rows_in_use(changes, saved_s):
    dense, sparse = (on_the_rig("lstm-lm", SERIAL | changes | {"sync.sparse": on}) for on in (False, True))
    assert dense.step_s - sparse.step_s == near(saved_s)


def test_priority_hides_a_late_layers_gradients_behind_the_next_forward_pass(run):
    layers = {"gigabytes": [0.001, 1.6], "forward_s": [0.9, 0.1]}
    assert run({}, **layers).step_s == near(1 + 0.2 + 1.601 * RING_S)
    assert run({"sync.priority": True}, **layers).step_s == near(COMPUTE_S, rel=0.02)


def test_priority_cannot_beat_the_wire(run):
    assert run({"sync.priority": True}, gigabytes=[1] * 4).step_s >= 4 * RING_S - 1e-6


def test_experts_that_tensor_ranks_hold_twice_are_summed_even_in_one_replica():
    def sync_s(expert):
        scenario = {
            "model": {"layers": 2, "hidden": 1024, "experts": 4},
            "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4},
            "parallel": {"tensor": 4, "expert": expert, "split_experts": False},
            "sync": {"overlap": False},
        }
        return simdist.predict(scenario).breakdown_s["gradient_sync"]

    assert sync_s(expert=4) == 0 < sync_s(expert=2)
