"""The ways to train that can be checked, as scenario keys. `ps+sharded+async` is `ps` with two variants."""

from collections.abc import Sequence
from typing import NamedTuple

from simdist.errors import refusal, suggest
from simdist_calibration.check.trainings import Keys

BUCKET = "1 MiB"  # small enough that even the CPU's models overlap their gradients with the backward pass
MICRO_BATCHES_PER_STAGE = 2
USUAL = "ddp", "fsdp", "gpipe", "1f1b", "local-sgd", "ps", "ps+sharded+overlap", "ps+async"
_OPTION = "--strategies"


class _Variant(NamedTuple):
    keys: Keys
    strategies: tuple[str, ...] = ("ps",)


_VARIANTS = {
    "sharded": _Variant({}),  # how many servers that makes depends on the nodes
    "dedicated": _Variant({"sync.colocated": False}),
    "whole": _Variant({"sync.placement": "balanced"}),
    "overlap": _Variant({"sync.overlap": True, "sync.bucket": BUCKET}),
    "async": _Variant({"sync.mode": "async"}),
    "bounded": _Variant({"sync.mode": "bounded", "sync.staleness": 1}),
    "backup": _Variant({"sync.backup_workers": 1}),
    "fp16": _Variant({"sync.compression": "fp16"}, ("ps", "ddp")),
    "slow": _Variant({"cluster.slow_gpus": {0: 0.4}}, ("ps", "ddp", "local-sgd")),
    "uneven": _Variant({"cluster.jitter": 0.25}, ("ps", "ddp", "local-sgd")),
}


def chosen_strategies(names: Sequence[str], nodes: int, per_node: int, *, on_cpu: bool) -> dict[str, Keys]:
    """The keys of each name; with none, of the usual ones. Refuses those that these ranks cannot run."""
    known = _strategies(nodes * per_node, on_cpu=on_cpu)
    return {name: _keys_of(name, known, nodes) for name in names or (known if "alone" in known else USUAL)}


def _strategies(ranks: int, *, on_cpu: bool) -> dict[str, Keys]:
    if ranks == 1:
        return {"alone": {}}
    pipeline = {"parallel.pipeline": ranks, "training.accumulation": MICRO_BATCHES_PER_STAGE * ranks}
    servers = {"kind": "ps", "transport": "gloo", "local_reduce": "none", "placement": "split"}
    servers |= {"bucket": "1 TB"}
    return {
        "ddp": {"sync.bucket": BUCKET},
        # FSDP overlaps by way of streams, and a CPU has none.
        "fsdp": {"sync.sharding": "zero3", "sync.overlap": not on_cpu},
        "gpipe": pipeline | {"parallel.schedule": "gpipe"},
        "1f1b": pipeline | {"parallel.schedule": "1f1b"},
        "local-sgd": {"sync.kind": "local-sgd", "sync.period": 4},
        "ps": {f"sync.{key}": value for key, value in servers.items()} | {"sync.overlap": False},
    }


def _keys_of(name: str, known: dict[str, Keys], nodes: int) -> Keys:
    strategy, *variants = name.split("+")
    if strategy not in known:
        hint = "the others need torchrun" if "alone" in known else suggest(strategy, known)
        raise refusal(_OPTION, f"{strategy!r} is not one of {', '.join(known)}; {hint}")
    offered = {word: one.keys for word, one in _VARIANTS.items() if strategy in one.strategies}
    keys = dict(known[strategy])
    for variant in variants:
        if variant not in offered:
            raise refusal(
                _OPTION, f"{strategy} has no variant {variant!r}; it has {', '.join(offered) or 'none'}"
            )
        keys |= offered[variant]
    if len({"async", "bounded", "backup"}.intersection(variants)) > 1:
        raise refusal(_OPTION, f"{name} can have only one of async, bounded and backup")
    return keys | _placed_servers(name, variants, nodes) if strategy == "ps" else keys


def _placed_servers(name: str, variants: Sequence[str], nodes: int) -> Keys:
    """Dedicated servers take the last nodes from the workers."""
    if "dedicated" not in variants:
        return {"sync.servers": nodes if "sharded" in variants else 1}
    servers = 2 if "sharded" in variants else 1
    if nodes <= servers:
        raise refusal(_OPTION, f"{name} needs {servers + 1} nodes or more, since its servers have their own")
    return {"sync.servers": servers, "cluster.nodes": nodes - servers}
