"""What a caller gave: a scenario, and the arguments that several calls share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from numbers import Integral, Real
from typing import Any, TypeGuard

from simdist.errors import refusal
from simdist.formatting import shown
from simdist.job.resolve import NAME_CHECKS
from simdist.job.what_if import what_if, with_gpus
from simdist.scenario.limits import PREDICTIONS
from simdist.scenario.loading import ARGUMENTS, Source, located
from simdist.scenario.schema import Scenario
from simdist.units import parse_share

Deadline = str | timedelta | None
Budget = float | str | None


@contextmanager
def opened(
    source: Source, overrides: Mapping[str, Any] | None = None, where: str = ARGUMENTS
) -> Iterator[Scenario]:
    """A fault that the block finds in the scenario is reported at the line or the override it is from."""
    overrides = overrides or {}
    # Resolving a scenario looks up its own names, but not those of its variants.
    is_checked = isinstance(source, Scenario) and not (overrides or source.compare or source.plan.machines)
    with located(source, overrides, where):
        yield what_if(source, overrides, {} if is_checked else NAME_CHECKS, where)


def override(scenario: Source, changes: Mapping[str, Any]) -> Scenario:
    """The scenario with dotted keys changed, as by `--set`: its baselines keep describing the past.

    What it assumed before is kept. Where a default has to follow, a prediction's `warnings` say so.
    """
    if not isinstance(changes, Mapping):
        hint = "; no key stands for a repair of what only the baselines show" * (changes is None)
        raise refusal("changes", f"expected a mapping of dotted keys, not {shown(changes)}{hint}")
    with opened(scenario, changes) as changed:
        return changed


def at_size(scenario: Scenario, gpus: int | None) -> Scenario:
    """On so many GPUs, or as it is for None. Raises `LayoutError` if they do not fill its nodes."""
    return scenario if gpus is None else with_gpus(scenario, checked_count(gpus, "gpus"))


def limits(deadline: Deadline, budget: Budget) -> dict[str, Any]:
    """The keys of a plan that these replace. `none` lifts a limit."""
    if isinstance(deadline, timedelta):
        deadline = f"{deadline.total_seconds():f} s"
    given = {"plan.deadline": deadline, "plan.budget": budget}
    return {key: None if str(one).lower() == "none" else one for key, one in given.items() if one is not None}


def checked_count(count: object, name: str) -> int:
    """Raises `ScenarioError`, naming the argument, unless it is a whole number from 1 up."""
    if not _is_count(count):
        raise refusal(name, f"expected a whole number from 1 up, not {count!r}")
    return int(count)


def checked_sizes(gpus: object) -> list[int]:
    """One number of GPUs or several, smallest first."""
    given = list(islice(gpus, PREDICTIONS.most + 1)) if isinstance(gpus, Iterable) else [gpus]
    if len(given) > PREDICTIONS.most:
        raise PREDICTIONS.refusal(math.inf, "", where="gpus")
    sizes = [int(size) for size in given if _is_count(size)]
    if not given or len(sizes) < len(given):
        raise refusal("gpus", "expected whole numbers from 1 up, such as [1, 2, 4]")
    return sorted(set(sizes))


def checked_share(share: object, name: str) -> float:
    """A share such as `90%` or 0.9 as a number. Raises `ScenarioError` unless it lies between 0 and 1."""
    try:
        read = parse_share(share)
    except ValueError:
        read = None
    if not isinstance(read, Real) or not 0 < float(read) < 1:
        raise refusal(name, f"expected a share below 100%, such as 90% or 0.9, not {share!r}")
    return float(read)


def _is_count(value: object) -> TypeGuard[Integral]:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
