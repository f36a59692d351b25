import pytest

from tests.schedules.rig import FREE, on_the_rig, pinned, write_profile


@pytest.fixture
def ideal_software():
    """Takes away every fitted cost, so that each test can put back only the one that it is about."""
    limits = ("tcp_node_bytes_per_s", "tcp_connection_bytes_per_s", "tcp_window_bytes", "server_bytes_per_s")
    with (
        pinned("frameworks", launch_s=0.0, step_overhead_s=0.0, host_noise_s=0.0, send_overhead_s=0.0),
        pinned("frameworks", fsdp_layer_s=0.0, fsdp_tensor_s=0.0, reducer_s=0.0),
        pinned("clocks", gpu_spread=0.0),
        pinned("transports", step_share=1.0, tcp_step_bytes_per_s=FREE),
        pinned("transports", message_s=0.0, drag=0.0, efficiency=1.0, **dict.fromkeys(limits, FREE)),
        pinned("links", hop_scale=0.0, stack_s=0.0, chunk_s=0.0, peer_s=0.0, all_to_all_efficiency=1.0),
        pinned("transports", copy_share=FREE, fan_in_efficiency=1.0, tree_efficiency=1.0),
        pinned("kernels", floor_s=0.0),
    ):
        yield


@pytest.fixture
def run(tmp_path):
    """Predicts the rig with some keys changed; `layers` are the arguments of `write_profile`."""

    def run(changes, exact=False, **layers):
        return on_the_rig({"profile": write_profile(tmp_path / "layers.csv", **layers)}, changes, exact)

    return run
