"""One layout, simulated: its room in memory, and how to say it, write it and launch it."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from simdist.files.writing import check_scenario_output, write_whole
from simdist.prediction.baselines.fit import BaselineFit
from simdist.prediction.predict import FittedScenario, Prediction
from simdist.scenario.loading import input_files, job_as_yaml, override
from simdist.scenario.schema import Scenario
from simdist.studies.memory_needs import LITTLE_SPARE
from simdist.studies.search.launch.choose import launch_of
from simdist.studies.search.launch.record import Launch

LEAST_SPARE = 0.04  # runs that fill more than the rest slow down, or fail


def usable(capacity_bytes: float) -> float:
    """What a layout that the search offers may need at most."""
    return (1 - LEAST_SPARE) * capacity_bytes


def leaves_little(needed_bytes: float, capacity_bytes: float) -> bool:
    """Whether so little memory is spare that simdist's error could use it up."""
    return needed_bytes > (1 - LITTLE_SPARE) * capacity_bytes


@dataclass(frozen=True)
class RankedLayout:
    changes: dict[str, Any]  # dotted keys that make `scenario` of the searched one. None unsets a key
    scenario: Scenario = field(repr=False)
    prediction: Prediction

    @classmethod
    def of(
        cls, scenario: Scenario, fit: BaselineFit, changes: dict[str, Any] | None = None
    ) -> "RankedLayout":
        """Without `changes`, the scenario's own layout."""
        laid_out = override(scenario, changes) if changes else scenario
        return cls(changes or {}, laid_out, FittedScenario(laid_out, fit).prediction)

    @property
    def step_s(self) -> float:
        return self.prediction.step_s

    @property
    def spare_bytes(self) -> int:
        return self.prediction.memory_capacity_bytes - self.prediction.memory_needed_bytes

    @property
    def has_little_spare(self) -> bool:
        return leaves_little(self.prediction.memory_needed_bytes, self.prediction.memory_capacity_bytes)

    @cached_property
    def launch(self) -> Launch:
        return launch_of(self.scenario)

    def layout(self) -> dict[str, Any]:
        """As it resolves."""
        scenario = self.prediction.scenario
        parallel, training, sync = scenario.parallel, scenario.training, scenario.sync
        return {
            "framework": scenario.software.framework,
            **parallel.model_dump(include={"tensor", "context", "pipeline", "expert"}),
            "data": self.prediction.gpus // (parallel.tensor * parallel.context * parallel.pipeline),
            **parallel.model_dump(include={"schedule", "virtual_stages", "sequence"}),
            **training.model_dump(include={"micro_batch", "accumulation", "recompute"}),
            "sync": sync.kind,
            **sync.model_dump(include={"sharding", "shard_group", "servers"}),
            **scenario.software.model_dump(include={"fused_loss", "fused_kernels"}),
            **training.model_dump(include={"offload", "offload_weights", "offload_activations"}),
        }

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "layout": self.layout(),
            "changes": self.changes,
            "launch": self.launch.to_dict(),
            "prediction": self.prediction.to_dict(),
        }

    def to_yaml(self) -> str:
        """A scenario that gives this prediction."""
        return job_as_yaml(self.scenario, None)

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes that scenario, with the paths near it made relative. `force` replaces any but an input."""
        path = Path(out)
        check_scenario_output(path, force=force, inputs=input_files(self.scenario))
        write_whole(job_as_yaml(self.scenario, path.parent), path)
        return path


def fused_parts(scenario: Scenario) -> list[str]:
    """Of a resolved scenario, in a word each."""
    return [name for name in ("loss", "kernels") if getattr(scenario.software, f"fused_{name}")]


def offloaded_parts(scenario: Scenario) -> list[str]:
    """Likewise."""
    keys = {"optimizer": "offload", "weights": "offload_weights", "activations": "offload_activations"}
    return [name for name, key in keys.items() if getattr(scenario.training, key)]


def layout_in_words(scenario: Scenario) -> str:
    """Takes a resolved scenario: `tensor 4 × pipeline 4 × data 8, 1f1b, micro-batch 1`."""
    parallel, sync, training = scenario.parallel, scenario.sync, scenario.training
    assert training.global_batch and training.micro_batch and training.accumulation
    replicas = training.global_batch // (training.micro_batch * training.accumulation)
    degrees = {name: getattr(parallel, name) for name in ("tensor", "context", "pipeline")}
    split = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    software = scenario.software
    is_hugging_face = software.model_code == "transformers"
    features = {
        f"expert {parallel.expert}": parallel.expert > 1,
        "sequence parallel": parallel.sequence and parallel.tensor > 1,
        str(parallel.schedule)
        + f" × {parallel.virtual_stages}" * (parallel.virtual_stages != 1): parallel.pipeline > 1,
        f"micro-batch {training.micro_batch}": True,
        f"{training.recompute} recomputation": training.recompute != "none",
        sync.sharding + f" in groups of {sync.shard_group}" * bool(sync.shard_group): sync.sharding != "none",
        "DeepSpeed": is_hugging_face and software.framework == "deepspeed",
        " and ".join(fused_parts(scenario)) + " fused": is_hugging_face and fused_parts(scenario),
        " and ".join(offloaded_parts(scenario)) + " offloaded": offloaded_parts(scenario),
        f"{sync.servers or ''} parameter servers".strip(): sync.kind == "ps",
        "local SGD": sync.kind == "local-sgd",
    }
    unsplit = f"{replicas}-way data parallelism" if replicas > 1 else "one GPU"
    mesh = " × ".join([*split, f"data {replicas}"]) if split else unsplit
    return ", ".join([mesh, *(words for words, present in features.items() if present)])
