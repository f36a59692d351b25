"""Seeded random scenarios: tiny models on awkward clusters, with every strategy."""

import random
from pathlib import Path

from simdist.job.pipeline_schedules import SCHEDULES

MOST_GPUS = 24
CAPTURE = Path(__file__).parents[1] / "stored" / "v1" / "step.capture"


def random_scenario(seed):
    """Nearly always valid. The same seed gives the same scenario."""
    rng = random.Random(seed)
    cluster = _cluster(rng)
    sync = rng.choice([_all_reduce, _all_reduce, _sharded, _sharded, _servers, _local_sgd])(rng)
    parallel, data = _parallel(rng, cluster["nodes"] * cluster["gpus_per_node"], sync["kind"] != "ps")
    if "sharding" in sync and "expert" not in parallel:
        sync["shard_group"] = _divisor(rng, data)
    chunks = parallel["pipeline"] * parallel.get("virtual_stages", 1)
    fewest = SCHEDULES[parallel.get("schedule", "1f1b")].fewest_rounds * parallel["pipeline"]
    scenario = {
        "seed": seed,
        "model": _model(rng, chunks, parallel.get("expert")),
        "cluster": cluster,
        "software": rng.choice([{}, "pytorch", "megatron", "deepspeed"]),
        "training": {
            "micro_batch": rng.choice([1, 8]),
            "accumulation": max(rng.randint(1, 7 if chunks > 1 else 2), fewest),
            "seq_len": 768,
            "recompute": rng.choice(["none", "none", "full"]),
            "offload": sync["kind"] != "ps" and rng.random() < 0.1,
        },
        "parallel": parallel,
        "sync": sync,
        "input": rng.choice([{}] * 6 + [{"samples_per_s": 500.0, "prefetch": rng.random() < 0.5}]),
    }
    return _with_stack(rng, scenario)


def _with_stack(rng, scenario):
    """Half are fine-tuned, fused or offloaded, as far as their framework allows."""
    sync, training, is_piped = scenario["sync"], scenario["training"], scenario["parallel"]["pipeline"] > 1
    splits_gradients = sync.get("sharding") in ("zero2", "zero3")
    if scenario["software"] == "deepspeed" and is_piped and splits_gradients:
        scenario["software"] = "pytorch"
    if scenario["software"] == "megatron" and scenario["model"].get("experts", 1) > 1:
        scenario["parallel"].pop("sequence", None)
    if rng.random() < 0.5:
        return scenario
    framework = scenario["software"] or "pytorch"

    def chance(share=0.3):
        return rng.random() < share

    software = {"framework": framework, "fused_loss": chance(), "fused_optimizer": chance(0.5)}
    if framework != "megatron":
        software["model_code"] = rng.choice(["transformers", "native"])
    if chance(0.5):
        training |= {"lora_rank": 8, "lora_targets": rng.choice(["qv", "all-linear"])}
        training["base_weights"] = rng.choice([None, "nf4", "int8"]) if framework != "megatron" else None
    training["optimizer"] = (
        "adam" if training["offload"] else rng.choice(["adam", "adam-8bit", "adafactor", "muon"])
    )
    training["recompute_layers"] = int(training["recompute"] == "none" and chance())
    if not is_piped:
        training["offload_activations"] = chance()
        may_fetch = sync.get("sharding") == "zero3" if framework == "deepspeed" else "sharding" in sync
        training["offload_weights"] = may_fetch and chance()
    if splits_gradients and not is_piped:
        sync["keep_gradients"] = framework != "deepspeed" and chance()
        sync["every_pass"] = "shard_group" in sync and not sync["keep_gradients"] and chance(0.5)
    return scenario | {"software": software}


def _divisor(rng, number, most=MOST_GPUS):
    return rng.choice([d for d in range(1, min(number, most) + 1) if number % d == 0])


def _cluster(rng):
    size = rng.choice([1, 2, 3, 4, 6, 8])
    nodes = rng.randint(1, min(MOST_GPUS // size, 6))
    gpu, kind = rng.choice(
        [
            ("h100-sxm", "nvswitch"),
            ("v100-16gb-sxm", "nvlink-mesh"),
            ("a100-40gb-sxm", "nvlink-bridge"),
            ("a100-40gb-pcie", "pcie4"),
            ("v100-16gb-pcie", "pcie3"),
        ]
    )
    slow = rng.sample(range(size * nodes), min(rng.choice([0, 0, 0, 1, 2]), size * nodes))
    inside = {"kind": kind, "p2p": rng.random() < 0.8, "gpus_per_switch": rng.choice([1, 2, 4])}
    if kind == "nvswitch" and nodes > 2:
        inside["domain"] = size * (1 + nodes // 2)
    return {
        "gpu": gpu,
        "nodes": nodes,
        "gpus_per_node": size,
        "interconnect": inside,
        "network": {
            "kind": rng.choice(["ethernet", "infiniband"]),
            "bandwidth": rng.choice(["10 Gb/s", "100 Gb/s"]),
            "nics": rng.choice([1, 2, 3, size]),
            "oversubscription": rng.choice([1.0, 4.0]),
            "nodes_per_leaf": rng.choice([2, 3]),
            "variation": 0.2 * (rng.random() < 0.03),
        },
        "slow_gpus": {rank: rng.choice([0.5, 0.8]) for rank in slow},
        "jitter": 0.1 * (rng.random() < 0.06),
    }


def _parallel(rng, gpus, may_have_experts):
    pipeline = _divisor(rng, gpus, 4)
    tensor = _divisor(rng, gpus // pipeline, 4)
    context = _divisor(rng, gpus // pipeline // tensor, 2)
    parallel = {"pipeline": pipeline, "tensor": tensor, "context": context}
    if tensor > 1:
        parallel |= {"sequence": rng.random() < 0.5, "tensor_overlap": rng.random() < 0.3}
        parallel["sequence"] |= parallel["tensor_overlap"]
    if may_have_experts and rng.random() < 0.3:
        parallel["expert"] = _divisor(rng, gpus // pipeline, 4)
        parallel["expert_overlap"] = parallel["expert"] > 2
    if pipeline > 1:
        parallel["schedule"] = rng.choice(list(SCHEDULES))
        parallel["virtual_stages"] = SCHEDULES[parallel["schedule"]].virtual_stages
    return parallel, gpus // pipeline // tensor // context


def _model(rng, chunks, expert):
    shape = {"layers": chunks + rng.randint(0, 1), "hidden": 768, "heads": 12, "vocab": 3000}
    return shape | {"tied": rng.random() < 0.5} | ({"experts": 12, "top_k": 2} if expert else {})


def _all_reduce(rng):
    return {
        "kind": "allreduce",
        "algorithm": rng.choice(["auto", "ring", "tree", "two-level"]),
        "transport": rng.choice(["nccl", "nccl", "gloo", "mpi"]),
        "compression": rng.choice(["none", "none", "fp16", "topk"]),
        "bucket": rng.choice(["10 MB", "1 GB"]),
    } | rng.choice(
        [{}, {}, {"overlap": True}, {"overlap": False}, {"local_reduce": "cpu"}, {"priority": True}]
    )


def _sharded(rng):
    return {"kind": "allreduce", "sharding": rng.choice(["zero1", "zero2", "zero3"])}


def _servers(rng):
    return {
        "kind": "ps",
        "servers": rng.choice([None, 1, 3]),
        "colocated": rng.random() < 0.5,
        "placement": rng.choice(["round-robin", "balanced", "split"]),
        "bucket": "20 MB",
    } | rng.choice(
        [{}] * 5 + [{"local_reduce": "cpu"}, {"mode": "async"}, {"mode": "bounded", "staleness": 1}]
    )


def _local_sgd(rng):
    return {"kind": "local-sgd", "period": rng.choice([1, 4])}


def long_and_wide_scenario(seed):
    """With enough micro-batches for periods to be skipped, and enough nodes for a tile to repeat."""
    scenario, rng = random_scenario(seed), random.Random(seed)
    cluster, is_served = scenario["cluster"], scenario["sync"]["kind"] == "ps"
    scenario["training"] |= {"accumulation": rng.choice([24, 37, 48]), "micro_batch": rng.choice([1, 32])}
    scenario["sync"] = {
        key: value for key, value in scenario["sync"].items() if key not in ("mode", "staleness")
    }
    cluster["nodes"] *= 1 if is_served else max(MOST_GPUS // (cluster["nodes"] * cluster["gpus_per_node"]), 2)
    cluster["jitter"] = cluster["network"]["variation"] = 0.0
    return scenario


def captured_scenario(seed):
    """A captured script of plain data parallelism, on one of the same clusters."""
    cluster = _cluster(random.Random(seed))
    return {
        "seed": seed,
        "model": {"capture": str(CAPTURE)},
        "cluster": cluster | {"nodes": 2 * cluster["nodes"]},
    }
