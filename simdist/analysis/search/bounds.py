"""Floors on one job's step, for pruning. No figure that is reported comes from here.

Each is the length of a chain of ops in which every one has to wait for the one before, timed as if nothing
else used its links or its GPU. Sharing only ever slows an op, so the engine's step is no shorter.
"""

import math
from collections import deque
from collections.abc import Callable

from simdist.analysis.search.crowding import busiest_link_s, in_unison, traffic_of
from simdist.analysis.search.gradients import serving_s
from simdist.analysis.search.stages import KINDS, StageTimes
from simdist.analysis.search.wires import Network, Wires
from simdist.hardware.fabric import ClusterSpec
from simdist.job.job import Job
from simdist.schedules.conditions import steps_overlap
from simdist.schedules.draft import stage_order
from simdist.schedules.sharding import gathers_every_pass

Networks = Callable[[ClusterSpec], Network]


def quick_floor_s(job: Job, networks: Networks = Network) -> float:
    """In time that does not grow with the micro-batches."""
    times = StageTimes(Wires(job, networks(job.cluster)))
    if steps_overlap(job):
        # Whichever GPU ends the warm-up last still has all its work to do in each measured step.
        return min(map(times.busy_s, range(job.layout.pipeline)))
    return _unpiped_s(times) if job.layout.pipeline == 1 else _filled_and_drained_s(times)


def close_floor_s(job: Job, networks: Networks = Network) -> float:
    """Follows every pass of every stage, and counts the crowding that is certain."""
    if steps_overlap(job):
        return quick_floor_s(job, networks)
    wires = Wires(job, networks(job.cluster))
    traffic = traffic_of(wires)
    times = StageTimes(Wires(wires.job, wires.network, in_unison(wires, traffic)))
    chain_s = _unpiped_s(times) if job.layout.pipeline == 1 else _walked_s(times)
    return max(chain_s, busiest_link_s(wires, traffic))


def _unpiped_s(times: StageTimes) -> float:
    """The update waits for the passes, for the host that launches them, and for the gradients' streams."""
    job, sync, busy_s = times.job, times.syncs[0], times.busy_s(0)
    gradients, passes = job.gradients, job.layout.micro_batches
    timed = [getattr(layer, kind) for layer in job.chunks[0] for kind in KINDS]
    launch_s = passes * sum(one.launch_s for one in timed)
    gathers_late = not (gradients.overlap_gather or gathers_every_pass(job))  # `update_s` counts those
    streams_s = max(sync.stream_s - sync.gather_s * gathers_late, sync.across_s)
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
        if not job.layout.defers_weight_gradients:  # or it ends with passes that nobody waits for
            least_s = max(least_s, end_s + returns_s + closing_s[0])
        arrives_s += times.pass_s["forward"][stage] + times.send_s["forward"][stage]
        returns_s += times.pass_s["backward"][stage]
    return max(least_s, soonest_s + times.hosts_s())


def _walked_s(times: StageTimes) -> float:
    """Each pass starts when its stage is free and its input has come. Sends of one kind take turns."""
    layout, holds_up = times.layout, not times.job.overlap_sends
    orders = [deque(stage_order(layout, stage)) for stage in range(layout.pipeline)]
    free_s, complete_s = [0.0] * len(orders), [0.0] * layout.chunks
    sent_s = {kind: [0.0] * len(orders) for kind in times.send_s}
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
            target = chunk + (1 if kind == "forward" else -1)
            if kind != "weights" and 0 <= target < layout.chunks:
                there_s = max(free_s[stage], sent_s[kind][stage]) + times.send_s[kind][chunk]
                came_s[kind, target, batch] = sent_s[kind][stage] = there_s
                free_s[stage] = there_s if holds_up else free_s[stage]
                woken.append(target % len(orders))
    summed_s = [
        max(end_s + times.summing_s(stage), times.summed_s(stage, complete_s))
        for stage, end_s in enumerate(free_s)
    ]
    updated_s = (end_s + times.update_s(stage) for stage, end_s in enumerate(summed_s))
    return max(*updated_s, min(summed_s) + times.hosts_s())
