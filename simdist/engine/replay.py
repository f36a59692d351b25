"""How long a simulated step would have taken at other paces, for many of them at once."""

from collections import defaultdict, deque
from functools import reduce

import numpy as np

from simdist.engine.ops import NO_GROUP, Channel, Earlier, Floats, Signal, Transfer, Workload
from simdist.engine.timeline import Span, Timeline


def replayed_s(workload: Workload, timeline: Timeline, paces: Floats) -> Floats:
    """The step's length for each column of `paces`, whose rows are the timeline's actors.

    Every message takes as long as it did. The timeline has one step, and its actors meet only at the end.
    """
    logs = timeline.actors
    streams = {
        (actor, name): deque(spans) for actor, log in enumerate(logs) for name, spans in log.streams.items()
    }
    change = paces - workload.pace[[log.actor for log in logs]]
    hearers = _hearers(workload, [log.actor for log in logs])
    free_s = dict.fromkeys(streams, np.zeros(paces.shape[1]))
    raised_s: dict[tuple[int, Signal], Floats] = {}
    waiting: dict[tuple[int, Signal], list[tuple[int, str]]] = defaultdict(list)
    ready = list(streams)
    while ready:
        actor, _ = stream = ready.pop()
        spans = streams[stream]
        while spans:
            op = spans[0].op
            awaited = [(actor, signal) for signal in op.after if not isinstance(signal, Earlier)]
            if missing := [signal for signal in awaited if signal not in raised_s]:
                waiting[missing[0]].append(stream)
                break
            start_s = reduce(np.maximum, map(raised_s.__getitem__, awaited), free_s[stream])
            free_s[stream] = start_s + _seconds(spans.popleft(), change[actor])
            heard_by = hearers.get((op.message.channel, actor), []) if isinstance(op, Transfer) else []
            for hearer in (actor, *heard_by) if op.signal is not None else ():
                raised_s[hearer, op.signal] = free_s[stream]
                ready += waiting.pop((hearer, op.signal), ())
    return np.asarray(np.max(list(free_s.values()), axis=0))


def _seconds(span: Span, pace_change: Floats) -> Floats:
    """Work that the host held up gains nothing from a faster device, and has time to spare for a slower."""
    seconds = span.end - span.start
    return np.maximum(
        seconds - span.stalled_s + span.work_s * pace_change, seconds if span.stalled_s else 0.0
    )


def _hearers(workload: Workload, actors: list[int]) -> dict[tuple[Channel, int], list[int]]:
    """By channel and sender, who else gets its signals. Both are numbered as in `actors`."""
    hearers: dict[tuple[Channel, int], list[int]] = defaultdict(list)
    for named in workload.channels:
        channel = workload.stand_ins.get(named, named)
        if channel.listener_of is not None:
            sender_of = {group: sender for sender, group in enumerate(channel.member_of[actors].tolist())}
            for hearer, group in enumerate(channel.listener_of[actors].tolist()):
                if group != NO_GROUP:
                    hearers[named, sender_of[group]].append(hearer)
    return hearers
