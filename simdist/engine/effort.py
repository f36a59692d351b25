"""What a simulation will cost, told before it runs. Seconds are those of a typical core, and rough."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import simpy

from simdist.engine.folding import OP_S, Folded
from simdist.engine.network import Pool, Route, build_routes
from simdist.engine.ops import NO_GROUP, Channel, Program, Transfer, Workload

SHARED_MESSAGE_S = 40e-6  # one that makes a pool share its links anew
POOLED_LINK_S = 30e-9  # more, for each link of each route in that pool


class Effort(NamedTuple):
    ops: int  # each leaves a span in memory
    seconds: float


def effort(workload: Workload, folded: Folded) -> Effort:
    """Of running `folded`. It errs high where many flows start and end at one instant."""
    routes = build_routes(simpy.Environment(), folded.shares)
    pooled_links: dict[Pool | None, int] = defaultdict(int)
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
    return Effort(ops * workload.steps, seconds * workload.steps)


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
