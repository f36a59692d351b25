"""A trainer's job as a command, the lines to change in its user's file, and the files to put beside that."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from simdist.importing.trainers.editing import ACCELERATE_FILE, changes_between, differing
from simdist.importing.trainers.table import filled_in, table
from simdist.scenario.schema import Scenario, is_narrow
from simdist.scenario.settings import Settings, nested
from simdist.studies.search.launch.record import Launch, UnlaunchableError
from simdist.studies.search.launch.trainers import CHOSEN, FOLLOWING, PASSED_ON, TrainerRun

_NOT_FOR_THE_TRAINER = {
    *(
        "software.trainer",
        "software.trainer_file",
        "software.caveats",
        "software.model_code",
        "software.year",
    ),
    *("training.global_batch", "training.lengths", "training.expert_imbalance"),
    *("parallel.schedule", "parallel.virtual_stages", "parallel.split_experts"),
}
# liger_kernel_config is one too, but the parser of transformers 5.27 cannot read it.
_TRAINING_ARGUMENTS = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16", "tf32", "optim"),
    *("gradient_checkpointing", "gradient_checkpointing_kwargs", "torch_compile", "ddp_bucket_cap_mb"),
    *("use_liger_kernel", "accelerator_config", "deepspeed"),
}
_PACKAGES = {
    "liger": "liger-kernel",
    "bnb": "bitsandbytes",
    "load_in": "bitsandbytes",
    "adamw_torch_8bit": "torchao",
}
_PACKAGES |= {"quantization_bit": "bitsandbytes", "torchao": "torchao", "deepspeed": "DeepSpeed"}
_FIRST_NODE, _PORT = "FIRST_NODE", 29500


def trainer_launch(written: Scenario, filled: Scenario, run: TrainerRun) -> Launch:
    """Without a file of the user's, the Trainer takes arguments, and `changes` are for the script to make.

    Raises `UnlaunchableError` if the trainer would not multiply in the narrow format that was timed.
    """
    trainer, changes = run.before.trainer, changes_between(run.before, run.after)
    if is_narrow(precision := filled.training.precision) and any(
        differing(run.after, run.job, ["training.precision"])
    ):
        raise UnlaunchableError(f"{trainer.title} has no way to say training.precision: {precision}")
    file = written.software.trainer_file if "file.name" in run.before.document.values else None
    packages = dict.fromkeys(
        package
        for key, value in changes.items()
        for sign, package in _PACKAGES.items()
        if value and sign in f"{key} {value}"
    )
    row = table("trainers")[trainer.name]
    names = {
        "file": file or f"YOUR_FILE.{'toml' if trainer.name == 'torchtitan' else 'yaml'}",
        "recipe": _recipe(run),
        "method": _method(filled),
    }
    script, arguments = (
        [filled_in(word, names.get) for word in row[part]] for part in ("script", "arguments")
    )
    if trainer.name == "transformers" and not file:
        batch = {
            trainer.copies[key]: run.job[key] for key in ("training.micro_batch", "training.accumulation")
        }
        batch |= (
            {run.job["derived.precision"]: True} if run.job["derived.precision"] in ("bf16", "fp16") else {}
        )
        flags = {key: one for key, one in changes.items() if key.partition(".")[0] in _TRAINING_ARGUMENTS}
        arguments, changes = _words(batch | flags), {key: changes[key] for key in changes if key not in flags}
    elif not file:
        file = names["file"]
    return Launch(
        trainer.title,
        tuple(arguments),
        omitted=_omitted(written, run),
        environment=_environment(filled),
        notes=tuple(_notes(filled, run, list(packages))),
        command=(*_launcher(filled, run), *script),
        file=file,
        changes=changes,
        files={name: _text(name, content) for name, content in run.configurations.items()},
    )


def with_flags(launch: Launch, flags: Launch, run: TrainerRun) -> Launch:
    """A torchtitan file's launch, with what only the `flags` for the same job say: stages and experts."""
    changes: dict[str, Any] = {}
    for word in flags.arguments:
        if word.startswith("--"):
            changes[key := word[2:]] = []
        else:
            changes[key].append(int(word) if word.isdecimal() else None if word == "None" else word)
    wanted = tuple(f"parallelism.{part}" for part in ("pipeline", "module", "expert", "context"))
    if any(key.startswith("quantize.grouped_mm") for key in changes):
        wanted += ("model.converters", "quantize.")
    entries = (_as_toml(key, words) for key, words in changes.items())
    values = {key: value for key, value in entries if key.startswith(wanted)}
    more = changes_between(run.before, replace(run.after, document=run.after.document.edited(values)))
    idle = {key for key, value in values.items() if value == run.before.value(key)}
    return replace(
        launch,
        changes={key: value for key, value in more.items() if key not in idle},
        omitted=tuple(key for key in launch.omitted if key != "parallel.expert_overlap"),
    )


def _as_toml(flag: str, words: list[Any]) -> tuple[str, Any]:
    """The key and the value that stand for one of torchtitan's flags in its file."""
    if not words:
        return flag.replace(".no-", "."), ".no-" not in flag
    if "module_fqns" in flag:
        return flag, [part.split(",") for part in words]
    return flag, words[0].split(",") if flag.endswith(("fqns", "converters")) else words[0]


def _launcher(filled: Scenario, run: TrainerRun) -> tuple[str, ...]:
    nodes, each = filled.cluster.nodes, filled.cluster.gpus_per_node
    if ACCELERATE_FILE in run.configurations:
        meeting = f" --machine_rank NODE_RANK --main_process_ip {_FIRST_NODE} --main_process_port {_PORT}"
        return tuple(f"accelerate launch --config_file {ACCELERATE_FILE}{meeting * (nodes > 1)}".split())
    program = "tune run" if run.before.trainer.name == "torchtune" else "torchrun"
    if _recipe(run).endswith("single_device") and program == "tune run":
        return tuple(program.split())
    meeting = f" --nnodes {nodes} --rdzv_backend c10d --rdzv_endpoint {_FIRST_NODE}:{_PORT}"
    return tuple(f"{program} --nproc_per_node {each}{meeting * (nodes > 1)}".split())


def _recipe(run: TrainerRun) -> str:
    """torchtune's: the one that the file's comments name, or else the usual one, for this many GPUs."""
    named, kinds = str(run.before.value("file.recipe")), ("_single_device", "_distributed")
    method = "finetune" if run.job["training.objective"] == "plain" else "dpo"
    usual = f"{'lora' if run.job['training.lora_rank'] else 'full'}_{method}"
    is_named = named.endswith(kinds) and named.startswith(("qat", "knowledge"))
    stem = named.removesuffix(kinds[0]).removesuffix(kinds[1]) if is_named else usual
    return stem + kinds[run.job["derived.fsdp"]]


def _method(filled: Scenario) -> str:
    """TRL's script. Its other methods for pairs cannot be told apart."""
    return {"plain": "sft", "dpo": "dpo"}.get(filled.training.objective, "YOUR_METHOD")


def _words(flags: Mapping[str, Any]) -> list[str]:
    """As HfArgumentParser takes them: a block is JSON."""
    pairs = (
        (f"--{name}", one if isinstance(one, str) else json.dumps(one)) for name, one in nested(flags).items()
    )
    return [word for pair in pairs for word in pair]


def _omitted(written: Scenario, run: TrainerRun) -> tuple[str, ...]:
    sections = {"software", "training", "parallel", "sync"}
    tuning = Settings(written.model_dump(mode="json", include=sections, exclude_defaults=True)).values
    asked = (*CHOSEN, *FOLLOWING, *PASSED_ON)
    unknown = [key for key in tuning if key not in asked and key not in _NOT_FOR_THE_TRAINER]
    unmet = differing(run.after, run.job, (*PASSED_ON, "sync.compression.kind"))
    return tuple(dict.fromkeys([*unknown, *run.forced, *(key for key in unmet if key in tuning)]))


def _environment(filled: Scenario) -> dict[str, str]:
    """accelerate 1.16 (state.py) refuses to start on an RTX 40 with an old driver unless both are off."""
    cluster = filled.cluster
    if cluster.gpus == 1 or cluster.interconnect.p2p is not False:
        return {}
    uses_rdma = cluster.nodes > 1 and cluster.network.kind != "ethernet"
    return {"NCCL_P2P_DISABLE": "1"} | ({} if uses_rdma else {"NCCL_IB_DISABLE": "1"})


def _notes(filled: Scenario, run: TrainerRun, packages: list[str]) -> Iterator[str]:
    own = run.before.deepspeed_keys
    left = [key for key in ("optimizer", "scheduler", "gradient_clipping") if own.get(key, "auto") != "auto"]
    if left and not run.after.deepspeed:
        yield f"Give the trainer what your DeepSpeed configuration set: {', '.join(left)}."
    if packages:
        yield f"It needs {', '.join(packages)}."
    if filled.cluster.nodes > 1:
        yield f"Run it on each node, with the first one's address for {_FIRST_NODE}."
    if filled.training.offload:
        yield "Set OMP_NUM_THREADS to the cores that each GPU has: the launcher's 1 would slow the optimizer."


def _text(name: str, content: Mapping[str, Any]) -> str:
    if Path(name).suffix == ".json":
        return json.dumps(content, indent=2) + "\n"
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style = (1, 1), False  # in which a bare `no` is false
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(dict(content), text)
    return text.getvalue().partition("---\n")[2]
