"""How a scenario runs its model: all that the model's layers depend on."""

from dataclasses import replace

from simdist.job.defaults import CompletedScenario
from simdist.job.stack import code_of, gathers_narrow, make_numerics
from simdist.job.wiring import domain_gpus
from simdist.models.block_scaling import RECIPES
from simdist.models.layer import LayerConfig
from simdist.scenario.lora_targets import targets_of


def make_layer_config(completed: CompletedScenario) -> LayerConfig:
    """The sizes, degrees, formats and kernels of the scenario's layers."""
    scenario, layout, traits = completed.scenario, completed.layout, completed.traits
    training, software, parallel = scenario.training, scenario.software, scenario.parallel
    numerics = make_numerics(scenario, traits)
    # Sharding and a master copy's owner hand every weight to its layer in 16 bits.
    casts_all = gathers_narrow(scenario, traits) or traits.master_weights
    wide_weights = numerics.layer_bytes > numerics.value_bytes
    code = code_of(software, traits)
    scaling = RECIPES.get((code.scales_blocks_with, training.precision))
    if scaling and scenario.sync.sharding == "zero3":  # no weight stays whole, so no copy of one does
        scaling = replace(scaling, weights="each pass")
    elif scaling and scaling.weights == "instead" and scenario.sync.sharding == "none":
        scaling = replace(scaling, weights="beside")  # only a distributed optimizer gathers the copies
    return LayerConfig(
        micro_batch=layout.micro_batch * training.sequences,
        value_bytes=numerics.value_bytes,
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
        target_len=training.target_len or 0,
        recompute=training.recompute,
        fused_attention=software.attention != "standard",
        compiled=software.compiled,
        code=code,
        wide_weights=wide_weights,
        wide_frozen=training.is_base_wide and not casts_all,
        quantized=training.quantized,
        scaling=scaling,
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
        expert_imbalance=min(training.expert_imbalance or 1.0, layout.expert),
        dispatch_nodes=_dispatch_nodes(completed),
        network_over_nvlink=_network_over_nvlink(completed),
    )


def _dispatch_nodes(completed: CompletedScenario) -> int:
    layout, node_gpus = completed.layout, domain_gpus(completed.scenario.cluster, completed.layout.together)
    nodes = min(-(-layout.groups("expert").span // node_gpus), layout.expert)
    return nodes if completed.scenario.software.expert_dispatch == "deepep" else 1


def _network_over_nvlink(completed: CompletedScenario) -> float:
    cluster, nvlink = completed.scenario.cluster, completed.gpu.nvlink_bytes_per_s
    if completed.scenario.software.expert_dispatch != "deepep" or not nvlink:
        return 0.0
    nics_each = (cluster.network.nics or 1) / (cluster.gpus_per_node or 1)
    return (cluster.network.bandwidth or 0.0) * nics_each / nvlink
