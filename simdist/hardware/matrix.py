"""A machine's wiring, worked out from how far each of its devices is from each other."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache

from simdist.hardware.topology import Branch, Topology, Wiring, deal, spread_nics


class Reach(IntEnum):
    """The most that a PCIe path between two devices crosses."""

    SWITCH = 1
    SWITCHES = 2
    SOCKET = 3
    SOCKETS = 4


@dataclass(frozen=True)
class Matrix:
    """Devices are numbered with the GPUs first, and then the NICs."""

    reach: tuple[tuple[Reach | None, ...], ...]  # from each GPU to each device; NVLink hides it
    nvlinks: tuple[tuple[int, ...], ...]  # from each GPU to each GPU
    cpus: tuple[str | None, ...]  # those nearest to each GPU, by any name

    @property
    def gpus(self) -> int:
        return len(self.reach)

    @property
    def nics(self) -> int:
        return len(self.reach[0]) - self.gpus

    @cached_property
    def linked(self) -> dict[tuple[int, int], int]:
        pairs = itertools.combinations(range(self.gpus), 2)
        return {(one, other): count for one, other in pairs if (count := self.nvlinks[one][other])}

    def wiring(self, nvlinks_per_gpu: int) -> Wiring:
        """Through NVSwitch every peer is shown with all of a GPU's links, which is more than it has."""
        if not self.linked:
            return "none"
        is_complete = 2 * len(self.linked) == self.gpus * (self.gpus - 1)
        is_even = is_complete and len(set(self.linked.values())) == 1
        if is_even and self.gpus > 2 and sum(self.nvlinks[0]) > nvlinks_per_gpu:
            return "switch"
        return "mesh" if len(_connected(range(self.gpus), self.linked)[0]) == self.gpus else "bridge"

    def nvlinks_in_use(self, wiring: Wiring) -> int:
        """By the GPU that has most."""
        return max(self.linked.values()) if wiring == "switch" else max(map(sum, self.nvlinks))

    def near_nics(self, gpus: int) -> list[int]:
        """Those that the first `gpus` would train over. NICs for storage and management sit further off."""
        distances = [self._distance(range(gpus), nic) for nic in range(self.nics)]
        return [nic for nic, distance in enumerate(distances) if distance == min(distances)]

    def branches(self, per_switch: int, per_socket: int) -> list[Branch]:
        """Of every device. The two counts settle only what NVLink hides and nothing else gives away."""

        def share_socket(one: int, other: int) -> bool:
            if self.cpus[one] and self.cpus[other]:
                return self.cpus[one] == self.cpus[other]
            return one // per_socket == other // per_socket

        sockets = self._groups(Reach.SOCKET, share_socket)
        outer = self._groups(
            Reach.SWITCHES, lambda a, b: sockets[a] == sockets[b] and a // per_switch == b // per_switch
        )
        inner = self._groups(Reach.SWITCH, lambda a, b: False)
        branches: list[Branch] = []
        for device, (socket, upper, lower) in enumerate(zip(sockets, outer, inner, strict=True)):
            above = [("switch", min(upper))] if upper != {device} else []
            below = [("inner switch", min(lower))] if lower not in ({device}, upper) else []
            branches.append((("socket", min(socket)), *above, *below))
        return branches

    def _groups(self, within: Reach, guess: Callable[[int, int], bool]) -> list[set[int]]:
        """For each device, those that it can reach `within` that."""

        def is_joined(gpu: int, device: int) -> bool:
            if reach := self.reach[gpu][device]:
                return reach <= within
            views = zip(self.reach[gpu], self.reach[device], strict=True)
            return guess(gpu, device) and all((a <= within) == (b <= within) for a, b in views if a and b)

        devices = range(self.gpus + self.nics)
        return _connected(devices, (p for p in itertools.product(range(self.gpus), devices) if is_joined(*p)))

    def _distance(self, gpus: Sequence[int], nic: int) -> Reach:
        """From the nearest of `gpus`. One switch or several is all the same to NCCL."""
        return max(min(self.reach[gpu][self.gpus + nic] or Reach.SOCKETS for gpu in gpus), Reach.SWITCHES)

    def pick_nics(self, gpus: int, count: int) -> list[int]:
        near = self.near_nics(gpus)
        if count <= len(near):
            return [own[0] for own in deal(near, count)]
        return sorted(sorted(range(self.nics), key=lambda nic: self._distance(range(gpus), nic))[:count])

    def share_nics(self, gpus: int, nics: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """GPUs that have the same of `nics` nearest divide them. The answer is in positions in `nics`."""
        users = defaultdict(list)
        for gpu in range(gpus):
            distances = [self._distance([gpu], nic) for nic in nics]
            users[tuple(i for i, distance in enumerate(distances) if distance == min(distances))].append(gpu)
        shares = (zip(group, deal(nearest, len(group)), strict=True) for nearest, group in users.items())
        return tuple(own for _, own in sorted(itertools.chain(*shares)))


@lru_cache(maxsize=256)
def matrix_topology(
    matrix: Matrix, gpus: int, per_switch: int, per_socket: int, nics: int, wiring: Wiring
) -> Topology:
    """Of the first `gpus`. More NICs than the matrix shows are put where they usually sit."""
    branches = matrix.branches(per_switch, per_socket)
    in_use = tuple(branches[:gpus])
    if nics > matrix.nics:
        homes, nics_of = spread_nics(in_use, nics, per_switch)
    else:
        picked = matrix.pick_nics(gpus, nics)
        homes, nics_of = tuple(branches[matrix.gpus + nic] for nic in picked), matrix.share_nics(gpus, picked)
    linked = {} if wiring == "switch" else matrix.linked
    pairs = tuple((*pair, count / matrix.nvlinks_in_use(wiring)) for pair, count in linked.items())
    return Topology(in_use, homes, nics_of, wiring, pairs)


def _connected(devices: range, joined: Iterable[tuple[int, int]]) -> list[set[int]]:
    """For each device, all that a chain of `joined` pairs leads to."""
    import networkx as nx  # slow to load, and most scenarios have no matrix

    graph: nx.Graph[int] = nx.empty_graph(devices)
    graph.add_edges_from(joined)
    return [nx.node_connected_component(graph, device) for device in devices]
