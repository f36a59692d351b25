"""The ranks that a launcher started: joining them, and grouping them by node."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from simdist.errors import Problem, ScenarioError, refusal
from simdist.scenario.schema import TransportName
from simdist_calibration.device import DeviceUnderTest
from simdist_calibration.launchers import meet, placement

_NOT_LAUNCHED = (
    "links are measured between processes; start two or more with srun, mpirun or torchrun, as in "
    "`torchrun --nproc-per-node 8 -m simdist calibrate links`"
)


@dataclass(frozen=True)
class Team:
    """The first `nodes` × `ranks_per_node` ranks."""

    nodes: int
    ranks_per_node: int
    group: Any
    device: DeviceUnderTest

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node

    def most(self, value: float) -> float:
        """The largest of the team's values. Each of its ranks must call this."""
        return most(self.device, value, self.group)


def world_size() -> int:
    """The number of ranks that were started, or 1 without a launcher."""
    return placement().ranks


@contextmanager
def joined(device: DeviceUnderTest) -> Iterator[int]:
    """Joins the job's other processes, and gives this one's rank."""
    if world_size() == 1:
        raise ScenarioError(Problem("", _NOT_LAUNCHED))
    rank, ranks, *_ = placement()
    store, gpu = PrefixStore("ranks", meet()), None if device.is_cpu else device.torch_device
    dist.init_process_group(transport_of(device), store=store, rank=rank, world_size=ranks, device_id=gpu)
    yield rank
    dist.destroy_process_group()  # not after a failure, when it would wait for ranks that are gone


def on_first_rank(check: Callable[[], None]) -> None:
    """If `check` refuses on rank 0, every rank does."""
    problems: list[tuple[Problem, ...]] = [()]
    if dist.get_rank() == 0:
        try:
            check()
        except ScenarioError as error:
            problems = [error.problems]
    dist.broadcast_object_list(problems)
    if problems[0]:
        raise ScenarioError(*problems[0])


def most(device: DeviceUnderTest, value: float, group: Any = None) -> float:
    """The largest `value` among the ranks of `group`, or of the job, who all wait for the answer."""
    if not dist.is_initialized():
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=device.torch_device)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    return float(shared)


def wait_for(transfers: Sequence[dist.Work | None]) -> None:
    """Returns once all of these sends and receives are done."""
    for transfer in filter(None, transfers):
        transfer.wait()


def transport_of(device: DeviceUnderTest) -> TransportName:
    """The `torch.distributed` backend that ranks on this device use."""
    return "gloo" if device.is_cpu else "nccl"


def teams_of(device: DeviceUnderTest, ranks_per_node: int | None) -> list[Team]:
    """The teams to time: the first node alone, and then all the nodes. Every rank must call this."""
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    size = node_size(hosts, ranks_per_node)
    everyone = Team(len(hosts) // size, size, dist.group.WORLD, device)
    if size in (1, len(hosts)):
        return [everyone]
    return [Team(1, size, dist.new_group(list(range(size))), device), everyone]


def node_size(hosts: list[str], ranks_per_node: int | None) -> int:
    """The ranks on each node, from every rank's host unless it is given."""
    if ranks_per_node is not None:
        if ranks_per_node < 1 or len(hosts) % ranks_per_node:
            cause = f"{len(hosts)} ranks do not make nodes of {ranks_per_node}"
            raise refusal("--ranks-per-node", cause)
        return ranks_per_node
    counts = Counter(hosts)
    size = counts[hosts[0]]
    if hosts != [host for host in counts for _ in range(size)]:
        listed = ", ".join(f"{count} on {host}" for host, count in counts.items())
        raise ScenarioError(
            Problem("", f"every host needs equally many ranks, numbered in a row; found {listed}")
        )
    return size
