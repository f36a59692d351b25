"""The reference page and the editors' schema say what the loader does."""

import json
import re
import runpy
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from simdist import ScenarioError, predict
from simdist.scenario.keys import VALUE_TYPES
from simdist.scenario.loading import load

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(str(ROOT / "scripts/scenario_schema.py"))
ROWS = SCRIPT["documented"]()
SCHEMA = json.loads((ROOT / "docs/scenario.schema.json").read_text(encoding="utf-8"))
EDITOR = Draft7Validator(SCHEMA)
CHOICES = {key: get_args(kind) for key, kind in VALUE_TYPES.items() if get_origin(kind) is Literal}
FILES = [*sorted(ROOT.glob("scenarios/*.yaml")), *sorted(ROOT.glob("tests/stored/*/*.yaml"))]
SMALLEST = {"model": "vgg16", "cluster.gpu": "t4"}


def read(text):
    return YAML(typ="safe", pure=True).load(text)


def test_the_committed_schema_is_current():
    assert SCRIPT["scenario_schema"]() == SCHEMA, "run python scripts/scenario_schema.py"
    Draft7Validator.check_schema(SCHEMA)


def test_the_reference_names_every_key_and_no_other():
    assert set(ROWS) == {*VALUE_TYPES, "include", "version"}
    assert all(SCHEMA["definitions"][key]["description"] for key in ROWS)


@pytest.mark.parametrize("key", CHOICES)
def test_the_reference_names_every_choice_and_no_other(key):
    row, choices = " ".join(ROWS[key]), set(map(str, CHOICES[key]))
    if isinstance(CHOICES[key][0], int):
        assert set(re.findall(r"\b\d+\b", row)) == choices
        return
    quoted = set(re.findall(r"`(.*?)`", row))
    assert choices <= quoted
    # A default may depend on another key, and a row may name that key or its value.
    conditions = {str(word) for other in CHOICES.values() for word in other}
    assert quoted <= conditions | {other.rpartition(".")[2] for other in VALUE_TYPES}
    for listed in re.findall(r"`[^`]*`(?:†?, `[^`]*`)+", ROWS[key][1]):
        assert set(re.findall(r"`(.*?)`", listed)) <= choices


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_an_editor_accepts_the_file(path):
    EDITOR.validate(read(path))


def test_an_editor_accepts_a_resolved_scenario():
    EDITOR.validate(predict(SMALLEST | {"run.epochs": 1, "run.dataset_samples": "1M"}).to_dict()["scenario"])


@pytest.mark.parametrize(
    "text",
    [
        "{version: 1, include: resnet50, name: 2024}",
        "{include: [resnet50, 10gbe], sync: null, training: {precision: null}}",
        "{sync: ps, software: mxnet, cluster: dgx-h100}",
        "{cluster: {network.bandwidth: 25Gbps, network.latency: 0.2 ms}, cluster.interconnect: pcie4}",
        "{sync.compression: {kind: topk, ratio: 1e-3}, sync: {bucket: 0 B, overlap: no}}",
        "{run: {tokens: 2T, restart_time: 10 min}, price: {purchase: 250k, power: 10.2 kW}}",
        "{run.tokens: 1.5e12, training.precision: bfloat16, cluster.slow_gpus: {3: 0.5}}",
        "{cluster.calibration: one.json, baselines: [{step_s: 1, set: {cluster.nodes: 1, sync: null}}]}",
    ],
)
def test_both_accept_what_people_write(text):
    load(SMALLEST | read(text))
    EDITOR.validate(read(text))


@pytest.mark.parametrize(
    "text",
    [
        "trainng: {micro_batch: 8}",
        "training: {micro_bach: 8}",
        "training.micro_bach: 8",
        "training.precision: fp17",
        "sync: gossip",
        "cluster.network: {bandwidth: 25}",
        "cluster.network: {bandwidth: '25'}",
        "cluster.nodes: 0",
        "cluster.nodes: 2k",
        "run.tokens: 2X",
        "price.gpu_hour: -1",
        "price.utilisation: 0",
        "cluster.network.other_traffic: 1",
        "cluster.slow_gpus: {'0': 0}",
        "version: 2",
        "baselines: [{set: {}}]",
        "baselines: [{step_s: 1, set: {cluster.nods: 1}}]",
        "compare: {link: {fast: {cluster.network: telepathy}}}",
        "plan.machines: {box: {include: resnet50}}",
    ],
)
def test_both_refuse_a_mistake(text):
    with pytest.raises(ScenarioError):
        load(SMALLEST | read(text))
    assert not EDITOR.is_valid(read(text))
