"""What a change leaves as it was: the runs that baselines describe, and defaults that were guessed."""

from collections.abc import Collection, Mapping
from typing import Any

from simdist.scenario.keys import any_within, is_named, is_within
from simdist.scenario.settings import changed

NOT_OF_A_RUN = ("name", "baselines", "compare", "run", "price", "plan")

_UNITS = tuple(f"cluster.gpu.{unit}_tflops" for unit in ("tf32", "fp16", "fp8", "fp4"))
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
_SOURCES = {source for sources in INFERRED_FROM.values() for source in sources}


def run_values(values: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of the run that `baseline` timed."""
    return changed(_of_a_run(values), baseline.get("set", {}))


def rebased(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The baselines of `before`, with each `set` spelled out against `after`."""
    now = _of_a_run(after)
    # A `set` is a what-if, which would keep these as `after` infers them unless it names them.
    swayed = swayed_by(_difference(now, _of_a_run(before)))

    def spelled_out(baseline: Mapping[str, Any]) -> dict[str, Any]:
        run = run_values(before, baseline)
        named = [key for key in INFERRED_FROM if key in swayed or is_named(key, baseline.get("set", {}))]
        return {key: run.get(key) for key in named if key not in now} | _difference(now, run)

    return [{**baseline, "set": spelled_out(baseline)} for baseline in before.get("baselines", ())]


def swayed_by(changed: Collection[str]) -> list[str]:
    """The defaults that a change of these keys, or whole blocks, could move."""
    changed = [name for name in changed if name != "cluster.gpu"]  # all of them follow another GPU
    moved = {source for source in _SOURCES if is_named(source, changed)}
    return [key for key, sources in INFERRED_FROM.items() if moved.intersection(sources)]


def _difference(values: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key for key in {*values, *run} if values.get(key) != run.get(key)}
    if any_within(keys, "model"):  # naming a model replaces its whole block
        keys |= {key for key in run if is_within(key, "model")}
    return {key: run.get(key) for key in sorted(keys)}


def _of_a_run(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key.partition(".")[0] not in NOT_OF_A_RUN and value is not None
    }
