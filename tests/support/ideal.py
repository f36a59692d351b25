"""Scenarios with nothing but given layer times and link rates, so that closed forms apply."""

from simdist.cost.constants import trying

GB = 1e9

# Its memory is so fast that an optimizer step takes no time.
GPU = {
    "memory_gib": 1e3,
    "pcie_gen": 4,
    "mem_bw_gbs": 1e15,
    "fp32_tflops": 100.0,
    "nvlink_gbs_per_direction": 1e9,
}


def no_overheads(**transport):
    """Frees PyTorch and RDMA of every cost but their bytes, and then gives RDMA the costs in `transport`."""
    costs = "launch_s", "step_overhead_s", "reducer_s", "host_noise_s", "send_overhead_s"
    transport = {"efficiency": 1.0, "tree_efficiency": 1.0, "message_s": 0.0, "drag": 0.0} | transport
    return trying(
        {("frameworks", "pytorch", name): 0.0 for name in costs}
        | {("clocks", "default", "gpu_spread"): 0.0, ("transports", "nccl", "step_share"): 1.0}
        | {("transports", "rdma", name): value for name, value in transport.items()}
    )


def cluster(nodes, gpus_per_node=1, *, nic=GB, nics=1, interconnect=None, **network):
    """`nic` is each NIC's payload rate. By default, nothing inside a node is slower."""
    rates = {"bandwidth": f"{nic} B/s", "achieved": f"{nic * nics} B/s", "nics": nics}
    return {
        "gpu": GPU,
        "nodes": nodes,
        "gpus_per_node": gpus_per_node,
        "interconnect": interconnect or {"kind": "nvswitch", "gpus_per_switch": 1},
        "network": {"kind": "infiniband", "latency": "0 s", **rates, **network},
    }


def scenario(folder, layers, on, accumulation=1, **sections):
    """Each layer is (forward seconds, backward seconds, gradient bytes, output bytes)."""
    path = folder / "profile.csv"
    rows = [",".join(map(str, (*layer, 1))) for layer in layers]
    path.write_text("\n".join(["forward_s,backward_s,param_bytes,output_bytes,batch", *rows]))
    return {
        "model": {"profile": str(path)},
        "cluster": on,
        "software": "pytorch",
        "training": {"micro_batch": 1, "accumulation": accumulation, "precision": "fp32"},
        **sections,
        "sync": {"transport": "rdma", "algorithm": "ring", "bucket": "0 B"} | sections.get("sync", {}),
    }
