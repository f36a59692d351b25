"""The models that are checked, and the real training that a scenario describes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from simdist.job.resolve import Resolved
from simdist_calibration.check.servers import Served
from simdist_calibration.check.updates import Observed, Update, observed_in, settled
from simdist_calibration.check.waits import set_pace
from simdist_calibration.device import DeviceUnderTest
from simdist_calibration.nets.net import OPTIMIZERS, Batch, Net
from simdist_calibration.ranks import most
from simdist_calibration.timing import Effort, measure

Size = Literal["tiny", "cpu", "gpu"]
Keys = dict[str, Any]
Step = Callable[[], None]

SETTLING_STEPS = 2  # the first makes the optimizer's state, and the second lays DDP's buckets out anew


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


@dataclass
class Training:
    """Ranks that go in lockstep. Calling it runs `period` steps, after which the work repeats."""

    step: Step
    period: int = 1

    def __call__(self) -> None:
        for _ in range(self.period):
            self.step()

    def observe(self, device: DeviceUnderTest, effort: Effort) -> Observed:
        """Times it, and ends it. Every rank must call this."""
        timing = measure(self, device, effort, agree=partial(most, device))
        return Observed(timing.median_s / self.period, timing.spread)


class _ServedTraining(Training):
    """Each worker goes at the pace that its servers allow."""

    def __init__(self, net: Net, resolved: Resolved) -> None:
        job = resolved.job
        self.served = Served(net.module, job, partial(_optimizer, resolved))
        self.run_pass = partial(net.run_pass, _batch(net, resolved))
        self.workers = range(job.layout.gpus) if job.gradients.is_asynchronous else [None]
        super().__init__(partial(self.served.step, self.run_pass))

    def observe(self, device: DeviceUnderTest, effort: Effort) -> Observed:
        # A step follows the settling ones for its memory to be watched, and then a pause to read that.
        timed = partial(settled, workers=self.workers, warm_up=SETTLING_STEPS + 2)

        def is_enough(updates: Sequence[Update]) -> bool:
            return all(
                len(own) > effort.samples and own[-1].at_s - own[0].at_s > effort.samples * effort.sample_s
                for own in timed(updates)
            )

        return observed_in(timed(self.served.train_until(is_enough, self.run_pass)))


def start_training(net: Net, resolved: Resolved, jitter: float) -> Training:
    """The real training that a resolved scenario describes, so that what runs is what was predicted.

    A stand-in's waits vary by `jitter`, which is the scenario's own, and not one that was assumed.
    """
    job = resolved.job
    set_pace(net, job, distributed.get_rank() if distributed.is_initialized() else 0, jitter)
    if job.gradients.servers:
        return _ServedTraining(net, resolved)
    if job.gradients.period:
        return Training(_local_sgd(net, resolved), job.gradients.period)
    if job.layout.gpus == 1:
        return Training(_alone(net, resolved))
    start = _pipeline if job.layout.pipeline > 1 else _fsdp if job.scatters else _ddp
    return Training(start(net, resolved))


def _alone(net: Net, resolved: Resolved) -> Step:
    batch, optimizer = _batch(net, resolved), _optimizer(resolved, net.module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        net.run_pass(batch)
        optimizer.step()

    return step


def _ddp(net: Net, resolved: Resolved) -> Step:
    gradients = resolved.job.gradients
    module = nn.parallel.DistributedDataParallel(net.module, bucket_cap_mb=gradients.bucket_bytes / 2**20)
    if gradients.codec.kind == "fp16":
        module.register_comm_hook(None, fp16_compress_hook)
    return _alone(replace(net, module=module), resolved)


def _local_sgd(net: Net, resolved: Resolved) -> Step:
    alone = _alone(net, resolved)
    averager = PeriodicModelAverager(resolved.job.gradients.period, warmup_steps=0)

    def step() -> None:
        alone()
        averager.average_parameters(net.module.parameters())

    return step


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


def _batch(net: Net, resolved: Resolved) -> Batch:
    layout = resolved.job.layout
    with net.place:
        return net.batch(layout.micro_batch * layout.micro_batches)


def _optimizer(resolved: Resolved, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return OPTIMIZERS[resolved.scenario.training.optimizer or "momentum"](parameters)
