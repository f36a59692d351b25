"""Fills in every key that a scenario leaves out, with what a practitioner would assume."""

from dataclasses import dataclass

from simdist.hardware.gpus import Gpu
from simdist.job.cluster import check_precision, fill_cluster
from simdist.job.frameworks import (
    NEWEST_YEAR,
    Traits,
    traits_of,
)
from simdist.job.layout import Layout, check_batch_is_in_samples, fill_parallel, make_layout
from simdist.job.lengths import longest_sample
from simdist.job.model import check_features, find_model
from simdist.job.notes import Notes, filled
from simdist.job.replay import as_captured, as_timed, check_unchanged
from simdist.job.stack import fill_stack, has_fine_tuning_code, refusals, uses_fsdp
from simdist.job.sync import fill_sync, in_process, uses_network
from simdist.models.capture import Capture
from simdist.models.layer import Architecture
from simdist.models.profile import Profile
from simdist.models.transformer import Transformer
from simdist.scenario.keys import NETWORK, is_within
from simdist.scenario.schema import Model, Parallel, Precision, Scenario, Software, Training

ASYNCHRONOUS_JITTER = 0.05  # without any, workers would stay in a lockstep that real ones never keep
_NARROWEST_EXPERT_SHARD = 1024  # fine-grained experts are kept whole, as their products are small already


@dataclass(frozen=True)
class CompletedScenario:
    """A scenario with its defaults filled in, and what its names stand for."""

    scenario: Scenario
    architecture: Architecture
    gpu: Gpu
    traits: Traits
    layout: Layout

    @property
    def timed_profile(self) -> Profile | None:
        """The model, if it is a profile of measured times rather than of captured kernels."""
        model = self.architecture
        return model if isinstance(model, Profile) and not model.captured else None


def fill(given: Scenario, notes: Notes) -> CompletedScenario:
    """Fills in every default. Raises `ScenarioError`, or `LayoutError` if only this size is at fault."""
    scenario, architecture, gpu, traits = fill_unsized(given, notes)
    notes.stop_if_refused()
    if given.training.accumulation is None:  # one that agrees with the batch shows that it is meant
        gpus = scenario.cluster.gpus
        seq_len = architecture.training_defaults.seq_len and scenario.training.seq_len
        check_batch_is_in_samples(given.training.global_batch, seq_len, gpus)
    layout = make_layout(scenario, architecture.training_defaults.micro_batch)
    scenario = with_batch(scenario, layout)
    _note_assumptions(given, scenario, traits, notes)
    return CompletedScenario(scenario, architecture, gpu, traits, layout)


def fill_unsized(given: Scenario, notes: Notes) -> tuple[Scenario, Architecture, Gpu, Traits]:
    """Fills in every key but the batch's, which needs a layout that works. Conflicts are left in `notes`."""
    model, architecture = find_model(given.model)
    if not isinstance(architecture, Capture):
        return _fill_around(given, model, architecture, notes)
    scenario, _, gpu, traits = _fill_around(as_captured(given, architecture), model, architecture, notes)
    check_unchanged(given, scenario, architecture, gpu)
    return scenario, as_timed(architecture, scenario.cluster), gpu, traits


def _fill_around(
    given: Scenario, model: Model, architecture: Architecture, notes: Notes
) -> tuple[Scenario, Architecture, Gpu, Traits]:
    cluster, gpu = fill_cluster(given.cluster, notes)
    check_features(given, architecture, notes)
    parallel = fill_parallel(
        _with_expert_split(given.parallel, architecture, notes), "sequence" in architecture.features, notes
    )
    laid_out = given.model_copy(update={"parallel": parallel})
    framework = given.software.framework or _usual_framework(laid_out, architecture)
    year = given.software.year or traits_of(framework).newest
    traits = traits_of(framework, year)
    scenario = laid_out.model_copy(
        update={
            "model": model,
            "cluster": filled(cluster, jitter=None if given.sync.mode == "sync" else ASYNCHRONOUS_JITTER),
            "training": _fill_training(_with_cap(given), architecture, gpu, notes),
            "software": given.software.model_copy(update={"framework": framework, "year": year}),
        }
    )
    scenario = fill_stack(scenario, architecture, gpu, traits, notes)
    scenario = scenario.model_copy(update={"sync": fill_sync(scenario, gpu, traits, notes)})
    software = _with_launcher(scenario, traits, notes)
    return scenario.model_copy(update={"software": software}), architecture, gpu, traits


def with_batch(scenario: Scenario, layout: Layout) -> Scenario:
    """`scenario`, with the batch that `layout` trains on."""
    training = filled(
        scenario.training,
        micro_batch=layout.micro_batch,
        accumulation=layout.micro_batches,
        global_batch=layout.global_batch,
    )
    return scenario.model_copy(update={"training": training})


def _with_expert_split(parallel: Parallel, architecture: Architecture, notes: Notes) -> Parallel:
    if not isinstance(architecture, Transformer) or architecture.shape.experts == 1 or parallel.tensor == 1:
        notes.unused("parallel", parallel, "split_experts", "without both experts and parallel.tensor")
        return parallel.model_copy(update={"split_experts": None})
    narrow = architecture.shape.ffn < _NARROWEST_EXPERT_SHARD * parallel.tensor
    return filled(parallel, split_experts=parallel.expert == 1 or not narrow, sequence=True)


def _usual_framework(scenario: Scenario, architecture: Architecture) -> str:
    parallel = scenario.parallel
    split = parallel.tensor * parallel.pipeline * parallel.context * parallel.expert > 1
    plain_sync = scenario.sync.kind == "allreduce" and scenario.sync.sharding in ("none", "zero1")
    is_possible = not refusals(scenario, traits_of("megatron"))
    return (
        "megatron"
        if split and plain_sync and is_possible and "attention" in architecture.features
        else "pytorch"
    )


def _with_launcher(scenario: Scenario, traits: Traits, notes: Notes) -> Software:
    software, sync, year = scenario.software, scenario.sync, scenario.software.year
    assert year
    if year > NEWEST_YEAR:
        notes.warn(f"Nothing is known of software after {NEWEST_YEAR}; it is taken to be no faster.")
    one_process = sync.transport == "copy" or (
        traits.drives_node and sync.kind == "ps" and sync.mode == "sync"
    )
    return filled(software, launcher="per-node" if one_process else "per-gpu")


def _with_cap(given: Scenario) -> Training:
    """A trainer that is given no cap cuts nothing."""
    return filled(given.training, seq_len=longest_sample(given.training) if given.software.trainer else None)


def _fill_training(given: Training, architecture: Architecture, gpu: Gpu, notes: Notes) -> Training:
    training_defaults = architecture.training_defaults
    precision = given.precision or _usual_precision(architecture, gpu)
    check_precision(precision, gpu, notes)
    return filled(
        given,
        image_size=training_defaults.image_size,
        seq_len=training_defaults.seq_len,
        target_len=training_defaults.target_len,
        precision=precision,
        optimizer=training_defaults.optimizer,
    )


def _usual_precision(architecture: Architecture, gpu: Gpu) -> Precision:
    if isinstance(architecture, Profile):
        return architecture.precision or "fp32"
    if architecture.training_defaults.mixed_precision and gpu.mixed_precision:
        return gpu.mixed_precision
    return "tf32" if gpu.tf32_flops else "fp32"


def _note_assumptions(given: Scenario, scenario: Scenario, traits: Traits, notes: Notes) -> None:
    """The defaults that move the answer most."""
    keys = ["software.framework", "training.precision", "training.micro_batch"]
    keys += ["training.seq_len", "training.target_len", "software.model_code", "training.lora_targets"]
    if scenario.software.model_code == "transformers":
        keys += ["training.master_weights", "software.fused_optimizer", "training.kbit_upcast"]
        accumulates_shards = uses_fsdp(scenario, traits) and scenario.training.accumulation != 1
        if accumulates_shards and "keep_gradients" not in given.sync.model_fields_set:
            notes.assumed.setdefault("sync.keep_gradients", "false")
    training = scenario.training
    is_fine_tune = has_fine_tuning_code(scenario.software) or training.lora_rank
    has_known_rows = training.lengths or training.packing or training.pad_to_seq_len
    if is_fine_tune and training.seq_len and not has_known_rows:
        notes.assumed["training.lengths"] = f"every sample has {training.seq_len:,} tokens"
    if scenario.model.profile:  # a profile does not say what trained it
        keys.append("training.optimizer")
    if scenario.parallel.pipeline > 1 and given.training.global_batch is None:
        keys.append("training.accumulation")
    if scenario.sync.kind == "ps" and not in_process(scenario):
        keys.append("sync.transport")
    for key in () if scenario.model.capture else keys:
        section, name = key.split(".")
        value = getattr(getattr(scenario, section), name)
        if value is not None and getattr(getattr(given, section), name) is None:
            notes.assumed[key] = str(value).lower()
    if not uses_network(scenario):
        notes.assumed = {key: text for key, text in notes.assumed.items() if not is_within(key, NETWORK)}
