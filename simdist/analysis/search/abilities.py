"""Which layouts a framework can really run."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from simdist.analysis.search.choice import Choice
from simdist.scenario.schema import Framework


def can_run(choice: Choice, year: int, blocks: int, kept: frozenset[str]) -> bool:
    """Whoever keeps a key vouches for its value."""
    if choice.framework == "other":
        return True
    known = _abilities(choice.framework, year)
    return all(need in known or key in kept for key, need in _needs(choice, blocks)) and (
        "parallel.schedule" in kept or _schedules_batch(choice)
    )


def _needs(choice: Choice, blocks: int) -> Iterator[tuple[str, str]]:
    """Each ability that is needed, after the key that asks for it."""
    for axis in ("tensor", "context", "expert"):
        if getattr(choice, axis) > 1:
            yield f"parallel.{axis}", axis
    if choice.pipeline > 1:
        yield "parallel.schedule", choice.schedule
    if blocks % (choice.pipeline * choice.virtual_stages):
        yield "parallel.virtual_stages" if choice.virtual_stages > 1 else "parallel.pipeline", "uneven_stages"
    if choice.pipeline == 2 and choice.virtual_stages > 1:
        yield "parallel.virtual_stages", "two_interleaved_stages"
    if choice.sequence:
        yield "parallel.sequence", "sequence"
    elif choice.tensor > 1 and choice.expert > 1:
        yield "parallel.sequence", "experts_without_sequence"
    if choice.recompute != "none":
        yield "training.recompute", choice.recompute
    if choice.sharding != "none":
        piped = choice.pipeline > 1 and choice.sharding != "zero1"
        yield "sync.sharding", "pipeline+" * piped + choice.sharding
    if choice.shard_group:
        yield "sync.shard_group", "shard_group"
    if choice.kind == "ps":
        yield "sync.kind", "servers"


def _schedules_batch(choice: Choice) -> bool:
    """Interleaving goes in whole rounds, and PyTorch's schedules want a micro-batch for each stage."""
    if choice.schedule == "interleaved":
        return choice.micro_batches % choice.pipeline == 0
    return choice.framework != "pytorch" or choice.micro_batches >= choice.pipeline


@cache
def _abilities(framework: Framework, year: int) -> frozenset[str]:
    text = (files("simdist.analysis.search") / "data" / "abilities.toml").read_text(encoding="utf-8")
    return frozenset(name for name, since in tomllib.loads(text)[framework].items() if since <= year)
