"""The described transformer against captures of transformers' own code, as it runs on CUDA."""

import json

import pytest

from simdist import predict
from simdist.engine.ops import MAIN
from simdist.job.resolve import resolve
from simdist.prediction.draws import simulate_draws
from simdist.scenario.loading import load
from tests.support.capturing import SCRIPTS

pytest.importorskip("torch")
pytest.importorskip("peft")

from simdist_calibration.capture.child import Request, run_child

SIZES = {"num_hidden_layers": 3, "hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 32000}
GATED = SIZES | {"intermediate_size": 5632, "num_key_value_heads": 4}
FAMILIES = {
    "llama": GATED,
    "qwen3": GATED | {"head_dim": 128, "tie_word_embeddings": True},
    "gpt2": SIZES | {"n_positions": 2048},
    "mixtral": GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# What the script's options are as keys.
KEYS = {
    "--weights=bfloat16": {"training.master_weights": "none"},
    "--lora=16": {"training.lora_rank": 16, "training.master_weights": "fp32"},
    "--checkpoint": {"training.recompute": "full"},
    "--passes=2": {"training.accumulation": 2},
    "--parallel=ddp": {},
    "--parallel=fsdp": {"sync.sharding": "zero3"},
    "--shard-group=8": {"sync.shard_group": 8},
}
GRID = [
    ("llama", 1, ""),
    ("llama", 1, "--weights=bfloat16 --lora=16 --checkpoint"),
    ("llama", 8, "--parallel=ddp --passes=2"),
    ("llama", 16, "--parallel=fsdp --checkpoint"),
    ("llama", 16, "--parallel=fsdp --shard-group=8"),
    ("qwen3", 1, "--weights=bfloat16 --passes=2"),
    ("qwen3", 8, "--parallel=fsdp"),
    ("gpt2", 8, "--parallel=ddp --checkpoint"),
    ("mixtral", 1, "--weights=bfloat16"),
]


def on_the_wire(scenario):
    """The bytes that all of a step's messages carry, but for copies from the host."""
    (draw, *_) = simulate_draws(resolve(load(scenario)).job)
    (program,) = draw.built.workload.programs
    transfers = (op for stream, ops in program.items() if stream != MAIN for op in ops)
    return sum(op.message.size_bytes for op in transfers if op.cause == "gradient_sync")


@pytest.mark.parametrize(("family", "gpus", "options"), GRID)
def test_a_capture_and_its_description_agree(tmp_path, family, gpus, options):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **FAMILIES[family]}))
    script = str(SCRIPTS / "causal_lm.py"), str(tmp_path), "--batch=4", "--tokens=2048", *options.split()
    (tmp_path / "step.capture").write_bytes(run_child(Request(script, "h100-sxm", gpus)).file.to_bytes())
    cluster = {"cluster": {"gpu": "h100-sxm", "nodes": -(-gpus // 8), "gpus_per_node": min(gpus, 8)}}
    recorded = cluster | {"model.capture": str(tmp_path / "step.capture")}
    described = cluster | {
        "model.hf_config": str(tmp_path / "config.json"),
        "training.master_weights": "fp32",
    }
    described |= {"training.micro_batch": 4, "training.seq_len": 2048}
    described |= {key: value for option in options.split() for key, value in KEYS[option].items()}
    real, ours = predict(recorded), predict(described)
    assert ours.tflops_per_gpu * ours.step_s == pytest.approx(real.tflops_per_gpu * real.step_s, rel=0.005)
    assert on_the_wire(described) == pytest.approx(on_the_wire(recorded), rel=0.001)
    assert ours.memory_bytes == pytest.approx(real.memory_bytes, rel=0.02)
    assert ours.step_s == pytest.approx(real.step_s, rel=0.05)
