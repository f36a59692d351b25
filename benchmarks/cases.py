"""What `benchmarks.speed` times. A new case is one row of one table."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Scenario = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
ON_DASK = "a new cluster of two processes"  # as a `scheduler`


@dataclass(frozen=True)
class Case:
    """A call of the library, which is also a command with the same options."""

    name: str
    function: str
    subject: Any = None  # a scenario, an example's name, or one of `inputs.WRITERS`
    options: dict[str, Any] = field(default_factory=dict)
    targets_s: dict[str, float] = field(default_factory=dict)  # scaled, by interface


@dataclass(frozen=True)
class Growth:
    """A case, and the subject that is ten times as large in one respect."""

    usual: Case
    larger: Any
    target: float | None = None  # the ratio of their times


RESNET: Scenario = {
    "model": "resnet50",
    "cluster": {"preset": "dgx-1-v100", "nodes": 128},
    "training": {"micro_batch": 128, "precision": "fp16"},
}
FSDP: Scenario = {
    "model": "llama3-70b",
    "cluster": {"preset": "dgx-h100", "nodes": 32},
    "training": {"micro_batch": 1, "seq_len": 8192, "recompute": "full"},
    "sync": {"sharding": "zero3"},
}
GPT3: Scenario = {
    "model": {"layers": 96, "hidden": 12288, "heads": 96, "vocab": 50257},
    "cluster": {"preset": "dgx-a100", "nodes": 128},
    "training": {"micro_batch": 1, "accumulation": 192, "seq_len": 2048, "recompute": "full"},
    "parallel": {"tensor": 8, "pipeline": 16},
}
LLAMA: Scenario = {
    "model": "llama3-405b",
    "cluster": {"preset": "dgx-h100", "nodes": 2048},
    "training": {"micro_batch": 1, "accumulation": 16, "seq_len": 8192},
    "parallel": {"tensor": 8, "sequence": True, "pipeline": 16, "virtual_stages": 8},
    "sync": {"sharding": "zero1"},
}
ASYNCHRONOUS: Scenario = {
    "model": "resnet50",
    "cluster": {"gpu": "v100-16gb-sxm", "nodes": 64, "gpus_per_node": 1, "network": {"bandwidth": "25 Gb/s"}},
    "sync": {"kind": "ps", "mode": "async", "servers": 8, "colocated": False},
}
CROWDED = ASYNCHRONOUS | {"cluster.nodes": 256}
JITTERY = RESNET | {"cluster.nodes": 8, "cluster.jitter": 0.05}
PILOTED = FSDP | {
    "cluster.nodes": 128,
    "baselines": [
        {"step_s": step_s, "set": {"cluster.nodes": nodes}}
        for nodes, step_s in {4: 9.9, 8: 10.4, 32: 11.8}.items()
    ],
}
LORA: Scenario = {
    "model": "llama3-70b",
    "cluster": {"preset": "dgx-h100", "nodes": 2},
    "software": {"model_code": "transformers"},
    "training": {"seq_len": 4096, "micro_batch": 2, "accumulation": 8, "lora_rank": 16, "recompute": "full"},
    "sync": {"sharding": "zero3"},
}
PADDED = LORA | {"training.lengths": "lengths-100000.txt"}
RACKS: Scenario = {
    "model": "deepseek-ai/DeepSeek-V3",
    "cluster": {"preset": "gb200-nvl72", "nodes": 64},
    "software": {"framework": "megatron", "expert_dispatch": "deepep", "cuda_graphs": True},
    "training": {"accumulation": 32, "micro_batch": 1, "seq_len": 4096, "precision": "mxfp8"},
    "parallel": {"pipeline": 4, "virtual_stages": 4, "expert": 64},
    "sync": {"sharding": "zero1"},
}
ANY_FRAMEWORK = {"include": str(ROOT / "scenarios" / "gpt3-175b.yaml"), "software": None}
SIZES = [1, 2, 4, 8, 16, 32, 64]
SMALL_GRID = {"training.micro_batch": [16, 32, 64, 128], "gpus": [8, 16, 32, 64, 128]}
LARGE_GRID = SMALL_GRID | {"training.micro_batch": list(range(4, 404, 4))}
ONE_CORE = {"workers": 1}
TOKENIZER = {"settings": {"model.hf_config": "tokenizer"}}

BESIDE_PEERS = Case("GPT-3 175B, 8 × 16 × 8, 192 micro-batches", "predict", GPT3, {}, {"library": 0.025})

PREDICTIONS = (
    Case("ResNet-50, all-reduce, 1,024 GPUs", "predict", RESNET, {}, {"library": 0.008}),
    Case("Llama 3 70B, FSDP, 256 GPUs", "predict", FSDP, {}, {"library": 0.012}),
    BESIDE_PEERS,
    Case("Llama 3 405B, interleaved, 16,384 GPUs", "predict", LLAMA, {}, {"library": 0.12}),
    Case("Llama 3 405B, 1,048,576 GPUs", "predict", LLAMA | {"cluster.nodes": 2**17}, {}, {"library": 1}),
    Case("64 asynchronous workers, 8 servers", "predict", ASYNCHRONOUS),
    Case("256 asynchronous workers, 8 servers", "predict", CROWDED, {}, {"library": 1}),
    Case("256 asynchronous workers, whole tensors", "predict", CROWDED | {"sync.placement": "round-robin"}),
    Case("exact mode: ResNet-50, 1,024 GPUs", "predict", RESNET, {"exact": True}),
    Case("exact mode: Llama 3 70B, 256 GPUs", "predict", FSDP, {"exact": True}),
    Case("exact mode: 64 asynchronous workers", "predict", ASYNCHRONOUS, {"exact": True}),
)
PEAK_TARGETS_BYTES = {"Llama 3 405B, 1,048,576 GPUs": 300e6}

FEATURES = (
    Case(
        "a CNN on one node",
        "predict",
        {"model": "resnet50", "cluster.gpu": "v100-16gb-sxm"},
        {},
        {"command": 0.6},
    ),
    Case("a curve of 7 sizes", "scaling_curve", "resnet50", {"gpus": SIZES}),
    Case("12 curves, `vgg16-links`", "scaling_curve", "vgg16-links", {"gpus": SIZES, "compare": True}),
    Case("jitter, ResNet-50 on 64 GPUs", "predict", JITTERY),
    Case("jitter, GPT-3 on 1,024 GPUs", "predict", GPT3 | {"cluster.jitter": 0.02}),
    Case("a slow GPU among 64", "predict", RESNET | {"cluster.nodes": 8, "cluster.slow_gpus": {5: 0.7}}),
    Case("a slow GPU among 16,384", "predict", LLAMA | {"cluster.slow_gpus": {5000: 0.7}}),
    Case("2 baselines, BERT on T4s", "predict", "pilot"),
    Case("3 baselines, Llama 3 70B", "predict", PILOTED),
    Case(
        "1 baseline, GPT-3", "predict", GPT3 | {"baselines": [{"step_s": 24, "set": {"cluster.nodes": 32}}]}
    ),
    Case("fine-tuning, QLoRA on one GPU", "predict", "fine-tune"),
    Case("fine-tuning 70B, 100,000 lengths", "predict", PADDED),
    Case("experts on 4 racks", "predict", RACKS),
    Case("experts on 64 racks", "predict", RACKS | {"cluster.nodes": 1024}),
    Case("capturing 4 layers", "capture", "4"),
    Case("capturing 40 layers", "capture", "40"),
    Case("a capture of 4 layers", "predict", "captured-4.yaml"),
    Case("a capture of 40 layers", "predict", "captured-40.yaml"),
    Case("explain `slow-detector`", "explain", "slow-detector", {}, {"command": 2}),
    Case("explain `titan-x-boxes`", "explain", "titan-x-boxes"),
    Case("explain `pilot`", "explain", "pilot"),
    Case("explain `lm-out-of-memory`", "explain", "lm-out-of-memory"),
    Case("explain `llama3-405b`", "explain", "llama3-405b"),
    Case("sweep 20 points", "sweep", RESNET, {"vary": SMALL_GRID} | ONE_CORE),
    Case("sweep 500 points", "sweep", RESNET, {"vary": LARGE_GRID, "out": "out.csv"} | ONE_CORE),
    Case("search GPT-3, Megatron of 2021", "search", "gpt3-175b", ONE_CORE),
    Case("search GPT-3, any framework", "search", ANY_FRAMEWORK, ONE_CORE, {"command": 3}),
    Case("plan `plan-lab`", "plan", "plan-lab", ONE_CORE),
    Case("plan `plan-70b`", "plan", "plan-70b", ONE_CORE, {"command": 20}),
    Case("report `resnet50`", "report", "resnet50", ONE_CORE),
    Case("report `llama3-405b`", "report", "llama3-405b", ONE_CORE),
    Case("validate 20 runs", "validate", "runs-20.csv", ONE_CORE),
    Case("validate the published runs", "validate", None, ONE_CORE),
    Case("import a log of 100,000 steps", "import_files", "log-100000.txt"),
    Case("import a trace of 50,000 events", "import_files", "trace-50000.json"),
    Case("import a trace of 500,000 events", "import_files", "trace-500000.json"),
    Case("import 5,000 chats", "import_files", "chats-5000.jsonl", TOKENIZER),
    Case("import 50,000 chats", "import_files", "chats-50000.jsonl", TOKENIZER),
)

# Their work is in other processes, so they are timed by the clock.
SPREAD = (
    Case("20 points", "sweep", RESNET, {"vary": SMALL_GRID}),
    Case("500 points", "sweep", RESNET, {"vary": LARGE_GRID}),
)
SPREAD_OVER = {
    "one process": ONE_CORE,
    "two processes": {"workers": 2},
    "two Dask workers": {"scheduler": ON_DASK},
}

GROWTH = (
    Growth(Case("micro-batches of GPT-3", "predict", GPT3), GPT3 | {"training.accumulation": 1920}, target=2),
    Growth(Case("layers of GPT-3", "predict", GPT3), GPT3 | {"model.layers": 960}),
    Growth(Case("GPUs of GPT-3", "predict", GPT3), GPT3 | {"cluster.nodes": 1280}),
    Growth(
        Case("micro-batches of a fine-tune under FSDP", "predict", LORA), LORA | {"training.accumulation": 80}
    ),
    Growth(Case("GPUs under jitter", "predict", JITTERY), JITTERY | {"cluster.nodes": 80}),
    Growth(Case("racks of a mixture of experts", "predict", RACKS), RACKS | {"cluster.nodes": 640}),
    Growth(Case("lengths of samples", "predict", PADDED), LORA | {"training.lengths": "lengths-1000000.txt"}),
    Growth(Case("layers of a capture", "predict", "captured-4.yaml"), "captured-40.yaml"),
    Growth(Case("runs to validate", "validate", "runs-20.csv", ONE_CORE), "runs-200.csv"),
    Growth(Case("steps of a log", "import_files", "log-100000.txt"), "log-1000000.txt"),
    Growth(Case("events of a trace", "import_files", "trace-50000.json"), "trace-500000.json"),
    Growth(
        Case("chats to count the tokens of", "import_files", "chats-5000.jsonl", TOKENIZER),
        "chats-50000.jsonl",
    ),
)

NOTEBOOKS_WITH_SLIDERS = {
    "Will more GPUs help?": "2-will-more-gpus-help",
    "Will my fine-tune fit?": "1-will-my-fine-tune-fit",
}
REDRAW_TARGET_S = 0.3

# A process answers these before it is timed. They share no model and no machine with any case.
_SMALL: Scenario = {
    "model": {"layers": 4, "hidden": 256, "heads": 4, "vocab": 1000},
    "cluster": {"preset": "aws-p3.16xlarge", "nodes": 2},
    "training": {"seq_len": 128, "global_batch": 64},
}
_SMALL_PLAN = {"run.tokens": "1B", "price.gpu_hour": 1, "plan.gpus": [8]}
WARM_UPS = (
    Case("", "predict", _SMALL | {"parallel.pipeline": 2, "cluster.jitter": 0.01}),
    Case("", "predict", {"model": "alexnet", "cluster.preset": "aws-p2.8xlarge", "sync.kind": "ps"}),
    Case("", "scaling_curve", _SMALL, {"gpus": [1, 2]}),
    Case("", "explain", _SMALL),
    Case("", "sweep", _SMALL, {"vary": {"gpus": [1, 2, 4, 8]}}),
    Case("", "search", _SMALL, {"gpus": 2} | ONE_CORE),
    Case("", "plan", _SMALL | _SMALL_PLAN, ONE_CORE),
    Case("", "report", _SMALL, ONE_CORE),
    Case("", "validate", "runs-1.csv", ONE_CORE),
    Case("", "import_files", "trace-100.json"),
)
