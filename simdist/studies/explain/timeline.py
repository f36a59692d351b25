"""A simulated step as tracks: what each rank's streams did, and how full each link was."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from simdist.engine.ops import MAIN, Block, Channel, Compute, Message
from simdist.engine.timeline import ActorLog, Span, Way
from simdist.hardware.node import Link
from simdist.job.job import Job
from simdist.prediction.draw import Draw
from simdist.prediction.draws import simulate_draws

MOST_RANKS = 64
MOST_STEPS = 3  # where steps overlap; otherwise there is one
MOST_PIECES = 20_000  # past it, a layer's messages are not drawn apart from its kernels
HOST, INSIDE_LAYERS = "host", "inside layers"

# A collective is NCCL's kernel on the GPU; any other message is a transfer.
Kind = Literal["kernel", "collective", "transfer", "host"]
Levels = list[tuple[float, float]]  # from this time on, this full


class RankClass(NamedTuple):
    title: str
    alike: int  # the ranks that it stands for, itself included


class Event(NamedTuple):
    rank: int
    stream: str
    name: str
    cause: str
    kind: Kind
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Tracks:
    """Times count from the start of the first step that is shown."""

    ranks: dict[int, RankClass]  # those that are shown
    events: list[Event]
    links: dict[tuple[str, str], Levels]  # by name and place, the busiest first
    end_s: float

    def overlap(self, rank: int) -> float | None:
        """The share of a rank's time in collectives during which it also computes."""
        edges = sorted(
            (time_s, step, event.kind)
            for event in self.events
            if event.rank == rank and event.kind in ("kernel", "collective")
            for time_s, step in ((event.start_s, 1), (event.end_s, -1))
        )
        running, talking_s, both_s = {"kernel": 0, "collective": 0}, 0.0, 0.0
        for (time_s, step, kind), (next_s, _, _) in itertools.pairwise(edges):
            running[kind] += step
            talking_s += (next_s - time_s) * bool(running["collective"])
            both_s += (next_s - time_s) * all(running.values())
        return both_s / talking_s if talking_s else None


def tracks_of(draw: Draw) -> Tracks:
    """One step of a draw, or three where steps overlap, for drawing or tracing."""
    if draw.skips_periods:
        step_s = draw.step_s
        draw = min(simulate_draws(draw.job, every_span=True), key=lambda whole: abs(whole.step_s - step_s))
    return _TrackRecorder(draw).record()


class _TrackRecorder:
    def __init__(self, draw: Draw) -> None:
        self.draw, logs = draw, draw.timeline.actors
        first = draw.conditions.warm_up
        last = min(first + MOST_STEPS, draw.conditions.steps) - 1
        self.since = min(log.step_ends[first - 1] for log in draw.counted) if first else 0.0
        self.until = max(log.step_ends[last] for log in draw.counted)
        self.shown = logs[:: -(-len(logs) // MOST_RANKS)]
        main = (span.op for log in self.shown for span in self._spans(log.streams[MAIN]))
        self.in_pieces = sum(len(op.block.pieces) for op in main if isinstance(op, Compute)) <= MOST_PIECES
        self._totals = cache(_totals)
        # Members of one group each log its message, so these are keyed to count it once.
        self.flows: dict[tuple[int, float, float], tuple[Way, float]] = {}

    def record(self) -> Tracks:
        events = {
            log.actor: [
                event
                for stream, spans in log.streams.items()
                for span in self._spans(spans)
                for event in self._events(log, stream, span)
            ]
            for log in self.draw.timeline.actors
        }
        shown = [
            event._replace(start_s=self._clock(event.start_s), end_s=self._clock(event.end_s))
            for log in self.shown
            for event in events[log.actor]
        ]
        ranks = {self.draw.rank_of(log): self._rank(log) for log in self.shown}
        return Tracks(
            ranks, [e for e in shown if e.end_s > e.start_s], self._loads(), self.until - self.since
        )

    def _spans(self, spans: list[Span]) -> Iterator[Span]:
        return (span for span in spans if span.end > max(span.start, self.since) and span.start < self.until)

    def _clock(self, time_s: float) -> float:
        return min(max(time_s, self.since), self.until) - self.since

    def _rank(self, log: ActorLog) -> RankClass:
        stage = f"stage {log.program}, " * (self.draw.job.layout.pipeline > 1)
        return RankClass(f"{stage}rank {self.draw.rank_of(log)}", log.count)

    def _events(self, log: ActorLog, stream: str, span: Span) -> Iterator[Event]:
        op, rank = span.op, self.draw.rank_of(log)
        if not isinstance(op, Compute):
            self._flow(log, op.message, span.start, span.end)
            kind = _message_kind(self.draw.job, op.cause)
            yield Event(rank, stream, op.name, op.cause, kind, span.start, span.end)
            return
        worked_until = span.end - span.stalled_s
        if len(op.block.pieces) > 1 and self.in_pieces:
            yield from self._pieces(log, span, op)
        else:
            for message in self._totals(op.block):
                self._flow(log, message, span.start, worked_until)
            yield Event(rank, stream, op.name, op.cause, "kernel", span.start, worked_until)
        name = op.name if op.cause == "host" else "waiting for launches"
        yield Event(rank, HOST, name, "host", "host", worked_until, span.end)

    def _pieces(self, log: ActorLog, span: Span, op: Compute) -> Iterator[Event]:
        """The engine keeps only a block's totals, so any delay is spread evenly over its pieces."""
        stretch = (span.work_s + span.slow_s + span.dragged_s) / (span.work_s or 1.0)
        pieces, rank = op.block.pieces, self.draw.rank_of(log)
        exposed = [
            max(log.ways[message.channel].free_s(message) - beside_s * stretch, 0.0) if message else 0.0
            for _, message, beside_s in pieces
        ]
        crowding, now = max(span.messages_s, 0.0) / (sum(exposed) or 1.0), span.start
        kind = _message_kind(self.draw.job, "model_traffic")
        for (work_s, message, beside_s), exposed_s in zip(pieces, exposed, strict=True):
            sent_at, worked_until = now + work_s * stretch, now + (work_s + beside_s) * stretch
            yield Event(rank, MAIN, op.name, op.cause, "kernel", now, worked_until)
            now = worked_until + exposed_s * crowding
            if message:
                done_at = now if exposed_s else sent_at + log.ways[message.channel].free_s(message)
                self._flow(log, message, sent_at, done_at)
                yield Event(rank, INSIDE_LAYERS, "exchange", "model_traffic", kind, sent_at, done_at)

    def _flow(self, log: ActorLog, message: Message, start_s: float, end_s: float) -> None:
        way = log.ways[message.channel]
        start_s += way.latency_s(message)
        if end_s > start_s:
            self.flows[id(way.shares), start_s, end_s] = way, message.size_bytes / (end_s - start_s)

    def _loads(self) -> dict[tuple[str, str], Levels]:
        """Each flow counts at its mean rate."""
        changes: dict[int, dict[float, float]] = defaultdict(lambda: defaultdict(float))
        for (_, start_s, end_s), (way, bytes_per_s) in self.flows.items():
            for number, share in way.shares.items():
                changes[number][self._clock(start_s)] += share * bytes_per_s
                changes[number][self._clock(end_s)] -= share * bytes_per_s
        fabric, loads = self.draw.built.fabric, dict[tuple[str, str], Levels]()
        for number in sorted(changes, key=lambda number: -self.draw.timeline.link_busy_s[number]):
            times, steps = zip(*sorted(changes[number].items()), strict=True)
            levels = (min(max(level, 0.0), 1.0) for level in itertools.accumulate(steps))
            link = fabric.link(number)
            place = f"node {fabric.node_of(number)}{_direction(link)}"
            loads.setdefault((link.name, place), list(zip(times, levels, strict=True)))
        return loads


def _message_kind(job: Job, cause: str) -> Kind:
    gradients = job.gradients
    by_nccl = {
        "model_traffic": not job.gpu.is_cpu,
        "gradient_sync": gradients.transport.access.name == "NCCL"
        and not (gradients.servers or gradients.through_host),
    }
    return "collective" if by_nccl.get(cause) else "transfer"


def _totals(block: Block) -> list[Message]:
    sent: dict[Channel, float] = defaultdict(float)
    for message in filter(None, (piece.message for piece in block.pieces)):
        sent[message.channel] += message.size_bytes
    return [Message(*total) for total in sent.items()]


def _direction(link: Link) -> str:
    match link.place:
        case bool(outward):
            return ", out" if outward else ", in"
        case ((str(source), int(one)), (str(target), int(other))):
            return f", {source} {one} to {target} {other}"
    return ""
