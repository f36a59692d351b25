"""Which program a job is launched with."""

from dataclasses import replace

from simdist.job.model import find_model
from simdist.job.resolve import Resolved, resolve
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.megatron import megatron_launch
from simdist.studies.search.launch.record import Launch, UnlaunchableError
from simdist.studies.search.launch.torchrun import torchrun_launch
from simdist.studies.search.launch.torchtitan import torchtitan_launch


def launch_of(scenario: Scenario) -> Launch:
    """What starts exactly this job, or the reason why nothing does."""
    written, resolved = scenario, resolve(scenario)
    scenario, framework = resolved.scenario, resolved.scenario.software.framework
    if framework not in ("megatron", "pytorch") or scenario.sync.kind != "allreduce":
        how = framework if scenario.sync.kind == "allreduce" else f"sync.kind: {scenario.sync.kind}"
        return Launch(reason=f"it was timed for {how}, and not for Megatron-LM or torchtitan")
    if scenario.software.model_code == "transformers":
        return Launch(
            reason="it was timed for Hugging Face's model code; for Megatron-LM's or torchtitan's, "
            "set software.model_code: native"
        )
    try:
        return _native_launch(written, resolved)
    except UnlaunchableError as error:
        return Launch(reason=str(error))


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
