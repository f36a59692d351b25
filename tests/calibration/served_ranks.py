"""Run under torchrun, with a node for each rank: trains with each of the strategies that are named.

Every gradient of a worker is 4 to the power of its rank, times the value's place, so the weights tell whose
gradients were applied and where. Each rank writes what it saw to a file of its own.
"""

import json
import sys
from pathlib import Path

import torch
from torch import distributed

from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from simdist_calibration.check.servers import Served
from simdist_calibration.check.strategies import chosen_strategies

UPDATES = 6


def train(keys):
    cluster = {"gpu": "cpu", "nodes": distributed.get_world_size(), "gpus_per_node": 1}
    small_buckets = {"sync.bucket": "16 B"} if keys["sync.overlap"] else {}
    job = resolve(load({"model": {"mlp": [8, 8]}, "cluster": cluster}, keys | small_buckets)).job
    tensors = torch.nn.ParameterList(torch.zeros(size) for size in (5, 1, 7))
    places, passes = torch.arange(1, 14), []

    def run_pass():
        passes.append(None)
        (torch.cat(list(tensors)) * places * 4 ** distributed.get_rank()).sum().backward()

    served = Served(tensors, job, lambda weights: torch.optim.SGD(weights, lr=1))
    updates = served.train_until(lambda updates: len(updates) >= UPDATES, run_pass)
    moved = (-torch.cat(list(tensors)) / places).tolist()
    return {"moved": moved, "passes": len(passes), "workers": [one.worker for one in updates]}


distributed.init_process_group("gloo")
chosen = chosen_strategies(sys.argv[1:], distributed.get_world_size(), 1, on_cpu=True)
seen = {name: train(keys) for name, keys in chosen.items()}
Path(f"rank-{distributed.get_rank()}.json").write_text(json.dumps(seen))
distributed.destroy_process_group()
