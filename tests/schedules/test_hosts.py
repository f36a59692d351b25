"""What the machines around the GPUs cost: transports, launches, PCIe and the input."""

import pytest

from simdist import predict
from tests.schedules.rig import CLUSTER, COMPUTE_S, FREE_NETWORK, GB, near, on_the_rig, pinned

pytestmark = pytest.mark.usefixtures("ideal_software")

RING = {"sync.overlap": False, "sync.algorithm": "ring", "sync.transport": "gloo"}
RING_GB = 2 * 3 / 4
ONE_WORKER = {"cluster.nodes": 1, "sync": {"kind": "ps", "colocated": False, "overlap": False}}


def sync_s(result):
    return result.breakdown_s["gradient_sync"]


@pytest.mark.parametrize(("servers", "gigabytes_per_s"), [(1, 0.1), (4, 0.4), (8, 0.5)])
def test_tcp_is_limited_by_each_connection_and_then_by_the_host(run, servers, gigabytes_per_s):
    with pinned("transports", tcp_connection_bytes_per_s=0.1 * GB, tcp_node_bytes_per_s=0.5 * GB):
        result = run(ONE_WORKER | {"sync.servers": servers, "sync.transport": "zmq"}, gigabytes=[1])
    assert sync_s(result) == near(2 / gigabytes_per_s)


@pytest.mark.parametrize(("transport", "summing_s"), [("gloo", 0), ("mpi", 3 / 4 / 2)])
def test_mpi_over_tcp_sends_nothing_while_it_sums(run, transport, summing_s):
    with pinned("transports", staging_bytes_per_s=2 * GB):
        assert sync_s(run(RING | {"sync.transport": transport})) == near(RING_GB + summing_s)


@pytest.mark.parametrize(
    ("transport", "gigabytes_per_s"), [("gloo", 0.25), ("zmq", 0.25), ("nccl", 1), ("rdma", 1)]
)
def test_infiniband_spares_only_the_libraries_that_speak_rdma(run, transport, gigabytes_per_s):
    with pinned("transports", tcp_node_bytes_per_s=0.25 * GB):
        result = run(RING | {"cluster.network.kind": "infiniband", "sync.transport": transport})
    assert sync_s(result) == near(RING_GB / gigabytes_per_s)


def test_a_long_delay_limits_a_connection_to_its_window(run):
    with pinned("transports", tcp_window_bytes=1e6):
        result = run(RING | {"cluster.network.latency": "5 ms"}, gigabytes=[1])
    assert sync_s(result) == near(RING_GB * GB / (1e6 / 0.010) + 6 * 0.005)


def test_each_message_has_a_fixed_cost_that_buckets_share(run):
    with pinned("transports", message_s=0.01):
        apart, fused = (run(RING | FREE_NETWORK | {"sync.bucket": size}) for size in ("0 B", "1 GB"))
    assert sync_s(fused) == near(7 * 0.01)  # to start, and six hops
    assert sync_s(apart) == near(4 * 7 * 0.01)


@pytest.mark.parametrize(("mtu", "payload"), [(1500, 1448 / 1538), (9000, 8948 / 9038)])
def test_jumbo_frames_waste_less_of_the_wire(run, mtu, payload):
    network = {"achieved": None, "bandwidth": "8 Gb/s", "mtu": mtu}
    with pinned("links", efficiency=1.0):
        assert sync_s(run(RING | {"cluster.network": network})) == near(RING_GB / payload)


def test_jumbo_frames_cut_the_hosts_cost_per_packet(run):
    with pinned("transports", tcp_node_bytes_per_s=0.1 * GB, per_packet_share=0.6):
        assert sync_s(run(RING | {"cluster.network.mtu": 9000})) == near(RING_GB / 0.1 * (0.4 + 0.6 / 6))


def test_another_job_takes_its_share_of_the_nic(run):
    assert sync_s(run(RING | {"cluster.network.other_traffic": 0.75})) == near(4 * RING_GB)


def test_another_job_halves_the_gpus_that_it_shares(run):
    assert run(FREE_NETWORK | {"cluster.shared_gpus": [2]}).step_s == near(2 * COMPUTE_S)


def test_a_thin_spine_divides_the_rate_between_leaves(run):
    network = {"oversubscription": 4, "nodes_per_leaf": 2}
    assert sync_s(run(RING | {"cluster.network": network})) == near(RING_GB / (2 / 4))


@pytest.mark.parametrize(
    ("launcher", "nodes", "gpus_per_node", "driven"),
    [("per-gpu", 2, 8, 1), ("per-node", 1, 2, 2), ("per-node", 2, 8, 8), ("per-job", 2, 8, 16)],
)
def test_a_launch_bound_step_grows_with_the_gpus_that_one_process_drives(
    launcher, nodes, gpus_per_node, driven
):
    def step_s(nodes, gpus_per_node):
        size = {"cluster.nodes": nodes, "cluster.gpus_per_node": gpus_per_node}
        result = on_the_rig({"mlp": [8, 8]}, FREE_NETWORK | size | {"software.launcher": launcher})
        assert result.bottleneck == "host"
        return result.step_s

    with pinned("frameworks", launch_s=1.0):
        # Forward a product and an activation; backward the activation, the bias and the weights; the update.
        assert step_s(1, 1) == near(6)
        assert step_s(nodes, gpus_per_node) == near(6 * driven)


def test_launches_hide_behind_kernels_that_take_longer(run):
    with pinned("frameworks", launch_s=0.01):
        assert run(FREE_NETWORK | {"software.launcher": "per-job"}).step_s == near(COMPUTE_S)


@pytest.mark.parametrize(
    ("gpus", "transport", "staged"), [(8, "copy", False), (16, "copy", True), (16, "nccl", False)]
)
def test_past_eight_peers_plain_copies_go_through_the_host(run, gpus, transport, staged):
    tree = {"bandwidth": "10 GB/s", "gpus_per_switch": 16, "gpus_per_socket": 16}
    node = {"nodes": 1, "gpus_per_node": gpus, "interconnect": tree}
    with pinned(
        "links", efficiency=0.5, staged_efficiency=1.0
    ):  # the switch's uplink is no wider than a GPU's
        result = run({"cluster": node, "sync": {"transport": transport, "overlap": False}})
    # Nine GPUs and seven reach each other only over the uplink, with a sixteenth of the model for each pair.
    assert sync_s(result) == near(2 * (2 * 9 * 7 / 16 if staged else (gpus - 1) / gpus) / 10)


@pytest.mark.parametrize("p2p", [True, False])
@pytest.mark.parametrize("kind", ["pcie3", "nvswitch"])
def test_a_measured_rate_holds_whichever_way_the_copies_go(run, kind, p2p):
    inside = {"kind": kind, "p2p": p2p, "bandwidth": "1 GB/s"}
    node = {"nodes": 1, "gpus_per_node": 2, "interconnect": inside}
    assert sync_s(run({"cluster": node, "sync.overlap": False, "sync.algorithm": "ring"})) == near(1)


@pytest.mark.parametrize("lanes", [16, 4, 1])
def test_narrow_lanes_slow_the_ring_in_proportion(run, lanes):
    node = {"nodes": 1, "gpus_per_node": 2, "interconnect": {"bandwidth": None, "lanes": lanes}}
    with pinned("links", efficiency=1.0):
        result = run({"cluster": node, "sync.overlap": False, "sync.algorithm": "ring"})
    assert sync_s(result) == near(1 / (0.9846 * lanes))


@pytest.mark.parametrize(
    ("loader", "step_s"),
    [
        ({"samples_per_s": 100}, COMPUTE_S),
        ({"samples_per_s": 4}, 20 / 4),
        ({"samples_per_s": 4, "prefetch": False}, COMPUTE_S + 20 / 4),
        ({"samples_per_s": 4, "shared": True}, 80 / 4),
        ({"samples_per_s": 4, "shared": True, "prefetch": False}, COMPUTE_S + 80 / 4),
    ],
)
def test_a_loader_bounds_the_rate(run, loader, step_s):
    result = run(FREE_NETWORK | {"cluster.gpus_per_node": 2, "input": loader})
    assert result.step_s == near(step_s)
    assert result.breakdown_s["input"] == near(step_s - COMPUTE_S)


def test_asynchronous_workers_share_one_loader(run):
    changes = {"sync": {"kind": "ps", "mode": "async"}, "input": {"samples_per_s": 2, "shared": True}}
    assert run(FREE_NETWORK | changes).samples_per_s == near(2, rel=0.03)


def test_only_the_first_stage_of_a_pipeline_loads_samples(run):
    changes = {"parallel.pipeline": 2, "training.accumulation": 4, "input.samples_per_s": 1}
    assert run(FREE_NETWORK | changes).samples_per_s == near(2)


def test_tensor_ranks_share_their_samples():
    changes = {"cluster.gpus_per_node": 2, "parallel.tensor": 2, "input.samples_per_s": 100}
    assert on_the_rig({"mlp": [8, 8, 8]}, changes).samples_per_s == near(4 * 100)


@pytest.mark.parametrize(("prefetch", "step_s"), [(True, 5), (False, COMPUTE_S + 5)])
def test_samples_are_copied_over_pcie(run, prefetch, step_s):
    changes = {"cluster.nodes": 1, "cluster.interconnect.bandwidth": "1 GB/s"}
    assert run(changes | {"input": {"sample_size": "500 MB", "prefetch": prefetch}}).step_s == near(step_s)


def test_batches_fed_by_rpc_all_leave_through_the_first_nodes_nic(run):
    feed = {"feed": "rpc", "sample_size": "100 MB", "prefetch": False}
    assert run({"input": feed}).breakdown_s["input"] == near(3 * 10 * 0.1)


def test_layers_split_across_cpu_machines_exchange_their_activations():
    def split(machines):
        cluster = {"gpu": "cpu", "nodes": machines, "network": CLUSTER["network"] | {"achieved": "10 MB/s"}}
        job = {"model": {"mlp": [4096] * 4}, "cluster": cluster, "training.micro_batch": 1024}
        return predict(job | {"parallel.tensor": machines, "cluster.jitter": 0})

    whole, parts = split(1), split(4)
    # Two hidden layers' inputs are gathered, and their gradients scattered, which Gloo does by all-reduce.
    assert parts.breakdown_s["model_traffic"] == near(2 * 3 * 3 / 4 * (1024 * 4096 * 4) / 10e6, rel=0.01)
    assert parts.breakdown_s["compute"] == near(whole.breakdown_s["compute"] / 4, rel=0.25)
    assert parts.memory_by_part["weights"] == whole.memory_by_part["weights"] / 4
