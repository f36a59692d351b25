"""How one machine is wired, without any rates. Regular machines are made here from a few counts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Vertex = tuple[str, int]
Branch = tuple[Vertex, ...]  # a socket, and then the PCIe switches on the way down to a device
Pair = tuple[int, int, float]  # two GPUs, and the share of a GPU's NVLinks that joins them
Wiring = Literal["none", "bridge", "mesh", "switch"]  # bridges join only some GPUs, and a mesh all

# The DGX-1's hybrid cube mesh. The second set is doubled on V100s, which have six NVLinks and not four.
_CUBE_SINGLE = ((0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7))
_CUBE_DOUBLED = ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7))


@dataclass(frozen=True)
class Topology:
    gpus: tuple[Branch, ...]
    nics: tuple[Branch, ...]
    nics_of: tuple[tuple[int, ...], ...]  # those that each GPU sends through
    wiring: Wiring
    pairs: tuple[Pair, ...]  # of the whole machine, GPUs that are not in use included; none with NVSwitch

    @property
    def best_share(self) -> float:
        """Of a GPU's NVLinks, what reaches its best neighbour."""
        return max((share for _, _, share in self.pairs), default=1.0)


@lru_cache(maxsize=256)
def regular_topology(
    gpus: int, per_switch: int | None, per_socket: int, nics: int, wiring: Wiring, nvlinks: int
) -> Topology:
    """With `per_switch` of None there is no PCIe, as when the workers are the CPUs themselves."""

    def branch(gpu: int) -> Branch:
        socket = "socket", gpu // per_socket
        if per_switch is None:
            return (socket,)
        return socket, ("switch", gpu - gpu % per_socket % per_switch)  # no switch serves two sockets

    branches = tuple(map(branch, range(gpus)))
    pairs = _regular_pairs(gpus, wiring, nvlinks)
    return Topology(branches, *spread_nics(branches, nics, per_switch or 0), wiring, pairs)


def spread_nics(
    gpus: Sequence[Branch], nics: int, per_switch: int
) -> tuple[tuple[Branch, ...], tuple[tuple[int, ...], ...]]:
    """Where NICs usually sit, and which of them each GPU uses."""
    nics_of = deal(range(nics), len(gpus))
    beside = (next(gpus[gpu] for gpu, own in enumerate(nics_of) if nic in own) for nic in range(nics))
    # Machines built for training give each switch a NIC; others plug theirs into a CPU.
    on_switches = nics * per_switch >= len(gpus) > 1
    return tuple(branch if on_switches else branch[:1] for branch in beside), nics_of


def deal(nics: Sequence[int], gpus: int) -> tuple[tuple[int, ...], ...]:
    """Even shares in order. Where NICs are fewer than GPUs, neighbours share one."""
    bounds = itertools.pairwise(gpu * len(nics) // gpus for gpu in range(gpus + 1))
    return tuple(tuple(nics[first : max(last, first + 1)]) for first, last in bounds)


def _regular_pairs(gpus: int, wiring: Wiring, nvlinks: int) -> tuple[Pair, ...]:
    if wiring == "bridge":
        return tuple((gpu, gpu + 1, 1.0) for gpu in range(0, gpus, 2))
    if wiring != "mesh":
        return ()
    if nvlinks > 6:
        return tuple((*pair, 1 / max(gpus - 1, 3)) for pair in itertools.combinations(range(gpus), 2))
    single, doubled = 1 / nvlinks, (nvlinks / 2 - 1) / nvlinks
    return *((*pair, single) for pair in _CUBE_SINGLE), *((*pair, doubled) for pair in _CUBE_DOUBLED)
