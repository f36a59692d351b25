"""Times work on a device that may run behind its host."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from simdist_calibration.device import DeviceUnderTest, cause_of

Work = Callable[[], object]
Task = tuple[str, Callable[[], None]]  # a measurement, by name
Progress = Callable[[Sequence[Any]], Iterable[Any]]  # gives the items back, and shows how far it has got

MOST_COPIES = 32
MOST_QUEUED = 100  # CUDA's queue holds about a thousand kernels, and one call may launch several


class Timing(NamedTuple):
    median_s: float  # of one call
    spread: float  # the samples' interquartile range, over their median

    @classmethod
    def of(cls, samples_s: Sequence[float]) -> "Timing":
        """The median and spread of two samples or more."""
        low, median, high = statistics.quantiles(samples_s, method="inclusive")
        return cls(median, (high - low) / median)


class Effort(NamedTuple):
    warm_up_s: float  # of unbroken work before the first sample, for the clocks to settle
    sample_s: float  # a sample is as many calls as fill this time, and at least one
    samples: int

    def sustained(self) -> "Effort":
        """After a warm-up so long that the clocks are those of a whole run."""
        return self._replace(warm_up_s=SUSTAINED_WARM_UPS * self.warm_up_s)


THOROUGH = Effort(warm_up_s=0.15, sample_s=0.025, samples=9)
QUICK = Effort(warm_up_s=0.01, sample_s=0.004, samples=5)
SUSTAINED_WARM_UPS = 30  # a GPU's power limit and temperature take seconds to bring its clock down
SUSTAINED_WARM_UP_S = THOROUGH.sustained().warm_up_s


def measure(
    work: Work | Sequence[Work],
    device: DeviceUnderTest,
    effort: Effort = THOROUGH,
    *,
    hide_launches: bool = False,
    agree: Callable[[float], float] = float,
) -> Timing:
    """The time of one call of `work`, when calls follow one another without a break.

    Several works are the same job on different buffers (see `rotating`), and take turns. The first call of
    each is never timed, since it allocates and picks algorithms. The device is idle on return.

    A host that launches more slowly than the device runs sets the pace, as it does in training. With
    `hide_launches`, the calls are queued ahead, and only the device's own time counts.

    Ranks that work together must make equally many calls. For that, `agree` turns each rank's time into
    one that they all share, such as the longest.
    """
    works = [work] if callable(work) else work
    turns = itertools.cycle(works)
    _run(turns, len(works), device)
    call_s = _warm_up(turns, device, effort.warm_up_s, agree)
    calls, head_start_s = math.ceil(effort.sample_s / call_s), 0.0
    if hide_launches and not device.is_cpu:
        calls = min(calls, MOST_QUEUED)
        head_start_s = agree(2 * _launching_s(turns, calls, device))  # or one would wait for another's
    samples_s = [agree(_run(turns, calls, device, head_start_s)) / calls for _ in range(effort.samples)]
    return Timing.of(samples_s)


def rotating(make: Callable[[], Work], size_bytes: float, device: DeviceUnderTest) -> list[Work]:
    """Copies of a work that touches `size_bytes`: enough that each has left the cache before its next turn.

    Work too small for `MOST_COPIES` to manage that would be in the cache in training too.
    """
    copies = math.ceil(2 * device.cache_bytes / size_bytes)
    return [make() for _ in range(min(max(copies, 1), MOST_COPIES))]


def attempted(tasks: Iterable[Task], device: DeviceUnderTest, skipped: list[str]) -> bool:
    """Runs each task, and notes those that fail in `skipped`.

    False if it ended early: by an interruption, or by a CUDA error after which every call fails.
    """
    try:
        for name, task in tasks:
            try:
                device.release_memory()
                task()
            except Exception as error:  # libraries have many ways to say that they lack a kernel
                skipped.append(f"{name}: {cause_of(error)}")
                device.synchronize()
    except (KeyboardInterrupt, RuntimeError):
        return False
    return True


def rounded(value: float) -> float:
    """To four digits, which is more than any timing is good for."""
    return float(f"{value:.4g}")


def _run(turns: Iterator[Work], calls: int, device: DeviceUnderTest, head_start_s: float = 0.0) -> float:
    if head_start_s:
        device.hold(head_start_s)
        if calls > 1:  # ranks' holds end at different moments, and a collective brings them together
            next(turns)()
    stop = device.start_clock()
    for work in itertools.islice(turns, calls):
        work()
    return stop()


def _warm_up(
    turns: Iterator[Work], device: DeviceUnderTest, seconds: float, agree: Callable[[float], float]
) -> float:
    """Works for `seconds`, and gives a first estimate of one call."""
    calls, spent_s = 1, 0.0
    while True:
        last_s = agree(_run(turns, calls, device))
        spent_s += last_s
        if spent_s >= seconds and last_s > 0:
            return last_s / calls
        calls = min(2 * calls, math.ceil(calls * (seconds - spent_s) / last_s)) if last_s else 2 * calls


def _launching_s(turns: Iterator[Work], calls: int, device: DeviceUnderTest) -> float:
    """The host's time to queue these calls."""
    start = time.perf_counter()
    for work in itertools.islice(turns, calls):
        work()
    seconds = time.perf_counter() - start
    device.synchronize()
    return seconds
