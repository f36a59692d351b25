"""Real parameter servers, over Gloo's sends and receives, with a thread for each worker that they serve.

A *shard* is what one server holds of one bucket of gradients. Each push of it is answered with its weights.
Every message ends in a flag: a server raises it to end the training, and a worker to say that it leaves.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from simdist.job.job import Job, Servers
from simdist.schedules.parameter_servers import place
from simdist_calibration.check.updates import Update

Optimize = Callable[[list[Tensor]], torch.optim.Optimizer]
IsEnough = Callable[[Sequence[Update]], bool]
Wait = Callable[[], object]  # returns once a transfer is done


class Shard:
    """A server's weights, and the rules for when it updates them and answers. Callers take turns."""

    def __init__(
        self,
        weights: Tensor,
        optimize: Optimize,
        rules: Servers,
        workers: int,
        answer: Callable[[int, Tensor], None],
    ) -> None:
        self.weights, self.rules, self.answer = weights, rules, answer
        self.optimizer = optimize([weights])
        self.quorum = workers - rules.backup_workers
        self.updates: list[Update] = []
        self.gradient = weights.grad = host_buffer(len(weights), weights.dtype)
        self.pushes = dict.fromkeys(range(workers), 0)  # of those who have not left
        self.pulled_version = dict.fromkeys(range(workers), 0)
        self.waiting: list[int] = []

    def push(self, worker: int, gradient: Tensor) -> None:
        """Takes a worker's gradient. Its answer comes now, or from a later call."""
        staleness = len(self.updates) - self.pulled_version[worker]
        self.pushes[worker] += 1
        if self.rules.synchronous and staleness:  # a backup worker, whose round is over
            self._answer(worker)
            return
        is_first = not (self.rules.synchronous and self.waiting)
        (self.gradient.copy_ if is_first else self.gradient.add_)(gradient)
        self.waiting.append(worker)
        if not self.rules.synchronous:
            self._update(worker, staleness)
        self._answer_those_due()

    def leave(self, worker: int) -> None:
        """Nobody waits for this worker any more."""
        del self.pushes[worker]
        self._answer_those_due()

    def _answer_those_due(self) -> None:
        due, bound = self.waiting, self.rules.staleness
        if self.rules.synchronous:
            if not due or len(due) < min(self.quorum, len(self.pushes)):
                return
            self._update(None, 0)
        elif bound is not None:
            due = [worker for worker in due if self.pushes[worker] - min(self.pushes.values()) <= bound]
        self.waiting = [worker for worker in self.waiting if worker not in due]
        for worker in due:
            self._answer(worker)

    def _update(self, worker: int | None, staleness: int) -> None:
        self.optimizer.step()
        self.updates.append(Update(time.perf_counter(), worker, staleness))

    def _answer(self, worker: int) -> None:
        self.pulled_version[worker] = len(self.updates)
        self.answer(worker, self.weights)


class Served:
    """One rank's part in training with servers: a worker, some servers, both, or neither. All ranks make one.

    The workers are the job's ranks, and a server runs in the first rank of its node.
    """

    def __init__(self, module: nn.Module, job: Job, optimize: Optimize) -> None:
        rules, rank, per_node = job.gradients.servers, distributed.get_rank(), job.cluster.node.gpus
        assert rules and rules.count
        nodes = [
            n % job.cluster.nodes if rules.colocated else job.cluster.nodes + n for n in range(rules.count)
        ]
        parameters = [one for one in module.parameters() if one.requires_grad]
        homes = place([one.numel() for one in parameters], rules.count, rules.placement)
        buckets = _buckets(list(zip(parameters, homes, strict=True))[::-1], job.gradients.bucket_bytes)
        plans = list(_shard_plans(buckets, [node * per_node for node in nodes]))
        wire = _Wire(torch.float16 if job.gradients.codec.kind == "fp16" else torch.float32)
        workers, own = job.layout.gpus, [plan for plan in plans if plan.rank == rank]
        self.server = _Server(own, wire, optimize, rules, workers) if own else None
        self.worker = _Worker(plans, wire, overlap=job.gradients.overlap) if rank < workers else None
        self._last = plans[-1]

    def step(self, run_pass: Callable[[], None]) -> None:
        """On a worker: runs a pass, pushes its gradients, and returns with new weights."""
        if self.worker:
            self.worker.step(run_pass)

    def train_until(self, is_enough: IsEnough, run_pass: Callable[[], None]) -> list[Update]:
        """Steps until the shard that is pushed last has enough updates, and gives them to every rank."""
        if self.server:
            self.server.end_when(self._last.tag, is_enough)
        if self.worker:
            while not self.worker.is_told_to_stop:
                self.worker.step(run_pass)
            self.worker.leave()
        updates = [self.server.finish() if self.server else []]
        distributed.broadcast_object_list(updates, self._last.rank)
        return updates[0]


def host_buffer(values: int, dtype: torch.dtype) -> Tensor:
    """Zeros in the host's memory, which count towards no device's peak, even if the device is the CPU."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return torch.zeros(values, dtype=dtype, device="cpu", pin_memory=True)
    return torch.frombuffer(bytearray(values * dtype.itemsize), dtype=dtype)


class _ShardPlan(NamedTuple):
    tag: int
    rank: int  # of its server
    parts: list[tuple[Tensor, slice]]  # of parameters, flattened

    def laid_out(self, flat: Tensor) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """Each of its parts, with the place that it has in `flat`."""
        places = flat.split_with_sizes([part.stop - part.start for _, part in self.parts])
        return ((*part, there) for part, there in zip(self.parts, places, strict=True))

    @property
    def values(self) -> int:
        return sum(part.stop - part.start for _, part in self.parts)


_Homed = tuple[Tensor, range]  # a parameter, and the servers that share it


def _buckets(parameters: Sequence[_Homed], bucket_bytes: float) -> Iterator[list[_Homed]]:
    bucket: list[_Homed] = []
    for parameter in parameters:
        bucket.append(parameter)
        if sum(one.nbytes for one, _ in bucket) >= bucket_bytes or parameter is parameters[-1]:
            yield bucket
            bucket = []


def _shard_plans(buckets: Iterator[list[_Homed]], server_ranks: Sequence[int]) -> Iterator[_ShardPlan]:
    tags = itertools.count()
    for bucket in buckets:
        parts = defaultdict(list)
        for parameter, home in bucket:
            cuts = [parameter.numel() * n // len(home) for n in range(len(home) + 1)]
            for server, (start, stop) in zip(home, itertools.pairwise(cuts), strict=True):
                if stop > start:
                    parts[server].append((parameter, slice(start, stop)))
        yield from (_ShardPlan(next(tags), server_ranks[server], own) for server, own in parts.items())


class _Direction:
    """Gloo's sends and receives, which cannot reach a rank's own server or worker; a queue does that."""

    def __init__(self) -> None:
        self.group = distributed.new_group(backend="gloo")
        self.queues: dict[int, SimpleQueue[Tensor]] = {}

    def send(self, message: Tensor, rank: int, tag: int) -> Wait:
        if rank != distributed.get_rank():
            return _waiter(distributed.isend(message, rank, self.group, tag))
        self.queues.setdefault(tag, SimpleQueue()).put(message)
        return lambda: None

    def receive(self, message: Tensor, rank: int, tag: int) -> Wait:
        if rank != distributed.get_rank():
            return _waiter(distributed.irecv(message, rank, self.group, tag))
        return lambda: message.copy_(self.queues.setdefault(tag, SimpleQueue()).get())


def _waiter(work: distributed.Work | None) -> Wait:
    assert work
    return work.wait


class _Wire:
    """Pushes and pulls have connections of their own."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.pushes, self.pulls, self.dtype = _Direction(), _Direction(), dtype

    def buffer(self, plan: _ShardPlan) -> Tensor:
        return host_buffer(plan.values + 1, self.dtype)


class _Server:
    def __init__(
        self, plans: list[_ShardPlan], wire: _Wire, optimize: Optimize, rules: Servers, workers: int
    ) -> None:
        self.plans, self.wire, self.turn = plans, wire, threading.Lock()
        self.shards: dict[int, Shard] = {}
        for plan in plans:
            weights = host_buffer(plan.values, torch.float32)
            for parameter, part, there in plan.laid_out(weights):
                there.copy_(parameter.detach().view(-1)[part])
            self.shards[plan.tag] = Shard(weights, optimize, rules, workers, partial(self._answer, plan.tag))
        self.watched: tuple[int, IsEnough] | None = None
        self.enough: list[Update] = []
        self.outboxes = {(plan.tag, n): wire.buffer(plan) for plan in plans for n in range(workers)}
        self.sending: dict[tuple[int, int], Wait] = {}
        self.threads = [_in_background(partial(self._serve, worker)) for worker in range(workers)]

    def end_when(self, tag: int, is_enough: IsEnough) -> None:
        self.watched = tag, is_enough

    def finish(self) -> list[Update]:
        for thread in self.threads:
            thread.result()
        return self.enough

    def _serve(self, worker: int) -> None:
        inboxes = {plan.tag: self.wire.buffer(plan) for plan in self.plans}
        # Gloo sends nothing that has not been asked for, so every push is asked for ahead.
        arrivals = {tag: self.wire.pushes.receive(inbox, worker, tag) for tag, inbox in inboxes.items()}
        while arrivals:
            for tag, inbox in inboxes.items():
                arrivals.pop(tag)()
                self.sending.pop((tag, worker), lambda: None)()
                with self.turn:
                    if inbox[-1]:
                        self.shards[tag].leave(worker)
                        continue
                    self.shards[tag].push(worker, inbox[:-1])
                arrivals[tag] = self.wire.pushes.receive(inbox, worker, tag)

    def _answer(self, tag: int, worker: int, weights: Tensor) -> None:
        outbox, updates = self.outboxes[tag, worker], self.shards[tag].updates
        outbox[:-1] = weights  # they may change while they are being sent
        if self.watched and self.watched[0] == tag and (self.enough or self.watched[1](updates)):
            self.enough = self.enough or list(updates)
            outbox[-1] = 1
        self.sending[tag, worker] = self.wire.pulls.send(outbox, worker, tag)


def _in_background(work: Callable[[], None]) -> Future[None]:
    """On a daemon thread: an executor's would keep an interrupted process alive."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done


class _Worker:
    def __init__(self, plans: list[_ShardPlan], wire: _Wire, *, overlap: bool) -> None:
        self.plans, self.wire = plans, wire
        self.outboxes = [wire.buffer(plan) for plan in plans]
        self.inboxes = [wire.buffer(plan) for plan in plans]
        self.parameters = list(dict.fromkeys(parameter for plan in plans for parameter, _ in plan.parts))
        self.sending: list[Wait] = []
        for parameter in self.parameters if overlap else ():
            parameter.register_post_accumulate_grad_hook(lambda _: self._push_those_ready())  # type: ignore[no-untyped-call]

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self.inboxes[-1][-1])

    def step(self, run_pass: Callable[[], None]) -> None:
        pulls = [self.wire.pulls.receive(self.inboxes[plan.tag], plan.rank, plan.tag) for plan in self.plans]
        run_pass()
        self._push_those_ready()
        for plan, pull in zip(self.plans, pulls, strict=True):
            pull()
            for parameter, part, there in plan.laid_out(self.inboxes[plan.tag][:-1]):
                parameter.detach().view(-1)[part].copy_(there)
        self._finish_sending()
        for parameter in self.parameters:
            parameter.grad = None

    def leave(self) -> None:
        for plan, outbox in zip(self.plans, self.outboxes, strict=True):
            outbox[-1] = 1
            self.sending.append(self.wire.pushes.send(outbox, plan.rank, plan.tag))
        self._finish_sending()

    def _push_those_ready(self) -> None:
        """In one order on every worker, since that is how the servers take them."""
        for plan in self.plans[len(self.sending) :]:
            if any(parameter.grad is None for parameter, _ in plan.parts):
                return
            outbox = self.outboxes[plan.tag]
            for parameter, part, there in plan.laid_out(outbox[:-1]):
                assert parameter.grad is not None
                there.copy_(parameter.grad.reshape(-1)[part])
            self.sending.append(self.wire.pushes.send(outbox, plan.rank, plan.tag))

    def _finish_sending(self) -> None:
        while self.sending:
            self.sending.pop()()
