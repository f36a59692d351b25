"""Megatron-LM of any age, and Megatron-DeepSpeed."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from simdist.files.text import SourceFile
from simdist.importing.imported_file import ImportedFile, is_on, unsupported
from simdist.importing.logs.megatron_hybrids import hybrid_in
from simdist.importing.logs.timed_runs import (
    NUMBER,
    Log,
    LoggedRun,
    Reading,
    by_step,
    imported_log,
    number,
    steady_time,
    whole,
)

_ARGUMENT = re.compile(r"(?<!\S)(\w+) \.{3,}(.*)")
_OF_NEOX = ("...updated", "...default")  # its arguments print alike, but many mean something else
_BANNER = {
    "world_size": r"using world size: (\d+)",
    "tensor_model_parallel_size": r"(?:tensor-|and )model-parallel size: (\d+)",
    "pipeline_model_parallel_size": r"pipeline-model-parallel size: (\d+)",
    "context_parallel_size": r"context-parallel size: (\d+)",
    "vocab_size": r"padded vocab \(size: (\d+)\)",
}
# Arguments that make a model other than a plain decoder (0.21 and before). A config.json can describe these:
_CONFIGURABLE = {
    "multi_latent_attention": "latent attention",
    "moe_shared_expert_intermediate_size": "shared experts",
    "decoder_seq_length": "an encoder and a decoder",
    "mtp_num_layers": "multi-token prediction",
}
_UNMODELLED = {
    "hybrid_override_pattern": "hybrid layers",
    "hybrid_layer_pattern": "hybrid layers",
    "hybrid_attention_ratio": "hybrid layers",
    "is_hybrid_model": "hybrid layers",
    "linear_attention_type": "linear attention",
    "linear_attention_freq": "linear attention",
    "experimental_attention_variant": "linear or sparse attention",
    "attention_output_gate": "gated attention",
    "heterogeneous_layers_config_path": "layers of several sizes",
    "heterogeneous_layers_config_encoded_json": "layers of several sizes",
    "moe_latent_size": "latent experts",
    "moe_shortcut_connection": "shortcuts around its experts",
    "enable_mhc_connections": "several residual streams",
    "wide_residual_num_streams": "several residual streams",
    "retro_add_retriever": "a retriever",
}
_STAGE_PARAMETERS = re.compile(
    r"number of parameters on \(.{0,60}\) model parallel rank \(.*?(\d{1,4})\): (\d{1,15})"
)
_OPTIMIZERS = {"adam": "adam", "sgd": "momentum", "muon": "muon", "dist_muon": "muon"}
_DISPATCHERS = {"alltoall": "alltoall", "alltoall_seq": "alltoall", "flex": "deepep"}
_FSDP_STAGES = {"no_shard": "none", "optim": "zero1", "optim_grads": "zero2"}

_ITERATION = re.compile(r"iteration[ =]\s*(?P<step>\d{1,9})/\s*\d+\s*\|")
# A whole number counts only before a bar, lest it be the first half of one.
_ELAPSED = re.compile(r"elapsedtimeperiteration\(?(ms|s)\)?[:=](\d{1,12}(?:\.\d+|(?=\|)))")
_HEADER = re.compile(r"using world size: |-{4} arguments -{4}")
_LONGEST_RECORD = 1500  # characters
_BATCH = "globalbatchsize"


class _Iteration(NamedTuple):
    reading: Reading  # in seconds
    fields: str  # without spaces, since a terminal may have wrapped the line anywhere

    def field(self, name: str) -> str | None:
        match = re.search(rf"\|(?:{name})[:=]({NUMBER})\|", self.fields)
        return match[1] if match else None


def recognises(file: SourceFile) -> bool:
    """Whether it has an iteration's line with its elapsed time, however a terminal wrapped it."""
    if "iteration" not in file.text or not _ITERATION.search(file.plain):
        return False
    return "elapsed time per iteration" in file.text or any(_records(Log.of(file)))


def read(file: SourceFile) -> ImportedFile:
    """A baseline for each run, with the model and layout from the arguments that it printed."""
    parts = Log.of(file).runs(_HEADER, _ITERATION)
    timed = [(records, _Arguments(part)) for part in parts if (records := list(_records(part)))]
    configs = {arguments.config for _, arguments in timed if arguments.is_whole}
    if len(configs) > 1:
        raise file.refusal(
            "its runs are of several models, with a hybrid among them; split it into a log for each"
        )
    runs = [_run(*one) for one in timed]
    tool = "megatron-deepspeed" if "consumed tokens" in file.text else "megatron"
    imported = imported_log(file, tool, runs, [one.reading for records, _ in timed for one in records], "s")
    return replace(imported, config=next(iter(configs), None))


def _records(log: Log) -> Iterator[_Iteration]:
    starts = list(_ITERATION.finditer(log.text))
    for start, following in zip(starts, [*(one.start() for one in starts[1:]), len(log.text)], strict=False):
        end = min(following, start.end() + _LONGEST_RECORD)
        fields = "|" + "".join(log.text[start.end() : end].split()).replace("_", "")
        elapsed = _ELAPSED.search(fields)
        if elapsed and (value := number(elapsed[2])):
            seconds = value / 1000 if elapsed[1] == "ms" else value
            yield _Iteration(Reading(int(start["step"]), seconds), fields)


def _run(records: list[_Iteration], arguments: "_Arguments") -> LoggedRun:
    newest = next((record for record in reversed(records) if record.field(_BATCH)), records[-1])
    batches, last = [record.field(_BATCH) for record in records], newest.field(_BATCH)
    settled = [record for record, batch in zip(records, batches, strict=True) if batch == last]
    seconds = [reading.value for reading in by_step(one.reading for one in settled)]
    batch = whole(last) or arguments.global_batch
    settings = arguments.settings(uses_deepspeed=bool(newest.field("consumedtokens")))
    settings["training.global_batch"] = batch
    settings["training.seq_len"] = (
        whole(newest.field("actualseqlen")) or arguments.seq_len or _seq_len(newest)
    )
    warnings = arguments.warnings()
    if len(set(batches) - {None}) > 1:
        warnings.append(f"Its batch was ramping up; only the steps at the last size, {batch}, are used.")
    if len(seconds) == 1:
        warnings.append("It has one usable reading, which may include warm-up.")
    facts = arguments.facts() | {
        "seq_len": settings["training.seq_len"],
        "tflops_per_gpu": number(newest.field(r"TFLOPs|throughputperGPU\(TFLOP/s/GPU\)")),
    }
    return LoggedRun(
        steady_time(seconds), None, arguments.gpus, batch, settings, facts, tuple(warnings), paces=seconds
    )


def _seq_len(record: _Iteration) -> int | None:
    tokens, samples = (whole(record.field(name)) for name in ("consumedtokens", "consumedsamples"))
    return tokens // samples if tokens and samples and tokens % samples == 0 else None


class _Arguments:
    """What Megatron prints at its start. A setting is None where the log does not show its argument."""

    def __init__(self, log: Log) -> None:
        banner = {name: log.last(pattern) for name, pattern in _BANNER.items()}
        # The first of each name, since DeepSpeed prints its own settings in the same way later.
        dump = {name: value.strip() for name, value in reversed(_ARGUMENT.findall(log.text))}
        if any(value.endswith(_OF_NEOX) for value in dump.values()):
            dump = {}
        self._values: dict[str, str] = {name: value for name, value in banner.items() if value}
        self._values |= {name: value for name, value in dump.items() if value != "None" or name not in banner}
        self.is_whole = "num_layers" in dump and "hidden_size" in dump
        tokenizer = self._values.get("tokenizer_type", "")
        self._is_bert = "building BERT model" in log.text or tokenizer.startswith("Bert")
        self._held = {int(stage): int(count) for stage, count in _STAGE_PARAMETERS.findall(log.text)}
        self._peak_mib = max(map(float, re.findall(r"max allocated: (\d{1,9}\.\d+)", log.text)), default=0)
        self.gpus = self._count("world_size")
        self.seq_len = self._count("seq_length")
        self.tensor = self._count("tensor_model_parallel_size", "model_parallel_size")
        self.pipeline = self._degree("pipeline_model_parallel_size")
        self.virtual_stages = self._count("virtual_pipeline_model_parallel_size")
        ulysses = self._count("ds_sequence_parallel_size") or 1
        self.context = ulysses if ulysses > 1 else self._degree("context_parallel_size")
        self.micro_batch = self._count("micro_batch_size", "batch_size")
        self.expert = self._count("expert_model_parallel_size", "moe_expert_parallel_size")
        self._experts = self._count("num_experts") or 1
        self.dispatcher = self._values.get("moe_token_dispatcher_type") if (self.expert or 1) > 1 else None
        self._is_gated = self._flag("swiglu", "glu_activation", "quick_geglu")
        unusual = set(filter(self._flag, _UNMODELLED | _CONFIGURABLE))
        self._hybrid = hybrid_in(self._values, unusual, self._is_gated) if self.is_whole else None

    @property
    def config(self) -> str | None:
        """The text of a config.json, for a model that the scenario's own keys cannot describe."""
        return json.dumps(self._hybrid.config, indent=2) + "\n" if self._hybrid else None

    @property
    def replicas(self) -> int | None:
        if not (self.gpus and self.tensor):
            return None
        return self.gpus // (self.tensor * (self.pipeline or 1) * (self.context or 1)) or None

    @property
    def global_batch(self) -> int | None:
        one_pass = self.micro_batch * self.replicas if self.micro_batch and self.replicas else None
        return self._count("global_batch_size", "train_batch_size") or one_pass

    def facts(self) -> dict[str, Any]:
        return {
            "tensor": self.tensor,
            "pipeline": self.pipeline,
            "data": self.replicas,
            "layers": self._count("num_layers"),
            "hidden": self._count("hidden_size"),
            "architecture": self._other_architecture(),
            "trained_parameters": self._parameters(),
            "memory_gib": self._peak_mib / 1024 or None,
        }

    def warnings(self) -> list[str]:
        warnings = unsupported("megatron", self._unmodelled_value)
        if self._precision() == "mxfp8" and self._values.get("fp8_param_gather") == "False":
            warnings.append(
                "Without --fp8-param-gather, it held 2 bytes more for each weight than is counted."
            )
        if self.dispatcher and self.dispatcher not in _DISPATCHERS:
            warnings.append(f"Its token dispatcher, {self.dispatcher}, is timed as all-to-alls.")
        if self.replicas and (printed := self._count("data_parallel_size")) not in (None, self.replicas):
            warnings.append(
                f"It has {printed} replicas, but its GPUs and degrees come to {self.replicas}; "
                "set the `parallel` keys yourself."
            )
        if self._hybrid:
            warnings += self._hybrid.warnings
        elif other := self._other_architecture():
            instead = (
                "import its config.json too if it has one, or give model.parameters or model.profile"
                if other in _UNMODELLED.values()
                else "import its config.json too"
            )
            warnings.append(f"Its model has {other}, so its shape is not read: {instead}.")
        if self._experts > 1 and self._values.get("moe_grouped_gemm") == "False":
            warnings.append("Its experts ran one by one, without --moe-grouped-gemm, but are timed together.")
        if not self.tensor:
            warnings.append(
                "It lacks the arguments that Megatron prints at the start, so the run is taken to have the "
                "scenario's model and `parallel` keys."
            )
        return warnings

    def settings(self, uses_deepspeed: bool) -> dict[str, Any]:
        uses_deepspeed = is_on(self._values.get("deepspeed", uses_deepspeed))
        settings = {"software.framework": "deepspeed" if uses_deepspeed else "megatron", **self._parallel()}
        settings["software.model_code"] = "native"  # also beside a config.json
        if not self.is_whole:
            return settings
        overlap = self._values.get("overlap_grad_reduce")
        return {
            **self._model(),
            **settings,
            "software.attention": None if self._fuses_attention() else "standard",
            "software.fused_loss": self._fuses_loss() or None,
            "software.expert_dispatch": _DISPATCHERS.get(self.dispatcher or ""),
            "software.cuda_graphs": self._flag("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"),
            "training.micro_batch": self.micro_batch,
            "training.precision": self._precision(),
            "training.optimizer": self._optimizer(),
            **self._recomputation(),
            "training.expert_imbalance": 1 if self._with_experts("moe_router_force_load_balancing") else None,
            "training.offload": self._flag("cpu_optimizer", "optimizer_cpu_offload"),
            "sync.sharding": self._sharding(uses_deepspeed),
            "sync.shard_group": self._shard_group(),
            "sync.bucket": self._bucket(),
            "sync.overlap": None if overlap is None else is_on(overlap),
            "sync.compression.kind": "fp16" if self._flag("grad_reduce_in_bf16") else None,
        }

    def _model(self) -> dict[str, Any]:
        if self._other_architecture():
            return self._hybrid.settings if self._hybrid else {}
        sizes = {
            "model.layers": self._count("num_layers"),
            "model.hidden": self._count("hidden_size"),
            "model.heads": self._count("num_attention_heads"),
            "model.head_dim": self._count("kv_channels"),
            "model.ffn": self._count("ffn_hidden_size"),
            "model.vocab": self._count("vocab_size", "padded_vocab_size"),
        }
        if self._is_bert:
            return {"model.name": "bert-large", **sizes}
        if (experts := self._experts) > 1:
            sizes["model.experts"], sizes["model.top_k"] = experts, self._count("moe_router_topk", "topk")
            sizes["model.ffn"] = self._count("moe_ffn_hidden_size") or sizes["model.ffn"]
        grouped = ["num_query_groups"] if self._flag("group_query_attention") else []
        return sizes | {
            "model.kv_heads": self._count(*grouped, "num_key_value_heads"),
            "model.gated": self._is_gated,
            "model.tied": not self._flag("untie_embeddings_and_output_weights"),
        }

    def _parallel(self) -> dict[str, Any]:
        split, staged = (self.tensor or 1) > 1, (self.pipeline or 1) > 1
        expert_tensor = self._count("expert_tensor_parallel_size") if split and self._experts > 1 else None
        return {
            "parallel.tensor": self.tensor,
            "parallel.pipeline": self.pipeline,
            "parallel.context": self.context,
            "parallel.expert": self.expert,
            "parallel.expert_overlap": self._with_experts("overlap_moe_expert_parallel_comm"),
            "parallel.split_experts": expert_tensor and expert_tensor > 1,
            "parallel.virtual_stages": self.virtual_stages if staged else None,
            "parallel.sequence": self._flag("sequence_parallel") if split and self.is_whole else None,
            "parallel.tensor_overlap": self._flag("tp_comm_overlap") if split and self.is_whole else None,
        }

    def _parameters(self) -> int | None:
        """As its stages counted them, which gives away any architecture that its arguments did not."""
        if not self.tensor or len(self._held) != self.pipeline or (self.expert or 1) > 1:
            return None
        if self._count("expert_tensor_parallel_size") not in (None, self.tensor):
            return None
        is_copied = self.pipeline > 1 and not self._flag("untie_embeddings_and_output_weights")
        embedding = (self._count("padded_vocab_size", "vocab_size") or 0) * (self._count("hidden_size") or 0)
        return sum(self._held.values()) * self.tensor - embedding * is_copied

    def _optimizer(self) -> str | None:
        name = self._values.get("optimizer", "")
        return (
            name
            if name == "sgd" and not is_on(self._values.get("sgd_momentum", 0.9))
            else _OPTIMIZERS.get(name)
        )

    def _shard_group(self) -> int | None:
        copies = self._count("num_distributed_optimizer_instances") or 1
        return self.replicas // copies or None if self.replicas and copies > 1 else None

    def _bucket(self) -> str | None:
        """It counts parameters, whose gradients have 32 bits unless it is told otherwise."""
        parameters = self._count("ddp_bucket_size") if self._flag("overlap_grad_reduce") else None
        each_bytes = 2 if self._flag("fp16", "grad_reduce_in_bf16") else 4
        return f"{parameters * each_bytes} B" if parameters else None

    def _precision(self) -> str | None:
        if self._flag("fp4"):
            return "nvfp4"
        if self._flag("fp8") and self._values.get("fp8_recipe", "").endswith("mxfp8"):
            return "mxfp8"
        named = next((name for name in ("fp8", "bf16", "fp16") if self._flag(name)), None)
        return named or ("fp32" if "fp16" in self._values else None)

    def _recomputation(self) -> dict[str, Any]:
        """The `block` method takes only so many layers of each virtual stage."""
        method = self._values.get("activations_checkpoint_method", "")
        granularity = self._values.get("recompute_granularity")
        if not (granularity == "full" or is_on(method) or self._flag("checkpoint_activations")):
            is_selective = granularity == "selective" and not self._recomputes_in_vain()
            return {"training.recompute": "selective" if is_selective else "none"}
        each = self._count("recompute_num_layers", "activations_checkpoint_num_layers") or 0
        in_a_stage = each * (self.virtual_stages or 1)
        is_block = "block" in (method, self._values.get("recompute_method"))
        if is_block and in_a_stage * (self.pipeline or 1) < (self._count("num_layers") or 0):
            return {"training.recompute": "none", "training.recompute_layers": in_a_stage}
        return {"training.recompute": "full"}

    def _fuses_loss(self) -> bool:
        """Megatron's own fusion and Liger's make 32-bit logits (0.21: ops/loss/, model_parallel_config.py).

        Transformer Engine's does not (2.22: pytorch/triton/cross_entropy.py).
        """
        by_engine = self._values.get("cross_entropy_fusion_impl") == "te"
        with_head = self._flag("linear_cross_entropy_loss_fusion")
        return with_head or (by_engine and self._flag("cross_entropy_loss_fusion"))

    def _sharding(self, uses_deepspeed: bool) -> str:
        """Megatron's own FSDP turns the distributed optimizer on too, so it is asked first."""
        if self._flag("use_custom_fsdp", "use_megatron_fsdp"):
            return _FSDP_STAGES.get(self._values.get("data_parallel_sharding_strategy", ""), "zero3")
        if self._flag("use_torch_fsdp2"):
            return "zero3"
        stage = self._count("zero_stage") if uses_deepspeed else self._flag("use_distributed_optimizer")
        return f"zero{int(stage)}" if stage else "none"

    def _fuses_attention(self) -> bool:
        if self._values.get("attention_backend", "").endswith(("unfused", "local")):
            return False
        flash = [name for name in self._values if name.startswith("use_flash_attn")]
        engine = self._values.get("transformer_impl") == "transformer_engine"
        return engine or self._flag(*flash)

    def _other_architecture(self) -> str | None:
        if unmodelled := next((what for name, what in _UNMODELLED.items() if self._flag(name)), None):
            return unmodelled
        spacings = {self._values.get(name, "1") for name in ("moe_layer_freq", "expert_interval")}
        if self._experts > 1 and spacings != {"1"}:
            return "experts in only some layers"
        if "," in self._values.get("num_experts", ""):
            return "unequal numbers of experts"
        return next((what for name, what in _CONFIGURABLE.items() if self._flag(name)), None)

    def _unmodelled_value(self, name: str) -> str | None:
        """In mxfp8, weights are taken to be kept in 8 bits."""
        return None if name == "fp8_param_gather" and self._precision() == "mxfp8" else self._values.get(name)

    def _recomputes_in_vain(self) -> bool:
        """With experts, `selective` stands for the modules that save memory. Fused attention saves none."""
        only_attention = self._values.get("recompute_modules") in ("None", "['core_attn']")
        return only_attention and self._experts > 1 and bool(self._fuses_attention())

    def _with_experts(self, name: str) -> bool | None:
        """A switch that counts only under expert parallelism."""
        return self._flag(name) if (self.expert or 1) > 1 and self.is_whole else None

    def _degree(self, *names: str) -> int | None:
        """A version that lacks the argument lacks that kind of parallelism."""
        return self._count(*names) or (1 if self.tensor else None)

    def _count(self, *names: str) -> int | None:
        return next(filter(None, (whole(self._values.get(name, "").strip("[]")) for name in names)), None)

    def _flag(self, *names: str) -> bool:
        return any(is_on(self._values.get(name)) for name in names)
