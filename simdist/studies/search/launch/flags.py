"""What the launches that are made of flags share."""

from collections.abc import Collection, Iterator, Mapping

from simdist.job.frameworks import usual_attention
from simdist.job.job import Job
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.search.choice import KEYS
from simdist.studies.search.launch.record import UnlaunchableError

Flags = Iterator[tuple[str, object]]  # True and False put a flag in or leave it out; a list is several words

# The scenario's keys that every launch stands for.
_ALWAYS_COVERED = (
    *KEYS,
    "software.framework",
    "software.year",
    "software.model_code",
    "parallel.tensor_overlap",
    "parallel.split_experts",
    "training.global_batch",
    "training.accumulation",
    "training.seq_len",
    "training.precision",
    "training.expert_imbalance",  # the data decides it
)
# What the programs do without a flag.
_USUAL = {
    "software.fused_optimizer": True,
    "software.fused_loss": False,
    "training.master_weights": "fp32",
    "training.autocast": True,
    "training.optimizer": "adam",
}


def given(flags: Flags) -> dict[str, object]:
    """Those that are not left out."""
    return {flag: value for flag, value in flags if value is not False}


def as_words(flags: Mapping[str, object]) -> tuple[str, ...]:
    """A command line's words."""
    words: list[object] = []
    for flag, value in flags.items():
        words += [f"--{flag}", *(value if isinstance(value, list) else [] if value is True else [value])]
    return tuple(map(str, words))


def omitted_keys(
    written: Scenario, resolved: Resolved, covered: Collection[str], usual: Mapping[str, object]
) -> tuple[str, ...]:
    """The keys that `written` sets, that are not `covered`, and whose values are not the program's own."""
    assert resolved.scenario.software.year
    attention = usual_attention(resolved.job.gpu, resolved.scenario.software.year)
    usual, covered = {**_USUAL, "software.attention": attention, **usual}, {*_ALWAYS_COVERED, *covered}
    sections = {"software", "training", "parallel", "sync"}
    tuning = Settings(written.model_dump(mode="json", include=sections, exclude_defaults=True)).values
    return tuple(key for key, value in tuning.items() if key not in covered and usual.get(key) != value)


def holding(sentences: Mapping[str, object]) -> tuple[str, ...]:
    """The sentences whose conditions are true."""
    return tuple(sentence for sentence, holds in sentences.items() if holds)


def check_lacks(program: str, lacks: Mapping[str, object]) -> None:
    """Raises `UnlaunchableError` with the first of what the program lacks that the job needs."""
    if needed := holding(lacks):
        raise UnlaunchableError(f"{program} {needed[0]}")


def overlaps_experts(scenario: Scenario) -> bool:
    """Whether there are all-to-alls, and they are to run beside another micro-batch."""
    return scenario.parallel.expert_overlap and scenario.parallel.expert > 1


def lacks_in_pipelining(scenario: Scenario, job: Job) -> dict[str, object]:
    """What `torch.distributed.pipelining` refuses (PyTorch 2.13: schedules.py)."""
    layout, schedule = job.layout, job.layout.schedule
    return {
        f"has no {schedule.name} schedule": not schedule.pytorch_name,
        "needs a micro-batch for each stage": layout.micro_batches < layout.pipeline,
        f"cannot split the backward pass of a compiled model, as {schedule.name} does": (
            schedule.splits_backward and layout.pipeline > 1 and scenario.software.compiled
        ),
    }


def precision_environment(scenario: Scenario) -> dict[str, str]:
    """PyTorch multiplies 32-bit matrices in full unless told otherwise."""
    return {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"} if scenario.training.precision == "tf32" else {}


def blocks_by_chunk(job: Job) -> list[int]:
    """How many each chunk of a pipeline has, without the embedding and the head."""
    last = len(job.chunks) - 1
    return [len(layers) - (chunk == 0) - (chunk == last) for chunk, layers in enumerate(job.chunks)]
