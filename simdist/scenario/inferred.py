"""Defaults that are guessed from other keys. A what-if on those keys keeps the earlier guess."""

from collections.abc import Collection

from simdist.scenario.keys import is_within

_UNITS = ("cluster.gpu.tf32_tflops", "cluster.gpu.fp16_tflops", "cluster.gpu.fp8_tflops")
_NETWORK = ("cluster.network.kind", "cluster.network.bandwidth", "cluster.network.achieved")
_SOLD_WITH = (*_UNITS, "cluster.gpu.nvlink_gbs_per_direction")
_DEGREES = ("parallel.tensor", "parallel.pipeline", "parallel.context", "parallel.expert")

# A default comes after any that it depends on.
INFERRED_FROM = {
    "cluster.gpu.generation": _UNITS,
    "cluster.gpu.sms": _SOLD_WITH,
    "cluster.gpu.pcie_gen": _SOLD_WITH,
    "cluster.network.kind": (*_SOLD_WITH, *_NETWORK),
    "cluster.network.nics": (*_SOLD_WITH, *_NETWORK),
    "cluster.network.bandwidth": (*_SOLD_WITH, *_NETWORK),
    "software.framework": (*_DEGREES, "sync.kind", "sync.sharding"),
}


def swayed_by(changed: Collection[str]) -> list[str]:
    """The defaults that a change of these keys, or whole blocks, could move."""
    changed = [name for name in changed if name != "cluster.gpu"]  # all of them follow another GPU
    return [key for key, sources in INFERRED_FROM.items() if any(is_named(one, changed) for one in sources)]


def is_named(key: str, changed: Collection[str]) -> bool:
    """Whether `changed` has this key, or a block around it."""
    return any(is_within(key, name) for name in changed)
