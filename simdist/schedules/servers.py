"""Parameter servers: workers push gradients, servers update, and workers pull the new weights."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simdist.engine.ops import Channel, Earlier, Message, Signal, Transfer
from simdist.job.job import Servers
from simdist.models.layer import Tensor
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.words import counted
from simdist.schedules.buckets import (
    PRIORITY_SLICES,
    Bucket,
    bucket_limit,
    by_priority,
    fill_buckets,
    hold_next_forward,
    when_ready,
)
from simdist.schedules.draft import Draft
from simdist.schedules.pipeline import add_tied_exchange
from simdist.schedules.placement import place
from simdist.schedules.server_links import ServerLinks
from simdist.schedules.site import Site, wait

FLOW_BUDGET = 12_000  # pushes and pulls in one simulation; past it, neighbouring tensors travel together
MOST_CONNECTIONS = 300_000  # between the hosts of workers and of servers


@dataclass(frozen=True)
class _Load:
    """What one wave of gradients has for one set of servers."""

    values: float
    pushed_bytes: float
    pulled_bytes: float
    messages: float


class ParameterServers:
    def __init__(self, site: Site, servers: Servers) -> None:
        self.site, self.job, self.servers = site, site.job, servers
        # By the stage that owns the server, its replica, and its number.
        self.received_bytes: dict[tuple[int, int, int], float] = defaultdict(float)

    def add_to(self, draft: Draft) -> None:
        stage = _Stage(draft, self.servers)
        arrivals = [(wave, stage.exchange(wave)) for wave in stage.waves()]
        if self.job.gradients.priority:
            hold_next_forward(draft, arrivals)
        else:
            draft.tail.append(
                wait("wait for weights", "gradient_sync", *(signal for _, signal in arrivals[-1:]))
            )
        add_tied_exchange(draft)
        if self.servers.staleness is not None:
            self._bound_staleness(draft, self.servers.staleness)
        owner = 0 if self.servers.count else draft.stage
        for (replica, server), size_bytes in np.ndenumerate(stage.received_bytes()):
            self.received_bytes[owner, replica, server] += float(size_bytes)

    def _bound_staleness(self, draft: Draft, bound: int) -> None:
        """No worker starts a step before all have finished the one `bound + 1` steps back."""
        done = wait("step done", "straggler", signal="step done")
        draft.tail.append(done)
        draft.streams["clock"].append(
            Transfer("round", "straggler", self.site.barrier(), [done.signal], "round")
        )
        draft.head.append(wait("wait for the slowest", "straggler", Earlier("round", bound + 1)))


class _Stage:
    """One stage's exchange with its servers. Gradients leave in waves: a layer's, or a bucket's."""

    def __init__(self, draft: Draft, servers: Servers) -> None:
        self.draft, self.job, self.servers = draft, draft.job, servers
        self.codec = self.job.gradients.codec
        self.links = ServerLinks(draft.site, servers, draft.stage)
        # Blocks share their tensor objects, so each use gets an object of its own to be placed.
        self.buckets = [
            replace(bucket, tensors=tuple(replace(tensor) for tensor in bucket.tensors))
            for bucket in fill_buckets(draft.gradient_passes(last_only=True), bucket_limit(draft))
        ]
        self.tensors = [tensor for bucket in self.buckets for tensor in bucket.tensors][::-1]
        homes = place([tensor.size for tensor in self.tensors], self.links.count, servers.placement)
        self.home_of = dict(zip(map(id, self.tensors), homes, strict=True))
        self.whole = self._loads(self.tensors)
        hosts = sum(len(hosts.node) for hosts in self.links.hosts)
        if max(hosts * len(self.whole), self.links.cohorts * self.links.count) > MOST_CONNECTIONS:
            cause = f"{hosts:,} hosts talking to {self.links.count:,} servers are too many to simulate"
            raise LayoutError(
                Problem("sync.servers", f"{cause}; sync.placement: split or sync.mode: sync may do")
            )

    def waves(self) -> list[Bucket]:
        waves = self.buckets
        if not self.job.gradients.bucket_bytes:
            layers = itertools.groupby(waves, key=lambda bucket: (bucket.source, bucket.boundary))
            waves = [_merged(list(same_layer)) for _, same_layer in layers]
        runs = self.links.cohorts * self.draft.site.conditions.steps * 2
        waves = self._within_budget(waves, runs)
        return self._prioritised(waves, runs) if self.job.gradients.priority else waves

    def _prioritised(self, waves: list[Bucket], runs: int) -> list[Bucket]:
        homes = max((len(self._loads(wave.tensors)) for wave in waves), default=1)
        slices = min(max(FLOW_BUDGET // (runs * homes), 1), PRIORITY_SLICES)
        if slices < PRIORITY_SLICES:
            self.draft.site.warnings.append(
                "To keep the simulation short, sync.priority orders coarser slices than usual."
            )
        return by_priority(waves, self._seconds, slices)

    def _within_budget(self, waves: list[Bucket], runs: int) -> list[Bucket]:
        if runs * sum(len(self._loads(wave.tensors)) for wave in waves) <= FLOW_BUDGET:
            return waves
        count = max(FLOW_BUDGET // (runs * len(self.whole)), 1)
        if count < len(waves):
            self.draft.site.warnings.append(
                f"To simulate {self.links.cohorts} separate workers, each one's gradients leave in "
                f"{counted(count, 'wave')} instead of {len(waves)}; "
                "overlap with the backward pass is approximate."
            )
        before = np.cumsum([0, *(wave.size for wave in waves)])
        parts = itertools.groupby(range(len(waves)), key=lambda index: before[index] * count // before[-1])
        return [_merged([waves[index] for index in part]) for _, part in parts]

    def exchange(self, wave: Bucket) -> Signal:
        """Sends a wave out and brings its weights back. Returns the signal of their arrival."""
        draft, links, loads = self.draft, self.links, self._loads(wave.tensors, wave.share)
        transport = self.job.gradients.transport
        efficiency = transport.fan_in_efficiency if links.workers > 1 else 1.0

        def send(stream: str, channel: Channel, size_bytes: float, messages: float, *after: Signal) -> Signal:
            message = Message(channel, size_bytes / efficiency, messages * transport.message_s, 1)
            return draft.send(stream, stream, [message], after)

        pushed_bytes = sum(load.pushed_bytes for load in loads.values())
        outward = Message(links.to_host, pushed_bytes)
        on_host = draft.send("to the host", "to the host", [outward], [when_ready(draft, wave)])
        pulled = []
        for home, load in loads.items():
            name = "all servers" if len(home) > 1 else f"server {home[0]}"
            push = links.push(home, self.whole[home].values / self.whole[home].pushed_bytes)
            applied = send(f"push to {name}", push, load.pushed_bytes, load.messages, on_host)
            if self.servers.synchronous:
                update = Message(links.update(home), load.values, trips=2 * (self.servers.replicas - 1))
                applied = draft.send(f"update on {name}", "update", [update], [applied])
            pulled.append(
                send(f"pull from {name}", links.pull(home), load.pulled_bytes, load.messages, applied)
            )
        inward = Message(links.from_host, sum(load.pulled_bytes for load in loads.values()))
        return draft.send("from the host", "from the host", [inward], pulled)

    def received_bytes(self) -> np.ndarray:
        """By replica and server, in a step of every worker."""
        each = np.zeros(self.links.count)
        for home, load in self.whole.items():
            each[home] += load.pushed_bytes / len(home)
        return np.outer([hosts.copies.sum() for hosts in self.links.hosts], each)

    def _loads(self, tensors: Sequence[Tensor], share: float = 1.0) -> dict[range, _Load]:
        by_home = defaultdict(list)
        for tensor in tensors:
            by_home[self.home_of[id(tensor)]].append(tensor)
        return {
            home: _Load(
                values=share * sum(map(self.codec.values, held)),
                pushed_bytes=share * sum(map(self.codec.pushed_bytes, held)),
                pulled_bytes=share * sum(map(self.codec.pulled_bytes, held)),
                messages=1 if self.job.gradients.bucket_bytes else max(share * len(held), 1),
            )
            for home, held in by_home.items()
        }

    def _seconds(self, wave: Bucket) -> float:
        """Roughly, for ordering by priority: the busier of a worker's and a server's NIC."""
        crowding = max(self.links.workers / self.links.nodes.size, 1)
        pushed_bytes = sum(map(self.codec.pushed_bytes, wave.tensors)) * wave.share
        return pushed_bytes * crowding / self.job.node_bytes_per_s


def _merged(buckets: list[Bucket]) -> Bucket:
    """One wave that leaves when half of its values are ready: some would leave sooner, and some later."""
    ready = np.cumsum([bucket.size for bucket in buckets])
    middle = buckets[int(np.searchsorted(ready, ready[-1] / 2))]
    return replace(middle, tensors=tuple(tensor for bucket in buckets for tensor in bucket.tensors))
