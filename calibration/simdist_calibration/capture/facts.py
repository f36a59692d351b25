"""A recorded step as the facts that a capture's file holds."""

import os
from collections.abc import Sequence

import torch

from simdist.formatting import format_size
from simdist.models.capture_file import CaptureFile, Event, tiles
from simdist.scenario.schema import Optimizer
from simdist_calibration.capture import allocator
from simdist_calibration.capture.ending import refuse
from simdist_calibration.capture.recorder import RecordedStep, Resize
from simdist_calibration.capture.steps import Step, count_parameters
from simdist_calibration.capture.tracer import Tracer

_OPTIMIZERS: dict[str, Optimizer] = {
    "SGD": "momentum",
    "Adafactor": "adafactor",
    "Muon": "muon",
}  # others as Adam
_NOTABLY_MORE = 1.02


def facts_of(
    step: Step, recorded: RecordedStep, tracer: Tracer, gpus: int, command: Sequence[str]
) -> CaptureFile:
    """Ends the process with a refusal if the step is not one of a job on so many GPUs."""
    recorder = tracer.recorder
    if not recorded.operators:
        refuse("the script runs nothing on the GPU. Move the model and its batches to cuda")
    ranks = {number: queue[1] for queue, number in recorder.queues.items() if isinstance(queue, tuple)}
    queues = list(dict.fromkeys(one.queue for one in recorded.transfers if one.queue in ranks))
    if gpus > 1 and not queues:
        refuse(
            f"the script's steps exchange nothing with the other {gpus - 1} GPUs. Capture it with --gpus 1"
        )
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
    if (most := allocator.peak_bytes(resizes)) > _NOTABLY_MORE * recorded.peak_bytes:
        recorder.warn(f"Before its steady step, the script allocates up to {format_size(most, binary=True)}.")
    if len(step.optimizers) > 1 and not tracer.in_backward:
        recorder.warn(
            "Several optimizers take turns. A step includes them all, and counts the first one's samples."
        )
    samples, tokens = max(step.batches, key=lambda batch: batch[0] * (batch[1] or 1), default=(1, None))
    parameters, trained = count_parameters(step)
    reserved, least_reserved = _reserved(resizes)
    return CaptureFile(
        command=tuple(command),
        torch_version=str(torch.__version__),
        gpus=gpus,
        lockstep=tracer.collectives.lockstep,
        has_flash=recorder.has_flash,
        parameters=parameters,
        trained_parameters=trained,
        optimizer=_OPTIMIZERS.get(type(next(iter(step.optimizers))).__name__, "adam"),
        micro_batch=samples,
        accumulation=max(len(step.batches), 1),
        seq_len=tokens,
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
