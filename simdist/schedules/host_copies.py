"""Gradients on their way between a node's GPUs and its host memory."""

import itertools

from simdist.engine.ops import Channel, Ints
from simdist.hardware.node import Access, Link, Usage, total
from simdist.hardware.traffic import host_copies, per_node
from simdist.schedules.program_builder import BuildContext

SUMMING_TRAFFIC = 2  # bytes through the CPU for each byte summed: the addend, and the running sum

_DIRECT = Access("copy", all_peers=True)


def gathering(context: BuildContext, group_of: Ints, local_reduce: str, *, outward: bool) -> Channel:
    """Gradients to the host, summed on the way as `local_reduce` says; or weights back to every GPU."""
    fabric, tensor = context.fabric, context.job.layout.tensor
    summing = Link("the host's summing", None, context.job.gradients.transport.server_bytes_per_s)
    efficiency = context.job.gradients.copy_efficiency

    def among_replicas(gpus: range) -> Usage:
        copies = host_copies(fabric, gpus, outward=outward)
        if local_reduce == "gpu":  # each GPU sums a part, and only that part crosses to the host
            pairs = (fabric.node.copy(*pair, _DIRECT) for pair in itertools.permutations(gpus, 2))
            return total([(1 / len(gpus), copies), *((1 / len(gpus) / efficiency, usage) for usage in pairs)])
        if local_reduce == "cpu" and outward:
            return copies | {summing: SUMMING_TRAFFIC * (len(gpus) - 1.0)}
        return copies

    def usage(gpus: range) -> Usage:
        return total((1.0, among_replicas(gpus[first::tensor])) for first in range(min(tensor, len(gpus))))

    return fabric.channel(
        "to the host" if outward else "from the host", group_of, per_node(fabric, group_of, usage)
    )
