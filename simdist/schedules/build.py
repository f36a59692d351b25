"""From a job to a workload: every strategy adds its ops to each stage's program."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from simdist.engine.ops import Block, Compute, Floats, Piece, Program, Transfer, Workload
from simdist.errors import LayoutError, Problem
from simdist.hardware.fabric import Fabric
from simdist.hardware.tiling import Tiling
from simdist.job.job import Job, workers_per_stage
from simdist.job.pipeline_schedules import PipelineSchedule
from simdist.schedules.allreduce import AllReduce, LocalSgd
from simdist.schedules.input_feed import add_feed
from simdist.schedules.offload import add_activation_offload
from simdist.schedules.parameter_servers import ParameterServers
from simdist.schedules.pipeline import add_sends
from simdist.schedules.program_builder import BuildContext, ProgramBuilder
from simdist.schedules.replay import Replaying
from simdist.schedules.sharding import Sharding
from simdist.schedules.variation import Conditions, steps_overlap

SyncStrategy = AllReduce | Sharding | ParameterServers | Replaying

_validate = cache(PipelineSchedule.validate)


@dataclass(frozen=True)
class Built:
    """A workload, and what reading its timeline needs."""

    workload: Workload
    fabric: Fabric
    server_bytes: tuple[float, ...]  # what each parameter server receives in a step
    waves: int  # in which a worker's gradients leave for them, unless some are joined


def check_workers(job: Job) -> None:
    """Raises `LayoutError` if the job has too few workers for its servers' settings."""
    servers = job.gradients.servers
    if not servers:
        return
    workers = workers_per_stage(job)
    if servers.replicas > workers:
        raise LayoutError(Problem("sync.server_replicas", f"{servers.replicas} for only {workers} workers"))
    if servers.backup_workers >= workers:
        raise LayoutError(
            Problem("sync.backup_workers", f"{servers.backup_workers} of only {workers} workers")
        )


def build(job: Job, conditions: Conditions, tiling: Tiling, most_waves: int | None = None) -> Built:
    """The job's workload in one draw. `most_waves` joins neighbouring gradients on their way to servers."""
    layout = job.layout
    _validate(layout.schedule, layout.pipeline, layout.virtual_stages, layout.micro_batches)
    context = BuildContext(job, conditions, tiling)
    strategy = _strategy(context, most_waves)
    programs = [_program(ProgramBuilder(context, stage), strategy) for stage in range(layout.pipeline)]
    servers = strategy if isinstance(strategy, ParameterServers) else None
    server_bytes = tuple(servers.received_bytes.values()) if servers else ()
    workload = Workload(
        programs=programs,
        program_of=context.stage_of,
        pace=conditions.own_pace[tiling.ranks],
        channels=context.fabric.channels,
        capacity=context.fabric.capacities(conditions.nic_speed),
        steps=conditions.steps,
        max_steps=conditions.max_steps,
        start_s=_starts(job, conditions, servers)[tiling.ranks],
        counts=tiling.counts,
    )
    return Built(workload, context.fabric, server_bytes, servers.waves if servers else 0)


def _strategy(context: BuildContext, most_waves: int | None) -> SyncStrategy:
    gradients = context.job.gradients
    if context.job.replay:
        return Replaying(context, context.job.replay)
    if gradients.servers:
        return ParameterServers(context, gradients.servers, most_waves)
    if context.job.scatters:
        return Sharding(context)
    return LocalSgd(context) if gradients.period else AllReduce(context)


def _program(builder: ProgramBuilder, strategy: SyncStrategy) -> Program:
    job = builder.job
    add_sends(builder)
    if job.offload.activations:
        add_activation_offload(builder)
    strategy.add_to(builder)
    if reducer_s := job.reducer_s(builder.stage):
        builder.tail.append(Compute("the reducer's own work", "gradient_sync", Block((Piece(reducer_s),))))
    builder.tail.append(Compute("between steps", "host", Block((), job.step_overhead_s), drains=True))
    if job.feed:
        add_feed(builder, job.feed)
    # Late workers join no barrier, and the others meet at their servers' update.
    if not steps_overlap(job) and builder.context.conditions.late_pace is None:
        builder.tail.append(Transfer("end of step", "straggler", builder.context.barrier()))
    return builder.program()


def _starts(job: Job, conditions: Conditions, servers: ParameterServers | None) -> Floats:
    """Asynchronous workers drift apart in a long run. Spreading their starts gets there at once."""
    return np.zeros(job.layout.gpus) + conditions.phase * (servers.rough_step_s() if servers else 0.0)
