"""Which keys of a scenario a user wrote, once a size or a plan has changed it."""

from typing import Any, NamedTuple

from simdist.analysis.planning.options import Option
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings


class Authorship(NamedTuple):
    given: frozenset[str]
    chosen: frozenset[str] = frozenset()  # by a plan


def of_job(written: Scenario, resized: Scenario) -> Authorship:
    """A size that was asked for is as good as written."""
    own, now = set_keys(written), set_keys(resized)
    size = {key for key in ("cluster.nodes", "cluster.gpus_per_node") if key in now}
    return Authorship(frozenset(own.keys() & now.keys() | size))


def of_option(written: Scenario, option: Option) -> Authorship:
    plan, now = written.plan, set_keys(option.scenario)
    own = (
        set_keys(written)
        | plan.machines.get(option.machine, {})
        | plan.networks.get(option.network or "", {})
    )
    reset = ("cluster.gpus_per_node", "training.global_batch", "training.accumulation")
    chosen = {
        "cluster.nodes",
        *option.searched,
        *(key for key in reset if now.get(key) not in (None, own.get(key))),
    }
    return Authorship(frozenset((own.keys() & now.keys()) - chosen), frozenset(chosen))


def set_keys(scenario: Scenario) -> dict[str, Any]:
    values = Settings(scenario.model_dump(mode="json", exclude_unset=True)).values
    return {key: value for key, value in values.items() if value is not None and not scenario.has_kept(key)}
