"""Parameter servers, against steps worked out on paper."""

import pytest

from simdist.schedules.parameter_servers import place
from tests.schedules.rig import COMPUTE_S, FREE_NETWORK, GB, near, on_the_rig, pinned

pytestmark = pytest.mark.usefixtures("ideal_software")

DEDICATED = {"sync.kind": "ps", "sync.colocated": False, "sync.servers": 1, "sync.overlap": False}
ASYNC = DEDICATED | {"sync.mode": "async"}
ONE_LAYER = {"gigabytes": [1]}  # so that no pull can start before the last push has ended
STRAGGLER = {"cluster.slow_gpus": {3: 0.5}}


@pytest.mark.parametrize("workers", [1, 4, 16])
@pytest.mark.parametrize("exact", [False, True])
def test_one_server_receives_every_gradient_and_then_sends_every_copy(run, workers, exact):
    result = run(DEDICATED | {"cluster.nodes": workers}, exact, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 2 * workers)
    assert result.breakdown_s["gradient_sync"] == near(2 * workers)
    assert result.server_bytes == (workers * GB,)


def test_a_server_sends_one_layer_back_while_it_receives_the_next(run):
    assert run(DEDICATED).step_s == near(COMPUTE_S + 4 + 1)


def test_overlap_starts_pushing_when_the_last_layer_has_its_gradient(run):
    assert run(DEDICATED | {"sync.overlap": True}).step_s == near(1 + 0.5 + 4 + 1)


@pytest.mark.parametrize(("count", "one_way_s"), [(2, 2), (4, 1), (8, 1)])
def test_more_servers_help_until_the_workers_own_links_are_full(run, count, one_way_s):
    result = run(DEDICATED | {"sync.servers": count, "sync.placement": "split"}, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 2 * one_way_s)


def test_a_colocated_server_keeps_its_own_share_off_the_network(run):
    result = run({"sync": {"kind": "ps", "overlap": False}}, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 2 * 3 / 4)


def test_on_one_node_no_transport_is_used_unless_servers_are_given(run):
    node = {"cluster.nodes": 1, "cluster.gpus_per_node": 4, "sync": {"kind": "ps", "overlap": False}}
    with pinned("transports", tcp_node_bytes_per_s=0.5 * GB):
        assert run(node).step_s == near(COMPUTE_S)
        served = node | {"sync.servers": 1, "sync.transport": "zmq"}
        assert run(served, **ONE_LAYER).step_s == near(COMPUTE_S + 2 * 2)
    assert "sync.transport" not in run(node).assumed


@pytest.mark.parametrize(("local_reduce", "copies"), [("gpu", 1), ("cpu", 1), ("none", 4)])
def test_a_node_that_sums_its_gradients_pushes_them_once(run, local_reduce, copies):
    changes = {"cluster.nodes": 2, "cluster.gpus_per_node": 4, "sync.local_reduce": local_reduce}
    assert run(DEDICATED | changes, **ONE_LAYER).step_s == near(COMPUTE_S + 2 * 2 * copies)


@pytest.mark.parametrize(
    ("placement", "shares"), [("round-robin", [0.7, 0.3]), ("balanced", [0.6, 0.4]), ("split", [0.5, 0.5])]
)
def test_placement_sets_each_servers_share(run, placement, shares):
    result = run(DEDICATED | {"sync.servers": 2, "sync.placement": placement}, gigabytes=[0.1, 0.2, 0.6, 0.1])
    assert result.server_bytes == near([4 * GB * share for share in shares])


def test_a_hot_shard_sets_the_step_however_many_servers_there_are(run):
    changes = DEDICATED | {"sync.servers": 8, "sync.placement": "round-robin"}
    assert run(changes, gigabytes=[0.05, 0.05, 0.05, 0.85]).step_s == near(COMPUTE_S + 2 * 4 * 0.85)


def test_vgg16s_first_linear_layer_is_a_hot_shard():
    changes = DEDICATED | {"sync.servers": 16, "sync.placement": "balanced"}
    assert max(on_the_rig("vgg16", changes).server_bytes) == 4 * (25_088 * 4096 * 4)


def test_balanced_placement_gives_the_largest_tensor_to_the_emptiest_server():
    assert [home[0] for home in place([3, 9, 4, 5, 1], 2, "balanced")] == [0, 0, 1, 1, 1]


def test_replicated_servers_each_serve_their_own_workers_and_reconcile_in_a_ring(run):
    result = run(DEDICATED | {"cluster.nodes": 16, "sync.server_replicas": 4}, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 4 + 2 * 3 / 4 + 4)
    assert result.server_bytes == (4 * GB,) * 4


def test_backup_workers_drop_the_straggler_and_its_samples(run):
    waiting = run(DEDICATED | FREE_NETWORK | STRAGGLER)
    dropping = run(DEDICATED | FREE_NETWORK | STRAGGLER | {"sync.backup_workers": 1})
    assert waiting.samples_per_s == near(40 / 6)
    assert dropping.samples_per_s == near(30 / 3)


def test_a_backups_late_gradients_still_use_the_wire(run):
    """Three workers take 1 s each way. The fourth's share is in proportion to how often it comes."""
    backup = DEDICATED | {"sync.backup_workers": 1}
    rarely, often = (
        run(backup | {"cluster.slow_gpus": {3: speed}}, **ONE_LAYER).step_s for speed in (0.01, 0.4)
    )
    assert rarely == near(COMPUTE_S + 2 * 3)
    assert rarely + 0.2 < often <= COMPUTE_S + 2 * 4


def test_a_worker_that_is_late_by_chance_pushes_and_pulls_with_the_rest(run):
    result = run(DEDICATED | {"sync.backup_workers": 1, "cluster.jitter": 1e-4}, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 2 * 4)


@pytest.mark.parametrize(("transport", "layers", "step_s"), [("zmq", 1, 2), ("grpc", 1, 3), ("grpc", 4, 1.5)])
def test_grpc_serialises_a_message_before_it_sends_any_of_it(run, transport, layers, step_s):
    """Copying takes 0.5 s each way. Of several layers, only the first and the last copy are not hidden."""
    with pinned("transports", tcp_node_bytes_per_s=2 * GB):
        changes = {"cluster.nodes": 1, "sync.transport": transport}
        result = run(DEDICATED | changes, gigabytes=[1 / layers] * layers)
    assert result.step_s == near(COMPUTE_S + step_s)


def test_one_backup_worker_cannot_hide_two_stragglers(run):
    changes = {"cluster.slow_gpus": {0: 0.25, 3: 0.5}, "sync.backup_workers": 1}
    assert run(DEDICATED | FREE_NETWORK | changes).step_s == near(6)


@pytest.mark.parametrize(("optimizer", "update_bytes"), [("sgd", 12), ("momentum", 20), ("adam", 28)])
def test_a_server_pays_to_sum_each_gradient_and_to_update_once(run, optimizer, update_bytes):
    with pinned("transports", server_bytes_per_s=10 * GB):
        result = run(DEDICATED | FREE_NETWORK | {"training.optimizer": optimizer}, **ONE_LAYER)
    assert result.step_s == near(COMPUTE_S + 0.25 * (4 * 8 + update_bytes) / 10)


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_a_saturated_asynchronous_server_takes_one_push_a_second(run, jitter):
    result = run(
        ASYNC | {"cluster.nodes": 16, "cluster.jitter": jitter, "sync.overlap": True}, gigabytes=[1 / 16] * 16
    )
    assert result.samples_per_s == near(10, rel=0.05)


def test_an_asynchronous_server_updates_on_every_push(run):
    with pinned("transports", server_bytes_per_s=1 * GB):
        result = run(ASYNC | FREE_NETWORK | {"cluster.nodes": 8, "training.optimizer": "sgd"}, **ONE_LAYER)
    assert result.samples_per_s == near(10 / (0.25 * 12), rel=0.05)


def test_asynchronous_workers_do_not_wait_for_a_straggler(run):
    result = run(ASYNC | FREE_NETWORK | STRAGGLER)
    assert result.samples_per_s == near(3 * 10 / 3 + 10 / 6)
    assert result.staleness == near(3)
    assert result.staleness_worst == near(6)  # three others, twice each


@pytest.mark.parametrize("bound", [0, 3, 1000])
def test_a_bound_ties_everyone_to_a_lasting_straggler(run, bound):
    result = run(ASYNC | FREE_NETWORK | STRAGGLER | {"sync.mode": "bounded", "sync.staleness": bound})
    assert result.step_s == near(6)
    assert result.staleness_worst == near(3)


@pytest.mark.parametrize("bound", [0, 1, 3, 6])
def test_workers_that_a_bound_holds_back_pull_fresher_weights(run, bound):
    """The straggler's push frees the other three. Their updates miss 0, 1 and 2 others, and its own 3."""
    result = run(ASYNC | FREE_NETWORK | STRAGGLER | {"sync.mode": "bounded", "sync.staleness": bound})
    assert result.staleness == near((0 + 1 + 2 + 3) / 4)


def test_a_looser_bound_absorbs_more_jitter(run):
    noisy = ASYNC | FREE_NETWORK | {"cluster.jitter": 0.2, "cluster.nodes": 8}
    tight, loose = (run(noisy | {"sync.mode": "bounded", "sync.staleness": bound}).step_s for bound in (0, 2))
    # The slowest of eight is 1.42 standard deviations behind the mean.
    assert tight == near(COMPUTE_S * (1 + 1.42 * 0.2), rel=0.05)
    assert run(noisy).step_s == near(COMPUTE_S, rel=0.02)
    assert COMPUTE_S < loose < 0.9 * tight


def test_synchronous_training_reports_no_staleness(run):
    assert run(DEDICATED).staleness is None


def test_priority_lets_the_next_step_start_before_the_last_layer_is_back(run):
    layers = {"gigabytes": [0.001, 2], "forward_s": [0.9, 0.1]}
    alone = DEDICATED | {"cluster.nodes": 1, "sync.overlap": True}
    assert run(alone, **layers).step_s == near(1 + 0.2 + 4)
    # In slices, the pull follows close behind the push, and both hide behind the first layer's passes.
    assert run(alone | {"sync.priority": True}, **layers).step_s == near(COMPUTE_S, rel=0.02)


def test_slicing_for_priority_does_not_pay_for_every_tensor_in_every_slice():
    changes = DEDICATED | FREE_NETWORK | {"cluster.nodes": 1, "sync.overlap": True, "sync.priority": True}
    with pinned("transports", message_s=1.0):
        result = on_the_rig({"mlp": [8, 8]}, changes)
    assert result.step_s == near(64 + 1)  # a message for each slice, and the last one's pull


def test_each_stage_of_a_pipeline_has_servers_among_its_own_nodes(run):
    changes = {"sync": {"kind": "ps", "overlap": False}, "parallel.pipeline": 2, "training.accumulation": 4}
    result = run(changes, gigabytes=[0.5, 0.5])
    assert result.step_s == near((4 + 1) * 1.5 + 2 * 0.5 / 2)
    assert result.server_bytes == (0.5 * GB,) * 4


def test_given_servers_are_shared_by_all_stages(run):
    result = run(DEDICATED | {"parallel.pipeline": 2, "training.accumulation": 4})
    assert result.server_bytes == (2 * GB,)


def test_asynchronous_pipelines_each_keep_their_own_pace(run):
    changes = {"parallel.pipeline": 2, "training.accumulation": 4, "cluster.slow_gpus": {1: 0.5, 3: 0.5}}
    assert run(ASYNC | FREE_NETWORK | changes).samples_per_s == near(40 / 7.5 + 40 / 15, rel=0.01)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("gpus_per_node", [1, 2])
def test_tensor_ranks_each_push_their_own_part(mode, gpus_per_node):
    changes = {"parallel.tensor": 2, "sync.mode": mode, "cluster.gpus_per_node": gpus_per_node}
    result = on_the_rig({"mlp": [999, 1000, 1000]}, DEDICATED | changes)
    replicas = 4 * gpus_per_node / 2
    assert result.server_bytes == (replicas * 4 * (1000 + 1001) * 1000,)
