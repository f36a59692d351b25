"""What pipeline stages send each other."""

from simdist.engine.ops import Transfer
from simdist.schedules.lowering import Pass
from simdist.schedules.program_builder import ProgramBuilder, wait


def add_sends(builder: ProgramBuilder) -> None:
    """Activations go on to the next chunk, and their gradients back. Chunks of one stage need no message."""
    job, context = builder.job, builder.context
    if job.layout.pipeline == 1:
        return
    ways = [(chunk, direction) for chunk in job.layout.chunks_of(builder.stage) for direction in (1, -1)]
    messages = {way: context.onward(*way) for way in ways}
    hops = {way: context.hop(*way) for way in ways}
    late = job.layout.schedule.sent_after(job.layout.position(builder.stage))
    passes = {one.action: one for one in builder.passes} if late else {}
    on_request = job.model_transport.sends_on_request and job.overlap_sends
    for previous, one in zip([None, *builder.passes], builder.passes, strict=False):
        kind, chunk, micro_batch = one.action
        if kind == "weights":
            continue
        direction = 1 if kind == "forward" else -1
        if messages[chunk, -direction]:
            one.wait_at(0, (kind, chunk, micro_batch))
            if on_request:
                _request(builder, one, previous, hops[chunk, -direction])
        if message := messages[chunk, direction]:
            name = f"send {kind} {micro_batch} of chunk {chunk}"
            arrived = kind, chunk + direction, micro_batch
            send = Transfer(name, "model_traffic", message, signal=arrived)
            sender = passes[late[one.action]] if one.action in late else one
            if job.overlap_sends:
                sent = builder.end_of(sender)
                send.after = (sent, ("wanted", *arrived)) if on_request else (sent,)
                # What goes to one neighbour does not queue behind what goes to the other.
                is_up_a_v = hops[chunk, direction] * direction < 0
                builder.streams[f"send {kind}{' up the V' * is_up_a_v}"].append(send)
            else:
                sender.insert(len(sender.layers), send)


def _request(builder: ProgramBuilder, one: Pass, previous: Pass | None, hop: int) -> None:
    """A stage asks for a pass's input only when it has nothing else to do, so the transfer is exposed."""
    kind, chunk, micro_batch = one.action
    layout, after = builder.job.layout, [builder.end_of(previous)] if previous else []
    message = builder.context.model_collectives.send(layout.lockstep, hop * layout.stage_gpus, 0.0)
    name, signal = f"ask for {kind} {micro_batch} of chunk {chunk}", ("wanted", kind, chunk, micro_batch)
    request = Transfer(name, "model_traffic", message, after, signal)
    builder.streams[f"ask for {kind}"].append(request)


def add_tied_exchange(builder: ProgramBuilder) -> None:
    """If the model's ends are on two stages, each holds a tied embedding, and they swap its gradients."""
    job, layout = builder.job, builder.job.layout
    tied = sum(tensor.size for tensor in job.chunks[-1][-1].tensors if tensor.tied and tensor.trained)
    first, last = layout.stage_of(0), layout.stage_of(layout.chunks - 1)
    if tied and builder.stage in (first, last):
        hop = (last - first - layout.pipeline) * (1 if builder.stage == first else -1)  # the short way round
        message, name = builder.context.send(hop, tied * job.numerics.gradient_bytes), "swap tied gradients"
        builder.tail.append(Transfer(name, "gradient_sync", message, signal=(name, hop)))
        builder.tail.append(wait(name, "gradient_sync", (name, -hop)))
