"""Real steps of Hugging Face's Llama on one device, as its Trainer takes them, beside their predictions."""

import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from simdist.job.resolve import NAME_CHECKS
from simdist.prediction.predict import predict
from simdist.scenario.loading import load
from simdist.scenario.schema import Scenario
from simdist.views.calibration import comparison_table
from simdist.views.terminal import Figures
from simdist_calibration.device import DeviceUnderTest, cause_of
from simdist_calibration.kernels.cases import usual_precision
from simdist_calibration.nets.net import HALF_TYPES, LEARNING_RATE
from simdist_calibration.timing import SUSTAINED_WARM_UP_S, Effort, measure

Keys = dict[str, Any]
Step = Callable[[], None]

FINE_TUNES: dict[str, Keys] = {
    "hf-full": {},
    "hf-lora": {"training.lora_rank": 16},
    "hf-checkpointed": {"training.recompute": "full"},
}

_SIDES = "layers", "hidden", "heads", "kv_heads", "ffn", "vocab"
_SHAPES = {  # those sides, and the tokens of a sample
    "tiny": ((2, 64, 2, 2, 176, 256), 32),
    "cpu": ((4, 256, 4, 4, 704, 4000), 192),
    "gpu": ((8, 2048, 16, 4, 5632, 32_000), 1024),
}
_BYTES_PER_SAMPLE, _MOST_SAMPLES = 7 * 2**30, 8  # a larger card is faster, and needs more to keep it busy


@dataclass(frozen=True)
class StepAndPeaks:
    step_s: float
    memory_bytes: int  # allocated
    reserved_bytes: int | None = None  # by a GPU's caching allocator


@dataclass(frozen=True)
class FineTune:
    model: str
    measured: StepAndPeaks
    from_kernels: StepAndPeaks
    scenario: Keys
    strategy: str = "alone"


class FineTuning(NamedTuple):
    """`watch` starts a training, and gives its step with the peak of what it allocates."""

    device: DeviceUnderTest
    cluster: Keys
    size: str
    effort: Effort
    watch: Callable[[Callable[[], Step], DeviceUnderTest], tuple[Step, int]]

    def compare(self, name: str, remarks: list[str]) -> list[FineTune]:
        """The run of this name; or nothing, with the reason in `remarks`."""
        needed = ["transformers", *["peft"] * ("training.lora_rank" in FINE_TUNES[name])]
        try:
            if missing := [package for package in needed if not find_spec(package)]:
                raise ImportError(f"it needs {' and '.join(missing)}")
            gc.collect()  # or the last model would still be reserved
            self.device.release_memory()
            return [self._compare(name)]
        except (ImportError, RuntimeError, MemoryError) as error:
            remarks.append(f"Left out {name}: {cause_of(error)}.")
            return []

    def _compare(self, name: str) -> FineTune:
        device, keys = self.device, self.cluster | self._keys() | FINE_TUNES[name]
        predicted = predict(load({}, keys, NAME_CHECKS))
        step, peak_bytes = self.watch(partial(_start, predicted.scenario, device.torch_device), device)
        reserved_bytes = None if device.is_cpu else torch.cuda.max_memory_reserved(device.torch_device)
        effort = self.effort
        if self.size == "gpu":  # the prediction is of a long run's clocks
            effort = effort._replace(warm_up_s=SUSTAINED_WARM_UP_S)
        measured = StepAndPeaks(measure(step, device, effort).median_s, peak_bytes, reserved_bytes)
        return FineTune(name, measured, StepAndPeaks(predicted.step_s, predicted.memory_bytes), keys)

    def _keys(self) -> Keys:
        sides, tokens = _SHAPES[self.size]
        samples = min(max(self.device.memory_bytes // _BYTES_PER_SAMPLE, 1), _MOST_SAMPLES)
        return {
            **{f"model.{side}": size for side, size in zip(_SIDES, sides, strict=True)},
            **{"model.gated": True, "model.tied": False},
            **{"software.framework": "pytorch", "software.model_code": "transformers"},
            "software.fused_optimizer": True,
            "training.precision": usual_precision(self.device),
            "training.optimizer": "adam",
            "training.seq_len": tokens,
            "training.micro_batch": samples if self.size == "gpu" else 2,
        }


def fine_tune_table(runs: Sequence[FineTune]) -> Figures | None:
    """Each run's step and peaks, beside what the kernel calibration predicts."""
    return Figures(*comparison_table([asdict(run) for run in runs]), labels=1) if runs else None


def _start(scenario: Scenario, place: torch.device) -> Step:
    """It follows the filled scenario, so that what runs is what was predicted."""
    transformers, shape, training = import_module("transformers"), scenario.model, scenario.training
    assert shape.vocab and training.micro_batch and training.seq_len
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn,
        vocab_size=shape.vocab,
        use_cache=False,
    )
    half = HALF_TYPES.get(str(training.precision))
    with place:
        model = transformers.LlamaForCausalLM(config).train()
        tokens = torch.randint(shape.vocab, (training.micro_batch, training.seq_len))
    if training.recompute == "full":
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older ones lack its new name
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if training.lora_rank:
        peft = import_module("peft")
        adapters = peft.LoraConfig(r=training.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model.to(half or torch.float32), adapters)
        torch.cuda.empty_cache()  # a checkpoint is loaded in 16 bits, so its wider copy is never reserved
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step() -> None:
        with torch.autocast(place.type, half, enabled=bool(half) and training.autocast is not False):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # the Trainer looks for a NaN in every step, and so waits for the GPU

    return step
