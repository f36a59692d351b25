"""Real training of each model under each strategy, beside the scenario keys that describe it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from simdist.job.resolve import Resolved
from simdist_calibration.nets.net import OPTIMIZERS, Batch, Net
from simdist_calibration.ranks import wait_for

Size = Literal["tiny", "cpu", "gpu"]
Keys = dict[str, Any]
Step = Callable[[], None]

BUCKET_MIB = 4  # small enough that even the CPU's models overlap their gradients with the backward pass
MICRO_BATCHES_PER_STAGE = 2
SERVER = 0  # the rank that holds the parameter server


def _cnn(name: str, image_size: int, batch: int) -> Keys:
    return {
        "model.name": name,
        "training.image_size": image_size,
        "training.micro_batch": batch,
        "training.optimizer": "momentum",
    }


def _transformer(layers: int, hidden: int, vocab: int, seq_len: int, batch: int) -> Keys:
    shape = {"layers": layers, "hidden": hidden, "heads": hidden // 64, "vocab": vocab, "tied": False}
    return {
        **{f"model.{key}": value for key, value in shape.items()},
        "training.seq_len": seq_len,
        "training.micro_batch": batch,
        "training.optimizer": "adam",
        "software.attention": "flash2",
        "software.fused_loss": False,
    }


def _mlp(layers: int, width: int, batch: int) -> Keys:
    return {
        "model.mlp": [width] * layers + [100],
        "training.micro_batch": batch,
        "training.optimizer": "momentum",
    }


SUBJECTS: dict[str, dict[Size, Keys]] = {
    "cnn": {
        "tiny": _cnn("resnet18", 32, batch=2),
        "cpu": _cnn("resnet18", 96, batch=6),
        "gpu": _cnn("resnet34", 192, batch=48),
    },
    "transformer": {
        "tiny": _transformer(2, 64, 200, seq_len=16, batch=2),
        "cpu": _transformer(4, 192, 2000, seq_len=160, batch=4),
        "gpu": _transformer(8, 896, 16_000, seq_len=640, batch=6),
    },
    "mlp": {
        "tiny": _mlp(4, 48, batch=8),
        "cpu": _mlp(7, 560, batch=280),
        "gpu": _mlp(9, 2560, batch=4800),
    },
}


class Strategy(NamedTuple):
    """A way to train. `start` reads the resolved scenario, so that what runs is what was predicted."""

    keys: Keys
    start: Callable[[Net, Resolved], Step]


def trainings(ranks: int, *, on_cpu: bool) -> dict[str, Strategy]:
    """The strategies that this many ranks can run, by name."""
    if ranks == 1:
        return {"alone": Strategy({}, _alone)}
    pipeline = {"parallel.pipeline": ranks, "training.accumulation": MICRO_BATCHES_PER_STAGE * ranks}
    servers = {"kind": "ps", "servers": 1, "transport": "gloo", "local_reduce": "none", "placement": "split"}
    return {
        "ddp": Strategy({"sync.bucket": f"{BUCKET_MIB} MiB"}, _ddp),
        # FSDP overlaps by way of streams, and a CPU has none.
        "fsdp": Strategy({"sync.sharding": "zero3", "sync.overlap": not on_cpu}, _fsdp),
        "gpipe": Strategy(pipeline | {"parallel.schedule": "gpipe"}, _pipeline),
        "1f1b": Strategy(pipeline | {"parallel.schedule": "1f1b"}, _pipeline),
        "ps": Strategy({"sync": servers | {"overlap": False, "bucket": "1 TB"}}, _served),
    }


def _alone(net: Net, resolved: Resolved) -> Step:
    batch, optimizer = _batch(net, resolved), _optimizer(resolved, net.module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        net.run_pass(batch)
        optimizer.step()

    return step


def _ddp(net: Net, resolved: Resolved) -> Step:
    module = nn.parallel.DistributedDataParallel(net.module, bucket_cap_mb=BUCKET_MIB)
    return _alone(replace(net, module=module), resolved)


def _fsdp(net: Net, resolved: Resolved) -> Step:
    mesh, layers = init_device_mesh(net.place.type, (distributed.get_world_size(),)), [*net.layers.values()]
    for layer in layers[1:-1]:  # the first and the last are left to the root, as is usual
        fully_shard(layer, mesh=mesh)
    fully_shard(net.module, mesh=mesh)
    return _alone(net, resolved)


def _pipeline(net: Net, resolved: Resolved) -> Step:
    """Cut where simdist cuts it."""
    layout, rank, loss = resolved.job.layout, distributed.get_rank(), net.loss
    cuts = list(accumulate(map(len, resolved.job.chunks), initial=0))
    own = nn.Sequential(*list(net.layers.values())[cuts[rank] : cuts[rank + 1]])
    stage = pipelining.PipelineStage(own, rank, layout.pipeline, net.place)
    schedule = getattr(pipelining, f"Schedule{layout.schedule.pytorch_name}")(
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
        net.run_pass(batch)
        server.exchange()

    return step


def _batch(net: Net, resolved: Resolved) -> Batch:
    layout = resolved.job.layout
    with net.place:
        return net.batch(layout.micro_batch * layout.micro_batches)


def _optimizer(resolved: Resolved, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return OPTIMIZERS[resolved.scenario.training.optimizer or "momentum"](parameters)


class ParameterServer:
    """Every rank makes one. It lays the module's weights and gradients out flat, as one message each."""

    def __init__(self, module: nn.Module, optimize: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self.group = distributed.new_group(backend="gloo")
        parameters = list(module.parameters())
        self.weights = nn.utils.parameters_to_vector(parameters).detach()
        self.gradients = torch.zeros_like(self.weights)
        sizes = [parameter.numel() for parameter in parameters]
        views = zip(
            parameters, torch.split(self.weights, sizes), torch.split(self.gradients, sizes), strict=True
        )
        for parameter, weight, gradient in views:
            parameter.data, parameter.grad = weight.view_as(parameter), gradient.view_as(parameter)
        self.host_weights, self.host_gradients = _on_host(self.weights), _on_host(self.gradients)
        if distributed.get_rank() == SERVER:
            others = range(SERVER + 1, distributed.get_world_size())
            self.inboxes = {rank: torch.empty_like(self.host_gradients) for rank in others}
            self.host_weights.grad = self.host_gradients
            self.optimizer = optimize([self.host_weights])

    def exchange(self) -> None:
        """Pushes this worker's gradients, and returns with the new weights."""
        self.host_gradients.copy_(self.gradients)  # on a CPU these are one tensor, and nothing is copied
        if distributed.get_rank() == SERVER:
            self._serve()
        else:
            distributed.send(self.host_gradients, SERVER, self.group)
            distributed.recv(self.host_weights, SERVER, self.group)
        self.weights.copy_(self.host_weights)
        self.gradients.zero_()

    def _serve(self) -> None:
        wait_for([distributed.irecv(inbox, rank, self.group) for rank, inbox in self.inboxes.items()])
        for inbox in self.inboxes.values():
            self.host_gradients += inbox
        self.optimizer.step()
        wait_for([distributed.isend(self.host_weights, rank, self.group) for rank in self.inboxes])


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else tensor.cpu().pin_memory()
