"""What an hour of a cluster costs, rented or owned, and after how much use owning is the cheaper."""

from dataclasses import dataclass

from simdist.scenario.schema import Price
from simdist.scenario.units import HOUR_S
from simdist.scenario.words import format_count, format_number


@dataclass(frozen=True)
class Ownership:
    """Of the whole cluster."""

    purchase: float
    lifetime_hours: float
    utilisation: float
    electricity_per_hour: float

    @property
    def per_hour(self) -> float:
        """Of use. The hours in use bear the whole purchase."""
        return self.purchase / (self.lifetime_hours * self.utilisation) + self.electricity_per_hour

    def break_even(self, rent_per_hour: float) -> "BreakEven | None":
        """Against the rent for what this cluster does in an hour. None if electricity alone costs more."""
        if rent_per_hour <= self.electricity_per_hour:
            return None
        hours = self.purchase / (rent_per_hour - self.electricity_per_hour)
        return BreakEven(hours, hours / self.lifetime_hours, self.utilisation)


@dataclass(frozen=True)
class BreakEven:
    hours: float  # of use
    share_of_lifetime: float  # and so the utilisation that it needs
    utilisation: float  # that the machine gets

    @property
    def is_reached(self) -> bool:
        return self.share_of_lifetime <= self.utilisation


def rent_per_hour(price: Price, nodes: int, gpus_per_node: int, server_nodes: int) -> float | None:
    if not price.is_rented:
        return None
    node_hour = price.node_hour or (price.gpu_hour or 0.0) * gpus_per_node
    network = _networked(nodes + server_nodes) * (price.network_node_hour or 0.0)
    return _billed(price, nodes, server_nodes) * node_hour + network


def ownership(price: Price, nodes: int, server_nodes: int) -> Ownership | None:
    """Takes a filled price."""
    if price.purchase is None:
        return None
    assert price.lifetime and price.utilisation
    billed = _billed(price, nodes, server_nodes)
    return Ownership(
        purchase=billed * price.purchase + _networked(nodes + server_nodes) * (price.network_purchase or 0.0),
        lifetime_hours=price.lifetime / HOUR_S,
        utilisation=price.utilisation,
        electricity_per_hour=billed * (price.power or 0.0) / 1000 * (price.kwh or 0.0),
    )


def _billed(price: Price, nodes: int, server_nodes: int) -> float:
    return nodes + server_nodes * (price.server_share or 0.0)


def _networked(nodes: int) -> int:
    return nodes if nodes > 1 else 0


def format_money(amount: float, currency: str | None = None) -> str:
    """`7.25 EUR`, `48,210 EUR`, `1.52M EUR`."""
    number = format_count(amount) if amount >= 1e6 else format_number(amount)
    return f"{number} {currency}" if currency else number


def describe_break_even(point: BreakEven | None) -> str:
    """What follows the name of the thing that is owned."""
    if point is None:
        return "never pays: its electricity alone costs more than the rent"
    if not point.hours:
        return "pays from the first hour"
    hours = f"{format_number(point.hours)} hours of use"
    if point.share_of_lifetime > 1:
        return f"never pays: it would take {hours}, {format_number(point.share_of_lifetime)} lifetimes"
    needed, given = (format_number(100 * share) for share in (point.share_of_lifetime, point.utilisation))
    if not point.is_reached:
        return f"never pays at your {given}% use: it needs {needed}% of the lifetime, or {hours}"
    return f"pays after {hours}, {needed}% of the lifetime"
