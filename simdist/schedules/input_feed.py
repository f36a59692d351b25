"""Samples on their way from a loader to the first stage's GPUs."""

import numpy as np

from simdist.engine.ops import NO_GROUP, Earlier, Ints, Message, Signal, Transfer
from simdist.hardware.fabric import Placed
from simdist.hardware.node import Link
from simdist.hardware.traffic import Hosts, host_copies, hosts_of, per_node, with_servers
from simdist.job.job import Feed, worker_of
from simdist.schedules.program_builder import ProgramBuilder, wait

LOADER_LINK = "the input loader"


def add_feed(builder: ProgramBuilder, feed: Feed) -> None:
    """With prefetching, a step's samples are loaded and copied during the step before it."""
    if builder.stage > 0:
        return
    messages = _messages(builder, feed)
    if not feed.prefetch:
        builder.head += [Transfer(name, "input", message) for name, message in messages.items()]
        return
    began: Signal = Earlier("fed")
    # Each has a stream of its own, since they work on different batches.
    for name, message in messages.items():
        builder.streams[name].append(Transfer(name, "input", message, [began], name))
    builder.tail.append(wait("wait for input", "input", *messages, signal="fed"))


def _messages(builder: ProgramBuilder, feed: Feed) -> dict[str, Message]:
    job, context, fabric = builder.job, builder.context, builder.context.fabric
    samples = job.layout.micro_batch * job.layout.micro_batches
    # Workers that never wait for each other each ask for their own samples.
    apart = job.gradients.is_asynchronous
    group_of: Ints = np.where(context.stage_of == 0, worker_of(job) if apart else 0, NO_GROUP)
    hosts: Hosts = hosts_of(fabric, group_of, lambda gpus: len(gpus) / job.layout.lockstep)
    messages = {}
    if feed.samples_per_s:
        node, copies = hosts.node, hosts.copies
        if feed.shared:  # one loader serves all the hosts that these stand for
            node, copies = node * 0, copies * fabric.tiling.counts[node * job.cluster.node.gpus]
        loader = Placed({Link(LOADER_LINK, None, feed.samples_per_s): 1.0}, hosts.group, node, copies)
        messages["load"] = Message(fabric.channel("loader", group_of, [loader]), samples)
    if feed.rpc:
        placed, remote = with_servers(
            fabric, hosts, np.zeros(1, int), feed.rpc.access, outward=False, purpose="feed"
        )
        channel = fabric.channel("feed", group_of, placed, remote=remote)
        messages["feed by RPC"] = Message(channel, samples * feed.sample_bytes, feed.rpc.message_s, 2)
    if feed.sample_bytes:
        placed = per_node(fabric, group_of, lambda gpus: host_copies(fabric, gpus, outward=False))
        messages["copy input"] = Message(
            fabric.channel("input", group_of, placed), samples * feed.sample_bytes
        )
    return messages
