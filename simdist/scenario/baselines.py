"""Baselines describe the past: however a scenario changes, each keeps describing the run that was timed."""

from collections.abc import Mapping
from typing import Any

from simdist.scenario.keys import is_within
from simdist.scenario.settings import changed

_NOT_OF_A_RUN = ("name", "baselines", "compare", "run", "price", "plan")


def run_values(values: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of the run that `baseline` timed."""
    return changed(_of_a_run(values), baseline.get("set", {}))


def rebased(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The baselines of `before`, with each `set` spelled out against `after`."""
    return [
        {**baseline, "set": _difference(_of_a_run(after), run_values(before, baseline))}
        for baseline in before.get("baselines", ())
    ]


def _difference(values: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key for key in {*values, *run} if values.get(key) != run.get(key)}
    if any(is_within(key, "model") for key in keys):  # naming a model replaces its whole block
        keys |= {key for key in run if is_within(key, "model")}
    return {key: run.get(key) for key in sorted(keys)}


def _of_a_run(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key.partition(".")[0] not in _NOT_OF_A_RUN and value is not None
    }
