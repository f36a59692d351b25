"""Lower bounds on one job's step, read off its lowered passes, sends and buckets.

Each is the length of a chain of ops in which every one has to wait for the one before, timed as if nothing
else used its links or its GPU. Sharing only ever slows an op, so the engine's step is no shorter.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import numpy as np

from simdist.engine.ops import Channel, Floats, Message
from simdist.job.job import Job, TimedLayer
from simdist.job.pipeline_schedules import KINDS, Action, Kind
from simdist.schedules.variation import draw_conditions, steps_overlap
from simdist.studies.search.lower_bounds.traffic import (
    Channels,
    ChunkSync,
    Networks,
    Speed,
    Speeds,
    Wires,
    chunk_sync,
    crossings,
    serving_s,
    step_messages,
)

Traffic = dict[Channel, Floats]  # the bytes that each group of a stage sends in one step, by stage


class StageTimes:
    """`pass_s` and `send_s` go by the kind of pass and then by chunk, and `syncs` by chunk."""

    def __init__(self, wires: Wires) -> None:
        self.job, self.layout, self._wires = wires.job, wires.job.layout, wires
        self.paces = _paces(self.job)
        self._layer_s, self._owned = (
            cache(wires.pass_s),
            cache(lambda layer: self.job.updated_parameters([layer])),
        )
        chunks = range(self.layout.chunks)
        # The first chunk may be the only one whose gradients leave in buckets.
        alike = [(self.job.chunks[one], self.paces[self.layout.stage_of(one)], one == 0) for one in chunks]
        examples = dict(zip(alike, chunks, strict=True))
        costs = {key: self._chunk_costs(chunk, key[1]) for key, chunk in examples.items()}
        self.pass_s = {kind: [costs[key][0][kind] for key in alike] for kind in KINDS}
        self.syncs = [costs[key][1] for key in alike]
        self.send_s = {
            kind: [wires.onward_s(chunk, direction) for chunk in chunks]
            for kind, direction in (("forward", 1), ("backward", -1))
        }

    def busy_s(self, stage: int) -> float:
        """All its passes, and its sends if they hold it up."""
        parts = [*self.pass_s.values(), *(() if self.job.overlap_sends else self.send_s.values())]
        return self.layout.micro_batches * sum(
            part[chunk] for part in parts for chunk in self.layout.chunks_of(stage)
        )

    def gathered_s(self, chunk: int) -> float:
        """The earliest end of its first forward pass. Its weights queue behind those of earlier chunks."""
        if not self.job.gradients.overlap_gather or self.job.gathers_every_pass:
            return 0.0
        beside = self.layout.chunks_of(self.layout.stage_of(chunk))
        return (
            sum(self.syncs[other].gather_s for other in beside if other < chunk)
            + self.syncs[chunk].gathered_pass_s
        )

    def summing_s(self, stage: int) -> float:
        """From the end of its passes until its gradients are summed. A last send may hide some of that."""
        syncs = [self.syncs[chunk] for chunk in self.layout.chunks_of(stage)]
        whole_s = sum(sync.reduce_s + sync.across_s for sync in syncs)
        hidden_s = 0.0 if self.job.overlap_sends else self.send_s["backward"][stage]
        return max((syncs[0].reduced_after_s if self.job.gradients.overlap else whole_s) - hidden_s, 0.0)

    def summed_s(self, stage: int, complete_s: list[float]) -> float:
        """When its gradients are summed, given when each chunk's are complete. Earlier chunks go last."""
        syncs = {chunk: self.syncs[chunk] for chunk in self.layout.chunks_of(stage)}
        behind_s = accumulate((sync.reduce_s for sync in syncs.values()), initial=0.0)
        return max(
            complete_s[chunk] + (sync.reduced_after_s + queue_s if sync.reduced_after_s else 0.0)
            for (chunk, sync), queue_s in zip(syncs.items(), behind_s, strict=False)
        )

    def update_s(self, stage: int) -> float:
        """The optimizer, a gather that nothing hides, and the pause between steps."""
        job, seconds = self.job, self.job.step_overhead_s
        if not (job.gradients.overlap_gather or job.gathers_every_pass):
            seconds += sum(self.syncs[chunk].gather_s for chunk in self.layout.chunks_of(stage))
        if job.gradients.servers:
            return seconds
        owned = self._owned_by(stage)
        on_gpu_s = 0.0 if job.update.host_bytes_per_s else job.update_s(owned) * self.paces[stage]
        return seconds + on_gpu_s + self._wires.offload_s(stage, owned)

    def hosts_s(self) -> float:
        """The mean host's time in an offloaded optimizer. The stages of one node share their host."""
        update = self.job.update
        if not update.host_bytes_per_s:
            return 0.0
        parameters = self.layout.stage_gpus * sum(map(self._owned_by, range(self.layout.pipeline)))
        return (
            parameters / self.job.cluster.nodes * update.fused_bytes_per_parameter / update.host_bytes_per_s
        )

    def _owned_by(self, stage: int) -> float:
        return sum(map(self._owned, self.job.stage_layers(stage)))

    def _chunk_costs(self, chunk: int, pace: float) -> tuple[dict[Kind, float], ChunkSync]:
        layers = self.job.chunks[chunk]
        done_s = {kind: self._done_s(layers, kind, pace) for kind in KINDS}
        forward_s = [self._layer_s(layer.forward, pace) for layer in layers]
        completed_s = done_s[self.layout.schedule.last_kind]
        pass_s = {kind: seconds[-1] for kind, seconds in done_s.items()}
        return pass_s, chunk_sync(self._wires, chunk, forward_s, completed_s)

    def _done_s(self, layers: tuple[TimedLayer, ...], kind: Kind, pace: float) -> list[float]:
        """From the start of a pass to each boundary between its layers."""
        timed = [getattr(layer, kind) for layer in layers[:: 1 if kind == "forward" else -1]]
        worked_s = accumulate((self._layer_s(one, pace) for one in timed), initial=0.0)
        if self.layout.pipeline == 1 or kind == "weights":
            return list(worked_s)
        # The host starts launching a stage's pass only when its input has come.
        return list(map(max, worked_s, accumulate((one.launch_s for one in timed), initial=0.0)))


def _paces(job: Job) -> list[float]:
    """By stage: the slowest replica's, averaged over the draws.

    A longest chain is convex in the paces, so at their mean it is no longer than its own mean.
    """
    layout, draws = job.layout, draw_conditions(job)
    if steps_overlap(job):
        return [min(float(draw.pace.min()) for draw in draws)] * layout.pipeline
    replicas = (draw.pace[:: layout.lockstep, 0].reshape(layout.pipeline, -1) for draw in draws)
    return [float(pace) for pace in np.mean([one[:, one.sum(axis=0).argmax()] for one in replicas], axis=0)]


def quick_lower_bound_s(job: Job, networks: Networks = Channels) -> float:
    """A lower bound on the simulated step, in time that does not grow with the micro-batches."""
    times = StageTimes(Wires.of(job, networks))
    if steps_overlap(job):
        # Whichever GPU ends the warm-up last still has all its work to do in each measured step.
        return min(map(times.busy_s, range(job.layout.pipeline)))
    return _unpiped_s(times) if job.layout.pipeline == 1 else _filled_and_drained_s(times)


def close_lower_bound_s(job: Job, networks: Networks = Channels) -> float:
    """A closer one: it follows every pass of every stage, and counts the crowding that is certain."""
    if steps_overlap(job):
        return quick_lower_bound_s(job, networks)
    wires = Wires.of(job, networks)
    traffic = _traffic_of(wires)
    times = StageTimes(Wires(wires.job, wires.channels, _in_unison(wires, traffic)))
    chain_s = _unpiped_s(times) if job.layout.pipeline == 1 else _walked_s(times)
    return max(chain_s, _busiest_link_s(wires, traffic))


def _unpiped_s(times: StageTimes) -> float:
    """The update waits for the passes, for the host that launches them, and for the gradients' streams."""
    job, sync, busy_s = times.job, times.syncs[0], times.busy_s(0)
    gradients, passes = job.gradients, job.layout.micro_batches
    timed = [getattr(layer, kind) for layer in job.chunks[0] for kind in KINDS]
    launch_s = passes * sum(one.launch_s for one in timed)
    gathers_late = not (gradients.overlap_gather or job.gathers_every_pass)  # `update_s` counts those
    streams_s = max(sync.stream_s - sync.gather_s * gathers_late, sync.across_s * crossings(job))
    # While they run, the GPU is in a collective of its own, or idle, or working 1 + drag times as slowly.
    inner_s = busy_s - passes * times.paces[0] * sum(work.seconds for one in timed for work in one.work)
    drag = gradients.drag
    dragged_s = busy_s + (streams_s - inner_s) * drag / (1 + drag)
    late_s = max(times.gathered_s(0) - times.pass_s["forward"][0], 0.0)
    return max(
        late_s + busy_s + times.summing_s(0), dragged_s, streams_s, launch_s, serving_s(job)
    ) + times.update_s(0)


def _filled_and_drained_s(times: StageTimes) -> float:
    """A stage waits for its first input and runs its passes. Its last gradient then goes all the way back."""
    job, stages = times.job, times.layout.pipeline
    closing_s = [times.summing_s(stage) + times.update_s(stage) for stage in range(stages)]
    least_s = arrives_s = returns_s = 0.0
    soonest_s = math.inf
    for stage in range(stages):
        end_s = arrives_s + times.busy_s(stage)
        soonest_s = min(soonest_s, end_s)
        returns_s += times.send_s["backward"][stage] * job.overlap_sends
        least_s = max(least_s, end_s + closing_s[stage])
        if not job.layout.schedule.splits_backward:  # or it ends with passes that nobody waits for
            least_s = max(least_s, end_s + returns_s + closing_s[0])
        arrives_s += times.pass_s["forward"][stage] + times.send_s["forward"][stage]
        returns_s += times.pass_s["backward"][stage]
    return max(least_s, soonest_s + times.hosts_s())


def _walked_s(times: StageTimes) -> float:
    """Each pass starts when its stage is free and its input has come. Sends of one stream take turns."""
    layout, holds_up = times.layout, not times.job.overlap_sends
    orders = [deque(layout.schedule.order(layout.position(stage))) for stage in range(layout.pipeline)]
    free_s, complete_s = [0.0] * len(orders), [0.0] * layout.chunks
    late = [layout.schedule.sent_after(layout.position(stage)) for stage in range(layout.pipeline)]
    unsent: list[list[Action]] = [[] for _ in orders]
    homes = list(map(layout.stage_of, range(layout.chunks)))
    sent_s: dict[tuple[Kind, int, int], float] = {}  # by the stages at both ends
    gathered_s = list(map(times.gathered_s, range(layout.chunks)))
    ends = ("forward", 0), ("backward", layout.chunks - 1)  # these need nothing from another stage
    came_s = {(*end, batch): 0.0 for end in ends for batch in range(layout.micro_batches)}
    woken = [0]
    while woken:
        stage = woken.pop()
        order = orders[stage]
        while order and (order[0] in came_s or order[0].kind == "weights"):
            kind, chunk, batch = action = order.popleft()
            start_s = max(free_s[stage], came_s.pop(action, 0.0))
            free_s[stage] = complete_s[chunk] = max(start_s + times.pass_s[kind][chunk], gathered_s[chunk])
            unsent[stage].append(action)
            while unsent[stage] and action not in late[stage]:
                kind, chunk, batch = unsent[stage].pop(0)
                target = chunk + (1 if kind == "forward" else -1)
                if kind != "weights" and 0 <= target < len(homes):
                    way = kind, stage, homes[target]
                    there_s = max(free_s[stage], sent_s.get(way, 0.0)) + times.send_s[kind][chunk]
                    came_s[kind, target, batch] = sent_s[way] = there_s
                    free_s[stage] = there_s if holds_up else free_s[stage]
                    woken.append(homes[target])
    summed_s = [
        max(end_s + times.summing_s(stage), times.summed_s(stage, complete_s))
        for stage, end_s in enumerate(free_s)
    ]
    updated_s = (end_s + times.update_s(stage) for stage, end_s in enumerate(summed_s))
    return max(*updated_s, min(summed_s) + times.hosts_s())


def _traffic_of(wires: Wires) -> Traffic:
    layout = wires.job.layout
    traffic: Traffic = defaultdict(lambda: np.zeros(layout.pipeline))
    inside = cache(lambda chunk: list(_inside(wires, chunk)))
    first_like = {layers: chunk for chunk, layers in reversed(list(enumerate(wires.job.chunks)))}
    for chunk, layers in enumerate(wires.job.chunks):
        sends = ((wires.onward(chunk, direction), layout.micro_batches) for direction in (1, -1))
        for message, times in (*inside(first_like[layers]), *sends):
            if message:
                traffic[message.channel][layout.stage_of(chunk)] += times * message.size_bytes
    return traffic


def _busiest_link_s(wires: Wires, traffic: Traffic) -> float:
    """A step lasts at least as long as any one link needs for all the bytes that cross it."""
    capacity = wires.channels.fabric.capacities()
    crossing = np.zeros(len(capacity))
    for channel, by_stage in traffic.items():
        by_group = np.repeat(by_stage, len(channel.delay_s) // len(by_stage))
        np.add.at(crossing, channel.loads.link, channel.loads.weight * by_group[channel.loads.group])
    return float((crossing / capacity).max(initial=0.0))


def _in_unison(wires: Wires, traffic: Traffic) -> Speeds | None:
    """Groups that the engine folds together send at the same instants, and so always share their links.

    None where chance, or traffic that is not listed here, could tell them apart.
    """
    job, layout, uneven, gradients = wires.job, wires.job.layout, wires.job.unevenness, wires.job.gradients
    unlisted = (
        job.update.host_bytes_per_s
        or any(job.offload)
        or job.feed
        or gradients.servers
        or gradients.period
        or gradients.through_host
    )
    if unlisted or uneven.jitter or uneven.speeds or uneven.network_variation:
        return None
    network, actors = wires.channels, len(wires.stage_of)
    if (folded := network.folded(tuple(traffic), layout.pipeline)) is None:
        return None

    # Any one replica's chain is a lower bound, so that of the most crowded is taken.
    classes, in_stage = {rank: index for index, rank in enumerate(folded.actors)}, actors // layout.pipeline
    replicas = [range(first, actors, in_stage) for first in classes if first < in_stage]
    rates = [
        {
            channel: [max(folded.shares[groups[classes[rank]]].values(), default=0.0) for rank in ranks]
            for channel, groups in folded.member_of.items()
        }
        for ranks in replicas
        if all(rank in classes for rank in ranks)
    ]
    worst = max(rates, key=lambda own: sum(traffic[channel] @ own[channel] for channel in own))

    @cache
    def speeds(channel: Channel, parts: int) -> list[Speed]:
        least = np.reshape(worst[channel], (parts, -1)).min(axis=1).tolist()
        return [
            Speed(alone.delay_s, rate)
            for alone, rate in zip(network.speeds(channel, parts), least, strict=True)
        ]

    return speeds


def _inside(wires: Wires, chunk: int) -> Iterator[tuple[Message, int]]:
    """A chunk's collectives, each with the number of times that it runs in a step."""
    yield from step_messages(wires, chunk)
    for layer, count in Counter(wires.job.chunks[chunk]).items():
        for timed in (layer.forward, layer.backward, layer.weights):
            messages = filter(None, (piece.message for piece in wires.pieces(timed)))
            yield from ((message, count * wires.layout.micro_batches) for message in messages)
