"""Runs a folded workload to its end."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import simpy

from simdist.engine.folding import Folded, fold
from simdist.engine.network import build_routes
from simdist.engine.ops import MAIN, NO_GROUP, Op, Workload
from simdist.engine.stream import Actor, Group, Process, Stream
from simdist.engine.timeline import ActorLog, Timeline, Way
from simdist.errors import SimulationError


def simulate(workload: Workload, *, exact: bool = False, folded: Folded | None = None) -> Timeline:
    """Simulates `workload`, which may be `folded` already. Exact mode folds nothing, and never coasts."""
    return _Simulation(workload, folded or fold(workload, exact=exact), coast=not exact).run()


class _Simulation:
    def __init__(self, workload: Workload, folded: Folded, *, coast: bool) -> None:
        self.workload, self.folded = workload, folded
        self.env = simpy.Environment(0.0)
        self.actors = [
            Actor(
                index, ActorLog(actor, count, int(workload.program_of[actor])), workload.pace[actor].tolist()
            )
            for index, (actor, count) in enumerate(zip(folded.actors, folded.actor_counts, strict=True))
        ]
        self.groups = list(map(Group, build_routes(self.env, folded.shares), folded.delay_s))
        self._seat_actors()
        self.unfinished = len(self.actors)
        self.finished = self.env.event()
        self.streams: dict[Stream, Process[None]] = {}
        for actor in self.actors:
            for name, ops in workload.programs[actor.log.program].items():
                stream = Stream(self.env, actor, name, coast=coast)
                self.streams[stream] = self._repeat(stream, ops)
                self.env.process(self.streams[stream])

    def run(self) -> Timeline:
        try:
            self.env.run(self.finished)
        except RuntimeError as error:
            if isinstance(error, SimulationError) or self.env.peek() != float("inf"):
                raise
            raise SimulationError(self._deadlock()) from None
        timeline = Timeline([actor.log for actor in self.actors], self.env.now, self._link_busy_s())
        for actor in self.actors:
            actor.log.raised = actor.raised[0]
        self._break_cycles()
        return timeline

    def _break_cycles(self) -> None:
        """So that the spans are freed as soon as the timeline is."""
        for stream, process in self.streams.items():
            process.close()
            stream.close()
        for group in self.groups:
            group.members, group.listeners = [], []

    def _seat_actors(self) -> None:
        for channel, groups in self.folded.member_of.items():
            members = Counter(groups)
            for actor, group in zip(self.actors, groups, strict=True):
                if group != NO_GROUP:
                    actor.groups[channel] = self.groups[group]
                    actor.log.ways[channel] = Way(
                        self.folded.delay_s[group], self.folded.shares[group], members[group]
                    )
                    self.groups[group].members.append(actor)
        for groups in self.folded.listener_of.values():
            for actor, group in zip(self.actors, groups, strict=True):
                if group != NO_GROUP:
                    self.groups[group].listeners.append(actor)

    def _repeat(self, stream: Stream, ops: Sequence[Op]) -> Process[None]:
        if start_s := float(self.workload.start_s[stream.actor.log.actor]):
            yield self.env.timeout(start_s)
        for step in range(self.workload.max_steps):
            yield from stream.run_step(ops, step)
            if stream.name == MAIN:
                stream.actor.log.step_ends.append(self.env.now)
                if step + 1 == self.workload.steps:
                    self.unfinished -= 1
                    if not self.unfinished:
                        self.finished.succeed()

    def _deadlock(self) -> str:
        stuck = [f"{s.op.name!r} (rank {s.actor.log.actor}, {s.name} stream)" for s in self.streams if s.op]
        more = f" and {len(stuck) - 8} more" if len(stuck) > 8 else ""
        return f"deadlock: nothing can end the wait of {', '.join(stuck[:8])}{more}"

    def _link_busy_s(self) -> dict[int, float]:
        sent = {group: group.sent_bytes for group in self.groups}
        for actor in self.actors:
            for plan in actor.plans.values():
                for group, size_bytes in plan.sent_bytes.items():
                    sent[group] += plan.runs * size_bytes / len(group.members)
        busy_s: dict[int, float] = defaultdict(float)
        for group, shares in zip(self.groups, self.folded.shares, strict=True):
            for link, share in shares.items():
                busy_s[link] += sent[group] * share
        return dict(busy_s)
