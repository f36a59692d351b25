"""Predicts a training, and only then runs it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import distributed

from simdist.analysis.predict import predict
from simdist.job.resolve import NAME_CHECKS, resolve
from simdist.models.profile import Timing
from simdist.scenario.errors import refusal
from simdist.scenario.loading import load
from simdist.scenario.schema import Scenario
from simdist_calibration.check.memory import start_watched
from simdist_calibration.check.server import SERVER
from simdist_calibration.check.subjects import Keys
from simdist_calibration.check.trainings import Training
from simdist_calibration.device import Device, is_out_of_memory
from simdist_calibration.nets.building import described_net
from simdist_calibration.nets.net import Net
from simdist_calibration.profiling import times
from simdist_calibration.profiling.batches import doubts
from simdist_calibration.profiling.table import profile_csv
from simdist_calibration.timing import NOISY_SPREAD, Effort, measure

THOROUGH = Effort(warm_up_s=0.0, sample_s=0.1, samples=7)
QUICK = Effort(warm_up_s=0.0, sample_s=0.001, samples=3)
_INPUT_KEYS = ("training.image_size", "training.seq_len", "software.attention")


@dataclass(frozen=True)
class Outcome:
    step_s: float
    memory_bytes: int  # the peak, on the fullest rank


@dataclass(frozen=True)
class Comparison:
    model: str
    strategy: str
    measured: Outcome
    spread: float  # of the measured steps
    from_profile: Outcome
    from_kernels: Outcome
    bottleneck: str  # as predicted from the profile
    compute_share: float  # of that step


@dataclass
class Checking:
    """Every rank runs the same checks. `cluster` holds the keys that all their scenarios share."""

    device: Device
    cluster: Keys
    quick: bool
    comparisons: list[Comparison] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check(self, model: str, subject: Keys, trainings: Mapping[str, Training]) -> None:
        if not self._try(model, subject, trainings):
            self.warnings.append(f"The {model} ran out of memory, and is left out.")
        self.device.release_memory()

    def _try(self, model: str, subject: Keys, trainings: Mapping[str, Training]) -> bool:
        described = self._scenario(subject)
        if not (profile := self._profile(model, described)):
            return False
        with tempfile.TemporaryDirectory() as folder, _unless_out_of_memory():
            path, layers = Path(folder, "layers.csv"), min(map(len, profile.values()))
            path.write_text(profile_csv(profile, self._labels(described)), encoding="utf-8")
            for strategy, training in trainings.items():
                if training.keys.get("parallel.pipeline", 1) > layers:
                    self.warnings.append(f"The {model}'s {layers} layers are too few for {strategy} here.")
                else:
                    self._compare(model, strategy, subject | training.keys, path, training)
            return True
        if distributed.is_initialized():  # the other ranks are inside a collective, and cannot skip with us
            cause = f"the {model} ran out of memory; name the others, or pass --quick"
            raise refusal("--models", cause)
        return False

    def _compare(self, model: str, strategy: str, keys: Keys, profile: Path, training: Training) -> None:
        described, profiled = self._scenario(keys), self._scenario(_with_profile(keys, profile))
        by_profile, by_kernels = predict(profiled), predict(described)
        resolved = resolve(profiled)
        step, peak_bytes = start_watched(lambda: training.start(self._net(described), resolved), self.device)
        timing = measure(step, self.device, QUICK if self.quick else THOROUGH, agree=self._most)
        if self.device.is_cpu and resolved.job.gradients.servers and distributed.get_rank() == SERVER:
            peak_bytes = 0  # it includes the server's, and simdist predicts a worker's
        if timing.spread > NOISY_SPREAD:
            self.warnings.append(f"The {model}'s steps ({strategy}) spread by {timing.spread:.0%}.")
        comparison = Comparison(
            model,
            strategy,
            measured=Outcome(timing.median_s, round(self._most(peak_bytes))),
            spread=timing.spread,
            from_profile=Outcome(by_profile.step_s, by_profile.memory_bytes),
            from_kernels=Outcome(by_kernels.step_s, by_kernels.memory_bytes),
            bottleneck=by_profile.bottleneck,
            compute_share=by_profile.breakdown_s["compute"] / by_profile.step_s,
        )
        self.comparisons.append(comparison)

    def _profile(self, model: str, scenario: Scenario) -> dict[int, list[Timing]] | None:
        """All ranks time the layers at once, as they will train. Rank 0's times serve them all.

        Gives None, on every rank, if any of them lacks the memory.
        """
        batch, timed = scenario.training.micro_batch or 1, []
        self._most(0)
        with _unless_out_of_memory():
            effort = times.QUICK if self.quick else times.THOROUGH
            timed.append(times.time_layers(self._net(scenario), batch, self.device, effort))
        if self._most(not timed):
            return None
        if distributed.is_initialized():
            distributed.broadcast_object_list(timed)
        self.warnings += doubts(f"In the {model}'s profile", timed[0])
        return {batch: timed[0].layers}

    def _scenario(self, keys: Keys) -> Scenario:
        return load({"software": "pytorch"}, self.cluster | keys, NAME_CHECKS)

    def _labels(self, scenario: Scenario) -> dict[str, str]:
        return {"precision": str(scenario.training.precision)}

    def _net(self, scenario: Scenario) -> Net:
        assert scenario.training.precision
        place, precision = self.device.torch_device, scenario.training.precision
        return described_net(scenario.model, scenario.training, place, precision)

    def _most(self, value: float) -> float:
        """Among the ranks, who all wait for the answer."""
        if not distributed.is_initialized():
            return value
        values = torch.tensor(value, dtype=torch.float64, device=self.device.torch_device)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.item()


@contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


def _with_profile(keys: Keys, profile: Path) -> Keys:
    kept = {key: value for key, value in keys.items() if not key.startswith(("model.", *_INPUT_KEYS))}
    return kept | {"model.profile": str(profile)}
