"""Seeded jobs for each trainer, and their launches carried out on a copy of the user's files."""

import json
import random
import tomllib
from pathlib import Path

from ruamel.yaml import YAML

from simdist import ScenarioError
from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from simdist.studies.search.launch.trainers import as_the_trainer_runs

SAMPLES = Path(__file__).parents[1] / "importing" / "samples"
FILES = [
    "axolotl.yml",
    "llama-factory.yaml",
    "trl.yaml",
    "trl-0.19.yaml",
    "torchtune.yaml",
    "torchtitan.toml",
]
MODEL = "Qwen/Qwen3-0.6B"

_DISTRIBUTIONS = [("pytorch", level) for level in ("none", "zero2", "zero3", "zero3")]
_DISTRIBUTIONS += [("deepspeed", level) for level in ("zero1", "zero2", "zero3")]
_SOMETIMES = {
    "sync.shard_group": [2],
    "sync.keep_gradients": [True],
    "software.fused_loss": [True, False],
    "software.fused_kernels": [True],
    "software.compiled": [True],
    "training.offload": [True],
    "training.offload_weights": [True],
    "training.offload_activations": [True],
    "training.lora_rank": [4],
    "training.base_weights": ["nf4"],
    "training.optimizer": ["adam", "adam-8bit"],
    "training.packing": [True, False],
    "training.seq_len": [256],
}


def runnable_jobs(name, count):
    """Variations on a sample's job that its trainer can run. None stands for a script with no file."""
    draw = random.Random(name)
    source = SAMPLES / f"trainer-{name}" if name else {"model": MODEL, "training.seq_len": 512}
    while count:
        framework, sharding = draw.choice(_DISTRIBUTIONS)
        nodes, gpus = draw.choice([(1, 1), (1, 4), (2, 2)])
        keys = {
            "cluster": {"gpu": "a100-80gb-sxm", "nodes": nodes, "gpus_per_node": gpus},
            "software.framework": framework,
            "sync.sharding": sharding,
            "training.micro_batch": draw.choice([1, 2]),
            "training.accumulation": draw.choice([1, 3]),
            "training.recompute": draw.choice(["none", "full"]),
        } | {key: draw.choice(values) for key, values in _SOMETIMES.items() if draw.random() < 0.25}
        try:
            if job := as_the_trainer_runs(load(source, keys)):
                resolve(job)
                count -= 1
                yield job
        except ScenarioError:
            continue


def toml_lines(block, title=""):
    tables = {name: inner for name, inner in block.items() if isinstance(inner, dict)}
    yield from (f"{name} = {json.dumps(value)}\n" for name, value in block.items() if name not in tables)
    for name, inner in tables.items():
        yield f"[{title}{name}]\n"
        yield from toml_lines(inner, f"{title}{name}.")


def carried_out(launch, folder):
    """The files that a user has after following the launch, less any that another names."""
    for name, text in launch.files.items():
        (folder / name).write_text(text)
    path = folder / Path(launch.file or "arguments.yaml").name
    if not launch.file:
        words = zip(launch.arguments[::2], launch.arguments[1::2], strict=True)
        document = {flag[2:]: YAML().load(value) for flag, value in words}
        document |= {"model_name_or_path": MODEL, "train_file": "data.txt"}
    else:
        text = Path(launch.file).read_text()
        document = tomllib.loads(text) if path.suffix == ".toml" else YAML().load(text)
    for key, value in launch.changes.items():
        *blocks, name = key.split(".")
        block = document
        for inner in blocks:
            block = block.setdefault(inner, {})
        if value is None:
            del block[name]
        else:
            block[name] = value
    if path.suffix == ".toml":
        path.write_text("".join(toml_lines(document)))
    else:
        is_single = any(word.endswith("single_device") for word in launch.command)
        YAML().dump(document, path)
        path.write_text(
            path.read_text().replace("_distributed", "_single_device" if is_single else "_distributed")
        )
    return [path, *(folder / name for name in launch.files if name.endswith(".yaml"))]
