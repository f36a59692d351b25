"""Real training under each strategy, beside the scenario keys that describe it.

Each is set up from the resolved scenario, so that what runs is what was predicted.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from simdist.job.resolve import Resolved
from simdist_calibration.check.server import ParameterServer
from simdist_calibration.check.subjects import Keys
from simdist_calibration.nets.net import Batch, Net

Step = Callable[[], None]

BUCKET_MIB = 4  # small enough that even the CPU's models overlap their gradients with the backward pass
MICRO_BATCHES_PER_STAGE = 2
LEARNING_RATE = 1e-6  # learning the one batch by heart would bring on denormals, which slow a CPU


class Training(NamedTuple):
    keys: Keys
    start: Callable[[Net, Resolved], Step]


def trainings(ranks: int, *, on_cpu: bool) -> dict[str, Training]:
    if ranks == 1:
        return {"alone": Training({}, _alone)}
    pipeline = {"parallel.pipeline": ranks, "training.accumulation": MICRO_BATCHES_PER_STAGE * ranks}
    servers = {"kind": "ps", "servers": 1, "transport": "gloo", "local_reduce": "none", "placement": "split"}
    return {
        "ddp": Training({"sync.bucket": f"{BUCKET_MIB} MiB"}, _ddp),
        # FSDP overlaps by way of streams, and a CPU has none.
        "fsdp": Training({"sync.sharding": "zero3", "sync.overlap": not on_cpu}, _fsdp),
        "gpipe": Training(pipeline | {"parallel.schedule": "gpipe"}, _pipeline),
        "1f1b": Training(pipeline | {"parallel.schedule": "1f1b"}, _pipeline),
        "ps": Training({"sync": servers | {"overlap": False, "bucket": "1 TB"}}, _served),
    }


def _alone(net: Net, resolved: Resolved) -> Step:
    batch, optimizer = _batch(net, resolved), _optimizer(resolved, net.module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        net.backward(net.forward(batch))
        optimizer.step()

    return step


def _ddp(net: Net, resolved: Resolved) -> Step:
    module = nn.parallel.DistributedDataParallel(
        net.module,
        bucket_cap_mb=BUCKET_MIB,
        gradient_as_bucket_view=True,  # simdist counts one copy of the gradients
    )
    return _alone(replace(net, module=module), resolved)


def _fsdp(net: Net, resolved: Resolved) -> Step:
    mesh, layers = init_device_mesh(net.place.type, (distributed.get_world_size(),)), [*net.layers.values()]
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=layer is not layers[-1])
    fully_shard(net.module, mesh=mesh)
    return _alone(net, resolved)


def _pipeline(net: Net, resolved: Resolved) -> Step:
    """Cut where simdist cuts it."""
    layout, rank, loss = resolved.job.layout, distributed.get_rank(), net.loss
    cuts = list(accumulate(map(len, resolved.job.chunks), initial=0))
    own = nn.Sequential(*list(net.layers.values())[cuts[rank] : cuts[rank + 1]])
    stage = PipelineStage(own, rank, layout.pipeline, net.place)
    schedule = (ScheduleGPipe if layout.schedule == "gpipe" else Schedule1F1B)(
        stage, layout.micro_batches, loss, scale_grads=False
    )
    batch, optimizer = _batch(net, resolved), _optimizer(resolved, own.parameters())
    inputs, targets = [batch.inputs] if stage.is_first else [], batch.targets if stage.is_last else None

    def step() -> None:
        optimizer.zero_grad()
        schedule.step(*inputs, target=targets, return_outputs=False)
        optimizer.step()

    return step


def _served(net: Net, resolved: Resolved) -> Step:
    batch = _batch(net, resolved)
    server = ParameterServer(net.module, partial(_optimizer, resolved))

    def step() -> None:
        net.backward(net.forward(batch))
        server.exchange()

    return step


def _batch(net: Net, resolved: Resolved) -> Batch:
    layout = resolved.job.layout
    with net.place:
        return net.batch(layout.micro_batch * layout.micro_batches)


def _optimizer(resolved: Resolved, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    if resolved.scenario.training.optimizer == "adam":
        return torch.optim.AdamW(parameters, LEARNING_RATE)
    return torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.9)
