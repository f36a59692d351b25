"""What pipeline stages send each other."""

from functools import cache

from simdist.engine.ops import Message, Transfer
from simdist.schedules.draft import Draft
from simdist.schedules.site import wait


def add_sends(draft: Draft) -> None:
    """Activations go on to the next chunk, and their gradients back."""
    job, last = draft.job, draft.job.layout.chunks - 1
    if not last:
        return

    @cache
    def message(chunk: int, direction: int) -> Message:
        return _to_neighbour(
            draft, direction, job.chunks[min(chunk, chunk + direction)][-1].layer.output_bytes
        )

    for one in draft.passes:
        kind, chunk, micro_batch = one.action
        if kind == "weights":
            continue
        direction, first_chunk, last_chunk = (1, 0, last) if kind == "forward" else (-1, last, 0)
        if chunk != first_chunk:
            one.wait_at(0, (kind, chunk, micro_batch))
        if chunk != last_chunk:
            name, arrived = (
                f"send {kind} {micro_batch} of chunk {chunk}",
                (kind, chunk + direction, micro_batch),
            )
            send = Transfer(name, "model_traffic", message(chunk, direction), signal=arrived)
            if job.overlap_sends:
                send.after = (draft.end_of(one),)
                draft.streams[f"send {kind}"].append(send)
            else:
                one.insert(len(one.layers), send)


def add_tied_exchange(draft: Draft) -> None:
    """The first and last stages each hold a tied embedding, and swap its gradients."""
    job, last = draft.job, draft.job.layout.pipeline - 1
    tied = sum(tensor.size for tensor in job.chunks[-1][-1].tensors if tensor.tied and tensor.trained)
    if tied and draft.stage in (0, last):
        direction = -1 if draft.stage == 0 else 1  # the short way round
        message = _to_neighbour(draft, direction, tied * job.numerics.gradient_bytes)
        name = "swap tied gradients"
        draft.tail.append(Transfer(name, "gradient_sync", message, signal=(name, direction)))
        draft.tail.append(wait(name, "gradient_sync", (name, -direction)))


def _to_neighbour(draft: Draft, direction: int, size_bytes: float) -> Message:
    layout = draft.job.layout
    return draft.site.model_collectives.send(layout.lockstep, direction * layout.stage_gpus, size_bytes)
