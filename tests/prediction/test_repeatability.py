import json
import os
import subprocess
import sys

import pytest

import simdist
from tests.support.layouts import random_scenario

PREDICT_ALL = (
    "import json, sys, simdist\n"
    "print(json.dumps([simdist.predict(scenario).to_dict() for scenario in json.load(sys.stdin)]))"
)
NOISY = {
    "model": {"mlp": [512, 512, 512]},
    "cluster": {"gpu": "t4", "nodes": 2, "gpus_per_node": 1, "jitter": 0.1},
    "sync": {"kind": "ps", "mode": "async", "placement": "round-robin"},
}


def quiet(seed):
    """Without the noise that takes many draws or steps."""
    scenario = random_scenario(seed)
    scenario["cluster"]["jitter"] = scenario["cluster"]["network"]["variation"] = 0.0
    scenario["sync"] = {
        k: v for k, v in scenario["sync"].items() if k not in ("mode", "staleness", "priority")
    }
    return scenario


def test_other_processes_and_hash_seeds_print_the_same_bytes():
    scenarios = [NOISY, *map(quiet, range(12))]
    here = json.dumps([simdist.predict(scenario).to_dict() for scenario in scenarios])
    for hash_seed in ("1", "2"):
        there = subprocess.check_output(
            [sys.executable, "-c", PREDICT_ALL],
            input=json.dumps(scenarios),
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert there.strip() == here


@pytest.mark.parametrize("scenario", [NOISY, *map(quiet, range(100, 125))])
def test_the_resolved_scenario_gives_the_same_result(scenario):
    first = simdist.predict(scenario).to_dict()
    again = simdist.predict(json.loads(json.dumps(first["scenario"]))).to_dict()
    keys = first["assumed"].keys() & {
        "training.lengths",
        "training.expert_imbalance",
        "training.quantized_experts",
    }
    of_the_data = {key: first["assumed"][key] for key in keys}
    assert again == first | {"assumed": of_the_data}  # nothing else is left to assume
