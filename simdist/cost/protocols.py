"""What a library's collectives cost on a medium, and how a measurement corrects that."""

import math
from dataclasses import dataclass

import numpy as np

from simdist.cost.constants import constants, read_table
from simdist.scenario.schema import NetworkKind, TransportName

RANK_COUNT_SPREAD = 0.1  # about the log error of a price on a typical machine, which varies with the ranks


@dataclass(frozen=True)
class Protocol:
    """One way to run a collective: its share of the bandwidth, and its delays in seconds."""

    efficiency: float
    base_s: float
    local_hop_s: float
    network_hop_s: float
    network_efficiency: float = 1.0  # what is left of `efficiency` once it crosses the network


@dataclass(frozen=True)
class Overheads:
    """What a library's collectives cost under any protocol. The tables in `data/` explain each."""

    local_chunk_s: float = 0.0
    network_chunk_s: float = 0.0
    peer_s: float = 0.0
    all_to_all_efficiency: float = 1.0
    copy_bytes_per_s: float = math.inf  # of a rank's own part, from its input to its output


@dataclass(frozen=True)
class Correction:
    """What one collective was measured to cost on these ranks, beside what its protocol assumes."""

    op: str
    nodes: int
    ranks_per_node: int
    delay_scale: float = 1.0  # of the software's delay at the start and on each hop
    ramp: float = 0.0  # in √s: filling its pipeline takes ramp × √(time on the wire)
    efficiency: float = 1.0
    # What those three leave unexplained, such as a change of protocol: a factor at each measured size.
    sizes_bytes: tuple[float, ...] = ()
    residuals: tuple[float, ...] = ()

    def residual(self, size_bytes: float) -> float:
        """Straight between the measured sizes on a log scale, and level beyond them."""
        if not self.residuals:
            return 1.0
        return float(np.interp(math.log(max(size_bytes, 1e-9)), np.log(self.sizes_bytes), self.residuals))


def machines_part(departure: float) -> float:
    """Of a measured time over the usual one, the factor that should hold for other numbers of GPUs in a node.

    A small departure is most likely the library's tuning for those ranks, and a large one is the machine's.
    """
    squared = math.log(departure) ** 2
    return math.pow(departure, squared / (squared + RANK_COUNT_SPREAD**2))


@dataclass(frozen=True)
class Medium:
    """What a transport's costs depend on."""

    interconnect: str
    network: NetworkKind
    latency_s: float
    mtu: int
    in_switch: bool
    memory_bytes_per_s: float = math.inf  # of a GPU
    generation: str = ""
    corrections: tuple[tuple[TransportName, Correction], ...] = ()


def interconnect_constants(kind: str, generation: str) -> dict[str, float]:
    """NVLink's constants go with its generation, however it is wired."""
    row = f"nvlink-{generation}"
    measured = not kind.startswith("pcie") and row in read_table("links")["values"]
    return constants("links", row if measured else kind)
