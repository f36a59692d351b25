"""The chance conditions that a job is simulated under: how fast each GPU and each NIC happens to be."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from simdist.engine.ops import Floats
from simdist.job.job import Job, worker_of, workers_per_stage
from simdist.scenario import limits

DRAWN_OPS = 31_250  # one replica's, over all draws: a dear job gets fewer draws
DRAWN_PACES = 2**20  # and so does a large one, whose slowest GPU varies little
FEWEST_DRAWS, MOST_DRAWS = 4, 32
NETWORK_DRAWS, DRAWS_PER_STRATUM = 6, 32
SERVED_WORKER_DRAWS = 64  # workers × draws
MOST_DELAY_SHARE = 0.5  # a judgement
MOST_MEASURED_STEPS = 16  # of asynchronous workers, over all draws
FEW_WORKERS, SETTLING_STEPS = 16, 6  # so few asynchronous ones need several draws, each with this warm-up
MOST_LEADING_STEPS = 16  # a bound that takes longer to reach is simulated as not yet reached
LATE_STEPS = 8  # over which a backup's traffic drifts against the others'
LEAST_LATE_SHARE = 0.02  # of the workers. The traffic of fewer can be kept in step with the rest

_HALF_NORMAL_SPREAD = math.sqrt(1 - 2 / math.pi)


@dataclass(frozen=True)
class Conditions:
    """One draw. Steps before `warm_up` are not measured, and a fast worker stops at `max_steps`."""

    pace: Floats  # by rank and step
    nic_speed: Floats | float = 1.0  # by node
    warm_up: int = 0
    steps: int = 1
    max_steps: int = 1
    phase: Floats | float = 0.0  # by rank: how far into a step an asynchronous worker starts
    late_pace: Floats | None = None  # by rank: of workers that miss every round, and 0 for the others

    @property
    def own_pace(self) -> Floats:
        """By rank and step, with late workers at their own pace."""
        return self.pace if self.late_pace is None else np.maximum(self.pace, self.late_pace)

    @property
    def is_late(self) -> NDArray[np.bool_]:
        """By rank."""
        return np.zeros(len(self.pace), bool) if self.late_pace is None else self.late_pace[:, 0] > 0


def draw_conditions(job: Job) -> list[Conditions]:
    """The draws to average over. Raises `LayoutError` if they would be too large."""
    if has_chance_conditions(job):
        key = "cluster.jitter" if job.unevenness.jitter else "cluster.network.variation"
        limits.GPUS_UNDER_CHANCE.check(job.layout.gpus, key)
    rng = np.random.default_rng(job.unevenness.seed)
    if job.gradients.is_asynchronous:
        return _asynchronous_draws(job, rng)
    nic_speeds = _nic_speeds(job, rng, _affordable_draws(job, NETWORK_DRAWS))
    count = _jitter_draws(job) if job.unevenness.jitter else 1
    count = len(nic_speeds) * max(count // len(nic_speeds), 1)  # so that jitter leaves the network as it is
    paces = _paces(job, _balanced_noise(job, rng, count))
    steps = (2, 4, 5) if steps_overlap(job) else (0, 1, 1)
    draws = [
        Conditions(paces[:, [draw]], nic_speed, *steps)
        for draw, nic_speed in zip(range(count), itertools.cycle(nic_speeds))
    ]
    return [_with_backups(job, draw) for draw in draws]


def steps_overlap(job: Job) -> bool:
    """Whether a GPU may start its next step while the last one is still being finished."""
    gradients = job.gradients
    return gradients.is_asynchronous or gradients.priority or job.layout.schedule.overlaps_steps


def ops_per_replica(job: Job) -> int:
    """Roughly how many passes, sends and collectives one replica has in a step."""
    layout, layers = job.layout, sum(map(len, job.chunks))
    by_layer = job.syncs_every_pass or layout.groups("expert").span > layout.lockstep
    return 8 * layers + layout.micro_batches * (8 * layers if by_layer else 4 * layout.chunks)


def _affordable_draws(job: Job, most: int) -> int:
    affordable = min(DRAWN_OPS // ops_per_replica(job), DRAWN_PACES // job.layout.gpus)
    return min(max(affordable, FEWEST_DRAWS), most)


def _jitter_draws(job: Job) -> int:
    # Under jitter each worker of a server has flows of its own, which are dear.
    served = SERVED_WORKER_DRAWS // workers_per_stage(job) if job.gradients.servers else MOST_DRAWS
    return min(_affordable_draws(job, MOST_DRAWS), max(served, FEWEST_DRAWS))


def _asynchronous_draws(job: Job, rng: np.random.Generator) -> list[Conditions]:
    workers = int(worker_of(job)[-1]) + 1
    limits.ASYNCHRONOUS_WORKERS.check(workers, "sync.mode")
    nic_speeds = _nic_speeds(job, rng, FEWEST_DRAWS)
    if workers <= FEW_WORKERS and job.unevenness.jitter:
        phases = _chance_phases(workers, rng)
        warm_up, measured = SETTLING_STEPS, MOST_MEASURED_STEPS // FEWEST_DRAWS
    else:
        phases = [_even_phases(workers)] * len(nic_speeds)
        # Many workers average out in few steps, unless a bound ties them all to the slowest.
        fewest = 4 if job.gradients.is_bounded else 2
        warm_up, measured = 2, min(max(256 // workers, fewest), MOST_MEASURED_STEPS)
    warm_up += _steps_to_the_bound(job)
    steps, worker = warm_up + measured, np.tile(worker_of(job)[: job.layout.stage_gpus], job.layout.pipeline)
    return [
        Conditions(
            _paces(job, _free_noise(job, rng, warm_up, steps)),
            nic_speed,
            warm_up,
            steps,
            4 * steps,
            phase[worker],
        )
        for phase, nic_speed in zip(phases, itertools.cycle(nic_speeds))
    ]


def _steps_to_the_bound(job: Job) -> int:
    """Those in which the others use up their lead over a worker that is slow for good."""
    servers, speed = job.gradients.servers, min(job.unevenness.speeds.values(), default=1.0)
    if not (servers and servers.staleness and speed < 1):
        return 0
    return min(math.ceil(servers.staleness / (1 - speed)), MOST_LEADING_STEPS)


def _even_phases(workers: int) -> Floats:
    """A golden-ratio sequence, which spreads the workers of each node over the whole step."""
    return np.asarray(np.arange(workers) * (5**0.5 - 1) / 2 % 1)


def _chance_phases(workers: int, rng: np.random.Generator) -> list[Floats]:
    """Over hundreds of steps, jitter brings a few workers together at the links and takes them apart again.

    Many chance arrangements are sorted by how bunched they are, and a typical one stands for each stratum.
    """
    phases = rng.random((FEWEST_DRAWS * DRAWS_PER_STRATUM, workers))
    bunching = np.abs(np.abs(phases[:, :, None] - phases[:, None]) - 0.5) ** 4
    return list(phases[np.argsort(bunching.sum(axis=(1, 2)))[DRAWS_PER_STRATUM // 2 :: DRAWS_PER_STRATUM]])


def _free_noise(job: Job, rng: np.random.Generator, warm_up: int, steps: int) -> Floats:
    """By rank and step, with a mean of 1 over the whole job's measured steps."""
    noise = rng.lognormal(0.0, job.unevenness.jitter, (job.layout.gpus, steps))
    return noise / float(noise[:, warm_up:].mean())


def _balanced_noise(job: Job, rng: np.random.Generator, draws: int) -> Floats:
    """By rank and draw. Each rank's own mean is 1, so no luck of the draw lets jitter speed a step."""
    shape = job.layout.gpus, draws
    if not job.unevenness.jitter:
        return np.ones(shape)
    # Between averagings, local SGD evens out the noise of a whole period.
    spread = job.unevenness.jitter / math.sqrt(job.gradients.period or 1)
    # Taking out a rank's mean takes one draw's worth of its variance, which is added beforehand.
    noise = rng.lognormal(0.0, spread * math.sqrt(draws / (draws - 1)), shape)
    return np.asarray(noise / noise.mean(axis=1, keepdims=True))


def _paces(job: Job, noise: Floats) -> Floats:
    """Shaped like `noise`. Ranks that exchange activations in every layer keep their slowest one's pace."""
    layout, uneven = job.layout, job.unevenness
    pace = noise * _slowest_chip(job) * uneven.padded_pace
    pace[list(uneven.speeds)] /= np.array(list(uneven.speeds.values()))[:, None]
    return _slowest_of_each(pace + _longest_delay(job), layout.lockstep)


def usual_pace(job: Job) -> float:
    """A step waits for the slowest GPU. Before any jitter, all run as slowly as that one likely does."""
    return _slowest_chip(job) + _longest_delay(job)


def _slowest_chip(job: Job) -> float:
    """The expected largest of n paces. Chips are binned, so their speeds are taken to be uniform."""
    gpus = job.layout.gpus
    return 1 + job.unevenness.usual_spread * math.sqrt(3) * (gpus - 1) / (gpus + 1)


def _longest_delay(job: Job) -> float:
    """Beyond the mean, as a share of a step's work. A host's delays have a tail, taken to be exponential."""
    layout = job.layout
    if layout.gpus == 1:
        return 0.0
    work_s = sum(layer.seconds for layer in job.layers) * layout.micro_batches / layout.pipeline
    work_s += job.gradients.overhead_s  # which a pace stretches too
    # The mean delay is part of one GPU's own step, so a very short step cannot hold the usual one.
    mean_s = min(job.unevenness.usual_delay_s, MOST_DELAY_SHARE * (work_s + job.step_overhead_s))
    means = math.log(layout.gpus + 0.5) + np.euler_gamma - 1
    return mean_s * means * math.sqrt(_meetings(job)) / work_s


def _meetings(job: Job) -> float:
    """How often in a step the replicas stop for each other. Delays even out only between two such stops."""
    gradients, layout = job.gradients, job.layout
    if gradients.shards_weights and job.gathers_every_pass and not gradients.overlap and layout.data > 1:
        # A layer's two gathers and its scatter, with nothing fetched ahead to take up the slack.
        return 3 * layout.micro_batches * max(sum(bool(layer.tensors) for layer in job.layers), 1)
    return 1 / (gradients.period or 1)


def _slowest_of_each(pace: Floats, ranks: int) -> Floats:
    return np.repeat(pace.reshape(-1, ranks, pace.shape[1]).max(axis=1), ranks, axis=0)


def has_chance_conditions(job: Job) -> bool:
    """Whether it is synchronous, and averaged over several draws."""
    return not job.gradients.is_asynchronous and (job.unevenness.jitter > 0 or _network_wanders(job))


def _network_wanders(job: Job) -> bool:
    return job.unevenness.network_variation > 0 and job.cluster.has_network


def _nic_speeds(job: Job, rng: np.random.Generator, count: int) -> list[Floats | float]:
    """Neighbours only ever take bandwidth away.

    The slowest NIC matters most. Many draws are sorted by it into strata, and a typical one stands for each.
    """
    if not _network_wanders(job):
        return [1.0]
    shape = count * DRAWS_PER_STRATUM, job.cluster.nodes + job.cluster.server_nodes
    slowdowns = np.exp(np.abs(rng.normal(0.0, job.unevenness.network_variation / _HALF_NORMAL_SPREAD, shape)))
    worst = slowdowns.max(axis=1)
    strata = np.argsort(worst).reshape(count, -1)
    return [1 / slowdowns[rows[np.argmin(np.abs(worst[rows] - worst[rows].mean()))]] for rows in strata]


def _with_backups(job: Job, draw: Conditions) -> Conditions:
    """Nobody waits for the slowest workers, but those still push their gradients, and pull.

    One that is late by chance does so along with the rest. One that is slow for good goes at its own pace.
    """
    dropped = job.gradients.servers.backup_workers if job.gradients.servers else 0
    if not dropped:
        return draw
    worker, slowest = worker_of(job), np.zeros(workers_per_stage(job))
    np.maximum.at(slowest, worker, draw.pace[:, 0])
    counted_pace = float(np.sort(slowest)[-dropped - 1])
    slow_ranks = [rank for rank, speed in job.unevenness.speeds.items() if speed < 1]
    is_late = np.isin(worker, worker[slow_ranks]) & (slowest[worker] > counted_pace)
    in_step = replace(draw, pace=draw.pace.clip(max=counted_pace))
    if is_late.mean() < LEAST_LATE_SHARE:
        return in_step
    steps = 2 + LATE_STEPS
    return replace(
        in_step, warm_up=2, steps=steps, max_steps=2 * steps, late_pace=draw.pace * is_late[:, None]
    )
