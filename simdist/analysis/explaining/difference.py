"""Why one job is slower or faster than another, in parts that add up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from simdist.analysis.explaining.parts import ON_A_SERVER, Part
from simdist.analysis.predict import Prediction
from simdist.scenario.loading import to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings


@dataclass(frozen=True)
class Difference:
    """All times are for the samples of one step of `after`.

    `before_s`, `resizing_s` and the parts sum to that step.
    """

    before: Prediction
    after: Prediction
    changed: dict[str, tuple[Any, Any]]  # the dotted keys that resolve differently
    before_s: float
    resizing_s: float  # what the other number of GPUs would change if each worked as before
    parts: tuple[Part, ...]  # what each adds, largest in size first

    def to_dict(self) -> dict[str, Any]:
        return {
            "changed": {key: list(values) for key, values in self.changed.items()},
            "before_s": self.before_s,
            "resizing_s": self.resizing_s,
            "parts": [asdict(part) for part in self.parts],
            "before": self.before.to_dict(),
        }


def difference(
    before: Prediction, before_parts: Sequence[Part], after: Prediction, after_parts: Sequence[Part]
) -> Difference:
    before_s = float(after.step_s * _rate(after, before) / _rate(before, after))
    ideal_s = before_s * before.gpus / after.gpus
    added: dict[tuple[str, str], float] = defaultdict(float)
    names: dict[str, str] = {}  # a link is the same link whether or not every node has a server
    for parts, scale in ((after_parts, 1.0), (before_parts, -ideal_s / before.step_s)):
        for part in parts:
            name = names.setdefault(part.resource.removesuffix(ON_A_SERVER), part.resource)
            added[part.cause, name] += scale * part.seconds
    changes = sorted(
        (Part(*key, seconds) for key, seconds in added.items()), key=lambda part: -abs(part.seconds)
    )
    return Difference(
        before,
        after,
        _changed_keys(before.scenario, after.scenario),
        before_s,
        ideal_s - before_s,
        tuple(changes),
    )


def _rate(own: Prediction, other: Prediction) -> float:
    """In tokens if both have them, since their samples may differ in length."""
    return own.tokens_per_s if own.tokens_per_s and other.tokens_per_s else own.samples_per_s


def changes_between(first: Scenario, second: Scenario) -> dict[str, Any]:
    """The dotted keys that make the second job of the first."""
    return {key: new for key, (_, new) in _changed_keys(first, second).items()}


def _changed_keys(*scenarios: Scenario) -> dict[str, tuple[Any, Any]]:
    old, new = (Settings(to_mapping(scenario)).values for scenario in scenarios)
    keys = (key for key in old | new if key not in ("name", "baselines", "compare"))
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}
