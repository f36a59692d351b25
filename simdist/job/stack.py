"""The user's stack: whose model code runs, in which number formats, and with which kernels fused."""

from dataclasses import replace

from simdist.formatting import Aside
from simdist.hardware.gpus import Gpu
from simdist.job.frameworks import NEWEST_YEAR, Traits, timed_attention, usual_attention
from simdist.job.job import Numerics
from simdist.job.model import is_hugging_face
from simdist.job.notes import Notes, filled
from simdist.models.layer import Architecture
from simdist.models.model_code import ModelCode, model_code
from simdist.models.transformer import Transformer
from simdist.scenario.lora_targets import ALL_LINEAR, targets_of
from simdist.scenario.schema import (
    AttentionKernel,
    Scenario,
    Software,
    Training,
    bytes_per_value,
    is_32_bit,
    zero_stage_of,
)


def fill_stack(
    scenario: Scenario, architecture: Architecture, gpu: Gpu, traits: Traits, notes: Notes
) -> Scenario:
    """Takes a scenario with its framework, year and precision. Conflicts and unused keys go to `notes`."""
    scenario = scenario.model_copy(
        update={"software": _fill_code(scenario, architecture, gpu, traits, notes)}
    )
    scenario = scenario.model_copy(update={"training": _fill_formats(scenario, architecture, traits, notes)})
    _refuse_conflicts(scenario, architecture, traits, notes)
    _refuse_impossible_routing(scenario.training, architecture, notes)
    _warn_of_surprises(scenario, architecture, traits, notes)
    return scenario


def code_of(software: Software, traits: Traits) -> ModelCode:
    """The code that a `software` block with its year stands for."""
    assert software.year
    switches = {
        "fused_kernels": software.fused_kernels,
        "unfused_kernels": software.fused_kernels is False,
        "compiled": software.compiled,
    }
    name = "transformers" if software.model_code == "transformers" else traits.model_code
    code = model_code(name, software.year, tuple(switch for switch, is_on in switches.items() if is_on))
    return replace(code, loss=code.fused_loss) if software.fused_loss else code


def has_fine_tuning_code(software: Software) -> bool:
    """Whether a filled block has Hugging Face's or torchtune's, which trainers shard but do not split."""
    return software.model_code == "transformers" or software.trainer == "torchtune"


def make_numerics(scenario: Scenario, traits: Traits) -> Numerics:
    """Takes a scenario whose stack is filled."""
    training, value = scenario.training, bytes_per_value(scenario.training.precision)
    assert training.optimizer
    is_cast = gathers_narrow(scenario, traits)
    update = value if training.master_weights == "none" else 4
    # An offloaded optimizer needs its own copy of the weights, unless they wait on the host too.
    has_master = (traits.master_weights and update > value) or (
        training.offload and not training.offload_weights
    )
    weight = value if has_master or traits.master_weights else update
    is_halved = traits.keeps_gradients_as_sent and scenario.sync.compression.kind == "fp16"
    return Numerics(
        optimizer=training.optimizer,
        value_bytes=value,
        weight_bytes=weight,
        layer_bytes=value if is_cast else weight,
        gradient_bytes=value if is_halved else usual_gradient_bytes(scenario, traits),
        update_bytes=update,
        has_master=has_master,
        narrows_frozen=is_cast and not traits.master_weights and training.is_base_wide,
        is_fused=bool(scenario.software.fused_optimizer),
    )


def usual_gradient_bytes(scenario: Scenario, traits: Traits) -> int:
    """Of a gradient as it is summed, if nothing compresses it."""
    training = scenario.training
    is_narrow = traits.master_weights and (
        training.precision == "fp16" or zero_stage_of(scenario.sync.sharding) >= traits.narrow_gradients_from
    )
    return bytes_per_value(training.precision) if is_narrow or training.master_weights == "none" else 4


def uses_fsdp(scenario: Scenario, traits: Traits) -> bool:
    """Whether PyTorch's FSDP shards the job, which it does to the weights at either level."""
    return traits.has_fsdp and scenario.sync.sharding in ("zero2", "zero3")


def gathers_narrow(scenario: Scenario, traits: Traits) -> bool:
    """Whether weights are cast as they are gathered, so that no layer sees one in 32 bits."""
    return uses_fsdp(scenario, traits) or scenario.sync.sharding == "zero3"


def refusals(scenario: Scenario, traits: Traits) -> list[tuple[str, str]]:
    """Each key that asks for what a framework of these traits refuses, with its reason."""
    software, training, sync = scenario.software, scenario.training, scenario.sync
    parallel = scenario.parallel
    is_piped, splits_gradients = parallel.pipeline > 1, sync.sharding in ("zero2", "zero3")
    asked = {
        "transformers": ("software.model_code", software.model_code == "transformers"),
        "quantized": ("training.base_weights", training.quantized),
        "optimizer_in_backward": ("training.optimizer_in_backward", training.optimizer_in_backward),
        "keep_gradients": ("sync.keep_gradients", sync.keep_gradients and splits_gradients),
        "pipeline+sharded_gradients": ("sync.sharding", is_piped and splits_gradients),
        "offload_unsharded_weights": (
            "training.offload_weights",
            training.offload_weights and sync.sharding != "zero3",
        ),
        "experts+tensor_alone": (
            "parallel.sequence",
            parallel.tensor > 1 and parallel.split_experts is not None and parallel.sequence is False,
        ),
        "offload+adam-8bit": ("training.optimizer", training.offload and training.optimizer == "adam-8bit"),
    }
    return [
        (key, traits.refusals[need])
        for need, (key, is_asked) in asked.items()
        if is_asked and need in traits.refusals
    ]


def _fill_code(
    scenario: Scenario, architecture: Architecture, gpu: Gpu, traits: Traits, notes: Notes
) -> Software:
    software, parallel = scenario.software, scenario.parallel
    if not isinstance(architecture, Transformer):
        notes.unused(
            "software",
            software,
            "model_code fused_loss fused_kernels keeps_outputs expert_dispatch",
            "on this model",
        )
        return filled(software, fused_optimizer=traits.fused_optimizer)
    is_split = parallel.tensor * parallel.pipeline > 1
    is_usual = traits.runs_transformers == "always" or (
        traits.runs_transformers == "unsplit" and not is_split
    )
    software = filled(
        software, model_code="transformers" if is_hugging_face(scenario.model) and is_usual else "native"
    )
    software = filled(software, attention=_usual_attention(scenario, software, architecture, gpu, notes))
    code = code_of(software.model_copy(update={"compiled": False}), traits)
    is_gpt_on_flash = software.attention != "standard" and not (
        architecture.shape.gated or architecture.shape.encoder
    )
    if parallel.expert == 1:
        notes.unused("software", software, "expert_dispatch", "without parallel.expert")
    return filled(
        software,
        fused_loss=code.loss_from_flash and is_gpt_on_flash,
        # Without mixed precision, the loop is taken to be the user's own, and not the Trainer's.
        keeps_outputs=scenario.training.kbit_upcast == "fp32",
        fused_kernels=code.fused_kernels,
        fused_optimizer=(traits.fused_optimizer or code.fused_optimizer) and not gpu.is_cpu,
        expert_dispatch="alltoall" if parallel.expert > 1 else None,
    )


def _usual_attention(
    scenario: Scenario, software: Software, model: Transformer, gpu: Gpu, notes: Notes
) -> AttentionKernel:
    assert software.year
    has_flash = not is_32_bit(scenario.training.precision) and usual_attention(gpu, NEWEST_YEAR) != "standard"
    usual = usual_attention(gpu, software.year) if has_flash else "standard"
    if software.model_code == "transformers":
        # Since 2024 it calls PyTorch's attention, whose other fused kernel takes all but grouped queries.
        is_fused = software.year >= 2024 and (has_flash or model.shape.kv_heads == model.shape.heads)
        usual = "flash2" if is_fused and model.shape.style.has_sdpa else "standard"
    if software.attention not in (None, timed_attention(software.attention, gpu)):
        notes.warn(f"flash3 needs Hopper or later; on {gpu.name} it is timed as flash2.")
    if (software.attention or usual) != "standard" and not has_flash:
        notes.warn(Aside("Fused attention is timed from 16-bit kernels on Ampere and later, so roughly."))
    return usual


def _fill_formats(scenario: Scenario, architecture: Architecture, traits: Traits, notes: Notes) -> Training:
    training = scenario.training
    if (saved := architecture.training_defaults.saved_quantized) and has_fine_tuning_code(scenario.software):
        if training.lora_rank:
            training = notes.assume("training", training, "base_weights", saved, f"{saved}, as it was saved")
        else:
            notes.warn(
                "The checkpoint is quantized, which only adapters can train; set training.lora_rank. "
                "This is for full training of the original model."
            )
    if training.lora_rank:
        is_quantized = bool(training.quantized)
        # Adapters beside a 16-bit base need no autocast, since PEFT casts around them.
        autocast = (is_quantized and training.kbit_upcast == "autocast") or training.base_weights == "fp32"
        autocast |= scenario.software.model_code == "native" and not is_quantized  # only PEFT does so
        kbit_upcast = "none" if is_quantized else None
        training = filled(training, lora_targets=ALL_LINEAR, kbit_upcast=kbit_upcast, autocast=autocast)
        if not is_quantized and training.kbit_upcast != "none":
            notes.unused("training", training, "kbit_upcast", "unless training.base_weights is nf4 or int8")
    else:
        notes.unused(
            "training",
            training,
            "lora_targets lora_dropout kbit_upcast",
            "without training.lora_rank",
        )
        if training.autocast != (training.master_weights != "none"):
            notes.unused("training", training, "autocast", "without training.lora_rank")
    if is_32_bit(training.precision):
        if training.master_weights == "none":
            notes.unused("training", training, "master_weights", f"in {training.precision}")
        return training
    # transformers 5 loads a checkpoint in its own type, and the Trainer leaves it so unless FSDP shards it.
    stays_narrow = (
        code_of(scenario.software, traits).loads_as_saved
        and architecture.training_defaults.is_saved_narrow
        and training.precision == "bf16"
        and not (training.lora_rank or traits.master_weights or uses_fsdp(scenario, traits))
    )
    return filled(training, master_weights="none" if stays_narrow else "fp32")


def _refuse_impossible_routing(training: Training, architecture: Architecture, notes: Notes) -> None:
    if isinstance(architecture, Transformer) and architecture.shape.experts > 1:
        most = architecture.shape.experts / architecture.shape.top_k
        if (training.expert_imbalance or 1) > most:
            cause = f"an expert that got every token would have {most:g} times the mean; 20% more is 1.2"
            notes.refuse("training.expert_imbalance", cause)


def _refuse_conflicts(scenario: Scenario, architecture: Architecture, traits: Traits, notes: Notes) -> None:
    training, sync, is_piped = scenario.training, scenario.sync, scenario.parallel.pipeline > 1
    is_quantized = bool(training.quantized)
    for key, cause in refusals(scenario, traits):
        cause = f"{scenario.software.framework} {cause}"
        if key == "parallel.sequence":  # simdist itself wrote this into scenarios that people keep
            notes.warn(f"{key} is false, and {cause}; the job is timed as written.")
        else:
            notes.refuse(key, cause)
    conflicts = (
        (
            "training.base_weights",
            is_quantized and not training.lora_rank,
            "quantized weights cannot be trained; add adapters with training.lora_rank, or else load a "
            "checkpoint that is not quantized",
        ),
        (
            "training.lora_targets",
            training.lora_rank
            and isinstance(architecture, Transformer)
            and not architecture.can_adapt(targets_of(training.lora_targets or ALL_LINEAR)),
            "the model has none of these matrices",
        ),
        (
            "software.fused_loss",
            _is_fused_with_head(scenario, traits) and "head" in targets_of(training.lora_targets or ""),
            "Liger's loss reads the head's weights itself, and would skip the head's adapter",
        ),
        (
            "training.objective",
            training.objective != "plain"
            and not (isinstance(architecture, Transformer) and architecture.shape.lm_head),
            "pairs of sequences need a language model",
        ),
        (
            "training.packing",
            training.packing and training.objective != "plain",
            "pairs of sequences cannot be packed",
        ),
        ("training.offload_weights", training.offload_weights and is_piped, "not modelled with a pipeline"),
        (
            "training.offload_weights",
            training.offload_weights and sync.kind != "allreduce",
            "it needs sync.kind: allreduce",
        ),
        (
            "training.offload_activations",
            training.offload_activations and is_piped,
            "not modelled with a pipeline",
        ),
        (
            "training.optimizer_in_backward",
            training.optimizer_in_backward and sync.kind == "ps",
            "the servers run the optimizer",
        ),
    )
    for key, applies, cause in conflicts:
        if applies:
            notes.refuse(key, cause)


def _is_fused_with_head(scenario: Scenario, traits: Traits) -> bool:
    return bool(scenario.training.lora_rank) and code_of(scenario.software, traits).loss == "with-head"


def _warn_of_surprises(scenario: Scenario, architecture: Architecture, traits: Traits, notes: Notes) -> None:
    training = scenario.training
    notes.warnings += scenario.software.caveats
    if not (training.quantized or training.lora_rank):
        notes.unused("training", training, "base_weights", "without training.lora_rank")
    if training.is_base_wide and traits.master_weights and not is_32_bit(training.precision):
        key, framework = "kbit_upcast" if training.quantized else "base_weights", scenario.software.framework
        notes.unused(
            "training", training, key, f"on the weights under {framework}, which casts them to 16 bits"
        )
    if scenario.parallel.expert == 1:
        notes.unused("parallel", scenario.parallel, "expert_overlap", "without parallel.expert")
        notes.unused("training", training, "expert_imbalance", "without parallel.expert")
    elif training.expert_imbalance is None:
        notes.assumed["training.expert_imbalance"] = "1"
    if training.recompute == "full":
        notes.unused("training", training, "recompute_layers", "where training.recompute is full")
    if uses_fsdp(scenario, traits) and training.offload != training.offload_weights:
        notes.warn(
            "FSDP's own CPU offload moves the weights and the optimizer together. For that, set both "
            "training.offload and training.offload_weights."
        )
    is_grouped = "expert" in architecture.features and code_of(scenario.software, traits).experts == "grouped"
    if not (is_grouped and training.quantized):
        notes.unused("training", training, "quantized_experts", "without transformers 5's experts in QLoRA")
    elif not (training.quantized_experts or architecture.training_defaults.saved_quantized):
        notes.assumed["training.quantized_experts"] = "false"
