"""Batches that are padded to their longest sample: the mean one's time, and the longest one's memory."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simdist.engine.ops import Floats
from simdist.job.job import Job, TimedLayer
from simdist.job.layer_times import LayerTimer, model_flops
from simdist.job.lengths import Lengths, slowest_sum
from simdist.models.layer import Architecture, LayerConfig

_MOST_TIMED = 6  # lengths; the others' times lie on the lines between them


class Padded:
    """Of one job. `lengths` are cut already."""

    def __init__(
        self, model: Architecture, config: LayerConfig, timer: LayerTimer, lengths: Lengths, micro_batch: int
    ) -> None:
        self._model, self._config, self._timer, self._lengths = model, config, timer, lengths
        self._tokens, self._chances = lengths.tokens, lengths.chances(micro_batch)
        self._typical = self._rounded(float(self._tokens @ self._chances))
        shortest, longest = self._tokens[[0, -1]]
        spaced = (
            self._tokens if len(self._tokens) <= _MOST_TIMED else np.geomspace(shortest, longest, _MOST_TIMED)
        )
        self._timed = sorted({*map(self._rounded, spaced)})

    def layers(self, config: LayerConfig) -> list[TimedLayer]:
        """Those of a typical batch, stretched to the mean of all batches' times."""
        typical, (work_s, pass_s) = self._at(config, self._typical), self._passes_s(config)
        own, mean_work_s, mean_s = (
            _cost(typical),
            float(work_s @ self._chances),
            float(pass_s @ self._chances),
        )
        # Short batches that wait for the host are not made up for by long ones.
        launch_scale = (
            mean_s / own.launch_s if own.launch_s and not math.isclose(mean_s, mean_work_s) else 1.0
        )
        longest = self._model.layers(replace(config, seq_len=self._timed[-1]))
        stretched = {
            (one, fullest): replace(
                one.scaled(mean_work_s / own.work_s, launch_scale),
                layer=replace(one.layer, memory=fullest.memory),
                usual_fill=self._typical / self._timed[-1],
            )
            for one, fullest in dict.fromkeys(zip(typical, longest, strict=True))
        }
        return [stretched[pair] for pair in zip(typical, longest, strict=True)]

    def flops(self, config: LayerConfig) -> float:
        """Of the mean batch, padding included."""
        each = [model_flops(self._model.layers(replace(config, seq_len=tokens))) for tokens in self._timed]
        return float(np.interp(self._tokens, self._timed, each) @ self._chances)

    def slowest_pace(self, job: Job) -> float:
        """Replicas meet once a step, or in every pass where they gather weights or sum gradients in each.

        A pipeline holds a batch for each stage, and takes no other until the longest of those is back.
        """
        layout, gradients = job.layout, job.gradients
        replicas = 1 if gradients.is_asynchronous else layout.data
        if replicas * layout.pipeline == 1:
            return 1.0
        meets = job.syncs_every_pass or (job.gathers_every_pass and layout.shard_group > 1)
        passes = 1 if meets else layout.micro_batches * (gradients.period or 1)
        work_s, pass_s = self._passes_s(self._config)
        in_flight = min(layout.pipeline, layout.micro_batches)
        rounds, chances = math.ceil(passes / in_flight), self._lengths.chances(layout.micro_batch * in_flight)
        slowest_s = slowest_sum(pass_s, chances, rounds, replicas) / rounds
        if math.isclose(slowest_s, pass_s @ self._chances):
            return 1.0
        update_s = job.update_s(job.updated_parameters(job.layers)) / layout.micro_batches
        return float((slowest_s + update_s) / (work_s @ self._chances + update_s))  # a pace slows that too

    def _passes_s(self, config: LayerConfig) -> tuple[Floats, Floats]:
        """By length: the GPU's time for a batch, and the batch's own, which may be the host's."""
        costs = [_cost(self._at(config, tokens)) for tokens in self._timed]
        work_s, launch_s = (np.interp(self._tokens, self._timed, part) for part in zip(*costs, strict=True))
        return work_s, np.maximum(work_s, launch_s)

    def _at(self, config: LayerConfig, tokens: int) -> list[TimedLayer]:
        return self._timer.time(self._model.layers(replace(config, seq_len=tokens)))

    def _rounded(self, tokens: float) -> int:
        """Context parallelism divides each sequence evenly."""
        return math.ceil(round(tokens) / self._config.context) * self._config.context


class _Cost(NamedTuple):
    work_s: float
    launch_s: float


def _cost(layers: list[TimedLayer]) -> _Cost:
    counts = Counter(layers).items()
    return _Cost(
        *(sum(count * getattr(one, name) for one, count in counts) for name in ("seconds", "launch_s"))
    )
