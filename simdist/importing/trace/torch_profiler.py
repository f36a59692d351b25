"""Traces of the PyTorch profiler, in Chrome's format."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from simdist.advice import Blank, importing_again, spelled
from simdist.files.text import SourceFile
from simdist.formatting import format_duration, format_size
from simdist.importing.imported_file import (
    NODE_SIZE,
    ImportedFile,
    ImportedRun,
    known,
    profile_text,
    unlisted_gpu,
    usual_node_size,
)
from simdist.importing.trace.events import Trace, read_trace
from simdist.importing.trace.rank import TracedRank, optimizer_of, precision_of
from simdist.importing.trace.steps import (
    STALL_SHARE,
    Step,
    covered_s,
    find_pace,
    find_steps,
    is_communication,
    is_loading,
    is_update,
)
from simdist.models.profile import ALIASING
from simdist.scenario.keys import any_within
from simdist.scenario.schema import bytes_per_value

FEWEST_PARAMETERS = 1000  # that `model.parameters` takes
NOTABLE_SHARE = 0.15  # of a step
UNEVEN_STEPS = 1.5  # the longest over the shortest

_HALF = ("half", "bfloat16")


def recognises(file: SourceFile) -> bool:
    """Whether it is any trace in Chrome's format, even damaged, so that another tool's is refused by name."""
    document = file.json
    if isinstance(document, list):
        return any(isinstance(event, dict) and "ph" in event for event in document[:10])
    if isinstance(document, dict):
        return "traceEvents" in document
    return bool(file.json_fault) and '"traceEvents"' in file.text


def read(file: SourceFile) -> ImportedFile:
    """The step's time and split, a baseline and, if shapes were recorded, a profile of the layers."""
    trace = _trace(file)
    steps = find_steps(trace)
    if not steps:
        raise file.refusal(
            "this PyTorch trace holds no whole step; give the profiler a schedule and call its step(), "
            "or record two optimizer steps"
        )
    rank = TracedRank(trace, find_pace(steps), file.given)
    facts, settings = _facts(rank, steps), _scenario_settings(rank)
    run = ImportedRun(step_s=rank.pace.step_s, gpus=rank.world_size, settings=_run_settings(rank))
    has_profile = rank.shows_work and not _why_no_profile(rank)
    return ImportedFile(
        kind="trace",
        summary=tuple(_summary(rank, facts)),
        facts=facts,
        settings=settings if has_profile else settings | _model_by_count(rank),
        runs=() if _why_no_baseline(rank) else (run,),
        profile=profile_text(list(_rows(rank))) if has_profile else None,
        warnings=tuple(_warnings(rank)),
    )


def _trace(file: SourceFile) -> Trace:
    if file.json_fault:
        raise file.refusal(f"a damaged trace: {file.json_fault}")
    header = dict(file.json) if isinstance(file.json, dict) else {"traceEvents": file.json}
    events = header.pop("traceEvents")
    trace = read_trace(events if isinstance(events, list) else [], header)
    if trace.host:
        return trace
    if "deviceProperties" in header:
        raise file.refusal("this PyTorch trace has no operators; add ProfilerActivity.CPU to its activities")
    if '"CPU functions"' in file.text:
        raise file.refusal("a trace of the old torch.autograd.profiler; record one with torch.profiler")
    raise file.refusal("a Chrome trace without PyTorch's operators; simdist reads those of torch.profiler")


def _facts(rank: TracedRank, steps: list[Step]) -> dict[str, Any]:
    pace, kernels = rank.pace, [work for work in rank.trace.device if work.role == "kernel"]
    is_whole = rank.batch and rank.world_size and rank.passes_are_alike and not rank.model_traffic
    samples = (rank.batch or 0) * (rank.world_size or 0) * len(rank.step.passes)
    communication_s = covered_s(rank.step.work["communication"], rank.step.extent)
    return {
        "step_s": pace.step_s,
        "samples_per_s": samples / pace.step_s if is_whole else None,
        "host_step_s": median(step.host_s for step in steps),
        "steps": len(steps),
        "split_s": pace.split_s if rank.shows_work else None,
        "communication_s": communication_s if rank.shows_work else None,
        "gpu": rank.device_name,
        "world_size": rank.world_size,
        "rank": rank.number,
        "batch": rank.batch,
        "kernels": len(kernels),
        "communication_kernels": sum(map(is_communication, kernels)),
        "gradient_bytes": sum(tensor.size_bytes for tensor in rank.buckets or rank.gradients) or None,
        "gradient_messages": len(rank.buckets) or None,
        "layers": [
            {"name": layer.name, "forward_s": layer.forward_s, "backward_s": layer.backward_s}
            for layer in rank.layers
        ],
    }


def _model_by_count(rank: TracedRank) -> dict[str, int]:
    """Short of a profile, the gradients' size and the baseline are enough to scale a run."""
    parameters = sum(tensor.size for tensor in rank.gradients or rank.buckets)
    is_wanted = parameters >= FEWEST_PARAMETERS and not any_within(rank.given, "model")
    # Without shapes, an accumulation may have sent its gradients once or after every pass.
    is_sure = not rank.model_traffic and (rank.gradients or len(rank.step.passes) == 1)
    return {"model.parameters": parameters} if is_sure and is_wanted else {}


def _summary(rank: TracedRank, facts: dict[str, Any]) -> Iterator[str]:
    where = f" on {rank.device_name}" if rank.device_name else ""
    who = f", rank {rank.number or 0} of {rank.world_size}" if (rank.world_size or 1) > 1 else ""
    batch = f" at batch {rank.batch}" if rank.batch else ""
    yield f"A PyTorch profiler trace{where}{who}: a step takes {format_duration(rank.pace.step_s)}{batch}."
    hosts_s = [step.host_s for step in rank.pace.steady]
    if (host_s := max(median(hosts_s), fmean(hosts_s))) < 0.95 * rank.pace.step_s:
        yield f"The host's own steps take {format_duration(host_s)}, but the GPU falls behind them."
    if rank.shows_work:
        parts = (f"{name} {format_duration(part_s)}" for name, part_s in rank.pace.split_s.items() if part_s)
        yield f"Of that: {', '.join(parts)}."
    if facts["communication_s"]:
        sent = f", for {format_size(facts['gradient_bytes'])} of gradients" if rank.buckets else ""
        yield f"Hidden or not, communication runs for {format_duration(facts['communication_s'])}{sent}."
    if rank.layers:
        yield f"It times {len(rank.layers)} layers, which {spelled('--json', 'to_dicts()')} lists."


def _warnings(rank: TracedRank) -> Iterator[str]:
    yield from _of_the_recording(rank)
    if rank.step.passes:
        yield from _of_the_job(rank)
    if rank.shows_work:
        yield from _of_the_waits(rank)
        if cause := _why_no_profile(rank):
            yield f"The trace gives no profile of the model, since {cause}."


def _why_no_baseline(rank: TracedRank) -> str | None:
    if not rank.step.passes:
        return "it shows no backward pass, as in inference or under CUDA graphs"
    if not any(map(is_update, rank.step.host)) and any(map(is_update, rank.trace.host)):
        return "its steps are passes of one accumulation; record two whole optimizer steps"
    if rank.trace.devices_used > 1:
        return "the process drives several GPUs"
    return None


def _of_the_recording(rank: TracedRank) -> Iterator[str]:
    times_s = [step.seconds for step in rank.pace.steady]
    if rank.step.previous_finish_s is None:
        yield "The trace has no two steps in a row, so its step may be warm-up; record several."
    if max(times_s) > UNEVEN_STEPS * min(times_s):
        least, most, mean = map(format_duration, (min(times_s), max(times_s), fmean(times_s)))
        yield f"Its steps range from {least} to {most}, with a mean of {mean}; record more to be sure."
    if cause := _why_no_baseline(rank):
        yield f"The trace gives no baseline, since {cause}."
    if rank.step.passes and not rank.shows_work:
        yield (
            "The GPU's work was not recorded, so the step is the host's, which may run ahead; "
            "add ProfilerActivity.CUDA to the profiler's activities."
        )


def _of_the_job(rank: TracedRank) -> Iterator[str]:
    if rank.device_name and not rank.gpu:
        yield unlisted_gpu(rank.device_name)
    if rank.world_size is None:
        yield "The trace does not say how many GPUs ran; the baseline is taken to be of the scenario's."
    if rank.model_traffic:
        yield (
            f"The run uses {', '.join(rank.model_traffic)}, so it is not plain data parallelism; "
            "set parallel and sync.sharding as it had them."
        )


def _of_the_waits(rank: TracedRank) -> Iterator[str]:
    shares = {name: part_s / rank.pace.step_s for name, part_s in rank.pace.split_s.items()}
    if shares["idle"] > NOTABLE_SHARE:
        yield (
            f"{shares['idle']:.0%} of the step waits for the host, which the profiler itself slows; "
            "a step timed without it is a better baseline."
        )
    if shares["communication"] > NOTABLE_SHARE:
        yield "Communication includes waits for slower ranks, which one trace cannot tell from a slow link."
    if _loader_settings(rank, 1):
        yield (
            "The loader holds the step up. input.samples_per_s is a whole node's, with such a loader for "
            "each GPU: change it along with cluster.gpus_per_node."
        )


def _scenario_settings(rank: TracedRank) -> dict[str, Any]:
    """The run's keys. A loader's rate is a node's, so it comes with the size of node that it holds for."""
    size = rank.given.get(NODE_SIZE) or _gpus_in_node(rank)
    loader = _loader_settings(rank, size)
    return _run_settings(rank) | (loader and loader | {NODE_SIZE: size})


def _run_settings(rank: TracedRank) -> dict[str, Any]:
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
        **_loader_settings(rank, _gpus_in_node(rank)),
    }
    return known(settings)


def _loader_settings(rank: TracedRank, loaders: int) -> dict[str, Any]:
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


def _why_no_profile(rank: TracedRank) -> str | None:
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
        return (
            f"its shapes do not show the batch; add {importing_again({'training.micro_batch': Blank('N')})}"
        )
    return None


def _gpus_in_node(rank: TracedRank) -> int:
    return min(rank.world_size or 1, int(rank.given.get(NODE_SIZE) or usual_node_size(rank.given, rank.gpu)))


def _rows(rank: TracedRank) -> Iterator[dict[str, object]]:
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
