"""The body of `simdist calibrate check`, and what it prints."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import TypeVar

import torch
from torch import distributed
from torch.autograd import profiler

from simdist.errors import Problem, ScenarioError, refusal, suggest
from simdist.formatting import format_duration, format_number
from simdist.job.calibration import NOISY_SPREAD, is_same_device
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.models.profile import MeasuredLayer, read_profile
from simdist.prediction.predict import Prediction, predict
from simdist.scenario.calibration import MeasuredDevice, read_calibration
from simdist.scenario.loading import load
from simdist.scenario.schema import Precision, Scenario
from simdist.views.prediction import memory, small_print
from simdist.views.terminal import Figures, as_json, show, text
from simdist_calibration.check.hugging_face import FINE_TUNES, FineTune, FineTuning, fine_tune_table
from simdist_calibration.check.strategies import chosen_strategies
from simdist_calibration.check.trainings import SETTLING_STEPS, SUBJECTS, Keys, Size, Step, start_training
from simdist_calibration.check.waits import stand_in
from simdist_calibration.device import (
    DeviceUnderTest,
    describe,
    open_device,
    torch_lacks,
    unless_out_of_memory,
)
from simdist_calibration.launchers import placement
from simdist_calibration.nets.building import described_net, set_math
from simdist_calibration.nets.net import HALF_TYPES, Net
from simdist_calibration.profiling import layers
from simdist_calibration.profiling.command import profile_csv, timing_warnings
from simdist_calibration.ranks import joined, most, on_first_rank, world_size
from simdist_calibration.timing import SUSTAINED_WARM_UP_S, Effort

THOROUGH = Effort(warm_up_s=0.0, sample_s=0.1, samples=7)
LONG = THOROUGH._replace(samples=40)  # where steps differ by design, or workers go at their own pace
DRIFTING = THOROUGH._replace(samples=120)  # where both hold, workers take this long to pass each other
QUICK = Effort(warm_up_s=0.0, sample_s=0.001, samples=3)
_INPUT_KEYS = ("training.image_size", "training.seq_len", "software.attention", "software.fused_loss")
_SOFTWARE = {"framework": "pytorch", "fused_optimizer": False}  # as `OPTIMIZERS` makes them
_WATCHED = "watched step"

S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class CheckRequest:
    calibrations: Sequence[Path]
    models: Sequence[str]  # here and in `strategies`, none means all
    strategies: Sequence[str]
    precision: Precision
    overrides: Keys


def run_checks(request: CheckRequest, device_name: str, *, quick: bool, json: bool) -> None:
    """Trains each model under each strategy on every rank; rank 0 prints the results and predictions."""
    device = open_device(device_name)
    set_math(request.precision, device)
    size: Size = "tiny" if quick else "cpu" if device.is_cpu else "gpu"
    fine_tunes = [name for name in request.models or FINE_TUNES if name in FINE_TUNES and world_size() == 1]
    subjects = {name: _subject(name, size) for name in request.models or SUBJECTS if name not in fine_tunes}
    ranks = world_size()
    shared_keys = _shared_keys(request, ranks)
    nodes, per_node = shared_keys["cluster.nodes"], shared_keys["cluster.gpus_per_node"]
    chosen = chosen_strategies(request.strategies, nodes, per_node, on_cpu=device.is_cpu)
    if set(subjects) & set(SUBJECTS) and any("cluster.jitter" in keys for keys in chosen.values()):
        raise refusal("--strategies", "only a stand-in can be uneven; give --models a profile's CSV")
    # Before joining, so that a node that lacks a file does not leave the others waiting.
    warnings = list(_compare_devices(request.calibrations, describe(device)))
    if (ranks == 1 or not device.is_cpu) and (rivals := device.rivals()):  # ranks on one CPU are each other's
        warnings.append(rivals)
    with joined(device) if ranks > 1 else nullcontext(0) as rank:
        checking = _Checking(device, shared_keys, quick, warnings=warnings)
        try:
            for model, subject in subjects.items():
                checking.check(model, subject, chosen)
            for model in fine_tunes:
                checking.fine_tune(model, size)
        finally:  # an interruption keeps what was measured
            if rank == 0 and (checking.comparisons or checking.fine_tunes or checking.warnings):
                _print(f"{ranks} × {device.name}, in {request.precision}", checking, json)


def start_watched(start: Callable[[], S], device: DeviceUnderTest) -> tuple[S, int]:
    """Starts a training. Returns its step, and the peak of all that it holds during a settled step."""
    gc.collect()
    return _on_cpu(start) if device.is_cpu else _on_gpu(start, device.torch_device)


@dataclass(frozen=True)
class _StepAndMemory:
    step_s: float
    memory_bytes: int  # the peak, on the fullest rank
    staleness: float | None = None  # the mean, and the slowest worker's, if the training is asynchronous
    staleness_worst: float | None = None

    @classmethod
    def of(cls, one: Prediction) -> "_StepAndMemory":
        return cls(one.step_s, one.memory_bytes, one.staleness, one.staleness_worst)


@dataclass(frozen=True)
class _Comparison:
    model: str
    strategy: str
    measured: _StepAndMemory
    spread: float  # of the measured steps
    from_profile: _StepAndMemory
    from_kernels: _StepAndMemory
    bottleneck: str  # as predicted from the profile
    compute_share: float  # of that step
    samples_per_step: float  # those whose gradients are used
    scenario: Keys  # that gives the prediction from kernels


@dataclass
class _Checking:
    """Every rank runs the same checks. `cluster` holds the keys that all their scenarios share."""

    device: DeviceUnderTest
    cluster: Keys
    quick: bool
    fine_tunes: list[FineTune] = field(default_factory=list)
    comparisons: list[_Comparison] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check(self, model: str, subject: Keys, trainings: Mapping[str, Keys]) -> None:
        if not self._try(model, subject, trainings):
            self.warnings.append(f"The {model} ran out of memory, and is left out.")
        self.device.release_memory()

    def _try(self, model: str, subject: Keys, trainings: Mapping[str, Keys]) -> bool:
        described = self._scenario(subject)
        if not (profile := self._profile(model, described)):
            return False
        with tempfile.TemporaryDirectory() as folder, unless_out_of_memory():
            path, layers = Path(folder, "layers.csv"), min(map(len, profile.values()))
            labels = {"precision": str(described.training.precision)}
            path.write_text(profile_csv(profile, labels), encoding="utf-8")
            for strategy, training in trainings.items():
                if training.get("parallel.pipeline", 1) > layers:
                    self.warnings.append(f"The {model}'s {layers} layers are too few for {strategy} here.")
                elif lack := torch_lacks(strategy, self.device):
                    self.warnings.append(f"Left out {strategy}: {lack}.")
                else:
                    self._compare(model, strategy, subject | training, path)
            return True
        if distributed.is_initialized():  # the other ranks are inside a collective, and cannot skip with us
            cause = f"the {model} ran out of memory; name the others, or pass --quick"
            raise refusal("--models", cause)
        return False

    def _compare(self, model: str, strategy: str, keys: Keys, profile: Path) -> None:
        described, profiled = self._scenario(keys), self._scenario(_with_profile(keys, profile))
        resolved, predicted = resolve(profiled), list[Prediction]()
        _on_first_rank(lambda: predicted.extend(map(predict, (profiled, described))))
        jitter = described.cluster.jitter or 0.0
        training, peak_bytes = start_watched(
            lambda: start_training(self._net(described), resolved, jitter), self.device
        )
        effort = (THOROUGH, LONG, DRIFTING)[bool(jitter) + resolved.job.gradients.is_asynchronous]
        hot = effort if self.device.is_cpu else effort._replace(warm_up_s=SUSTAINED_WARM_UP_S)
        seen = training.observe(self.device, QUICK if self.quick else hot)
        peak_bytes = round(most(self.device, peak_bytes))
        if not predicted:
            return
        by_profile, by_kernels = predicted
        if seen.spread > NOISY_SPREAD and effort is THOROUGH:
            self.warnings.append(f"The {model}'s steps ({strategy}) spread by {seen.spread:.0%}.")
        comparison = _Comparison(
            model,
            strategy,
            measured=_StepAndMemory(seen.step_s, peak_bytes, seen.staleness, seen.staleness_worst),
            spread=seen.spread,
            from_profile=_StepAndMemory.of(by_profile),
            from_kernels=_StepAndMemory.of(by_kernels),
            bottleneck=by_profile.bottleneck,
            compute_share=by_profile.breakdown_s["compute"] / by_profile.step_s,
            samples_per_step=resolved.samples_per_step,
            scenario={f"software.{key}": value for key, value in _SOFTWARE.items()} | self.cluster | keys,
        )
        self.comparisons.append(comparison)

    def _profile(self, model: str, scenario: Scenario) -> dict[int, list[MeasuredLayer]] | None:
        """All ranks time the layers at once, as they will train. Rank 0's times serve them all.

        Gives None, on every rank, if any of them lacks the memory.
        """
        batch, timed = scenario.training.micro_batch or 1, []
        most(self.device, 0)  # so that they start together
        with unless_out_of_memory():
            effort = layers.QUICK if self.quick else layers.THOROUGH
            timed.append(layers.time_layers(self._net(scenario), batch, self.device, effort))
        if most(self.device, not timed):
            return None
        if distributed.is_initialized():
            distributed.broadcast_object_list(timed)
        self.warnings += timing_warnings(f"In the {model}'s profile", timed[0])
        return {batch: timed[0].layers}

    def fine_tune(self, model: str, size: Size) -> None:
        tuning = FineTuning(self.device, self.cluster, size, QUICK if self.quick else THOROUGH, start_watched)
        self.fine_tunes += tuning.compare(model, self.warnings)

    def _scenario(self, keys: Keys) -> Scenario:
        return load({"software": _SOFTWARE}, self.cluster | keys, NAME_CHECKS)

    def _net(self, scenario: Scenario) -> Net:
        assert scenario.training.precision
        place, precision = self.device.torch_device, scenario.training.precision
        if scenario.model.profile:
            batch, rows = max(read_profile(Path(scenario.model.profile)).timings.items())
            return stand_in(rows, batch, place)
        return described_net(scenario.model, scenario.training, place, precision)


def _on_first_rank(work: Callable[[], None]) -> None:
    """The others wait for it, and so leave it the cores that they share."""
    on_first_rank(work) if distributed.is_initialized() else work()


def _with_profile(keys: Keys, profile: Path) -> Keys:
    kept = {key: value for key, value in keys.items() if not key.startswith(("model.", *_INPUT_KEYS))}
    return kept | {"model.profile": str(profile)}


def _compare_devices(paths: Sequence[Path], here: MeasuredDevice) -> Iterator[str]:
    """Refuses a file of another device, and warns of what else would spoil the comparison."""
    for path in paths:
        calibration = read_calibration(str(path))
        there = calibration.device
        if there and not is_same_device(there, here):
            raise refusal(path, f"measured on {there.name}, but this is {here.name}")
        if there and calibration.compute and there.threads != here.threads:
            yield f"{path} was measured with {there.threads} threads, but this run has {here.threads}."
        if not calibration.complete:
            yield f"{path} is from an interrupted run."


def _subject(name: str, size: Size) -> Keys:
    """The keys of a built-in model, or of a profile for a stand-in to follow."""
    if name in SUBJECTS:
        return SUBJECTS[name][size]
    if not name.lower().endswith(".csv"):
        known = ", ".join(SUBJECTS)
        raise refusal(
            "--models", f"{name!r} is not a profile's CSV, nor one of {known}; {suggest(name, SUBJECTS)}"
        )
    path = Path(name).resolve()
    profile = read_profile(path)
    if profile.captured or profile.precision in HALF_TYPES:
        raise refusal("--models", f"a stand-in needs measured times and 32-bit weights, which {name} lacks")
    return {
        "model.profile": str(path),
        "training.micro_batch": profile.batches[-1],
        "training.optimizer": "momentum",
        "sync.drag": 0,  # a wait needs no core
    }


def _shared_keys(request: CheckRequest, ranks: int) -> Keys:
    if ranks > 1 and request.precision in HALF_TYPES:
        raise refusal("--precision", "distributed training is checked in fp32 or tf32")
    for key in request.overrides:
        if not key.startswith("cluster."):
            raise ScenarioError(
                Problem(key, "only cluster keys can be set; the trainings are fixed", "--set")
            )
    per_node = placement().ranks_per_node
    if ranks % per_node:
        raise refusal("", f"{ranks} ranks do not make nodes of {per_node}")
    return {
        "cluster.calibration": [str(path) for path in request.calibrations],
        **request.overrides,
        "cluster.nodes": ranks // per_node,
        "cluster.gpus_per_node": per_node,
        "training.precision": request.precision,
    }


def _print(title: str, checking: _Checking, json: bool) -> None:
    if json:
        runs = [asdict(one) for one in checking.comparisons]
        results = {"runs": runs, "fine_tunes": [asdict(one) for one in checking.fine_tunes]}
        print(as_json({"device": checking.device.name, **results, "warnings": checking.warnings}), end="")
    else:
        steps = _table("step", checking.comparisons, "step_s", format_duration)
        peaks = _table("peak memory", checking.comparisons, "memory_bytes", memory)
        stale = [one for one in checking.comparisons if one.measured.staleness]
        staleness = _table("staleness", stale, "staleness", format_number)
        fine_tunes, warnings = fine_tune_table(checking.fine_tunes), small_print({}, checking.warnings)
        show(text(title, "bold"), steps, staleness, peaks, fine_tunes, warnings)


def _table(
    heading: str, comparisons: Sequence[_Comparison], quantity: str, formatted: Callable[[float], str]
) -> Figures | None:
    rows, all_errors = [], []
    for one in comparisons:
        measured, *predicted = (
            getattr(x, quantity) for x in (one.measured, one.from_profile, one.from_kernels)
        )
        errors = [value / measured - 1 for value in predicted]
        pairs = ((formatted(value), f"{error:+.1%}") for value, error in zip(predicted, errors, strict=True))
        rows.append(
            [f"{one.model}, {one.strategy}", formatted(measured), *(cell for pair in pairs for cell in pair)]
        )
        all_errors.append(errors)
    if not rows:
        return None
    by_profile, by_kernels = (f"{mean(map(abs, column)):.1%}" for column in zip(*all_errors, strict=True))
    rows.append(["mean error", "", "", by_profile, "", by_kernels])
    return Figures([heading, "measured", "from a profile", "error", "from kernels", "error"], rows, labels=1)


def _settled(start: Callable[[], S]) -> S:
    step = start()
    for _ in range(SETTLING_STEPS):
        step()
    gc.collect()
    return step


def _on_gpu(start: Callable[[], S], gpu: torch.device) -> tuple[S, int]:
    before = torch.cuda.memory_allocated(gpu)
    step = _settled(start)
    torch.cuda.reset_peak_memory_stats(gpu)
    step()
    return step, torch.cuda.max_memory_allocated(gpu) - before


def _on_cpu(start: Callable[[], S]) -> tuple[S, int]:
    """The CPU's allocator keeps no totals, but it tells the profiler of every block."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with profiler.profile(profile_memory=True) as watching:
        step = _settled(start)
        with profiler.record_function(_WATCHED):
            step()
    events = sorted(watching.kineto_results.events(), key=lambda event: event.start_ns())
    levels = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    first = next(index for index, event in enumerate(events) if event.name() == _WATCHED)
    return step, max(levels[first:])
