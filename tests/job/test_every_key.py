"""No key is accepted only to be ignored: each can move a result."""

from pathlib import Path

import pytest

from simdist import plan, predict, scaling_curve
from simdist.scenario.keys import VALUE_TYPES
from simdist.scenario.loading import load

ROOT = Path(__file__).parents[2]
SHAPE = {"layers": 4, "hidden": 1024, "heads": 8}
BASE = {"model": SHAPE, "cluster": {"gpu": "a100-80gb-sxm", "nodes": 2, "gpus_per_node": 4}}

CNN = {"model": "alexnet"}
T5 = {"model.hf_config": str(ROOT / "tests/importing/samples/hf_config_t5.json")}
EXPERTS = {"model.experts": 4}
SHEET = {"cluster.gpu": {"memory_gib": 40, "mem_bw_gbs": 1500, "fp32_tflops": 20, "fp16_tflops": 300}}
PCIE = {"cluster.interconnect": "pcie3", "cluster.nodes": 1, "cluster.gpus_per_node": 8}
TCP = {"cluster.network": {"kind": "ethernet", "bandwidth": "10 Gb/s"}}
THIN = {"cluster.nodes": 4, "cluster.network": {"oversubscription": 16, "nodes_per_leaf": 2}}
TENSOR = {"parallel.tensor": 2}
PIPELINE = {"parallel.pipeline": 2}
FSDP = {"sync.sharding": "zero3"}
LORA = {"training.lora_rank": 8}
SERVERS = TCP | {"sync.kind": "ps"}
BOUNDED = CNN | {"cluster.gpus_per_node": 2, "sync": {"kind": "ps", "mode": "bounded", "staleness": 0}}
LOCAL = {"sync.kind": "local-sgd"}
TIMED_ALONE = {"step_s": 1, "set": {"cluster.nodes": 1, "cluster.gpus_per_node": 1}}
LOADER = {"input.samples_per_s": 1}
RUN = {"run.samples": "1B", "run.failures_per_gpu_year": 20}
EPOCHS = {"run.epochs": 1, "run.dataset_samples": 1000}
RENTED = RUN | {"price.gpu_hour": 1}
OWNED = RUN | {"price.purchase": "100k", "price.kwh": 0.1}

# key: a value, and the scenario in which to try it
TRIALS = {
    "seed": (1, CNN | {"cluster.jitter": 0.1, "cluster.nodes": 1}),
    "baselines": ([TIMED_ALONE], {}),
    "model.name": ("vgg16", CNN),
    "model.hf_config": (T5["model.hf_config"], {}),
    "model.capture": (str(ROOT / "tests/stored/v1/step.capture"), {"cluster.gpus_per_node": 2}),
    "model.profile": (str(ROOT / "scenarios/profiles/vgg16-v100.csv"), {}),
    "model.mlp": ([100, 100], {}),
    "model.parameters": ("2B", {"model": {"parameters": "1B"}, "baselines": [TIMED_ALONE]}),
    "model.layers": (5, {}),
    "model.hidden": (2048, {}),
    "model.heads": (16, {}),
    "model.kv_heads": (2, {}),
    "model.head_dim": (64, {}),
    "model.ffn": (1024, {}),
    "model.gated": (True, {}),
    "model.vocab": (1000, {}),
    "model.tied": (False, {}),
    "model.lm_head": (False, {}),
    "model.experts": (4, {}),
    "model.top_k": (1, EXPERTS),
    "model.mtp_layers": (1, EXPERTS),
    "cluster.preset": ("aws-p4d.24xlarge", {}),
    "cluster.gpu": ("h100-sxm", {}),
    "cluster.gpu.memory_gib": (1, SHEET),
    "cluster.gpu.mem_bw_gbs": (1400, SHEET),
    "cluster.gpu.fp32_tflops": (10, SHEET | {"training.precision": "fp32"}),
    "cluster.gpu.tf32_tflops": (150, SHEET | {"training.precision": "tf32"}),
    "cluster.gpu.fp16_tflops": (280, SHEET),
    "cluster.gpu.fp8_tflops": (600, SHEET | {"training.precision": "fp8", "cluster.gpu.fp8_tflops": 300}),
    "cluster.gpu.fp4_tflops": (
        1200,
        SHEET | {"training.precision": "nvfp4", "cluster.gpu.fp8_tflops": 300, "cluster.gpu.fp4_tflops": 600},
    ),
    "cluster.gpu.generation": ("volta", SHEET),
    "cluster.gpu.sms": (50, SHEET),
    "cluster.gpu.pcie_gen": (3, SHEET | {"cluster.nodes": 1}),
    "cluster.gpu.nvlink_gbs_per_direction": (300, SHEET),
    "cluster.gpu.tdp_w": (20, SHEET),
    "cluster.nodes": (3, {}),
    "cluster.gpus_per_node": (2, {}),
    "cluster.host_memory": ("1 MB", {"training.offload": True, "sync.sharding": "zero2"}),
    "cluster.interconnect.kind": ("pcie4", {}),
    "cluster.interconnect.bandwidth": ("5 GB/s", {}),
    "cluster.interconnect.p2p": (False, {}),
    "cluster.interconnect.topology": (str(ROOT / "tests/importing/samples/topology.txt"), {}),
    "cluster.interconnect.lanes": (4, PCIE),
    "cluster.interconnect.gpus_per_switch": (1, PCIE | {"cluster.interconnect.p2p": False}),
    "cluster.interconnect.gpus_per_socket": (8, PCIE),
    "cluster.network.kind": ("efa", {}),
    "cluster.network.bandwidth": ("40 Gb/s", {}),
    "cluster.network.nics": (1, {}),
    "cluster.network.achieved": ("5 Gb/s", TCP),
    "cluster.network.latency": ("1 ms", {}),
    "cluster.network.oversubscription": (32, THIN),
    "cluster.network.nodes_per_leaf": (1, THIN),
    "cluster.network.mtu": (9000, TCP),
    "cluster.network.variation": (0.2, CNN | TCP),
    "cluster.network.other_traffic": (0.5, TCP),
    "cluster.calibration": (str(ROOT / "tests/calibration/links.json"), {}),
    "cluster.slow_gpus": ({1: 0.3}, {}),
    "cluster.shared_gpus": ([1], {"training.micro_batch": 8}),
    "cluster.jitter": (0.2, CNN | {"cluster.nodes": 1}),
    "software.framework": ("megatron", {}),
    "software.year": (2021, {}),
    "software.attention": ("standard", {}),
    "software.compiled": (True, {}),
    "software.model_code": ("transformers", {}),
    "software.fused_loss": (True, {}),
    "software.fused_kernels": (True, {"model.gated": True}),
    "software.fused_optimizer": (False, {}),
    "software.keeps_outputs": (True, {}),
    "software.expert_dispatch": (
        "deepep",
        {"model.experts": 8, "parallel.expert": 8, "software.cuda_graphs": True},
    ),
    "software.launcher": ("per-job", {}),
    "training.micro_batch": (2, {}),
    "training.global_batch": (64, {}),
    "training.accumulation": (2, {}),
    "training.image_size": (128, CNN),
    "training.seq_len": (512, {}),
    "training.target_len": (512, T5),
    "training.lora_rank": (8, {}),
    "training.lora_targets": ("qv", LORA),
    "training.lora_dropout": (0.05, LORA),
    "training.autocast": (False, LORA),
    "training.lengths": ([100, 900], {}),
    "training.pad_to_seq_len": (True, {"training.lengths": [100, 900]}),
    "training.packing": (True, {"training.lengths": [100, 900]}),
    "training.objective": ("dpo", {}),
    "training.expert_imbalance": (1.5, EXPERTS | {"parallel.expert": 4}),
    "parallel.expert_overlap": (True, EXPERTS | {"parallel.expert": 4, "training.accumulation": 4}),
    "software.cuda_graphs": (True, {}),
    "cluster.interconnect.domain": (8, {}),
    "training.base_weights": ("nf4", LORA),
    "training.quantized_experts": (
        True,
        EXPERTS | LORA | {"training.base_weights": "nf4", "software.model_code": "transformers"},
    ),
    "training.kbit_upcast": ("autocast", LORA | {"training.base_weights": "nf4"}),
    "training.master_weights": ("none", {}),
    "training.optimizer_in_backward": (True, {"training.seq_len": 64}),
    "training.recompute_layers": (2, {}),
    "training.offload_weights": (True, {}),
    "training.offload_activations": (True, {}),
    "training.precision": ("fp32", {}),
    "training.optimizer": ("lamb", {}),
    "training.recompute": ("selective", {}),
    "training.offload": (True, {}),
    "parallel.tensor": (2, {}),
    "parallel.pipeline": (2, {}),
    "parallel.context": (2, {}),
    "parallel.expert": (2, EXPERTS),
    "parallel.split_experts": (False, EXPERTS | TENSOR),
    "parallel.schedule": ("gpipe", PIPELINE),
    "parallel.virtual_stages": (2, PIPELINE),
    "parallel.sequence": (True, TENSOR),
    "parallel.tensor_overlap": (True, TENSOR | {"parallel.sequence": True}),
    "sync.kind": ("ps", {}),
    "sync.transport": ("gloo", {}),
    "sync.algorithm": ("tree", TCP | {"cluster.nodes": 4}),
    "sync.overlap": (False, {}),
    "sync.bucket": ("1 GB", {}),
    "sync.compression.kind": ("1bit", {}),
    "sync.compression.ratio": (0.1, TCP | {"sync.compression": "topk"}),
    "sync.compression.rank": (64, TCP | {"sync.compression": "powersgd"}),
    "sync.sparse": (True, {"model.tied": False}),
    "sync.priority": (True, CNN | TCP),
    "sync.every_pass": (True, {"training.accumulation": 2}),
    "sync.sharding": ("zero1", {}),
    "sync.keep_gradients": (True, FSDP | {"training.accumulation": 2}),
    "sync.shard_group": (4, FSDP),
    "sync.prefetch": (0, FSDP),
    "sync.servers": (1, SERVERS),
    "sync.colocated": (False, SERVERS),
    "sync.server_replicas": (2, SERVERS),
    "sync.local_reduce": ("cpu", {}),
    "sync.mode": ("sync", BOUNDED),
    "sync.staleness": (2, BOUNDED),
    "sync.backup_workers": (1, SERVERS),
    "sync.placement": ("round-robin", SERVERS),
    "sync.drag": (0.9, {}),
    "sync.period": (2, LOCAL),
    "sync.block_momentum": (True, LOCAL),
    "input.samples_per_s": (1, {}),
    "input.sample_size": ("10 GB", {}),
    "input.prefetch": (False, LOADER),
    "input.shared": (True, LOADER),
    "input.feed": ("rpc", CNN),
    "run.tokens": ("2T", {}),
    "run.steps": (100, {"run.steps": 10}),
    "run.samples": ("2B", RUN),
    "run.epochs": (2, EPOCHS),
    "run.dataset_samples": (2000, EPOCHS),
    "run.checkpoint_time": ("1 min", RUN),
    "run.storage_rate": ("10 MB/s", RUN),
    "run.checkpoint_interval": ("1 day", RUN),
    "run.restart_time": ("1 h", RUN),
    "run.failures_per_gpu_year": (0, RUN),
    "price.gpu_hour": (2, RENTED),
    "price.node_hour": (2, RUN),
    "price.purchase": ("200k", OWNED),
    "price.lifetime": ("2 years", OWNED),
    "price.utilisation": (0.5, OWNED),
    "price.power": ("1 kW", OWNED),
    "price.kwh": (0.3, OWNED),
    "price.network_node_hour": (1, RENTED),
    "price.network_purchase": ("5k", OWNED),
    "price.server_share": (0.1, RENTED | SERVERS | {"sync.colocated": False}),
}
PLANNED = RENTED | CNN | {"training.global_batch": 64, "plan": {"layout": "written", "gpus": [4, 8]}}
PLAN_TRIALS = {
    "plan.deadline": ("1 h", PLANNED),
    "plan.budget": (1, PLANNED),
    "plan.machines": ({"H100": {"cluster.gpu": "h100-sxm", "price.gpu_hour": 1}}, PLANNED),
    "plan.networks": ({"TCP": TCP}, PLANNED),
    "plan.gpus": ([4], PLANNED),
    "plan.max_gpus": (4, PLANNED | {"plan": {"layout": "written"}}),
    "plan.layout": (
        "best",
        PLANNED
        | {
            "plan": {"layout": "written", "gpus": [4]},
            "training.micro_batch": 1,
            "training.recompute": "full",
        },
    ),
    "plan.keep": (
        ["micro_batch"],
        PLANNED | {"model": "gpt2", "plan": {"gpus": [4]}, "training.micro_batch": 1},
    ),
    "plan.batch": ("growing", PLANNED),
}
LABELS = {
    "software.trainer",
    "software.trainer_file",
    "software.caveats",
    "name",
    "cluster.gpu.name",
    "cluster.gpu.year",
    "price.currency",
}


def outcome(scenario):
    result = predict(scenario)
    run = result.run.to_row() if result.run else {}
    whole = (run.get(name) or 0 for name in ("days", "rented", "owned"))
    return result.step_s, result.samples_per_s, result.memory_bytes, result.fits, *whole


def test_every_key_is_tried():
    assert {*TRIALS, *PLAN_TRIALS, *LABELS, "compare"} == set(VALUE_TYPES)


@pytest.mark.parametrize("key", TRIALS)
def test_the_key_moves_a_result(key):
    value, context = TRIALS[key]
    before = load(BASE, context)
    after = load(before, {key: value})
    assert outcome(after) != pytest.approx(outcome(before), rel=1e-6)


@pytest.mark.parametrize("key", PLAN_TRIALS)
def test_the_key_moves_a_plan(key):
    def options(scenario):
        result = plan(scenario, workers=1)
        return [(one.gpus, one.days, one.cost, one is result.recommended) for one in result.options]

    value, context = PLAN_TRIALS[key]
    before = load(BASE, context)
    after = options(load(before, {key: value}))
    assert after and after != options(before)


def test_each_answer_of_a_comparison_is_a_result_of_its_own():
    curves = scaling_curve(
        load(BASE, {"compare": {"wire": {"usual": {}, "slow": TCP}}}), gpus=[8], compare=True
    )
    assert list(curves["step_s"]) == [predict(BASE).step_s, predict(load(BASE, TCP)).step_s]


def test_labels_move_nothing():
    labels = {"name": "slow", "cluster.gpu.name": "h100", "cluster.gpu.year": 2012, "price.currency": "EUR"}
    labels |= {
        "software.trainer": "trl",
        "software.trainer_file": "sft.yaml",
        "software.caveats": ["Beware."],
    }
    assert set(labels) == LABELS
    assert outcome(load(BASE, SHEET | labels)) == outcome(load(BASE, SHEET))
