"""Sweeps collectives over the ranks that a launcher started, inside a node and between nodes."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

import torch
import torch.distributed as dist

from simdist.cost.device import round_up
from simdist.scenario.calibration import Calibration, FanIn, MeasuredCurve, MeasuredPoint
from simdist.scenario.schema import Collective, TransportName
from simdist_calibration.device import DeviceUnderTest, describe, first_line, now, unless_out_of_memory
from simdist_calibration.ranks import Team, teams_of, transport_of, wait_for
from simdist_calibration.timing import Effort, Progress, Work, measure, rounded

VALUE_BYTES = 4
ALIGNED_BYTES = 16  # each rank's part is a multiple of this, as in nccl-tests; NCCL is slower otherwise
SMALLEST_BYTES, GROWTH = 2**10, 4
FEWEST_SIZES = 3

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class _LinkSweep:
    effort: Effort
    longest_s: float  # a sweep ends at the first size that takes this long
    largest_bytes: dict[TransportName, int]


THOROUGH = _LinkSweep(Effort(warm_up_s=0.05, sample_s=0.03, samples=7), 0.2, {"nccl": 2**32, "gloo": 2**26})
QUICK = _LinkSweep(Effort(warm_up_s=0.005, sample_s=0.01, samples=3), 0.05, {"nccl": 2**28, "gloo": 2**22})


def calibrate_links(
    device: DeviceUnderTest,
    *,
    quick: bool = False,
    ranks_per_node: int | None = None,
    progress: Progress = iter,
    keep: Callable[[Calibration], None] = lambda _: None,
) -> Calibration:
    """Times each collective by size. Every rank calls this inside `joined`; rank 0 gets all curves.

    After an interruption, or the loss of a rank, the result holds those that were finished. NCCL may kill the
    process instead, so `keep` is given them after each sweep.
    """
    teams, plan = teams_of(device, ranks_per_node), QUICK if quick else THOROUGH
    sweeps = [(team, op) for team in teams for op in get_args(Collective)]
    curves: list[MeasuredCurve] = []
    skipped: list[str] = []
    measured = describe(device)
    if not device.is_cpu:
        measured.versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]

    def so_far(complete: bool, fan_in: FanIn | None = None) -> Calibration:
        return Calibration(
            source="simdist calibrate links" + " --quick" * quick,
            created=now(),
            complete=complete,
            device=measured,
            skipped=tuple(skipped),
            curves=tuple(curves),
            fan_in=fan_in,
        )

    try:
        for team, op in progress(sweeps):
            if dist.get_rank() < team.size:
                curves += _sweep(team, op, plan, skipped)
                keep(so_far(complete=False))
            dist.barrier()
        served = device.is_cpu and teams[-1].nodes > 1  # no server speaks NCCL
        return so_far(complete=True, fan_in=_fan_in(teams[-1], plan) if served else None)
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:
        skipped.append(f"the rest, after a failure: {first_line(error)}")
    return so_far(complete=False)


def _sweep(team: Team, op: Collective, plan: _LinkSweep, skipped: list[str]) -> Iterator[MeasuredCurve]:
    transport, points, size_bytes = transport_of(team.device), list[MeasuredPoint](), SMALLEST_BYTES
    while size_bytes <= plan.largest_bytes[transport]:
        part_bytes = round_up(-(-size_bytes // team.size), ALIGNED_BYTES)
        point = _time(team, op, part_bytes // VALUE_BYTES, plan.effort)
        if point is None:
            skipped.append(f"{op} on {team.size} ranks, from {size_bytes:,} bytes up: out of memory")
            break
        points.append(point)
        if point.seconds > plan.longest_s and len(points) > FEWEST_SIZES:
            break
        size_bytes *= GROWTH
    if len(points) >= FEWEST_SIZES:
        layout = {"nodes": team.nodes, "ranks_per_node": team.ranks_per_node}
        yield MeasuredCurve(transport=transport, op=op, points=tuple(points), **layout)


def _time(team: Team, op: Collective, values_per_rank: int, effort: Effort) -> MeasuredPoint | None:
    """Gives None, on every rank, if any of them lacks the memory."""
    work = None
    with unless_out_of_memory():
        work = _collective(team, op, values_per_rank)
    if team.most(work is None) or work is None:
        return None
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    seconds, spread = measure(work, team.device, effort, hide_launches=True, agree=team.most)
    cores = (time.process_time() - cpu_s) / (time.perf_counter() - wall_s)
    return MeasuredPoint(
        size_bytes=values_per_rank * team.size * VALUE_BYTES,
        seconds=rounded(seconds),
        spread=round(spread, 3),
        cores=round(cores, 3) if team.device.is_cpu else None,
    )


def _fan_in(team: Team, plan: _LinkSweep) -> FanIn:
    rank, senders = dist.get_rank(), range(team.ranks_per_node, team.size, team.ranks_per_node)
    peers = senders if rank == 0 else [0] * (rank in senders)
    size_bytes = plan.largest_bytes["gloo"] // GROWTH**2
    buffers = {peer: torch.zeros(size_bytes // VALUE_BYTES) for peer in peers}

    def there_and_back() -> None:
        for move in (dist.irecv, dist.isend) if rank == 0 else (dist.isend, dist.irecv):
            wait_for([move(buffer, peer) for peer, buffer in buffers.items()])

    seconds, _ = measure(there_and_back, team.device, plan.effort, agree=team.most)
    rate = rounded(2 * len(senders) * size_bytes / seconds)
    return FanIn(transport="gloo", senders=len(senders), bytes_per_s=rate)


def _collective(team: Team, op: Collective, values_per_rank: int) -> Work:
    """Sized as nccl-tests sizes it: by the larger of its input and its output."""
    # Zeros, since a sum that is repeated in place would overflow.
    whole, other = torch.zeros(2, values_per_rank * team.size, device=team.device.torch_device)
    part, group, rank = other[:values_per_rank], team.group, dist.get_rank()

    def send_recv() -> None:
        receive = dist.P2POp(dist.irecv, other, (rank - 1) % team.size, group)
        send = dist.P2POp(dist.isend, whole, (rank + 1) % team.size, group)
        wait_for(dist.batch_isend_irecv([receive, send]))

    works: dict[Collective, Work] = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: _all_gather(whole, part, group=group),
        "reduce_scatter": lambda: _reduce_scatter(part, whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group=group),
        "send_recv": send_recv,
    }
    return works[op]
