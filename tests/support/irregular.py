"""Seeded random scenarios whose replicas differ, so that they can be too dear to simulate in full."""

import random

from simdist.job.pipeline_schedules import SCHEDULES

MACHINES = (
    {"preset": "dgx-h100"},
    {"preset": "dgx-a100"},
    {"preset": "dgx-1-v100"},
    {"preset": "aws-p3.16xlarge"},
    {"gpu": "a100-40gb-pcie", "gpus_per_node": 4},
)


def uneven_replicas(seed, scale=1):
    """With jitter, slow GPUs or a wandering network. `scale` multiplies the replicas."""
    rng = random.Random(seed)
    job = _synchronous(rng, rng.choice([1, 2, 4]), 8 * rng.randint(1, 2) * scale)
    gpus = job["cluster"]["nodes"] * job["cluster"].get("gpus_per_node", 8)
    causes = {
        "cluster.jitter": rng.choice([0.02, 0.1, 0.3]),
        "cluster.slow_gpus": {rank: rng.uniform(0.5, 0.95) for rank in rng.sample(range(gpus), 4)},
        "cluster.network.variation": rng.choice([0.1, 0.3]),
    }
    return job | dict(rng.sample(sorted(causes.items()), rng.choice([1, 1, 2])))


def unaligned_stages(seed, scale=1):
    """Pipelines whose stages end inside a node, or inside an oversubscribed leaf."""
    rng = random.Random(seed)
    job = _synchronous(rng, rng.choice([4, 8]), 8 * rng.randint(1, 2) * scale + rng.choice([2, 4, 6]))
    leaves = {"oversubscription": rng.choice([1.0, 4.0]), "nodes_per_leaf": rng.choice([2, 4])}
    return job | {f"cluster.network.{key}": value for key, value in leaves.items()}


def asynchronous_workers(seed, scale=1):
    rng = random.Random(seed)
    network = {"bandwidth": rng.choice(["1 Gb/s", "10 Gb/s", "100 Gb/s"])}
    nodes = rng.randint(4, 8) * scale
    return {
        "seed": seed,
        "model": rng.choice(["alexnet", "vgg16", "resnet50", "inception3", "bert-base"]),
        "cluster": {"gpu": rng.choice(["k80", "t4"]), "nodes": nodes, "gpus_per_node": 1, "network": network},
        "training": {"micro_batch": rng.choice([8, 32, 256])},
        "sync": {
            "kind": "ps",
            "servers": rng.choice([1, 2, 4]),
            "colocated": rng.random() < 0.5,
            "placement": rng.choice(["split", "split", "round-robin", "balanced"]),
        }
        | rng.choice([{"mode": "async"}] * 3 + [{"mode": "bounded", "staleness": rng.choice([0, 2])}]),
        "cluster.slow_gpus": rng.choice([{}, {}, {1: 0.5}]),
    }


def _synchronous(rng, pipeline, stage_gpus):
    machine, tensor = rng.choice(MACHINES), rng.choice([1, 2])
    model = {"layers": 2 * pipeline + rng.choice([0, 1]), "hidden": rng.choice([1024, 4096]), "heads": 16}
    parallel = {"pipeline": pipeline, "tensor": tensor}
    if pipeline > 1:
        parallel["schedule"] = rng.choice(list(SCHEDULES))
    few = max(SCHEDULES[parallel.get("schedule", "1f1b")].fewest_rounds, 1)
    sync = rng.choice([{}, {}, {"sharding": "zero1"}, {"sharding": "zero3"}, {"kind": "ps"}])
    if "kind" not in sync and rng.random() < 0.2:
        model, parallel = model | {"experts": 4, "top_k": 2}, parallel | {"expert": 2}
    return {
        "seed": rng.randrange(1000),
        "model": model | {"vocab": 32000},
        "cluster": machine | {"nodes": pipeline * stage_gpus // machine.get("gpus_per_node", 8)},
        "training": {"micro_batch": rng.choice([1, 8]), "accumulation": pipeline * rng.choice([few, 4])},
        "parallel": parallel,
        "sync": sync,
    }
