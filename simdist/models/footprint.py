"""What a block of work does to a GPU's allocated memory. Footprints add up in program order."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

Part = Literal["weights", "gradients", "optimizer", "activations", "gathered", "logits"]
PARTS: tuple[Part, ...] = get_args(Part)

Change = tuple[Part, float]  # bytes allocated, or freed if negative
Parts = Mapping[Part, float]


class Footprint:
    """Relative to the block's start: what it leaves allocated, and what is live at its highest point.

    `when` names that point. Both mappings are in bytes, by part.
    """

    __slots__ = ("net", "net_bytes", "peak", "peak_bytes", "when")

    def __init__(self, net: Parts, peak: Parts, when: str = "") -> None:
        self.net, self.peak, self.when = net, peak, when
        self.net_bytes, self.peak_bytes = sum(net.values()), sum(peak.values())

    @classmethod
    def of(cls, changes: Iterable[Change], when: str = "") -> "Footprint":
        """Of allocations and frees, in the order in which they happen."""
        live: dict[Part, float] = {}
        peak: Parts = {}
        total = highest = 0.0
        for part, size_bytes in changes:
            live[part] = live.get(part, 0.0) + size_bytes
            total += size_bytes
            if total > highest:
                highest, peak = total, live.copy()
        return cls(live, peak, when)

    @classmethod
    def chain(cls, blocks: Sequence["Footprint"]) -> "Footprint":
        """Of the blocks one after another. Of equal peaks, the first counts."""
        if not blocks:
            return NOTHING
        total, highest, at = 0.0, 0.0, 0
        for index, block in enumerate(blocks):
            if total + block.peak_bytes > highest:
                highest, at = total + block.peak_bytes, index
            total += block.net_bytes
        before = _after({}, blocks[:at])
        return cls(_after(before, blocks[at:]), _sum(before, blocks[at].peak), blocks[at].when)


NOTHING = Footprint({}, {})


def _after(start: Parts, blocks: Iterable[Footprint]) -> Parts:
    live = dict(start)
    for block, count in Counter(blocks).items():
        for part, size_bytes in block.net.items():
            live[part] = live.get(part, 0.0) + count * size_bytes
    return live


def _sum(first: Parts, second: Parts) -> Parts:
    return {**first, **{part: first.get(part, 0.0) + size_bytes for part, size_bytes in second.items()}}
