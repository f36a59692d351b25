"""Baselines describe the past: however a scenario changes, each keeps describing the run that was timed."""

from collections.abc import Mapping
from typing import Any

from simdist.scenario.inferred import INFERRED_FROM, is_named, swayed_by
from simdist.scenario.keys import is_within
from simdist.scenario.settings import changed

NOT_OF_A_RUN = ("name", "baselines", "compare", "run", "price", "plan")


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


def _difference(values: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    keys = {key for key in {*values, *run} if values.get(key) != run.get(key)}
    if any(is_within(key, "model") for key in keys):  # naming a model replaces its whole block
        keys |= {key for key in run if is_within(key, "model")}
    return {key: run.get(key) for key in sorted(keys)}


def _of_a_run(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key.partition(".")[0] not in NOT_OF_A_RUN and value is not None
    }
