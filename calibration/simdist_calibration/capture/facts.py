"""A recorded step as the facts that a capture's file holds."""

import math
import os
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from simdist.formatting import format_size
from simdist.models.capture_file import CaptureFile, Event, tiles
from simdist.scenario.schema import Optimizer
from simdist_calibration.capture import allocator
from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.launch import Launch
from simdist_calibration.capture.recorder import RecordedStep, Resize
from simdist_calibration.capture.samples import Batch
from simdist_calibration.capture.steps import Step
from simdist_calibration.capture.tracer import Tracer

_OPTIMIZERS: dict[str, Optimizer] = {
    "SGD": "momentum",
    "Adafactor": "adafactor",
    "Muon": "muon",
}  # others as Adam
_RECURRENT = (
    "Recurrent layers are recorded one time step after another, as they run without cuDNN. "
    "With it, the host's share of the step is much smaller."
)
# The names of variables and options that hold one. A capture is passed around, with its command.
_SECRET = re.compile(
    r"[A-Z_]*(TOKEN|KEY)|--token|-[\w.-]*(hf|hub|auth|access|api)[_-]?(token|key)|\S*(?i:secret|password)"
)
_NEGLIGIBLE_BYTES = 2**26  # beside what the runtime takes
_NOTABLY_MORE = 1.02


def facts_of(step: Step, tracer: Tracer, launch: Launch, command: Sequence[str]) -> CaptureFile:
    """Ends the process with a refusal if the step is not one of a job on so many GPUs."""
    recorder, recorded, gpus = tracer.recorder, step.recorded, launch.gpus
    if not recorded.operators:
        refuse("the script runs nothing on the GPU. Move the model and its batches to cuda")
    ranks = {number: queue[1] for queue, number in recorder.queues.items() if isinstance(queue, tuple)}
    queues = list(dict.fromkeys(one.queue for one in recorded.transfers if one.queue in ranks))
    if gpus > 1 and not queues:
        refuse(f"the script's steps exchange nothing among {gpus} GPUs; use DDP or FSDP there, or --gpus 1")
    if not all(tiles(ranks[queue], gpus) for queue in queues):
        refuse(
            "the script's ranks have different roles, and only rank 0 is captured; describe it in a scenario"
        )
    _label_what_lasts(recorded)
    numbers = {index: number for number, index in enumerate(dict.fromkeys(recorded.operators))}
    events: list[Event] = [
        (kind, numbers[value] if kind == "run" else value) for kind, value in recorded.events()
    ]
    resizes = recorder.resizes[: recorded.resizes_so_far]
    if (most := allocator.peak_bytes(resizes)) > _NOTABLY_MORE * recorded.peak_bytes + _NEGLIGIBLE_BYTES:
        recorder.warn(f"Before its steady step, the script allocates up to {format_size(most, binary=True)}.")
    if len(step.optimizers) > 1 and not tracer.in_backward:
        recorder.warn(
            "Several optimizers take turns. A step includes them all, and counts the first one's samples."
        )
    if any(isinstance(one, nn.RNNBase) for module in step.modules for one in module.modules()):
        recorder.warn(_RECURRENT)
    samples, tokens = max(step.batches, key=lambda one: one.samples * (one.tokens or 1), default=Batch())
    parameters, trained = _count_parameters(step)
    reserved, least_reserved = _reserved(resizes)
    return CaptureFile(
        command=tuple(_without_secrets(command)),
        torch_version=str(torch.__version__),
        gpus=gpus,
        gpus_per_node=launch.gpus_per_node,
        lockstep=tracer.collectives.lockstep,
        has_flash=recorder.has_flash,
        parameters=parameters,
        trained_parameters=trained,
        optimizer=_OPTIMIZERS.get(type(next(iter(step.optimizers))).__name__, "adam"),
        micro_batch=samples,
        accumulation=max(len(step.batches), 1),
        seq_len=tokens and tokens * tracer.collectives.context,
        reserved_bytes=reserved,
        least_reserved_bytes=least_reserved,
        warnings=tuple(recorder.warnings),
        groups=tuple(ranks[queue] for queue in queues),
        operators=tuple(recorder.operators[index] for index in numbers),
        transfers=tuple(
            one.model_copy(update={"queue": queues.index(one.queue) if one.queue in ranks else 0})
            for one in recorded.transfers
        ),
        events=tuple(events),
    )


def _without_secrets(command: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if equals and _SECRET.fullmatch(name):
            yield f"{name}=..."
        else:
            yield "..." if before.startswith("-") and _SECRET.fullmatch(before) else word


def _count_parameters(step: Step) -> tuple[int, int]:
    """Of the whole model, however it is sharded: all, and those that are trained."""
    weights = {id(one): one for module in step.modules for one in _parameters(module)}.values()
    sizes = [
        (sum(map(math.prod, getattr(one, "_shapes", [one.shape]))), one.requires_grad) for one in weights
    ]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def _parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    """The first FSDP hides a unit's parameters in a flat one."""
    handles = (getattr(one, "_handle", None) for one in module.modules())
    yield from (handle.flat_param for handle in handles if hasattr(handle, "flat_param") and handle)
    yield from (one for one in module.parameters() if not getattr(one, "_fsdp_flattened", False))


def _label_what_lasts(recorded: RecordedStep) -> None:
    """What no step allocates or frees is like a weight: a moving average of them, say."""
    changing = {one.storage for one in recorded.log if isinstance(one, Resize)}
    for storage in recorded.live.keys() - changing:
        if not storage.is_labelled:
            storage.part = "weights"


def _reserved(resizes: Sequence[Resize]) -> tuple[int, int]:
    """With room to spare, and at the least. Segments that can grow are taken never to fragment."""
    settings = "".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if "expandable_segments:true" in settings.lower().replace(" ", ""):
        return allocator.peak_bytes(resizes), allocator.peak_bytes(resizes)
    unhindered = allocator.reserved_bytes(resizes) or 0
    return unhindered, allocator.least_reserved_bytes(resizes, unhindered)
