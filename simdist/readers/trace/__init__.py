"""Traces of the PyTorch profiler, in Chrome's format."""

from statistics import median
from typing import Any

from simdist.readers.found import Found, Run
from simdist.readers.source import SourceFile
from simdist.readers.trace import wording
from simdist.readers.trace.events import Trace, read_trace
from simdist.readers.trace.rank import Rank
from simdist.readers.trace.scenario import profile_of, run_settings, scenario_settings, why_no_profile
from simdist.readers.trace.split import covered_s, find_pace, is_communication, work_by_phase
from simdist.readers.trace.steps import Step, find_steps

FEWEST_PARAMETERS = 1000  # that `model.parameters` takes


def recognises(file: SourceFile) -> bool:
    """Any trace in this format, so that another tool's is refused by name."""
    document = file.json
    if isinstance(document, list):
        return any(isinstance(event, dict) and "ph" in event for event in document[:10])
    return "traceEvents" in document if isinstance(document, dict) else _is_damaged(file)


def read(file: SourceFile) -> Found:
    trace = _trace(file)
    steps = find_steps(trace)
    if not steps:
        raise file.refusal(
            "this PyTorch trace holds no whole step; give the profiler a schedule and call its step(), "
            "or record two optimizer steps"
        )
    rank = Rank(trace, find_pace(steps), file.given)
    facts, settings = _facts(rank, steps), scenario_settings(rank)
    run = Run(step_s=rank.pace.step_s, gpus=rank.world_size, settings=run_settings(rank))
    has_profile = rank.shows_work and not why_no_profile(rank)
    return Found(
        kind="trace",
        summary=tuple(wording.summary(rank, facts)),
        facts=facts,
        settings=settings if has_profile else settings | _model_by_count(rank),
        runs=() if wording.why_no_baseline(rank) else (run,),
        profile=profile_of(rank) if has_profile else None,
        warnings=tuple(wording.warnings(rank)),
    )


def _is_damaged(file: SourceFile) -> bool:
    return bool(file.json_fault) and '"traceEvents"' in file.text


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


def _facts(rank: Rank, steps: list[Step]) -> dict[str, Any]:
    pace, kernels = rank.pace, [work for work in rank.trace.device if work.role == "kernel"]
    is_whole = rank.batch and rank.world_size and rank.passes_are_alike and not rank.model_traffic
    samples = (rank.batch or 0) * (rank.world_size or 0) * len(rank.step.passes)
    communication_s = covered_s(work_by_phase(rank.step)["communication"], rank.step.extent)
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


def _model_by_count(rank: Rank) -> dict[str, int]:
    """Short of a profile, the gradients' size and the baseline are enough to scale a run."""
    parameters = sum(tensor.size for tensor in rank.gradients or rank.buckets)
    is_named = any(key.partition(".")[0] == "model" for key in rank.given)
    # Without shapes, an accumulation may have sent its gradients once or after every pass.
    is_sure = not rank.model_traffic and (rank.gradients or len(rank.step.passes) == 1)
    return (
        {"model.parameters": parameters}
        if is_sure and not is_named and parameters >= FEWEST_PARAMETERS
        else {}
    )
