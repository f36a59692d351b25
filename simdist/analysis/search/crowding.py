"""Two ways in which a layout is sure to get in its own way on the links."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from simdist.analysis.search.gradients import step_messages
from simdist.analysis.search.wires import Speed, Speeds, Wires
from simdist.engine.errors import TooIrregularError
from simdist.engine.folding import fold
from simdist.engine.ops import Channel, Floats, Message, Workload

_FOLDING_S = 0.02  # stages that do not line up with the network take longer, and hardly fold

Traffic = dict[Channel, Floats]  # the bytes that each group of a stage sends in one step, by stage


def traffic_of(wires: Wires) -> Traffic:
    layout = wires.job.layout
    traffic: Traffic = defaultdict(lambda: np.zeros(layout.pipeline))
    inside = cache(lambda chunk: list(_inside(wires, chunk)))
    first_like = {layers: chunk for chunk, layers in reversed(list(enumerate(wires.job.chunks)))}
    for chunk, layers in enumerate(wires.job.chunks):
        sends = ((wires.onward(chunk, direction), layout.micro_batches) for direction in (1, -1))
        for message, times in (*inside(first_like[layers]), *sends):
            if message:
                traffic[message.channel][chunk % layout.pipeline] += times * message.size_bytes
    return traffic


def busiest_link_s(wires: Wires, traffic: Traffic) -> float:
    """A step lasts at least as long as any one link needs for all the bytes that cross it."""
    capacity = wires.network.fabric.capacities()
    crossing = np.zeros(len(capacity))
    for channel, by_stage in traffic.items():
        by_group = np.repeat(by_stage, len(channel.delay_s) // len(by_stage))
        np.add.at(crossing, channel.loads.link, channel.loads.weight * by_group[channel.loads.group])
    return float((crossing / capacity).max(initial=0.0))


def in_unison(wires: Wires, traffic: Traffic) -> Speeds | None:
    """Groups that the engine folds together send at the same instants, and so always share their links.

    None where chance, or traffic that is not listed here, could tell them apart.
    """
    job, layout, uneven, gradients = wires.job, wires.job.layout, wires.job.unevenness, wires.job.gradients
    unlisted = job.feed or gradients.servers or gradients.period or gradients.through_host
    if unlisted or uneven.jitter or uneven.speeds or uneven.network_variation:
        return None
    stage_of, network = np.arange(layout.gpus) // layout.stage_gpus, wires.network
    pace, start_s = np.ones((layout.gpus, 1)), np.zeros(layout.gpus)
    workload = Workload([], stage_of, pace, list(traffic), network.fabric.capacities(), start_s)
    try:
        folded = fold(workload, within_s=_FOLDING_S)
    except TooIrregularError:
        return None

    # Any one replica's chain is a floor, so that of the most crowded is taken.
    classes = {rank: index for index, rank in enumerate(folded.actors)}
    replicas = [
        range(first, layout.gpus, layout.stage_gpus) for first in classes if first < layout.stage_gpus
    ]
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
        for _, exchange, _ in (*layer.forward.work, *layer.backward.work, *layer.weights.work):
            for message in wires.inner(exchange) if exchange else ():
                yield message, count * wires.job.layout.micro_batches
