"""What a rank's run gives to a scenario: keys, and a profile."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from simdist.models.profile import ALIASING
from simdist.readers.profile_text import profile_text
from simdist.readers.trace.rank import Rank
from simdist.readers.trace.split import STALL_SHARE, is_loading
from simdist.readers.trace.training import optimizer_of, precision_of
from simdist.scenario.schema import USUAL_GPUS_PER_NODE, bytes_per_value

_HALF = ("half", "bfloat16")


def scenario_settings(rank: Rank) -> dict[str, Any]:
    """The run's keys. A loader's rate is a node's, so it comes with the size of node that it holds for."""
    size = rank.given.get("cluster.gpus_per_node") or _gpus_in_node(rank)
    loader = loader_settings(rank, size)
    return run_settings(rank) | (loader and loader | {"cluster.gpus_per_node": size})


def run_settings(rank: Rank) -> dict[str, Any]:
    passes = len(rank.step.passes)
    sent = rank.buckets or rank.gradients
    settings = {
        "cluster.gpu": rank.gpu,
        "training.micro_batch": rank.batch,
        "training.accumulation": passes if rank.passes_are_alike else None,
        "training.precision": precision_of(rank.step),
        "training.optimizer": optimizer_of(rank.step),
        # PyTorch is otherwise taken to send 32-bit gradients, as it does under autocast.
        "sync.compression": "fp16" if sent and all(tensor.type in _HALF for tensor in sent) else None,
        **loader_settings(rank, _gpus_in_node(rank)),
    }
    return {key: value for key, value in settings.items() if value is not None}


def loader_settings(rank: Rank, loaders: int) -> dict[str, Any]:
    """Only a loader that holds the step up shows how fast it is."""
    pace = rank.pace
    loads = [[span for span in step.host if is_loading(span)] for step in pace.steady]
    load_s = fmean(sum(span.seconds for span in spans) for spans in loads)
    if not (rank.batch and rank.shows_work) or min(load_s, pace.split_s["input"]) < STALL_SHARE * pace.step_s:
        return {}
    in_background = any("MultiProcessing" in span.name for spans in loads for span in spans)
    samples = loaders * rank.batch * len(rank.step.passes)
    rate = samples / (pace.step_s if in_background else load_s)
    return {"input.samples_per_s": float(f"{rate:.4g}"), "input.prefetch": in_background}


def why_no_profile(rank: Rank) -> str | None:
    if rank.model_traffic:
        return "this rank holds only a part of the model"
    if rank.trace.devices_used > 1:
        return "the process drives several GPUs"
    if not rank.layers or not any(layer.forward_s for layer in rank.layers):
        return "its backward pass cannot be tied to a forward pass in the same step"
    if not rank.passes_are_alike:
        return "its step has backward passes that differ"
    if not any(layer.output for layer in rank.layers):
        return "it has no shapes; profile with record_shapes=True"
    if not rank.gradients:
        return "autograd stores no parameter's gradient in it"
    if not rank.batch:
        return "its shapes do not show the batch; add --set training.micro_batch=N --force"
    return None


def profile_of(rank: Rank) -> str:
    return profile_text(list(_rows(rank)))


def _gpus_in_node(rank: Rank) -> int:
    return min(rank.world_size or 1, int(rank.given.get("cluster.gpus_per_node") or USUAL_GPUS_PER_NODE))


def _rows(rank: Rank) -> Iterator[dict[str, object]]:
    precision = precision_of(rank.step) or "fp32"
    value_bytes = bytes_per_value(precision)  # a profile counts parameters so
    for layer in rank.layers:
        sizes = [tensor.size * value_bytes for tensor in layer.gradients]
        output_bytes = layer.output.size_bytes if layer.output else 0
        yield {
            "name": " ".join(layer.name.split()),
            "kind": " ".join(layer.kind.split()),
            "gpu": rank.gpu or rank.device_name or "",
            "precision": precision,
            "batch": rank.batch,
            "forward_s": layer.forward_s,
            "backward_s": layer.backward_s,
            "param_bytes": sum(sizes),
            "output_bytes": output_bytes,
            "saved_bytes": 0 if layer.in_place or layer.kind in ALIASING else output_bytes,
            "gradient_bytes": " ".join(map(str, sizes)),
        }
