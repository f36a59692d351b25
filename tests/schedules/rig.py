"""A cluster on which only passes and the network take time, so that steps can be worked out on paper.

The model's four layers take 1 s forward and 2 s backward in all, and its 1 GB of gradients take 1 s on a NIC.
"""

import pytest

from simdist import predict
from simdist.cost.constants import read_table, trying
from simdist.scenario.loading import load

FREE = 1e18  # a rate that limits nothing
COMPUTE_S = 3.0
GB = 1e9

CLUSTER = {
    "gpu": {"memory_gib": 80, "mem_bw_gbs": 1e9, "fp32_tflops": 1e9, "fp16_tflops": 1e10},
    "nodes": 4,
    "gpus_per_node": 1,
    "interconnect": {"kind": "pcie3", "bandwidth": "1000000 GB/s"},
    "network": {"kind": "ethernet", "bandwidth": "1000000 GB/s", "achieved": "1 GB/s", "latency": "0 s"},
    "jitter": 0,
}
FREE_NETWORK = {"cluster.network.achieved": "1000000 GB/s"}


def pinned(table, **values):
    """These constants in every row of `table`, whatever they have been fitted to."""
    rows = ["default", *read_table(table)["values"]]
    return trying({(table, row, name): value for row in rows for name, value in values.items()})


def near(value, rel=1e-3):
    return pytest.approx(value, rel=rel, abs=1e-3)


def write_profile(path, gigabytes=(0.25,) * 4, forward_s=None, output_bytes=10):
    """Layers of these sizes at a batch of 10. A backward pass takes twice as long as a forward one."""
    forward_s = forward_s or [1 / len(gigabytes)] * len(gigabytes)
    rows = [
        f"10,{s},{2 * s},{size * GB:.0f},{output_bytes:.0f}"
        for size, s in zip(gigabytes, forward_s, strict=True)
    ]
    path.write_text("\n".join(["batch,forward_s,backward_s,param_bytes,output_bytes", *rows]))
    return str(path)


def on_the_rig(model, changes, exact=False):
    scenario = {"model": model, "cluster": CLUSTER, "software": "pytorch", "training.precision": "fp32"}
    return predict(load(scenario, changes), exact=exact)
