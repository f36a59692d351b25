"""Folds a workload by symmetry, so that one actor, group and link stands for each class of like ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import simpy
from numpy.typing import NDArray

from simdist.engine.network import FairShare, Route, build_routes
from simdist.engine.ops import NO_GROUP, Channel, Floats, Ints, Loads, Program, Transfer, Workload
from simdist.errors import TooIrregularError

Colours = NDArray[np.uint64]

OP_S = 5e-6  # to simulate one op that shares no link, on a typical core
REFINED_LOAD_S = 30e-9  # for one load, in one round of refinement
USUAL_ROUNDS = 6  # more mean that a difference is creeping along a chain of neighbours

SHARED_MESSAGE_S = 40e-6  # one that makes a pool share its links anew
POOLED_LINK_S = 30e-9  # more, for each link of each route in that pool


# Classes come from colour refinement. Two things keep one colour only while they are joined, in the same
# way, to the same numbers of things of every colour. They then do the same at every instant.


@dataclass(frozen=True)
class Folded:
    """A workload's classes. Groups are numbered across all channels, and links by their first member."""

    actors: list[int]  # the first of each class
    actor_counts: list[int]
    member_of: dict[Channel, list[int]]  # by actor class: its group class, or NO_GROUP
    listener_of: dict[Channel, list[int]]
    delay_s: list[float]  # by group class
    shares: list[dict[int, float]]  # by group class: the share of each link's time that a byte/s takes


def fold(workload: Workload, *, exact: bool = False, within_s: float = math.inf) -> Folded:
    """The classes of `workload`. In exact mode everything is a class of its own.

    Raises `TooIrregularError` once it is clear that finding and simulating them cannot be done `within_s`.
    """
    graph = _Graph(workload)
    if exact:
        sizes = len(workload.program_of), len(graph.delay_s), len(workload.capacity)
        actors, groups, links = (_Classes(np.arange(size)) for size in sizes)
    else:
        actors, groups, links = map(_Classes, graph.refine(within_s))

    def classes_of(groups_by_actor: dict[Channel, Ints]) -> dict[Channel, list[int]]:
        with_none = np.append(groups.of, NO_GROUP)
        return {channel: with_none[of[actors.first]].tolist() for channel, of in groups_by_actor.items()}

    return Folded(
        actors=actors.first.tolist(),
        actor_counts=np.bincount(actors.of, workload.counts).astype(int).tolist(),
        member_of=classes_of(graph.member_of),
        listener_of=classes_of(graph.listener_of),
        delay_s=graph.delay_s[groups.first].tolist(),
        shares=_shares(graph.loads, groups, links, workload.capacity),
    )


def least_s(workload: Workload) -> float:
    """How long it takes to simulate if all the actors of each program are alike."""
    return sum(len(ops) for program in workload.programs for ops in program.values()) * workload.steps * OP_S


class _Classes:
    """A partition by colour. Classes are numbered in the order of their first members."""

    def __init__(self, colours: NDArray[Any]) -> None:
        _, first, of, count = np.unique(colours, return_index=True, return_inverse=True, return_counts=True)
        order = np.argsort(first)
        self.first: Ints = first[order]
        self.count: Ints = count[order]
        self.of: Ints = np.argsort(order)[of]


class _Graph:
    """Actors joined to groups, and groups to links."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        channels = [workload.stand_ins.get(named, named) for named in workload.channels]
        sizes = [len(channel.delay_s) for channel in channels]
        offsets = dict(zip(channels, np.cumsum([0, *sizes]), strict=False))
        by_name = list(zip(workload.channels, channels, strict=True))
        self.channel_of = np.repeat(np.arange(len(channels)), sizes)
        self.delay_s = _joined([channel.delay_s for channel in channels], float)
        self.member_of = {named: _shifted(c.member_of, offsets[c]) for named, c in by_name}
        self.listener_of = {
            named: _shifted(c.listener_of, offsets[c]) for named, c in by_name if c.listener_of is not None
        }
        self.loads = Loads(
            _joined([c.loads.group + offsets[c] for c in channels], int),
            _joined([c.loads.link for c in channels], int),
            _joined([c.loads.weight for c in channels], float),
        )

    def refine(self, within_s: float) -> tuple[Colours, Colours, Colours]:
        """The stable colours of actors, groups and links."""
        workload, loads = self.workload, self.loads
        actors = _hash(workload.program_of, workload.start_s, *workload.pace.T)
        groups = _hash(self.channel_of, self.delay_s)
        links = _hash(workload.capacity)
        load_label = _hash(loads.weight) | np.uint64(1)
        actor, group, role = self._memberships()
        role_label = _hash(role) | np.uint64(1)
        classes, rounds, actor_s = 0, 0, least_s(workload) / max(len(workload.programs), 1)
        while True:
            links = _recolour(links, loads.link, groups[loads.group] * load_label)
            groups = _recolour(groups, loads.group, links[loads.link] * load_label)
            groups = _recolour(groups, group, actors[actor] * role_label)
            actors = _recolour(actors, actor, groups[group] * role_label)
            unlike, rounds = _distinct(actors), rounds + 1
            refining_s = max(rounds - USUAL_ROUNDS, 0) * len(loads.link) * REFINED_LOAD_S
            if refining_s + unlike * actor_s > within_s:
                raise TooIrregularError
            classes, before = unlike + _distinct(groups), classes
            if classes == before:
                return actors, groups, links

    def _memberships(self) -> tuple[Ints, Ints, Ints]:
        actors, groups, roles = [], [], []
        for role, by_channel in enumerate((self.member_of, self.listener_of)):
            for group_of in by_channel.values():
                joined = np.flatnonzero(group_of != NO_GROUP)
                actors.append(joined)
                groups.append(group_of[joined])
                roles.append(np.full(len(joined), role))
        return _joined(actors, int), _joined(groups, int), _joined(roles, int)


def _shares(loads: Loads, groups: _Classes, links: _Classes, capacity: Floats) -> list[dict[int, float]]:
    """What a whole class of groups puts on one link of each class."""
    kept = groups.first[groups.of[loads.group]] == loads.group
    group, link = groups.of[loads.group[kept]], links.of[loads.link[kept]]
    with np.errstate(divide="ignore", invalid="ignore"):
        share = loads.weight[kept] * groups.count[group] / links.count[link] / capacity[links.first[link]]
    share[~(share >= 0)] = np.inf  # so that the first op to use a senseless link is named
    pairs, pair_of = np.unique(group * len(capacity) + links.first[link], return_inverse=True)
    shares: list[dict[int, float]] = [{} for _ in groups.first]
    for pair, total in zip(pairs.tolist(), np.bincount(pair_of, share).tolist(), strict=True):
        if total != 0:
            shares[pair // len(capacity)][pair % len(capacity)] = total
    return shares


def _recolour(colours: Colours, owner: Ints, neighbours: Colours) -> Colours:
    """New colours that also depend on each one's multiset of neighbours."""
    total = _scramble(colours)
    np.add.at(total, owner, neighbours)
    return _scramble(total)


def _hash(*columns: NDArray[Any]) -> Colours:
    colours = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        colours = _scramble(colours ^ column.astype(np.float64).view(np.uint64))
    return colours


def _scramble(values: Colours) -> Colours:
    """SplitMix64's mixing step (Steele, Lea and Flood): a bijection under which sums do not collide."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def _distinct(colours: Colours) -> int:
    return int(np.count_nonzero(np.diff(np.sort(colours)))) + 1


def _shifted(group_of: Ints, offset: int) -> Ints:
    return np.where(group_of == NO_GROUP, NO_GROUP, group_of + offset)


def _joined(arrays: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate(arrays) if arrays else np.empty(0, dtype)


class SimulationCost(NamedTuple):
    ops: int  # each leaves a span in memory
    seconds: float


def effort(workload: Workload, folded: Folded) -> SimulationCost:
    """Of running `folded`. It errs high where many flows start and end at one instant."""
    routes = build_routes(simpy.Environment(), folded.shares)
    pooled_links: dict[FairShare | None, int] = defaultdict(int)
    for route in routes:
        pooled_links[route.pool] += len(route.shares)
    programs = workload.program_of[folded.actors].tolist()
    messages = cache(lambda program: _messages(workload.programs[program]))
    ops = sum(len(stream) for program in programs for stream in workload.programs[program].values())
    seconds = ops * OP_S
    for channel, groups in folded.member_of.items():
        members = Counter(group for group in groups if group != NO_GROUP)
        crowded = _meet_on_a_link([routes[group] for group in members])
        for group, program in zip(groups, programs, strict=True):
            if group == NO_GROUP:
                continue
            transfers, in_blocks = (counts[channel] for counts in messages(program))
            message_s = SHARED_MESSAGE_S + POOLED_LINK_S * pooled_links[routes[group].pool]
            # A block's own messages cost nothing while it coasts through them.
            seconds += (transfers + in_blocks * crowded) * message_s / members[group]
            seconds += in_blocks * OP_S * (members[group] > 1)
    return SimulationCost(ops * workload.steps, seconds * workload.steps)


def _messages(program: Program) -> tuple[Counter[Channel], Counter[Channel]]:
    """In one step: its transfers, and the messages inside its blocks."""
    ops = [op for stream in program.values() for op in stream]
    in_blocks: Counter[Channel] = Counter()
    for block, runs in Counter(op.block for op in ops if not isinstance(op, Transfer)).items():
        for piece in block.pieces:
            if piece.message:
                in_blocks[piece.message.channel] += runs
    return Counter(op.message.channel for op in ops if isinstance(op, Transfer)), in_blocks


def _meet_on_a_link(routes: Sequence[Route]) -> bool:
    links = [link for route in routes for link in route.shares]
    return len(set(links)) < len(links)
