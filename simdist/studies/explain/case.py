"""A scenario under study, and the changes to it that are tried."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from simdist.errors import ScenarioError
from simdist.job.defaults import fill
from simdist.job.frameworks import traits_of
from simdist.job.measured_links import crosses_network
from simdist.job.memory import MemoryUse
from simdist.job.notes import Notes
from simdist.job.stack import gathers_narrow
from simdist.job.what_if import what_if, with_gpus
from simdist.prediction.predict import FittedScenario
from simdist.scenario.calibration import read_calibration
from simdist.scenario.loading import override, to_mapping
from simdist.scenario.schema import Scenario
from simdist.schedules.build import check_workers
from simdist.studies.search.launch.trainers import as_the_trainer_runs

Changes = Mapping[str, Any]  # dotted keys, as `--set` takes them

# What is left of a job on one GPU, with nobody to talk to.
_ALONE: Changes = {
    "cluster.nodes": 1,
    "cluster.gpus_per_node": 1,
    "cluster.slow_gpus": None,
    "cluster.shared_gpus": None,
    "cluster.jitter": None,
    "software.launcher": None,
    "training.global_batch": None,
    "training.offload_weights": None,
    "parallel": None,
    "sync": None,
    "input.feed": None,
}


# Of a change. A repair mends what was measured to be slower than it should be, and a setting is free. The
# others cost money, or may change what the training converges to.
Kind = Literal["repair", "setting", "hardware", "mathematics"]


def batches(micro_batch: int, accumulation: int) -> Changes:
    """The keys that set these two, and let the global batch follow."""
    keys = {"micro_batch": micro_batch, "accumulation": accumulation, "global_batch": None}
    return {f"training.{key}": value for key, value in keys.items()}


@dataclass(eq=False)
class Case(FittedScenario):
    """A scenario under study. It remembers each variant that is tried, with its prediction."""

    resizing: Changes = field(default_factory=dict)  # what made `scenario` of the one that was written
    _variants: dict[str, "Case"] = field(default_factory=dict, init=False)

    @property
    def rate(self) -> float:
        """In tokens where there are any, since a variant may have shorter samples."""
        return self.prediction.tokens_per_s or self.prediction.samples_per_s

    def check(self) -> None:
        """Raises `ScenarioError` if simdist refuses the settings."""
        check_workers(self.job)

    @property
    def filled(self) -> Scenario:
        return self.resolved.scenario

    @property
    def is_too_large(self) -> bool:
        """Whether it is known not to fit in memory, without simulating."""
        return MemoryUse.of(self.resolved.job).is_too_large

    @cached_property
    def alone(self) -> "Case":
        """One GPU with one replica's micro-batches and the whole model, memory aside."""
        if self.job.replay:  # it cannot be laid out anew, so each of its GPUs works by itself
            apart = replace(self)
            even = replace(self.job.unevenness, speeds={}, jitter=0.0, usual_spread=0.0, usual_delay_s=0.0)
            apart.job = replace(self.job, replay=self.job.replay.alone(), unevenness=even, feed=None)
            return apart
        # Autocast leaves grouped experts in 32 bits, so only FSDP's own cast keeps their kernels the same.
        filled = self.filled
        is_cast = gathers_narrow(filled, traits_of(str(filled.software.framework)))
        casting = {"sync.sharding": filled.sync.sharding} if is_cast and self.job.reads_routing else {}
        return replace(self, scenario=override(filled, {**_ALONE, **casting}))

    @property
    def ideal_step_s(self) -> float:
        """Of the lone GPU, if it updated no more of the weights than a sharded optimizer leaves it."""
        alone, shards = self.alone.prediction, self.job.optimizer_shards(expert=False)
        return alone.step_s - alone.breakdown_s["optimizer"] * (1 - 1 / shards)

    @property
    def ideal_samples_per_s(self) -> float:
        """Of each GPU."""
        return self.alone.resolved.samples_per_step / self.alone.job.layout.gpus / self.ideal_step_s

    @property
    def efficiency(self) -> float:
        return self.prediction.samples_per_s / self.prediction.gpus / self.ideal_samples_per_s

    def changed(self, changes: Changes) -> "Case":
        """The variant with these keys changed, as by `--set`. Raises `ScenarioError` for a bad value."""
        key = repr(sorted(changes.items()))
        if key not in self._variants:
            self._variants[key] = replace(self, scenario=what_if(self._without_comparison, changes))
        return self._variants[key]

    def on_gpus(self, gpus: int) -> "Case | None":
        """With each replica's batch as it is now. None if the layout does not work at that size."""
        layout = self.resolved.job.layout
        try:
            weak = self.changed(batches(layout.micro_batch, layout.micro_batches))
            return replace(self, scenario=with_gpus(weak.scenario, gpus))
        except ScenarioError:
            return None

    def if_possible(self, changes: Changes) -> "Case | None":
        """None if simdist would refuse the changed scenario's settings."""
        try:
            variant = self.changed(changes)
            variant.check()
        except ScenarioError:
            return None
        return variant

    def leaves_its_trainer(self, variant: "Case") -> bool:
        """Whether the user's trainer runs this job, but cannot run the variant."""
        return bool(self.scenario.software.trainer) and self._trainer_runs_it and not variant._trainer_runs_it

    def needed(self, changes: Changes) -> dict[str, Any]:
        """`changes` without the keys that make no difference."""
        kept, outcome = dict(changes), self._filled_after(changes)
        for key in reversed(list(changes)):
            fewer = {other: value for other, value in kept.items() if other != key}
            if outcome and self._filled_after(fewer) == outcome:
                kept = fewer
        return kept

    def on_network(self, **keys: Any) -> dict[str, Any]:
        """The changes to another network, of which nothing was measured."""
        cluster, now = self.filled.cluster, to_mapping(self.filled)["cluster"]["network"]
        network = keys | {key: keys.get(key, now[key]) for key in ("kind", "bandwidth", "nics")}
        changes = {f"cluster.network.{key}": value for key, value in (network | {"achieved": None}).items()}
        files = [
            path
            for path in cluster.calibration
            if not any(crosses_network(curve, cluster) for curve in read_calibration(path).curves)
        ]
        return changes | {"cluster.calibration": files, "cluster.gpus_per_node": cluster.gpus_per_node}

    def _filled_after(self, changes: Changes) -> Scenario | None:
        try:
            return fill(what_if(self._without_baselines, changes), Notes()).scenario
        except ScenarioError:
            return None

    @cached_property
    def _trainer_runs_it(self) -> bool:
        return as_the_trainer_runs(self.scenario) is not None

    @cached_property
    def _without_comparison(self) -> Scenario:
        return self.scenario.model_copy(update={"compare": {}})

    @cached_property
    def _without_baselines(self) -> Scenario:
        return self.scenario.model_copy(update={"baselines": (), "compare": {}})


@dataclass(frozen=True)
class Remedy:
    action: str
    changes: Changes
    kind: Kind = "setting"


Remedies = Iterator[Remedy]


def relaid(case: Case, changes: Changes) -> Changes:
    """Other GPUs or degrees, with the same global batch, and the same micro-batch if that still divides."""
    job, framework = case.resolved.job, case.filled.software.framework
    layout = job.layout
    gpus = changes.get("cluster.nodes", job.cluster.nodes) * changes.get(
        "cluster.gpus_per_node", job.cluster.node.gpus
    )
    degrees = (
        changes.get(f"parallel.{axis}", getattr(layout, axis)) for axis in ("tensor", "context", "pipeline")
    )
    each = layout.global_batch * math.prod(degrees) // gpus
    batch = {
        "micro_batch": math.gcd(layout.micro_batch, each),
        "global_batch": layout.global_batch,
        "accumulation": None,
    }
    return {
        **changes,
        **{f"training.{key}": value for key, value in batch.items()},
        "software.framework": framework,
    }


def rebatched(case: Case, micro_batch: int) -> Remedy:
    """The same batch in other parts. Batch norm, which models of images have, would notice."""
    layout = case.resolved.job.layout
    passes = layout.micro_batch * layout.micro_batches // micro_batch
    action = f"Use micro-batches of {micro_batch}, with the same global batch"
    return Remedy(
        action, batches(micro_batch, passes), "mathematics" if case.filled.training.image_size else "setting"
    )
