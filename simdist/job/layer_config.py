"""How a scenario runs its model: all that the model's layers depend on."""

from simdist.job.defaults import CompletedScenario
from simdist.job.stack import code_of, make_numerics, uses_fsdp
from simdist.models.layer import LayerConfig
from simdist.scenario.lora_targets import targets_of


def make_layer_config(completed: CompletedScenario) -> LayerConfig:
    """The sizes, degrees, formats and kernels of the scenario's layers."""
    scenario, layout, traits = completed.scenario, completed.layout, completed.traits
    training, software, parallel = scenario.training, scenario.software, scenario.parallel
    numerics = make_numerics(scenario, traits)
    # FSDP and a master copy's owner hand every weight to its layer in 16 bits.
    casts_all = uses_fsdp(scenario, traits) or traits.master_weights
    wide_weights = numerics.layer_bytes > numerics.value_bytes
    return LayerConfig(
        micro_batch=layout.micro_batch * training.sequences,
        value_bytes=numerics.value_bytes,
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
        target_len=training.target_len or 0,
        recompute=training.recompute,
        fused_attention=software.attention != "standard",
        compiled=software.compiled,
        code=code_of(software, traits),
        wide_weights=wide_weights,
        wide_frozen=training.is_base_wide and not casts_all,
        quantized=training.quantized,
        autocast=bool(training.autocast) if training.lora_rank else wide_weights,
        lora_rank=training.lora_rank,
        lora_targets=targets_of(training.lora_targets or "") if training.lora_rank else frozenset(),
        lora_dropout=training.lora_dropout > 0,
        keeps_outputs=bool(software.keeps_outputs),
        has_reference=training.objective == "dpo",
        tensor=layout.tensor,
        context=layout.context,
        expert=layout.expert,
        expert_tensor=layout.expert_tensor,
        sequence=bool(parallel.sequence),
        tensor_overlap=parallel.tensor_overlap,
        dispatch_nodes=_dispatch_nodes(completed),
    )


def _dispatch_nodes(completed: CompletedScenario) -> int:
    layout, node_gpus = completed.layout, completed.scenario.cluster.gpus_per_node or 1
    nodes = min(-(-layout.groups("expert").span // node_gpus), layout.expert)
    return nodes if completed.scenario.software.expert_dispatch == "deepep" else 1
