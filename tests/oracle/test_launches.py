"""What is timed is what they run: the real parsers take each launch, and it reads back as the same job."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from simdist import ScenarioError, predict
from simdist.job.resolve import resolve
from simdist.scenario.loading import load
from simdist.studies.search.launch.choose import launch_of
from simdist.studies.search.launch.flags import blocks_by_chunk
from tests.importing.reading import read_text
from tests.support.trainer_jobs import carried_out, runnable_jobs

PARSERS = Path(__file__).parents[1] / "support" / "real_parsers.py"
JOBS = 60
SIZES = {"hidden": 512, "heads": 8, "kv_heads": 4, "ffn": 1024, "vocab": 8192, "gated": True, "tied": False}
MODEL_FLAGS = (
    "--hidden-size 512 --num-attention-heads 8 --group-query-attention --num-query-groups 4 "
    "--ffn-hidden-size 1024 --vocab-size 8192 --swiglu --untie-embeddings-and-output-weights "
    "--disable-bias-linear --position-embedding-type rope --max-position-embeddings 1024 "
    "--tokenizer-type NullTokenizer --mock-data"
)
ITERATION = " iteration 1/ 9 | elapsed time per iteration (ms): 100.0 |\n"


def random_job(rng, framework):
    def maybe(*values, share=0.25):
        return rng.choice(values) if rng.random() < share else None

    experts, tensor, pipeline = maybe(8, share=0.4), rng.choice([1, 2, 4]), rng.choice([1, 1, 2, 4])
    is_titan, offloads = framework == "pytorch", maybe(True, share=0.1)
    gpu = rng.choice(["a100-80gb-sxm", "h100-sxm", "b200", "b200"])
    scaled = maybe("mxfp8", "nvfp4", share=0.6) if gpu == "b200" else None
    in_v = (
        maybe("zero-bubble-v", "dualpipe-v", "dualpipe-v", share=0.6) if is_titan and pipeline > 1 else None
    )
    keys = {
        **{f"model.{name}": size for name, size in SIZES.items()},
        "model.layers": rng.choice([6, 8, 11, 16]),
        "model.experts": experts,
        "model.top_k": experts and 2,
        "cluster.gpu": gpu,
        "cluster.nodes": rng.choice([1, 2, 4]),
        "software.framework": framework,
        "software.compiled": is_titan and rng.random() < 0.5,
        "software.cuda_graphs": None if is_titan else maybe(True),
        "software.fused_loss": None if is_titan else maybe(True),
        "software.fused_optimizer": maybe(False) if is_titan else None,
        "software.attention": None if is_titan else maybe("standard"),
        "software.expert_dispatch": experts and maybe("deepep", share=0.4),
        "parallel.tensor": tensor,
        "parallel.sequence": tensor > 1 and rng.random() < 0.8,
        "parallel.tensor_overlap": tensor > 1 and rng.random() < 0.3,
        "parallel.context": maybe(2),
        "parallel.expert": experts and rng.choice([1, 2, 8]),
        "parallel.split_experts": experts and maybe(True, False, share=0.5),
        "parallel.expert_overlap": experts and maybe(True, share=0.6),
        "parallel.pipeline": pipeline,
        "parallel.schedule": in_v,
        "parallel.virtual_stages": maybe(2, 3, share=0.5) if pipeline > 1 and not in_v else None,
        "training.seq_len": 1024,
        "training.micro_batch": rng.choice([1, 2]),
        "training.accumulation": pipeline * rng.choice([1, 2]),
        "training.precision": scaled
        or maybe("fp8", "fp16", "fp32", "bf16-true" if is_titan else "bf16", share=0.4),
        "training.optimizer": None if is_titan else maybe("sgd", "momentum", "muon"),
        "training.recompute": maybe("selective", "full", share=0.6),
        "training.recompute_layers": None if is_titan else maybe(1),
        "training.offload": offloads,
        "training.offload_weights": offloads if is_titan else None,
        "sync.sharding": rng.choice(["none", "zero2", "zero3", "zero3" if is_titan else "zero1", "zero1"]),
        "sync.shard_group": maybe(2, share=0.4),
        "sync.overlap": None if is_titan else maybe(False),
        "sync.bucket": None if is_titan else maybe("100 MB"),
        "sync.compression.kind": None if is_titan else maybe("fp16"),
    }
    return {key: value for key, value in keys.items() if value is not None}


def rare_jobs(framework):
    """Those that chance seldom gives: the experts' overlap, with what may go with it."""
    keys = {f"model.{name}": size for name, size in SIZES.items()}
    keys |= {"model.layers": 8, "model.experts": 8, "model.top_k": 2, "cluster.gpu": "b200"}
    keys |= {"software.framework": framework, "training.seq_len": 1024, "training.accumulation": 4}
    keys |= {"parallel.expert": 4, "parallel.pipeline": 2, "parallel.expert_overlap": True}
    if framework == "pytorch":
        keys |= {"parallel.schedule": "dualpipe-v", "sync.sharding": "zero3"}
        others = {"parallel.expert_overlap": False, "training.recompute": "full"}
    else:
        keys |= {"parallel.virtual_stages": 2, "sync.sharding": "zero1"}
        others = {"software.cuda_graphs": True, "training.precision": "nvfp4"}
    return [keys | {"training.precision": "mxfp8"}, keys | others]


def launched_jobs(framework, program):
    """Seeded jobs whose launch is for this program and leaves nothing out, each with that launch."""
    rng, jobs = random.Random(program), [(keys, launch_of(load(keys))) for keys in rare_jobs(framework)]
    for _ in range(50 * JOBS):
        keys = random_job(rng, framework)
        try:
            launch = launch_of(load(keys))
        except ScenarioError:
            continue
        if (launch.program or "").lower().startswith(program) and not launch.omitted:
            jobs.append((keys, launch))
        if len(jobs) == JOBS:
            return jobs
    raise AssertionError("too few jobs have a launch")


def parsed(program, jobs, more_words=lambda keys: []):
    requests = []
    for keys, launch in jobs:
        job = resolve(load(keys)).job
        words = [*launch.arguments, *more_words(keys)]
        machine = {"gpus": job.layout.gpus, "generation": job.gpu.generation}
        requests.append(launch.to_dict() | machine | {"arguments": words, "layers": keys["model.layers"]})
    command = [sys.executable, "-P", PARSERS, program]
    done = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def megatrons_model(keys):
    experts = " --num-experts 8 --moe-router-topk 2" * ("model.experts" in keys)
    return f"{MODEL_FLAGS} --num-layers {keys['model.layers']}{experts}".split()


@pytest.fixture(scope="module")
def megatron():
    if not find_spec("megatron"):
        pytest.skip("needs megatron-core 0.21")
    jobs = launched_jobs("megatron", "megatron")
    return [
        (keys, one) for (keys, _), one in zip(jobs, parsed("megatron", jobs, megatrons_model), strict=True)
    ]


@pytest.fixture(scope="module")
def torchtitan():
    if not find_spec("torchtitan"):
        pytest.skip("needs torchtitan 0.2.2")
    jobs = launched_jobs("pytorch", "torchtitan")
    return [(keys, one) for (keys, _), one in zip(jobs, parsed("torchtitan", jobs), strict=True)]


def assert_same_job(keys, read_back, blocks):
    timed, run = load(keys), load({key: keys[key] for key in keys if key.startswith("cluster.")}, read_back)
    assert blocks == blocks_by_chunk(resolve(timed).job)
    ours, theirs = predict(timed), predict(run)
    assert (theirs.step_s, theirs.memory_bytes) == pytest.approx((ours.step_s, ours.memory_bytes)), read_back


@pytest.mark.parametrize("number", range(JOBS))
def test_megatrons_log_of_a_launch_is_the_job_that_was_timed(megatron, number):
    keys, outcome = megatron[number]
    assert "error" not in outcome, outcome["error"]
    assert_same_job(keys, read_text(outcome["log"] + ITERATION).settings, outcome["blocks"])


def test_megatron_refuses_a_split_model_without_the_environment(megatron):
    keys = {"model.layers": 8, **{f"model.{name}": size for name, size in SIZES.items()}}
    keys |= {"cluster.gpu": "h100-sxm", "parallel.tensor": 2, "training.seq_len": 1024}
    launch = launch_of(load(keys))
    bare = type(launch)(launch.program, launch.arguments)
    taken, refused = parsed("megatron", [(keys, launch), (keys, bare)], megatrons_model)
    assert "error" not in taken and "CUDA_DEVICE_MAX_CONNECTIONS" in refused["error"]


@pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core 0.21")
def test_megatrons_own_logs_of_hybrids_are_read():
    keys = {"model.layers": 8, **{f"model.{name}": size for name, size in SIZES.items()}}
    keys |= {"cluster.gpu": "h100-sxm", "software.framework": "megatron", "training.seq_len": 1024}
    launch = launch_of(load(keys))
    families = {
        "nemotron_h": "--hybrid-layer-pattern M-M-*-M-",
        "olmo_hybrid": "--experimental-attention-variant gdn --linear-attention-freq 4",
    }
    jobs = [(keys, replace(launch, arguments=(*launch.arguments, *one.split()))) for one in families.values()]
    for family, outcome in zip(families, parsed("megatron", jobs, megatrons_model), strict=True):
        assert "error" not in outcome, outcome["error"]
        assert json.loads(read_text(outcome["log"] + ITERATION).config)["model_type"] == family


def torchtitans_job(config, has_fsdp, chunks):
    """What 0.2.2 does with a configuration: train.py, models/llama4/infra/parallelize.py."""
    parallel, training, recompute = config["parallelism"], config["training"], config["activation_checkpoint"]
    degrees = {
        axis: parallel[f"{axis}_parallel_degree"] for axis in ("tensor", "context", "pipeline", "expert")
    }
    is_piped, is_split = degrees["pipeline"] > 1, degrees["tensor"] * degrees["pipeline"] > 1
    computed_in = training["mixed_precision_param"] if has_fsdp or not is_split else training["dtype"]
    converted = {name.rpartition(".")[2] for name in config["model"]["converters"]}
    (kind,) = converted or {computed_in}
    precision = {"float8": "fp8", "mx": "mxfp8", "bfloat16": "bf16", "float32": "fp32"}[kind]
    schedule = {"ZBVZeroBubble": "zero-bubble-v", "DualPipeV": "dualpipe-v"}.get(
        parallel["pipeline_parallel_schedule"]
    )
    assert recompute["mode"] != "selective" or recompute["selective_ac_option"] == "op"
    assert recompute["mode"] == "none" or recompute["early_stop"]
    sharding = "zero2" if parallel["fsdp_reshard_after_forward"] == "never" else "zero3"
    return {
        **{f"parallel.{axis}": degree for axis, degree in degrees.items()},
        "parallel.sequence": degrees["tensor"] > 1,
        "parallel.tensor_overlap": parallel["enable_async_tensor_parallel"],
        "parallel.split_experts": degrees["expert"] == 1 or parallel["expert_tensor_parallel_degree"] > 1,
        "parallel.schedule": schedule,
        "parallel.virtual_stages": chunks // degrees["pipeline"],
        "software.framework": "pytorch",
        "software.compiled": config["compile"]["enable"],
        "software.fused_optimizer": config["optimizer"]["implementation"] == "fused",
        "software.expert_dispatch": parallel["expert_parallel_comm_backend"].replace("standard", "alltoall"),
        "training.micro_batch": (
            parallel["pipeline_parallel_microbatch_size"] if is_piped else training["local_batch_size"]
        ),
        "training.global_batch": training["global_batch_size"],
        "training.seq_len": training["seq_len"],
        "training.precision": precision,
        "training.master_weights": "none" if training["dtype"] == "bfloat16" else "fp32",
        "training.recompute": recompute["mode"],
        "training.offload": has_fsdp and training["enable_cpu_offload"],
        "training.offload_weights": has_fsdp and training["enable_cpu_offload"],
        "sync.sharding": sharding if has_fsdp else "none",
        "sync.shard_group": parallel["data_parallel_shard_degree"] if has_fsdp else None,
        "sync.every_pass": not is_piped,
    }


@pytest.mark.parametrize("number", range(JOBS))
def test_torchtitans_configuration_of_a_launch_is_the_job_that_was_timed(torchtitan, number):
    keys, outcome = torchtitan[number]
    assert "error" not in outcome, outcome["error"]
    model = {key: value for key, value in keys.items() if key.startswith("model.")}
    read_back = torchtitans_job(outcome["config"], outcome["has_fsdp"], len(outcome["blocks"]))
    read_back["parallel.expert_overlap"] = outcome["overlaps_experts"]
    assert_same_job(keys, model | read_back, outcome["blocks"])


@pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan 0.2.2")
def test_torchtitan_takes_the_users_changed_file(tmp_path):
    jobs = []
    for number, scenario in enumerate(runnable_jobs("torchtitan.toml", 15)):
        (folder := tmp_path / str(number)).mkdir()
        (path,) = carried_out(launch := launch_of(scenario), folder)
        keys = scenario.model_dump(mode="json", exclude_unset=True) | {"model.layers": 36}
        jobs.append((keys, replace(launch, arguments=("--job.config_file", str(path)))))
    for (keys, _), outcome in zip(jobs, parsed("torchtitan", jobs), strict=True):
        assert outcome["has_fsdp"] == (keys["sync"]["sharding"] != "none")
        assert outcome["config"]["training"]["local_batch_size"] == keys["training"]["micro_batch"]
        assert outcome["config"]["activation_checkpoint"]["mode"] == keys["training"]["recompute"]
