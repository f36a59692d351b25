"""The script's own process. `child.py` starts it, and reads the files that it leaves."""

import json
import os
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from simdist.errors import ScenarioError
from simdist.hardware.gpus import Gpu, find_gpu
from simdist_calibration.capture.child import ELSEWHERE, Request
from simdist_calibration.capture.cuda_operators import take_cudas_paths
from simdist_calibration.capture.ending import FOLDER, NEEDS_RANK, NOTES, READY, RESULT, end, leave, refuse
from simdist_calibration.capture.facts import facts_of
from simdist_calibration.capture.fake_cuda import fake_cuda, set_device_count
from simdist_calibration.capture.fake_tensors import accommodate_fake_tensors
from simdist_calibration.capture.launch import Launch, read_launch, torchrun_environment
from simdist_calibration.capture.libraries import adapt_libraries
from simdist_calibration.capture.native_device import pretend_cuda_exists
from simdist_calibration.capture.process_group import fake_process_groups
from simdist_calibration.capture.protection import protect
from simdist_calibration.capture.recorder import Recorder
from simdist_calibration.capture.steps import Step, StepFinder
from simdist_calibration.capture.tracer import Tracer
from simdist_calibration.capture.uncaptured import refuse_uncaptured, way_round


def main(request: Request) -> NoReturn:
    """Ends the process once the script has taken a steady step, or cannot."""
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        refuse(f"torch {torch.__version__} has no stand-in for a GPU, which capturing needs. {ELSEWHERE}")
    gpu, tracer = find_gpu(request.gpu), Tracer(recorder := Recorder())
    pretend_cuda_exists()
    fake_cuda(recorder, gpu)
    take_cudas_paths(recorder, gpu)
    accommodate_fake_tensors(tracer)
    torch.autograd.set_multithreading_enabled(False)  # or the order of operators would vary
    torch.set_num_threads(1)
    _test_itself(tracer, gpu)
    leave(READY)

    held_back = protect(Path(os.environ[FOLDER]))
    try:
        launch = read_launch(request.command, request.gpus, request.gpus_per_node)
    except ScenarioError as error:
        refuse(str(error))
    os.environ.update(launch.environment)
    if request.as_torchrun:
        os.environ.update(torchrun_environment(launch.gpus, launch.gpus_per_node))
    set_device_count(launch.gpus_per_node)
    fake_process_groups(tracer, launch.gpus)
    adapt_libraries(tracer)
    refuse_uncaptured()
    finder = StepFinder(tracer, partial(_finish, tracer, launch, request, held_back))
    finder.watch()
    tracer.follow_threads()
    with tracer:
        _run(launch)
        finder.settle()


def _test_itself(tracer: Tracer, gpu: Gpu) -> None:
    """One step of a tiny net must take CUDA's paths."""
    with tracer:
        net = torch.nn.Linear(128, 128).cuda()
        with torch.autocast("cuda", torch.float16):
            hidden = torch.nn.functional.dropout(net(torch.randn(1, 2, 8, 128, device="cuda")))
            attended = torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)
        attended.sum().backward()  # type: ignore[no-untyped-call]
        torch.optim.AdamW(net.parameters()).step()
    seen = {f"{one.name} {one.precision}" for one in tracer.recorder.operators}
    attention = f"_scaled_dot_product_{'flash' if gpu.has_bf16 else 'efficient'}_attention_backward fp16"
    for expected in ("addmm fp16", "native_dropout fp32", attention, "_foreach_sqrt fp32"):
        assert f"aten::{expected}" in seen, f"{expected} did not run"
    del net, hidden, attended
    tracer.recorder.resizes.clear()


def _run(launch: Launch) -> None:
    """Returns if the script ends in good order."""
    sys.argv = [launch.script, *launch.arguments]
    folder = str(Path.cwd() if launch.is_module else Path(launch.script).resolve().parent)
    sys.path[:0] = [folder, *filter(None, launch.environment.get("PYTHONPATH", "").split(os.pathsep))]
    try:
        if launch.is_module:
            runpy.run_module(launch.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(launch.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            refuse(f"the script stopped by itself: {stop.code}")
    except ScenarioError as error:
        refuse(str(error))
    except Exception as error:
        if (
            isinstance(error, KeyError)
            and str(error).strip("'") in torchrun_environment(1, 1).keys() - os.environ.keys()
        ):
            leave(NEEDS_RANK)
            end()
        _show_own_traceback(error)
        refuse(
            way_round(error)
            or f"the script raised {type(error).__name__}: {str(error).partition(os.linesep)[0]}"
        )


def _show_own_traceback(error: Exception) -> None:
    """Without the frames that led into the script."""
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
        entry = entry.tb_next
    traceback.print_exception(type(error), error, entry)


def _finish(tracer: Tracer, launch: Launch, request: Request, held_back: set[str], step: Step) -> NoReturn:
    facts = facts_of(step, tracer, launch, request.command)
    notes = {"script": launch.script, "repeats": step.repeats}
    leave(NOTES, json.dumps(notes | {"held_back": _briefly(held_back)}).encode())
    leave(RESULT, facts.to_bytes())
    end()


def _briefly(held_back: set[str]) -> list[str]:
    """A folder stands for all that is in it, and hidden ones, such as caches, are not named."""
    outermost = (
        one
        for one in held_back
        if not any(str(folder) in held_back or folder.name.startswith(".") for folder in Path(one).parents)
    )
    return sorted(one.removeprefix(f"{Path.cwd()}{os.sep}") for one in outermost)


if __name__ == "__main__":
    main(Request(**json.loads(sys.argv[1])))
