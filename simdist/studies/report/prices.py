"""The prices behind a report's costs, with their units, and which of them are only an example's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

from simdist.formatting import format_number
from simdist.prediction.predict import Prediction
from simdist.scenario.includes import settings_in
from simdist.scenario.loading import load, override
from simdist.scenario.schema import Price, Scenario
from simdist.scenario.settings import examples
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.report.assumptions import Assumption, Origin

_WORDS = {
    "price.gpu_hour": "{} an hour for a GPU",
    "price.node_hour": "{} an hour for a machine",
    "price.network_node_hour": "{} an hour for a machine's network",
    "price.purchase": "{} to buy a machine",
    "price.network_purchase": "{} to buy its network",
    "price.lifetime": "written off in {}",
    "price.utilisation": "busy {} of the time",
    "price.kwh": "{} a kWh",
    "price.power": "{} a machine",
    "price.server_share": "a server at {} of a machine's price",
}
RENTS = ("price.gpu_hour", "price.node_hour", "price.network_node_hour")
MONEY = (*RENTS, "price.purchase", "price.network_purchase", "price.kwh")
_SHARES = ("price.utilisation", "price.server_share")

_WHOLE_FILE = ""  # where a price stands if no machine or network of a plan sets it


@dataclass(frozen=True)
class ExamplePrices:
    """Those of the shipped examples that a scenario was read from, or that it is a namesake copy of."""

    written: frozenset[tuple[str, str, Any]]  # the machine or network, the key and its value

    @classmethod
    def behind(cls, scenario: Scenario) -> Self:
        """A copy may be one option that was saved from a plan, with its machine's prices at the top."""
        written = set()
        for path in examples().values():
            is_read = path.resolve() in scenario.input_files
            if is_read or (scenario.name and settings_in(path).values.get("name") == scenario.name):
                for place, key, value in _written_prices(load(path)):
                    written |= {(place, key, value), (place if is_read else _WHOLE_FILE, key, value)}
        return cls(frozenset(written))

    def of_job(self, price: Price) -> frozenset[str]:
        """The keys that still have an example's value."""
        return frozenset(
            key for key, one in _values(price).items() if (_WHOLE_FILE, key, one) in self.written
        )

    def of_option(self, scenario: Scenario, option: Option) -> frozenset[str]:
        """The same, for an option of the scenario's plan."""
        values = _values(option.scenario.price).items()
        return frozenset(
            key for key, one in values if (_place(scenario, option, key), key, one) in self.written
        )


def job_prices(prediction: Prediction, of_example: Collection[str]) -> list[Assumption]:
    """Each figure of `price` that the run's cost depends on, in words, by its key."""
    price = prediction.scenario.price
    values = _values(price)

    def in_words(key: str) -> Assumption:
        value = values[key]
        if key in MONEY:
            value = " ".join(filter(None, (_exact(value), price.currency)))
        elif key == "price.power":
            value = f"{format_number((price.power or 0) / 1000)} kW"
        elif key in _SHARES:
            value = f"{format_number(100 * value)}%"
        origin: Origin = (
            "example" if key in of_example else "default" if key in prediction.assumed else "given"
        )
        return Assumption(key, _WORDS[key].format(value), origin)

    return [in_words(key) for key in _WORDS if key in values and _is_charged(key, prediction)]


def plan_prices(
    scenario: Scenario, plan: Plan, studied: Option, example: ExamplePrices
) -> dict[str, list[Assumption]]:
    """By machine and network. Those that the decision turns on come first."""
    by_cost = sorted(plan.options, key=lambda option: option.cost.expected)
    prices: dict[str, dict[str, Assumption]] = {}
    for option in filter(None, (studied, plan.cheapest_rental, *plan.too_close, *by_cost)):
        for one in job_prices(option.prediction, example.of_option(scenario, option)):
            name = _place(scenario, option, one.subject) or option.machine
            prices.setdefault(name, {}).setdefault(one.subject, one)
    return {name: [by_key[key] for key in _WORDS if key in by_key] for name, by_key in prices.items()}


def _is_charged(key: str, prediction: Prediction) -> bool:
    scenario = prediction.scenario
    price, has_servers = scenario.price, scenario.sync.kind == "ps" and not scenario.sync.colocated
    has_network = scenario.cluster.nodes > 1 or has_servers
    conditions = {
        "price.network_node_hour": price.is_rented and has_network,
        "price.network_purchase": price.is_owned and has_network,
        "price.lifetime": price.purchase or price.network_purchase,
        "price.utilisation": price.purchase or price.network_purchase,
        "price.kwh": price.is_owned,
        "price.power": price.is_owned and price.kwh,
        "price.server_share": has_servers,
    }
    return bool(prediction.run and (price.is_rented or price.is_owned) and conditions.get(key, True))


def _place(scenario: Scenario, option: Option, key: str) -> str:
    """The network or the machine that sets a key of an option."""
    if option.network and key in scenario.plan.networks[option.network]:
        return option.network
    return option.machine if key in scenario.plan.machines.get(option.machine, {}) else _WHOLE_FILE


def _written_prices(example: Scenario) -> Iterator[tuple[str, str, Any]]:
    yield from ((_WHOLE_FILE, key, value) for key, value in _values(example.price).items())
    for name, changes in (*example.plan.machines.items(), *example.plan.networks.items()):
        own = {key: value for key, value in changes.items() if key in _WORDS}
        values = _values(override(example, own).price)  # read, so that 14k equals 14000
        yield from ((name, key, values.get(key)) for key in own)


def _values(price: Price) -> dict[str, Any]:
    written = price.model_dump(mode="json", exclude_none=True, exclude={"currency"})
    return {f"price.{name}": value for name, value in written.items()}


def _exact(amount: float) -> str:
    """A quote is not rounded, as a prediction is: `22`, `3.90`, `0.125`."""
    number = f"{amount:,.12g}"
    return number + "0" * (len(number.partition(".")[2]) == 1)
