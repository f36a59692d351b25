"""Checks that a timeline could really have happened, from nothing but its workload and its spans."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pytest

from simdist.engine.ops import MAIN, NO_GROUP, Channel, Earlier, Transfer
from simdist.prediction.breakdown import Ledger

SLACK = 1e-9  # of the whole run, for rounding


class Sent(NamedTuple):
    """Bytes that one group moved at some time between `start` and `end`."""

    channel: Channel
    group: int
    size_bytes: float
    start: float
    end: float
    step: int


def audit(workload, timeline):
    """Takes a timeline from exact mode. `assert_same_course` extends the verdict to a folded one."""
    check_streams(workload, timeline)
    check_dependencies(timeline)
    check_links(workload, timeline)
    check_breakdown(timeline)


def assert_same_course(folded, exact, ranks=None):
    """Each class's actor ran every op at the same times as in exact mode. `ranks` are those of a tile."""
    assert sum(log.count for log in folded.actors) == len(exact.actors)
    assert folded.end == pytest.approx(exact.end, rel=1e-6)
    for log in folded.actors:
        rank = log.actor if ranks is None else ranks[log.actor]
        for name, spans in log.streams.items():
            pairs = zip(spans, exact.actors[rank].streams[name], strict=False)
            error = max((max(abs(a.start - b.start), abs(a.end - b.end)) for a, b in pairs), default=0.0)
            assert error <= 1e-6 * exact.end, f"actor {log.actor} differs on its {name} stream"


def check_streams(workload, timeline):
    """Every stream runs its ops in order and one at a time, and work is never faster than its pace."""
    for log in timeline.actors:
        program, paces = workload.programs[log.program], workload.pace[log.actor]
        assert len(log.streams[MAIN]) >= workload.steps * len(program[MAIN])
        for name, spans in log.streams.items():
            free_at = workload.start_s[log.actor]
            for span, op in zip(spans, itertools.cycle(program[name])):
                assert span.op is op
                assert free_at <= span.start <= span.end, f"{op.name} overlaps the op before it"
                free_at = span.end
                if not isinstance(op, Transfer):
                    work_s = sum(piece.work_s + piece.beside_s for piece in op.block.pieces)
                    assert span.end - span.start >= work_s * paces[span.step % len(paces)] * (1 - 1e-6)


def check_dependencies(timeline):
    raised_at = _signal_times(timeline)
    for actor, _, span in _spans(timeline):
        for signal in span.op.after:
            key = (span.step, signal)
            if isinstance(signal, Earlier):
                key = (span.step - signal.steps, signal.signal)
            if key[0] >= 0:
                assert raised_at[actor].get(key, np.inf) <= span.start, f"{span.op.name} began too soon"


def check_links(workload, timeline):
    """Links carried just the bytes that were sent, and in no interval more than they can."""
    on_link, first_step_s = defaultdict(list), Counter()
    for sent in _messages(timeline):
        loads = sent.channel.loads
        own = loads.group == sent.group
        for link, weight in zip(loads.link[own].tolist(), loads.weight[own].tolist(), strict=True):
            seconds = sent.size_bytes * weight / workload.capacity[link]
            on_link[link].append((sent.start, sent.end, seconds))
            first_step_s[link] += seconds * (sent.step == 0)
    slack_s = SLACK * timeline.end
    for link, uses in on_link.items():
        assert _worst_excess_s(uses) <= slack_s, f"link {link} is over capacity"
    first_step_s.subtract(timeline.link_busy_s)
    assert max(map(abs, first_step_s.values()), default=0.0) <= slack_s, "a link lost or made bytes"


def check_breakdown(timeline):
    for log in timeline.actors:
        parts = Ledger(timeline).seconds_by_cause(log, range(len(log.step_ends)))
        assert abs(sum(parts.values()) / log.step_ends[-1] - 1) <= SLACK, "the breakdown does not sum"
        del parts["straggler"]  # a GPU that jitter made fast has less than none
        assert min(parts.values()) >= -SLACK * timeline.end


def _spans(timeline):
    for log in timeline.actors:
        for name, spans in log.streams.items():
            yield from ((log.actor, name, span) for span in spans)


def _signal_times(timeline):
    raised_at = defaultdict(dict)
    for actor, _, span in _spans(timeline):
        hearers = [actor]
        if isinstance(span.op, Transfer) and (channel := span.op.message.channel).listener_of is not None:
            hearers += np.flatnonzero(channel.listener_of == channel.member_of[actor]).tolist()
        for hearer in hearers:
            raised_at[hearer][span.step, span.op.signal] = span.end
    return raised_at


def _messages(timeline):
    """A transfer counts once for its group. A message inside a block counts in part for each member."""
    transfers, turns, inner = {}, Counter(), []
    for actor, stream, span in _spans(timeline):
        if isinstance(span.op, Transfer):
            channel, size_bytes, latency_s, trips = span.op.message
            group = int(channel.member_of[actor])
            assert group != NO_GROUP
            turns[actor, stream, channel] += 1
            start = span.start + latency_s + trips * channel.delay_s[group]
            sent = Sent(channel, group, size_bytes, start, span.end, span.step)
            first = transfers.setdefault((stream, channel, group, turns[actor, stream, channel]), sent)
            assert sent == first, f"the members of {span.op.name} disagree"
        else:
            inner += _inner_messages(actor, span)
    return [*transfers.values(), *inner]


def _inner_messages(actor, span):
    size_bytes = Counter()
    for piece in span.op.block.pieces:
        if piece.message:
            size_bytes[piece.message.channel] += piece.message.size_bytes
    for channel, total in size_bytes.items():
        group = int(channel.member_of[actor])
        members = np.count_nonzero(channel.member_of == group)
        yield Sent(channel, group, total / members, span.start, span.end, span.step)


def _worst_excess_s(uses):
    """Over all intervals: the link time needed by the messages that lie inside, less the interval."""
    start, end, seconds = np.array(uses).T
    (starts, row), (ends, column) = (np.unique(times, return_inverse=True) for times in (start, end))
    needed = np.zeros((len(starts), len(ends)))
    np.add.at(needed, (row, column), seconds)
    needed = needed[::-1].cumsum(axis=0)[::-1].cumsum(axis=1)
    return (needed - (ends - starts[:, None]).clip(min=0)).max()
