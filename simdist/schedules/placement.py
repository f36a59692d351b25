"""Which parameter servers hold which tensors."""

import heapq
from collections.abc import Sequence

from simdist.scenario.schema import Placement


def place(sizes: Sequence[int], servers: int, placement: Placement) -> list[range]:
    """For each tensor, in the model's order, the servers that share it equally."""
    if placement == "split":
        return [range(servers)] * len(sizes)
    if placement == "round-robin":
        return [range(index % servers, index % servers + 1) for index in range(len(sizes))]
    loads, homes = [(0, server) for server in range(servers)], {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, server = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], server))
        homes[index] = range(server, server + 1)
    return [homes[index] for index in range(len(sizes))]
