"""Hand-made workloads for the engine."""

import numpy as np

from simdist.engine.ops import MAIN, Block, Channel, Compute, Loads, Message, Piece, Transfer, Workload


def channel(member_of, *links, delay_s=0.0, listener_of=None):
    """`links[g]` maps each link of group g to its weight."""
    rows = [(group, link, weight) for group, own in enumerate(links) for link, weight in own.items()]
    group, link, weight = np.array(rows, float).reshape(-1, 3).T
    loads = Loads(group.astype(int), link.astype(int), weight)
    listeners = None if listener_of is None else np.array(listener_of)
    return Channel("test", np.array(member_of), np.full(max(member_of) + 1, delay_s), loads, listeners)


def work(seconds, name="work", **options):
    return Compute(name, "compute", Block((Piece(seconds),)), **options)


def blocks(*pieces, name="block", launch_s=0.0, **options):
    return Compute(name, "compute", Block(tuple(Piece(*piece) for piece in pieces), launch_s), **options)


def send(on, size_bytes, latency_s=0.0, name="send", **options):
    return Transfer(name, "gradient_sync", Message(on, size_bytes, latency_s), **options)


def workload(programs, capacity=(), *, program_of=None, pace=None, start_s=None, steps=1):
    """One actor for each program, unless `program_of` says otherwise. A bare list is a main stream."""
    programs = [program if isinstance(program, dict) else {MAIN: program} for program in programs]
    program_of = np.arange(len(programs)) if program_of is None else np.array(program_of)
    return Workload(
        programs=programs,
        program_of=program_of,
        pace=np.ones((len(program_of), 1)) if pace is None else np.array(pace, float).reshape(-1, 1),
        channels=list(dict.fromkeys(message.channel for message in _messages(programs))),
        capacity=np.array(capacity, float),
        start_s=np.zeros(len(program_of)) if start_s is None else np.array(start_s, float),
        steps=steps,
        max_steps=steps,
    )


def ends(timeline):
    """When each class of actors finished."""
    return [log.step_ends[-1] for log in timeline.actors]


def _messages(programs):
    for op in (op for program in programs for ops in program.values() for op in ops):
        if isinstance(op, Transfer):
            yield op.message
        else:
            yield from (piece.message for piece in op.block.pieces if piece.message)
