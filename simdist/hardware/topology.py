"""How one machine is wired, without any rates: regularly, or as a matrix of distances shows."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Literal

Vertex = tuple[str, int]
Branch = tuple[Vertex, ...]  # a socket, and then the PCIe switches on the way down to a device
Pair = tuple[int, int, float]  # two GPUs, and the share of a GPU's NVLinks (or xGMI links) that joins them
Wiring = Literal["none", "bridge", "mesh", "switch"]  # bridges join only some GPUs, and a mesh all

# The DGX-1's hybrid cube mesh. The second set is doubled on V100s, which have six NVLinks and not four.
_CUBE_SINGLE = ((0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7))
_CUBE_DOUBLED = ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7))

# Four MI250X modules, as in LUMI: four links join a module's dies, and two or one join some dies of different
# modules. The counts are from LUMI's user guide; which of those dies are joined is unchecked.
_LINKS_BETWEEN_DIES = {
    4: ((0, 1), (2, 3), (4, 5), (6, 7)),
    2: ((0, 6), (2, 4)),
    1: ((0, 2), (1, 3), (1, 5), (3, 7), (4, 6), (5, 7)),
}
XGMI_DIES: tuple[Pair, ...] = tuple(
    (*pair, links / 7) for links, pairs in _LINKS_BETWEEN_DIES.items() for pair in pairs
)


@dataclass(frozen=True)
class Topology:
    """Where one machine's GPUs and NICs hang on PCIe, and which GPUs NVLink joins."""

    gpus: tuple[Branch, ...]
    nics: tuple[Branch, ...]
    nics_of: tuple[tuple[int, ...], ...]  # those that each GPU sends through
    wiring: Wiring
    pairs: tuple[Pair, ...]  # of the whole machine, GPUs that are not in use included; none with NVSwitch

    @property
    def best_share(self) -> float:
        """Of a GPU's NVLinks, what reaches its best neighbour."""
        return max((share for _, _, share in self.pairs), default=1.0)

    def reach(self, one: int, other: int) -> "Reach":
        """What the PCIe path between two GPUs crosses. One switch or several counts as the same."""
        shared = set(self.gpus[one]) & set(self.gpus[other])
        return Reach.SWITCH if len(shared) > 1 else Reach.SOCKET if shared else Reach.SOCKETS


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
    is_amd: bool = False  # its links are xGMI, and each linked pair is shown with one, however many it has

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
        if is_even and not self.is_amd and self.gpus > 2 and sum(self.nvlinks[0]) > nvlinks_per_gpu:
            return "switch"
        return "mesh" if len(_connected(range(self.gpus), self.linked)[0]) == self.gpus else "bridge"

    def nvlinks_in_use(self, wiring: Wiring) -> int:
        """By the GPU that has most."""
        return max(self.linked.values()) if wiring == "switch" else max(map(sum, self.nvlinks))

    def pairs(self, wiring: Wiring, usual: tuple[Pair, ...]) -> tuple[Pair, ...]:
        """The GPUs that are joined directly. Where links are not counted, a pair has its `usual` share."""
        if wiring == "switch" or not self.linked:
            return ()
        if not self.is_amd:
            return tuple((*pair, count / self.nvlinks_in_use(wiring)) for pair, count in self.linked.items())
        shares = {(one, other): share for one, other, share in usual}
        return tuple((*pair, shares.get(pair, min(shares.values()))) for pair in self.linked)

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
        """The `count` NICs that the first `gpus` would use: the nearest, evenly spread."""
        near = self.near_nics(gpus)
        if count <= len(near):
            return [own[0] for own in _deal(near, count)]
        return sorted(sorted(range(self.nics), key=lambda nic: self._distance(range(gpus), nic))[:count])

    def share_nics(self, gpus: int, nics: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """GPUs that have the same of `nics` nearest divide them. The answer is in positions in `nics`."""
        users = defaultdict(list)
        for gpu in range(gpus):
            distances = [self._distance([gpu], nic) for nic in nics]
            users[tuple(i for i, distance in enumerate(distances) if distance == min(distances))].append(gpu)
        shares = (zip(group, _deal(nearest, len(group)), strict=True) for nearest, group in users.items())
        return tuple(own for _, own in sorted(itertools.chain(*shares)))


@lru_cache(maxsize=256)
def regular_topology(
    gpus: int, per_switch: int | None, per_socket: int, nics: int, wiring: Wiring, pairs: tuple[Pair, ...]
) -> Topology:
    """A machine wired by counts. With `per_switch` of None there is no PCIe, as between CPU workers."""

    def branch(gpu: int) -> Branch:
        socket = "socket", gpu // per_socket
        if per_switch is None:
            return (socket,)
        return socket, ("switch", gpu - gpu % per_socket % per_switch)  # no switch serves two sockets

    branches = tuple(map(branch, range(gpus)))
    return Topology(branches, *_spread_nics(branches, nics, per_switch or 0), wiring, pairs)


@lru_cache(maxsize=256)
def matrix_topology(
    matrix: Matrix,
    gpus: int,
    per_switch: int,
    per_socket: int,
    nics: int,
    wiring: Wiring,
    usual_pairs: tuple[Pair, ...],
) -> Topology:
    """Of the first `gpus`. More NICs than the matrix shows are put where they usually sit."""
    branches = matrix.branches(per_switch, per_socket)
    in_use = tuple(branches[:gpus])
    if nics > matrix.nics:
        homes, nics_of = _spread_nics(in_use, nics, per_switch)
    else:
        picked = matrix.pick_nics(gpus, nics)
        homes, nics_of = tuple(branches[matrix.gpus + nic] for nic in picked), matrix.share_nics(gpus, picked)
    return Topology(in_use, homes, nics_of, wiring, matrix.pairs(wiring, usual_pairs))


def full_mesh(gpus: int) -> tuple[Pair, ...]:
    """Each GPU's links are divided among all the others, so a group of k has only k - 1 of those parts."""
    return tuple((*pair, 1 / (gpus - 1)) for pair in itertools.combinations(range(gpus), 2))


def nvlink_pairs(gpus: int, wiring: Wiring, nvlinks: int) -> tuple[Pair, ...]:
    """The GPUs that NVLink joins directly in a regular machine, where each has `nvlinks`."""
    if wiring == "bridge":
        return tuple((gpu, gpu + 1, 1.0) for gpu in range(0, gpus, 2))
    if wiring != "mesh":
        return ()
    if nvlinks > 6:
        return full_mesh(max(gpus, 4))
    single, doubled = 1 / nvlinks, (nvlinks / 2 - 1) / nvlinks
    return *((*pair, single) for pair in _CUBE_SINGLE), *((*pair, doubled) for pair in _CUBE_DOUBLED)


def _spread_nics(
    gpus: Sequence[Branch], nics: int, per_switch: int
) -> tuple[tuple[Branch, ...], tuple[tuple[int, ...], ...]]:
    """Where NICs usually sit, and which of them each GPU uses."""
    nics_of = _deal(range(nics), len(gpus))
    beside = (next(gpus[gpu] for gpu, own in enumerate(nics_of) if nic in own) for nic in range(nics))
    # Machines built for training give each switch a NIC; others plug theirs into a CPU.
    on_switches = nics * per_switch >= len(gpus) > 1
    return tuple(branch if on_switches else branch[:1] for branch in beside), nics_of


def _deal(nics: Sequence[int], gpus: int) -> tuple[tuple[int, ...], ...]:
    """Even shares in order. Where NICs are fewer than GPUs, neighbours share one."""
    bounds = itertools.pairwise(gpu * len(nics) // gpus for gpu in range(gpus + 1))
    return tuple(tuple(nics[first : max(last, first + 1)]) for first, last in bounds)


def _connected(devices: range, joined: Iterable[tuple[int, int]]) -> list[set[int]]:
    """For each device, all that a chain of `joined` pairs leads to."""
    import networkx as nx  # slow to load, and most scenarios have no matrix

    graph: nx.Graph[int] = nx.empty_graph(devices)
    graph.add_edges_from(joined)
    return [nx.node_connected_component(graph, device) for device in devices]
