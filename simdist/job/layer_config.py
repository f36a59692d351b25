"""How a scenario runs its model: all that the model's layers depend on."""

import math
from dataclasses import replace

from simdist.cost.constants import constants
from simdist.job.defaults import CompletedScenario
from simdist.job.stack import code_of, gathers_narrow, make_numerics
from simdist.job.wiring import domain_gpus
from simdist.models.block_scaling import RECIPES
from simdist.models.layer import LayerConfig, NodeDispatch
from simdist.models.model_code import ModelCode
from simdist.scenario.lora_targets import targets_of
from simdist.scenario.schema import Scenario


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
    is_saved_quantized = bool(completed.architecture.training_defaults.saved_quantized)
    return LayerConfig(
        micro_batch=layout.micro_batch * training.sequences,
        value_bytes=numerics.value_bytes,
        image_size=training.image_size or 0,
        seq_len=training.seq_len or 0,
        target_len=training.target_len or 0,
        recompute=training.recompute,
        remakes_outputs=remakes_outputs(
            scenario, code, has_experts="expert" in completed.architecture.features
        ),
        fused_attention=software.attention != "standard",
        compiled=software.compiled,
        code=code,
        wide_weights=wide_weights,
        wide_frozen=training.is_base_wide and not casts_all,
        quantized=training.quantized,
        # On loading, bitsandbytes replaces only linear modules, which grouped experts are not.
        quantized_experts=training.quantized_experts or is_saved_quantized or code.experts != "grouped",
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
        dispatch=_dispatch(completed),
    )


def remakes_outputs(scenario: Scenario, code: ModelCode, *, has_experts: bool) -> bool:
    """Fused attention keeps no scores, so there is nothing to gain by running it again."""
    is_selective = scenario.training.recompute == "selective" and scenario.software.attention != "standard"
    return is_selective and code.remakes_outputs and has_experts


def _dispatch(completed: CompletedScenario) -> NodeDispatch | None:
    cluster, layout = completed.scenario.cluster, completed.layout
    nodes = min(-(-layout.groups("expert").span // domain_gpus(cluster, layout.together)), layout.expert)
    if completed.scenario.software.expert_dispatch != "deepep" or nodes == 1:
        return None
    network, fitted = cluster.network, constants("links", str(cluster.network.kind))
    bytes_per_s = (network.bandwidth or 0.0) * (network.nics or 1) / (cluster.gpus_per_node or 1)
    return NodeDispatch(
        nodes,
        network_over_nvlink=bytes_per_s / (completed.gpu.nvlink_bytes_per_s or math.inf),
        # DeepEP's own figures come near the payload rate, which NCCL's all-to-all falls short of.
        time_share=fitted["all_to_all_efficiency"],
        least_token_bytes=fitted["token_s"] * bytes_per_s,
    )
