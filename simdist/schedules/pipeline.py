"""What pipeline stages send each other."""

from functools import cache

from simdist.engine.ops import Message, Transfer
from simdist.schedules.program_builder import Pass, ProgramBuilder, wait


def add_sends(builder: ProgramBuilder) -> None:
    """Activations go on to the next chunk, and their gradients back."""
    job, last = builder.job, builder.job.layout.chunks - 1
    if not last:
        return

    @cache
    def message(chunk: int, direction: int) -> Message:
        return _to_neighbour(
            builder, direction, job.chunks[min(chunk, chunk + direction)][-1].layer.output_bytes
        )

    on_request = job.model_transport.sends_on_request and job.overlap_sends
    for previous, one in zip([None, *builder.passes], builder.passes, strict=False):
        kind, chunk, micro_batch = one.action
        if kind == "weights":
            continue
        direction, first_chunk, last_chunk = (1, 0, last) if kind == "forward" else (-1, last, 0)
        if chunk != first_chunk:
            one.wait_at(0, (kind, chunk, micro_batch))
            if on_request:
                _request(builder, one, previous, -direction)
        if chunk != last_chunk:
            name = f"send {kind} {micro_batch} of chunk {chunk}"
            arrived = kind, chunk + direction, micro_batch
            send = Transfer(name, "model_traffic", message(chunk, direction), signal=arrived)
            if job.overlap_sends:
                send.after = (builder.end_of(one), *[("wanted", *arrived)] * on_request)
                builder.streams[f"send {kind}"].append(send)
            else:
                one.insert(len(one.layers), send)


def _request(builder: ProgramBuilder, one: Pass, previous: Pass | None, direction: int) -> None:
    """A stage asks for a pass's input only when it has nothing else to do, so the transfer is exposed."""
    kind, chunk, micro_batch = one.action
    layout, after = builder.job.layout, [builder.end_of(previous)] if previous else []
    message = builder.context.model_collectives.send(layout.lockstep, direction * layout.stage_gpus, 0.0)
    name, signal = f"ask for {kind} {micro_batch} of chunk {chunk}", ("wanted", kind, chunk, micro_batch)
    request = Transfer(name, "model_traffic", message, after, signal)
    builder.streams[f"ask for {kind}"].append(request)


def add_tied_exchange(builder: ProgramBuilder) -> None:
    """The first and last stages each hold a tied embedding, and swap its gradients."""
    job, last = builder.job, builder.job.layout.pipeline - 1
    tied = sum(tensor.size for tensor in job.chunks[-1][-1].tensors if tensor.tied and tensor.trained)
    if tied and builder.stage in (0, last):
        direction = -1 if builder.stage == 0 else 1  # the short way round
        message = _to_neighbour(builder, direction, tied * job.numerics.gradient_bytes)
        name = "swap tied gradients"
        builder.tail.append(Transfer(name, "gradient_sync", message, signal=(name, direction)))
        builder.tail.append(wait(name, "gradient_sync", (name, -direction)))


def _to_neighbour(builder: ProgramBuilder, direction: int, size_bytes: float) -> Message:
    layout = builder.job.layout
    message = builder.context.model_collectives.send(
        layout.lockstep, direction * layout.stage_gpus, size_bytes
    )
    return message._replace(latency_s=message.latency_s + builder.job.send_overhead_s)
