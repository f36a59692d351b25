"""The degrees of parallelism, and the batch that they divide."""

import math
from dataclasses import dataclass

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import counted, either
from simdist.hardware.groups import Groups
from simdist.job.notes import Notes, filled
from simdist.job.pipeline_schedules import (
    INTERLEAVED,
    PLAIN,
    SCHEDULES,
    PipelineSchedule,
    StagePosition,
    chunks_by_stage,
)
from simdist.models.layer import Axis
from simdist.scenario import limits
from simdist.scenario.schema import Parallel, Scenario, Training

FILLING_MICRO_BATCHES = 4  # per stage, which leaves a bubble of under a fifth
TOKEN_LIKE_BATCH, TOKEN_LIKE_PER_GPU = 250_000, 32  # no language model trains on so many samples in a step


@dataclass(frozen=True)
class Layout:
    """Ranks are laid out tensor first, then context, data and pipeline."""

    tensor: int
    context: int
    data: int
    pipeline: int
    expert: int
    split_experts: bool
    shard_group: int
    schedule: PipelineSchedule
    virtual_stages: int
    micro_batch: int
    micro_batches: int

    @property
    def lockstep(self) -> int:
        """The ranks that hold one stage of one replica."""
        return self.tensor * self.context

    @property
    def stage_gpus(self) -> int:
        return self.lockstep * self.data

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pipeline

    @property
    def chunks(self) -> int:
        return self.pipeline * self.virtual_stages

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.micro_batches * self.data

    @property
    def expert_tensor(self) -> int:
        """Experts are split by tensor only where the stage has GPUs for both."""
        return self.tensor if self.split_experts and self.stage_gpus % (self.expert * self.tensor) == 0 else 1

    @property
    def together(self) -> int:
        """The consecutive ranks that meet inside every layer."""
        return math.lcm(self.lockstep, self.groups("expert").span)

    @property
    def paired_share(self) -> float:
        """Of the passes, those that run next to one in the other direction: not while a pipeline fills."""
        return max(1 - self.pipeline / self.micro_batches, 0.0) * (self.schedule.name != "gpipe")

    @property
    def joins_ends(self) -> bool:
        """Whether one stage holds both ends of the model, and so one copy of a tied embedding."""
        return self.schedule.joins_ends(self.pipeline, self.virtual_stages)

    def position(self, stage: int) -> StagePosition:
        """Of a stage, for its schedule."""
        return StagePosition(stage, self.pipeline, self.virtual_stages, self.micro_batches)

    def stage_of(self, chunk: int) -> int:
        """The stage that holds a chunk."""
        return self.schedule.stage_of(chunk, self.pipeline)

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        """The chunks that a stage holds, in model order."""
        return chunks_by_stage(self.schedule, self.pipeline, self.virtual_stages)[stage]

    def groups(self, axis: Axis) -> Groups:
        """The ranks that meet inside a layer along this axis."""
        if axis == "tensor":
            return Groups(self.tensor)
        return (
            Groups(self.context, self.tensor)
            if axis == "context"
            else Groups(self.expert, self.expert_tensor)
        )

    def replicas(self, expert: bool) -> Groups:
        """The ranks that hold the same parameters."""
        stride = self.expert * self.expert_tensor if expert else self.tensor
        return Groups(self.stage_gpus // stride, stride)

    def shards(self, expert: bool) -> Groups:
        """The replicas among which one copy of those parameters is sharded."""
        stride = self.replicas(expert).stride
        return Groups(self.shard_group * self.lockstep // stride, stride)

    def shard_copies(self, expert: bool) -> Groups:
        """The ranks that hold the same shard."""
        return Groups(self.data // self.shard_group, self.shards(expert).span)


def fill_parallel(parallel: Parallel, can_split_sequence: bool, notes: Notes) -> Parallel:
    """The block with its defaults. Conflicts and idle keys go to `notes`."""
    sequence = can_split_sequence and parallel.tensor > 1 and (parallel.tensor_overlap or parallel.expert > 1)
    if parallel.tensor == 1 and (parallel.sequence or parallel.tensor_overlap):
        notes.warn("parallel.sequence and parallel.tensor_overlap have no effect without parallel.tensor.")
    parallel = filled(parallel, sequence=sequence)
    if parallel.pipeline == 1:
        notes.unused("parallel", parallel, "schedule virtual_stages", "without parallel.pipeline")
        return parallel
    usual = INTERLEAVED if (parallel.virtual_stages or 1) > 1 else PLAIN
    schedule = SCHEDULES[parallel.schedule] if parallel.schedule else usual
    if (asked := parallel.virtual_stages) and not schedule.takes_virtual_stages(asked):
        having = either([name for name, other in SCHEDULES.items() if other.takes_virtual_stages(asked)])
        cause = f"{schedule.name} puts {counted(schedule.virtual_stages, 'chunk')} on each stage"
        notes.refuse("parallel.virtual_stages", f"{cause}; {asked} needs the {having} schedule")
    return filled(parallel, schedule=schedule.name, virtual_stages=schedule.virtual_stages)


def make_layout(scenario: Scenario, usual_micro_batch: int) -> Layout:
    """Takes a scenario whose cluster and parallel blocks are filled. Raises `LayoutError`."""
    parallel, gpus = scenario.parallel, scenario.cluster.gpus
    degrees = {name: getattr(parallel, name) for name in ("tensor", "context", "pipeline")}
    data, spare = divmod(gpus, parallel.tensor * parallel.context * parallel.pipeline)
    if spare:
        used = {name: degree for name, degree in degrees.items() if degree > 1}
        product = " × ".join(f"{name} {degree}" for name, degree in used.items())
        cause = f"{counted(gpus, 'GPU')} cannot be divided by {product}"
        raise LayoutError(Problem(f"parallel.{next(iter(used))}", cause))
    shard_group = min(scenario.sync.shard_group or data, data) if scenario.sync.sharding != "none" else data
    if scenario.sync.sharding == "none" and scenario.training.offload_weights:
        shard_group = 1  # each GPU fetches whole layers from its host
    layout = Layout(
        **degrees,
        data=data,
        expert=parallel.expert,
        split_experts=parallel.split_experts is not False,
        shard_group=shard_group,
        schedule=SCHEDULES[parallel.schedule] if parallel.schedule and parallel.pipeline > 1 else PLAIN,
        virtual_stages=(parallel.virtual_stages if parallel.pipeline > 1 else None) or 1,
        **_batches(scenario.training, data, parallel.pipeline, usual_micro_batch),
    )
    if scenario.training.optimizer_in_backward and layout.micro_batches > 1:
        cause = (
            f"each gradient is used as it comes, so {layout.micro_batches} micro-batches cannot accumulate"
        )
        raise LayoutError(Problem("training.optimizer_in_backward", cause))
    if layout.micro_batches < (fewest := layout.schedule.fewest_rounds * layout.pipeline):
        cause = (
            f"{layout.schedule.name} needs at least {fewest} micro-batches to fill {layout.pipeline} stages, "
            f"and a global batch of {layout.global_batch:,} gives each replica {layout.micro_batches}"
        )
        key = "accumulation" if scenario.training.accumulation else "global_batch"
        raise LayoutError(Problem(f"training.{key}", cause))
    if problems := _problems(layout):
        raise LayoutError(*problems)
    limits.STAGES.check(
        layout.chunks, "parallel.virtual_stages" if layout.virtual_stages > 1 else "parallel.pipeline"
    )
    limits.PASSES.check(layout.chunks * layout.micro_batches, "training.accumulation", many_passes(layout))
    return layout


def _batches(training: Training, data: int, pipeline: int, usual: int) -> dict[str, int]:
    micro_batch, passes, whole = training.micro_batch, training.accumulation, training.global_batch
    filling = FILLING_MICRO_BATCHES * pipeline if pipeline > 1 else 1
    if whole is None:
        return {"micro_batch": micro_batch or usual, "micro_batches": passes or filling}
    if micro_batch is None and passes is None:
        largest = max(min(usual, whole // data // filling), 1)
        micro_batch = next(size for size in range(largest, 0, -1) if whole // data % size == 0)
    factors = {"data-parallel replicas": data, "micro_batch": micro_batch, "accumulation": passes}
    product = " × ".join(f"{name} {value}" for name, value in factors.items() if value)
    rest, spare = divmod(whole, data * (micro_batch or 1) * (passes or 1))
    if micro_batch and passes and (rest, spare) != (1, 0):
        cause = f"{product} makes {data * micro_batch * passes}, but global_batch is {whole}"
        raise LayoutError(Problem("training.accumulation", cause))
    if spare:
        raise LayoutError(Problem("training.global_batch", f"{whole} cannot be divided by {product}"))
    return {"micro_batch": micro_batch or rest, "micro_batches": passes or (rest if micro_batch else 1)}


def _problems(layout: Layout) -> list[Problem]:
    problems = []
    if layout.stage_gpus % layout.expert:
        cause = f"a stage's {layout.stage_gpus} GPUs cannot be divided into expert groups of {layout.expert}"
        problems.append(Problem("parallel.expert", cause))
    elif layout.data % layout.shard_group:
        cause = f"{layout.data} data-parallel replicas cannot be divided into groups of {layout.shard_group}"
        problems.append(Problem("sync.shard_group", cause))
    elif layout.shard_group * layout.lockstep % layout.replicas(expert=True).stride:
        cause = f"a shard group's {layout.shard_group * layout.lockstep} GPUs must hold whole expert groups"
        problems.append(Problem("sync.shard_group", cause))
    return problems


def many_passes(layout: Layout) -> str:
    """Says where a step's micro-batches come from, for refusing so many."""
    return f"a global batch of {layout.global_batch:,} makes {layout.micro_batches:,} micro-batches a replica"


def check_batch_is_in_samples(batch: int | None, seq_len: int | None, gpus: int) -> None:
    """Papers give a language model's global batch in tokens. Refuses one that can only be such a figure."""
    if batch and seq_len and batch >= max(TOKEN_LIKE_BATCH, TOKEN_LIKE_PER_GPU * gpus):
        cause = (
            f"it counts samples, and {batch:,} looks like tokens; "
            f"at {seq_len:,} tokens a sample, that is {max(round(batch / seq_len), 1):,}"
        )
        raise ScenarioError(Problem("training.global_batch", cause))
