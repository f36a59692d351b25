"""Which program a job is launched with."""

from simdist.job.model import find_model
from simdist.job.resolve import resolve
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Scenario
from simdist.studies.search.launch.megatron import megatron_launch
from simdist.studies.search.launch.record import Launch, UnlaunchableError
from simdist.studies.search.launch.torchtitan import torchtitan_launch


def launch_of(scenario: Scenario) -> Launch:
    """The arguments that start exactly this job in Megatron-LM or torchtitan, or the reason why none do."""
    written, resolved = scenario, resolve(scenario)
    scenario, framework = resolved.scenario, resolved.scenario.software.framework
    model = find_model(scenario.model)[1]
    if type(model) is not Transformer or model.shape.encoder or scenario.training.lora_rank:
        reason = "Megatron-LM's and torchtitan's arguments are given for pretraining a decoder"
        if framework == "megatron":
            reason += "; to search for another framework, set software.framework"
        return Launch(reason=reason)
    if framework not in ("megatron", "pytorch") or scenario.sync.kind != "allreduce":
        how = framework if scenario.sync.kind == "allreduce" else f"sync.kind: {scenario.sync.kind}"
        return Launch(reason=f"it was timed for {how}, and not for Megatron-LM or torchtitan")
    if scenario.software.model_code == "transformers":
        return Launch(
            reason="it was timed for Hugging Face's model code; for Megatron-LM's or torchtitan's, "
            "set software.model_code: native"
        )
    try:
        return (megatron_launch if framework == "megatron" else torchtitan_launch)(written, resolved)
    except UnlaunchableError as error:
        return Launch(reason=str(error))
