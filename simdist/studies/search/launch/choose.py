"""Which program a job is launched with."""

from dataclasses import replace

from simdist.job.model import find_model
from simdist.job.resolve import Resolved, resolve
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.deepspeed import deepspeed_launch
from simdist.studies.search.launch.megatron import megatron_launch
from simdist.studies.search.launch.record import Launch, UnlaunchableError
from simdist.studies.search.launch.torchrun import torchrun_launch
from simdist.studies.search.launch.torchtitan import torchtitan_launch
from simdist.studies.search.launch.trainer_files import trainer_launch, with_flags
from simdist.studies.search.launch.trainers import trainer_run


def launch_of(scenario: Scenario) -> Launch:
    """What starts exactly this job, or the reason why nothing does."""
    try:
        return _launch(scenario, resolve(scenario))
    except UnlaunchableError as error:
        return Launch(reason=str(error))


def _launch(written: Scenario, resolved: Resolved) -> Launch:
    scenario, framework = resolved.scenario, resolved.scenario.software.framework
    if run := trainer_run(written):
        launch = trainer_launch(written, scenario, run)
        if run.before.trainer.name != "torchtitan":
            return launch
        model = find_model(scenario.model)[1]
        assert isinstance(model, Transformer)
        return with_flags(launch, torchtitan_launch(written, resolved, model.shape), run)
    if scenario.sync.kind != "allreduce":
        raise UnlaunchableError(f"launches are given for all-reduce, and not for {scenario.sync.kind}")
    if framework == "deepspeed":
        return deepspeed_launch(written, resolved)
    if framework not in ("megatron", "pytorch"):
        raise UnlaunchableError(f"launches are given for PyTorch, Megatron and DeepSpeed, not {framework}")
    return _native_launch(written, resolved)


def _native_launch(written: Scenario, resolved: Resolved) -> Launch:
    """For a framework's own model code. Where torchtitan falls short, a script can do all but experts."""
    model = find_model(resolved.scenario.model)[1]
    shape = model.shape if type(model) is Transformer else None
    if resolved.scenario.software.framework == "megatron":
        if not shape:
            raise UnlaunchableError("Megatron-LM's arguments are given only for a decoder or an encoder")
        return megatron_launch(written, resolved, shape)
    if not (shape and shape.gated):  # as all of torchtitan's models are
        return torchrun_launch(written, resolved)
    try:
        return torchtitan_launch(written, resolved, shape)
    except UnlaunchableError as lack:
        if resolved.job.layout.expert > 1:
            raise
        launch = torchrun_launch(written, resolved)
        return replace(launch, notes=(f"This takes a script, as {lack}.", *launch.notes))
