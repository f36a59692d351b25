"""Flows on links. A flow that has its links to itself needs only a timer; the others share in a pool."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import simpy
from simpy.events import NORMAL, EventPriority

from simdist.engine.fairness import max_min_rates
from simdist.engine.ops import Floats, Ints

_REMEMBERED_SOLUTIONS = 2_000
_LAST = EventPriority(NORMAL + 1)


class Holder(Protocol):
    def disturb(self) -> None:
        """Give up the links that you hold: someone else needs one."""


@dataclass(slots=True, eq=False)
class LiveLink:
    """Either free, or held by one stream that counts on its whole rate, or shared by pooled flows."""

    number: int
    holder: Holder | None = None
    flows: int = 0


@dataclass(slots=True, eq=False)
class Route:
    """The links that a group's messages cross, and the share of each that a byte per second takes."""

    shares: dict[LiveLink, float]
    seconds_per_byte: float  # when it has them to itself
    pool: "FairShare | None" = None
    slot: int = 0


def are_free(links: Iterable[LiveLink]) -> bool:
    """Whether no flow uses any of these links, and no stream holds one."""
    for link in links:  # noqa: SIM110 (a generator would double the cost of the hottest check)
        if link.flows or link.holder:
            return False
    return True


def build_routes(env: simpy.Environment, shares: Sequence[dict[int, float]]) -> list[Route]:
    """A route for each mapping of links to shares. Routes that can meet get one pool."""
    users: dict[int, dict[int, float]] = defaultdict(dict)
    for route, links in enumerate(shares):
        for number, share in links.items():
            users[number][route] = share
    routes = [Route({}, max(links.values(), default=0.0)) for links in shares]
    on_link: dict[LiveLink, list[Route]] = {}
    for number in _links_that_can_fill(users, routes):
        link = LiveLink(number)
        on_link[link] = [routes[route] for route in users[number]]
        for route, share in users[number].items():
            routes[route].shares[link] = share
    for start in routes:
        if start.pool is None:
            FairShare(env, _reachable(start, on_link))
    return routes


def _links_that_can_fill(users: dict[int, dict[int, float]], routes: list[Route]) -> list[int]:
    """Leaves out a link that has room for all its routes at full speed, or is never fuller than another."""

    def covers(link: int, other: int) -> bool:
        return all(share >= users[other][route] for route, share in users[link].items())

    kept: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for link, shares in users.items():
        if sum(share / routes[route].seconds_per_byte for route, share in shares.items()) < 1:
            continue
        rivals = kept[tuple(shares)]
        if not any(covers(rival, link) for rival in rivals):
            rivals[:] = [rival for rival in rivals if not covers(link, rival)] + [link]
    return [link for rivals in kept.values() for link in rivals]


def _reachable(start: Route, unvisited: dict[LiveLink, list[Route]]) -> list[Route]:
    reached, frontier = {start: None}, [start]
    while frontier:
        for link in frontier.pop().shares:
            new = [route for route in unvisited.pop(link, ()) if route not in reached]
            reached.update(dict.fromkeys(new))
            frontier += new
    return list(reached)


class _EndOfInstant(simpy.Event):
    """Fires after everything else that happens now. It can be set again once it has fired."""

    _ok, _value = True, None

    def call(self, callback: Callable[[simpy.Event], None]) -> None:
        self.callbacks = [callback]
        self.env.schedule(self, _LAST)


class FairShare:
    """Flows that share links fairly.

    Flows on one route move at one rate, so each route keeps an odometer, and a flow ends when the
    odometer reaches its mark. Routes that differ only in links of their own are of one *kind*. A solution
    depends only on how many routes of each kind have how many flows, and is remembered by that.
    """

    def __init__(self, env: simpy.Environment, routes: list[Route]) -> None:
        self._env = env
        self._routes = routes
        for slot, route in enumerate(routes):
            route.pool, route.slot = self, slot
        self._waiting: dict[int, list[tuple[float, int, simpy.Event]]] = defaultdict(list)
        self._order = itertools.count()
        self._state = _kinds(routes)  # by route: its kind, plus the number of routes for each of its flows
        self._rates = np.zeros(len(routes))
        self._odometer = np.zeros(len(routes))
        self._next_mark = np.full(len(routes), np.inf)
        self._read_at = 0.0
        self._changed, self._end_of_instant = False, _EndOfInstant(env)
        self._timer: simpy.Event | None = None
        self._entries: tuple[Ints, Ints, Floats] | None = None  # most pools are never shared
        self._solutions: dict[bytes, Floats] = {}

    def carry(self, route: Route, size_bytes: float) -> simpy.Event:
        """Starts a flow, and returns the event of its end."""
        for link in route.shares:
            if link.holder:
                link.holder.disturb()
            link.flows += 1
        self._change()
        done, waiting = simpy.Event(self._env), self._waiting[route.slot]
        heapq.heappush(waiting, (self._odometer.item(route.slot) + size_bytes, next(self._order), done))
        self._state[route.slot] += len(self._routes)
        self._next_mark[route.slot] = waiting[0][0]
        return done

    def _change(self) -> None:
        """Brings the odometers up to date. Rates are worked out once, however many flows change now."""
        if not self._changed:
            now = self._env.now
            self._odometer += self._rates * (now - self._read_at)
            self._read_at, self._changed = now, True
            self._end_of_instant.call(self._reshare)

    def _reshare(self, _: simpy.Event) -> None:
        self._changed, self._timer = False, None
        self._rates = self._solve()
        left_s = (self._next_mark - self._odometer) / self._rates
        if (soonest_s := max(left_s.item(left_s.argmin()), 0.0)) < math.inf:
            # The timer decides who has finished: rounding can leave a flow forever a fraction short.
            due = (left_s <= soonest_s * (1 + 1e-12)).nonzero()[0]
            self._timer = simpy.Timeout(self._env, soonest_s, due.tolist())
            self._timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        self._change()
        for slot in timer.value or ():
            waiting = self._waiting[slot]
            heapq.heappop(waiting)[2].succeed()
            self._state[slot] -= len(self._routes)
            if waiting:
                self._next_mark[slot] = waiting[0][0]
            else:
                self._odometer[slot], self._next_mark[slot] = 0.0, np.inf
            for link in self._routes[slot].shares:
                link.flows -= 1

    def _solve(self) -> Floats:
        state, census = self._state, self._state.copy()
        census.sort()
        if (by_state := self._solutions.get(key := census.tobytes())) is not None:
            return by_state[state]
        slot, link, share = self._entries = self._entries or _entries(self._routes)
        flows = (state // len(state))[slot]
        busy = flows.nonzero()[0]
        rates = max_min_rates(len(state), slot[busy], link[busy], share[busy] * flows[busy])
        if len(self._solutions) < _REMEMBERED_SOLUTIONS:
            by_state = self._solutions[key] = np.zeros(census[-1] + 1)
            by_state[state] = rates
        return rates


def _kinds(routes: list[Route]) -> Ints:
    users = Counter(link for route in routes for link in route.shares)
    kinds: dict[Hashable, int] = {}
    keys = (
        frozenset((link if users[link] > 1 else None, share) for link, share in route.shares.items())
        for route in routes
    )
    return np.array([kinds.setdefault(key, len(kinds)) for key in keys])


def _entries(routes: list[Route]) -> tuple[Ints, Ints, Floats]:
    """Each route's slot, with each of its links and its share of that."""
    index: dict[LiveLink, int] = {}
    slots = [route.slot for route in routes for _ in route.shares]
    links = [index.setdefault(link, len(index)) for route in routes for link in route.shares]
    return (
        np.array(slots),
        np.array(links),
        np.array([one for route in routes for one in route.shares.values()]),
    )
