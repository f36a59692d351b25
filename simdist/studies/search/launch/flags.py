"""What the launches that are made of flags share."""

from collections.abc import Collection, Iterator, Mapping

from simdist.job.job import Job
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.search.choice import KEYS

Flags = Iterator[tuple[str, object]]  # True and False put a flag in or leave it out

# The scenario's keys that the arguments stand for in every program.
_ALWAYS_COVERED = (
    *KEYS,
    "software.framework",
    "software.year",
    "parallel.tensor_overlap",
    "parallel.split_experts",
    "training.global_batch",
    "training.accumulation",
    "training.seq_len",
    "training.precision",
)
_KEYS_OF = {
    "grad-reduce-in-bf16": ["sync.compression.kind"],
    "ddp-bucket-size": ["sync.bucket"],
    "recompute-num-layers": ["training.recompute_layers"],
    "moe-token-dispatcher-type": ["software.expert_dispatch"],
    "cross-entropy-loss-fusion": ["software.fused_loss"],
    "training.enable_cpu_offload": ["training.offload", "training.offload_weights"],
    "training.dtype": ["training.master_weights"],
    "optimizer.implementation": ["software.fused_optimizer"],
    "optimizer.early_step_in_backward": ["training.optimizer_in_backward"],
}
# What both programs do without a flag.
_USUAL = {
    "software.model_code": "native",
    "software.fused_optimizer": True,
    "software.fused_loss": False,
    "training.master_weights": "fp32",
    "training.autocast": True,
    "training.optimizer": "adam",
}


def as_words(flags: Mapping[str, object]) -> tuple[str, ...]:
    """A command line's words. True is a flag without a value."""
    return tuple(
        word for flag, value in flags.items() for word in (f"--{flag}", *[str(value)] * (value is not True))
    )


def omitted_keys(
    written: Scenario, flags: Collection[str], covered: Collection[str], usual: Mapping[str, object]
) -> tuple[str, ...]:
    """The keys that `written` sets, that no flag stands for, and whose values are not the program's own."""
    covered = {*_ALWAYS_COVERED, *covered, *(key for flag in flags for key in _KEYS_OF.get(flag, ()))}
    usual = {**_USUAL, **usual}
    sections = {"software", "training", "parallel", "sync"}
    tuning = Settings(written.model_dump(mode="json", include=sections, exclude_defaults=True)).values
    return tuple(key for key, value in tuning.items() if key not in covered and usual.get(key) != value)


def blocks_by_chunk(job: Job) -> list[int]:
    """In each chunk, without the embedding and the head."""
    last = len(job.chunks) - 1
    return [len(layers) - (chunk == 0) - (chunk == last) for chunk, layers in enumerate(job.chunks)]
