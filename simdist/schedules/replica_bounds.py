"""Workloads that cost about as much as one replica, and whose steps lie on either side of the whole job's."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from simdist.engine.ops import NO_GROUP, Channel, Floats, Ints, Loads, Workload
from simdist.engine.timeline import Timeline, replayed_s
from simdist.job.job import Job
from simdist.schedules.build import Built, build
from simdist.schedules.tiles import tiling_of
from simdist.schedules.variation import Conditions, steps_overlap

CONTENDERS = 64  # of the replicas that look worst at a glance
NEAR_ENOUGH = 0.005  # to the worst replica


class Bounds:
    """For one draw. Each bound keeps one replica's paces, and does away with what tells the others apart.

    A *unit* is a replica, or those that an expert group makes meet in every layer. Unless the `worst` unit is
    given, it is guessed. A bound may be built with fewer micro-batches than the job has.
    """

    def __init__(self, job: Job, draw: Conditions, worst: int | None = None) -> None:
        self.job, layout = job, job.layout
        together = math.lcm(layout.lockstep, layout.groups("expert").span)
        self._rank_paces = draw.pace.mean(axis=1).reshape(layout.pipeline, -1, together)
        self._paces = self._rank_paces.max(axis=2)  # by stage and unit
        self._contenders = self._worst_first(draw)[:CONTENDERS]
        self._unit = int(self._contenders[0]) if worst is None else worst
        # Servers give flows of their own only to workers whose paces differ.
        apart = np.arange(layout.gpus) % layout.stage_gpus // together == self._unit
        apart_draw = replace(draw, pace=apart[:, None].astype(float), late_pace=None)
        tiling = tiling_of(job, in_step=True)
        self._build = cache(lambda micro_batches: build(job.in_passes(micro_batches), apart_draw, tiling))

    def upper(self, micro_batches: int) -> Built:
        """Of a synchronous job: every replica runs like the worst, and all send at once."""
        # Where steps overlap, the longest chain can move to another replica in each.
        pace = self._paces.max(axis=1) if steps_overlap(self.job) else self._paces[:, self._unit]
        built = self._build(micro_batches)
        return _in_step(built, pace, np.ones(len(built.workload.program_of), bool))

    def lower(self, micro_batches: int) -> Built:
        """One replica, with no other's messages in its way. Collectives that it joins keep their size."""
        gradients, built = self.job.gradients, self._build(micro_batches)
        servers, workload = gradients.servers, built.workload
        if servers and servers.synchronous and servers.placement == "split" and self.job.layout.pipeline == 1:
            # All workers pull at once, whatever their paces. So the others stay, as fast as the fastest.
            # That would be no bound with whole tensors, where workers gain by reaching a server in turn.
            paces = np.full_like(self._rank_paces, self._paces.min())
            paces[:, self._unit] = self._rank_paces[:, self._unit]
            return replace(built, workload=replace(workload, pace=paces.reshape(-1, 1)))
        # The rates of asynchronous workers add up, so their mean stands for all.
        pace = 1 / (1 / self._paces).mean(axis=1) if gradients.is_asynchronous else self._paces[:, self._unit]
        senders = np.zeros(len(workload.program_of), bool).reshape(len(pace), -1, self._rank_paces.shape[2])
        unit = self._unit % senders.shape[1]  # its place in the tile
        senders[np.arange(len(pace)), unit, self._rank_paces[:, self._unit].argmax(axis=1)] = True
        return _in_step(built, pace, senders.ravel())

    def worse_unit(self, upper: Workload, timeline: Timeline) -> int | None:
        """The worst unit, if replaying the upper bound at the others' paces shows the guess to be wrong."""
        paces = self._paces[:, self._contenders]
        if steps_overlap(self.job) or (paces <= self._paces[:, [self._unit]]).all():
            return None
        steps_s = replayed_s(upper, timeline, paces)
        return (
            int(self._contenders[steps_s.argmax()])
            if steps_s.max() > steps_s[0] * (1 + NEAR_ENOUGH)
            else None
        )

    def _worst_first(self, draw: Conditions) -> Ints:
        """Where nobody waits for the worst, those with the best network come first."""
        job, cluster = self.job, self.job.cluster
        by_node = np.broadcast_to(draw.nic_speed, cluster.nodes + cluster.server_nodes)[: cluster.nodes]
        nic_speeds = np.repeat(by_node, cluster.node.gpus).reshape(self._rank_paces.shape).min(axis=(0, 2))
        if job.gradients.is_asynchronous:
            return np.argsort(-nic_speeds, kind="stable")
        work_s = [
            sum(layer.seconds for layer in job.stage_layers(stage)) for stage in range(len(self._paces))
        ]
        pass_s = self._paces * np.array(work_s)[:, None]
        # A pipeline runs at its slowest stage's pace, and fills and drains at each stage's own.
        own_s = pass_s.max(axis=0) * (job.layout.micro_batches - 1) + pass_s.sum(axis=0)
        return np.asarray(np.lexsort((nic_speeds, -own_s)))


def _in_step(built: Built, pace: Floats, senders: NDArray[np.bool_]) -> Built:
    """With `pace` by stage. Only the groups that have a member among `senders` load any link."""
    whole = built.workload
    workload = replace(
        whole,
        pace=pace[whole.program_of, None],
        start_s=np.zeros_like(whole.start_s),
        stand_ins={channel: _by_stage(channel, whole, senders) for channel in whole.channels},
    )
    return replace(built, workload=workload)


def _by_stage(channel: Channel, workload: Workload, senders: NDArray[np.bool_]) -> Channel:
    """The channel with all of each stage's groups made one."""
    members = np.flatnonzero(channel.member_of != NO_GROUP)
    groups, loads = channel.member_of[members], channel.loads
    stage_of = np.full(len(channel.delay_s) + 1, NO_GROUP)  # by group; NO_GROUP indexes the last
    stage_of[groups] = workload.program_of[members]
    sends = np.zeros(len(channel.delay_s), bool)
    sends[groups[senders[members]]] = True
    delay_s = np.zeros(len(workload.programs))
    np.maximum.at(delay_s, stage_of[:-1][sends], channel.delay_s[sends])
    kept = sends[loads.group]
    return Channel(
        channel.name,
        stage_of[channel.member_of],
        delay_s,
        Loads(stage_of[loads.group[kept]], loads.link[kept], loads.weight[kept]),
        None if channel.listener_of is None else stage_of[channel.listener_of],
    )
