"""Splits each cause of a step's time by the resource that is to blame."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from simdist.engine.ops import MAIN, Block, Compute, Message
from simdist.engine.timeline import ActorLog, Span
from simdist.formatting import ranks_in_words
from simdist.hardware.node import WIRE, Node
from simdist.prediction.bottleneck import CAUSE_NAMES, NO_LOSS, losses_s
from simdist.prediction.breakdown import Ledger, Manner
from simdist.prediction.draw import Draw
from simdist.schedules.variation import usual_pace

UNEVENNESS = "unevenness among GPUs and hosts"
ON_A_SERVER = " on a server's node"
UNEXPLAINED = CAUSE_NAMES["unexplained"]
MESSAGE_DELAY = "the fixed delay of each message"
OWN_WORK = {
    "compute": "the forward and backward passes",
    "optimizer": "the optimizer's step",
    "host": "the host's work between steps",
    "gradient_sync": "kernels that copy, encode and average gradients",
}
HEALTHY_LOSS = 0.1  # of the step, beyond what any job spends
USUAL_UNEVENNESS = 0.15  # of the step
_QUEUED = 1.05  # a message that took this many times as long as on free links had to share them

Blame = tuple[str, float | None]  # a resource, and the share of the step in which it is busy


@dataclass(frozen=True)
class Part:
    cause: str  # as in a prediction's `breakdown_s`
    resource: str
    seconds: float
    busy: float | None = None  # the share of the step in which the resource is in full use


def parts_of(draws: Sequence[Draw], breakdown_s: dict[str, float]) -> list[Part]:
    """Largest first. Those of each cause sum to its entry in `breakdown_s`."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    busy: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for index, draw in enumerate(draws):
        for cause, (resource, share), part_s in _Blamer(draw).blame():
            seconds[cause, resource] += float(part_s)
            if share is not None:
                busy[cause, resource][index] = max(busy[cause, resource].get(index, 0.0), share)
    totals: dict[str, float] = defaultdict(float)
    kept = {key: part_s for key, part_s in seconds.items() if part_s > 0 and breakdown_s[key[0]]}
    for (cause, _), part_s in kept.items():
        totals[cause] += part_s
    simulated = 1 - breakdown_s["unexplained"] / sum(breakdown_s.values())
    parts = [
        Part(*key, part_s / totals[key[0]] * breakdown_s[key[0]], _mean(list(busy[key].values()), simulated))
        for key, part_s in kept.items()
    ]
    parts += [Part("unexplained", UNEXPLAINED, breakdown_s["unexplained"])] * (simulated < 1)
    return sorted(parts, key=lambda part: -part.seconds)


def limit_among(parts: Sequence[Part], cause: str) -> Part:
    """The main resource of the prediction's bottleneck, with all the time that it takes. Else the GPUs."""
    if cause == NO_LOSS:
        return Part("compute", "the GPUs", sum(part.seconds for part in parts), 1.0)
    worst = max((part for part in parts if part.cause == cause), key=lambda part: part.seconds)
    return replace(worst, seconds=sum(part.seconds for part in parts if part.resource == worst.resource))


def loses_little(parts: Sequence[Part], breakdown_s: dict[str, float]) -> bool:
    """Whether a job loses at most a tenth of its step, beyond the unevenness of any cluster."""
    step_s = sum(breakdown_s.values())
    usual_s = min(
        sum(part.seconds for part in parts if part.resource == UNEVENNESS), USUAL_UNEVENNESS * step_s
    )
    return sum(losses_s(breakdown_s).values()) - usual_s <= HEALTHY_LOSS * step_s


def _mean(shares: list[float], scale: float) -> float | None:
    return scale * min(sum(shares) / len(shares), 1.0) if shares else None


class _Blamer:
    def __init__(self, draw: Draw) -> None:
        self.draw, self.job, self.timeline = draw, draw.job, draw.timeline
        self._link = cache(self._name_link)
        self._inside = cache(self._blame_block)
        self._working = cache(self._share_in_ops)
        self._of_a_node = {WIRE, *(link.name for link in Node.software(self.job.gradients.transport.access))}
        self._speed = cache(self._slowest_beside)
        self._pace, self._usual_pace = draw.conditions.pace.mean(axis=1), usual_pace(self.job)

    def blame(self) -> Iterator[tuple[str, Blame, float]]:
        """In seconds of the average GPU's step."""
        ledger, bubble_s = Ledger(self.timeline), 0.0
        gpus = sum(log.count for log in self.draw.counted)
        for log in self.draw.counted:
            steps = self.draw.measured_steps(log)
            weight = log.count / gpus * self.draw.step_s / self.draw.own_step_s(log) / len(steps)
            for cause, seconds, manner, span in ledger.charges(log, steps):
                if cause == "bubble":
                    bubble_s += seconds * weight
                    continue
                for blame, share in self._resources(cause, manner, span):
                    yield cause, blame, seconds * weight * share
        if bubble_s:
            yield from self._bubble(bubble_s)

    def _resources(self, cause: str, manner: Manner, span: Span | None) -> Sequence[tuple[Blame, float]]:
        """Each with its share of the time."""
        if span is None or cause == "straggler":
            return self._late(span, manner)
        if not isinstance(span.op, Compute):
            return self._blame_message(
                span.op.message, self.timeline.actors[span.actor], span.end - span.start
            )
        if manner == "messages":
            return self._inside(span.op.block, span.actor)
        if manner == "launch":
            return [(self._launching(span.actor), 1.0)]
        if manner == "drag":
            return [(("kernels running slower beside the traffic", None), 1.0)]
        return [((OWN_WORK[cause], None), 1.0)]

    def _blame_message(
        self, message: Message, log: ActorLog, took_s: float = 0.0
    ) -> list[tuple[Blame, float]]:
        """On free links the narrowest is to blame, and on shared ones the busiest."""
        way = log.ways[message.channel]
        shares, latency_s, free_s = way.shares, way.latency_s(message), way.free_s(message)
        if not shares or not free_s:
            return [((MESSAGE_DELAY, None), 1.0)]
        load = self.timeline.link_busy_s if took_s > _QUEUED * free_s else shares
        delayed = min(latency_s / max(took_s, free_s), 1.0)
        return [
            ((MESSAGE_DELAY, None), delayed),
            (self._link(max(shares, key=load.__getitem__)), 1 - delayed),
        ]

    def _blame_block(self, block: Block, actor: int) -> list[tuple[Blame, float]]:
        log, seconds = self.timeline.actors[actor], defaultdict[Blame, float](float)
        for message in filter(None, (piece.message for piece in block.pieces)):
            free_s = log.ways[message.channel].free_s(message)
            for blame, share in self._blame_message(message, log):
                seconds[blame] += share * free_s
        whole_s = sum(seconds.values()) or 1.0
        return [(blame, part_s / whole_s) for blame, part_s in seconds.items()]

    def _name_link(self, number: int) -> Blame:
        fabric, cluster, servers = self.draw.built.fabric, self.job.cluster, self.job.gradients.servers
        link, node, place = fabric.link(number), fabric.node_of(number), ""
        if link.part == "network" and servers and servers.count and link.name in self._of_a_node:
            few = servers.colocated and node < servers.count * servers.replicas < cluster.nodes
            place = ON_A_SERVER * (few or node >= cluster.nodes)
        return link.name + place, self.timeline.link_busy_s[number] / self.draw.step_s

    def _launching(self, actor: int) -> Blame:
        spans = (span for span in self.timeline.actors[actor].streams[MAIN] if span.step == 0)
        busy_s = sum(span.op.block.launch_s * span.runs for span in spans if isinstance(span.op, Compute))
        who = (
            "one process launching several GPUs' kernels"
            if self.job.gpus_per_process > 1
            else "launching kernels"
        )
        return who, busy_s / self.draw.step_s

    def _late(self, span: Span | None, manner: Manner) -> list[tuple[Blame, float]]:
        """A slow GPU is blamed only for as much of the lateness as its speed explains."""
        by_chance = "chance delays" if self.job.unevenness.jitter else UNEVENNESS, None
        if self.job.unevenness.padded_pace > self._usual_pace:
            by_chance = "waiting for the GPU with the longest batch", None
        rank = self.draw.rank_of(self.timeline.actors[span.actor]) if span else 0
        speed = self._speed(rank) if span else 1.0
        if span is None or speed == 1:
            return [(by_chance, 1.0)]
        lateness = self._pace[rank] - (1.0 if manner == "slow" else self._usual_pace)
        own = min(
            (self._pace[rank] if self.job.unevenness.jitter else 1 / speed)
            * (1 - speed)
            / max(lateness, 1e-9),
            1.0,
        )
        speeds = self.job.unevenness.speeds
        ranks = ranks_in_words(slow for slow, other in speeds.items() if other == speed)
        return [
            ((f"{ranks} at {speed:.0%} of full speed", self._working(span.actor)), own),
            (by_chance, 1 - own),
        ]

    def _slowest_beside(self, rank: int) -> float:
        """The speed that sets its pace: its tensor group's, or its stage's where replicas were merged."""
        layout = self.job.layout
        stage = self._pace.reshape(layout.pipeline, -1)[rank // layout.stage_gpus]
        together = layout.stage_gpus if stage.min() == stage.max() else layout.lockstep
        speeds = self.job.unevenness.speeds.items()
        return min((speed for slow, speed in speeds if slow // together == rank // together), default=1.0)

    def _share_in_ops(self, actor: int) -> float:
        log = self.timeline.actors[actor]
        steps = self.draw.measured_steps(log)
        spans = (span for span in log.streams[MAIN] if span.step in steps and isinstance(span.op, Compute))
        return (
            sum((span.end - span.start) * span.runs for span in spans)
            / len(steps)
            / self.draw.own_step_s(log)
        )

    def _bubble(self, bubble_s: float) -> Iterator[tuple[str, Blame, float]]:
        """The others wait for whatever the busiest stage works more than they do."""
        logs, gpus = self.timeline.actors, self.job.layout.gpus
        work_s = [
            sum(span.work_s * span.runs for span in log.streams[MAIN] if span.step == 0) for log in logs
        ]
        busiest = work_s.index(max(work_s))
        mean_s = sum(log.count * own_s for log, own_s in zip(logs, work_s, strict=True)) / gpus
        uneven_s = min(work_s[busiest] - mean_s, bubble_s)
        yield (
            "bubble",
            (f"stage {logs[busiest].program}, which has the most work", self._working(busiest)),
            uneven_s,
        )
        yield "bubble", ("filling and draining the pipeline", None), bubble_s - uneven_s
