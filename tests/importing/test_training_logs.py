"""Each tool's log gives the whole job's steady rate, and the run that was timed."""

import json
import re
from pathlib import Path

import pytest
from pytest import approx

from simdist import ScenarioError, import_files, predict
from tests.importing.reading import read_text

SAMPLES = Path(__file__).parent / "samples"
INPUTS = Path(__file__).parents[3] / "shared" / "inputs" / "training-log"


def sample(tool):
    return (SAMPLES / f"log-{tool}.txt").read_text()


def without(pattern, text):
    return "".join(line for line in text.splitlines(keepends=True) if not re.search(pattern, line))


def timing(result):
    return tuple(result.facts.get(name) for name in ("step_s", "samples_per_s", "gpus"))


RIGHT = {
    "megatron": (0.1, 640, 16),
    "nemo": (2.5, 25.6, 16),
    "torchtitan": (4, 8, 16),
    "hf-trainer": (0.5, 256, 4),
    "horovod": (0.2, 1000, 4),
    "tf-cnn": (0.64, 400, 8),
    "mxnet": (0.2, 1280, 8),
}
LAUNCHERS = {
    "plain": lambda line: line,
    "srun": lambda line: f" 3: {line}",
    "torchrun": lambda line: f"[default0]:{line}",
    "pdsh": lambda line: f"node-07: {line}",
    "colour": lambda line: f"\x1b[32m{line}\x1b[0m\r",
    "two handlers": lambda line: f"{line}\n{line}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("tool", RIGHT)
def test_the_steady_rate_of_the_whole_job(tool, launcher):
    result = read_text("\n".join(map(LAUNCHERS[launcher], sample(tool).splitlines())))
    assert (result.kind, timing(result), len(result.runs)) == ("training-log", approx(RIGHT[tool]), 1)


@pytest.mark.parametrize("tool", RIGHT)
def test_a_repeated_run_is_one_baseline(tool):
    result = read_text(sample(tool) * 2)
    assert (timing(result), len(result.runs)) == (approx(RIGHT[tool]), 1)


def test_each_size_is_a_baseline_and_unlike_repeats_are_not_averaged():
    four = sample("horovod")
    eight = four.replace("on 4 GPU(s): 1000.0", "on 8 GPU(s): 1800.0")
    result = read_text(eight + four + four.replace("1000.0", "500.0"))
    assert [(run.gpus, run.samples_per_s) for run in result.runs] == [(8, 1800), (4, 500)]
    assert result.facts["gpus"] == 8
    assert "2.00×" in result.warnings[0]


def test_a_run_does_not_inherit_what_only_another_had():
    result = read_text(sample("tf-cnn") + sample("tf-cnn").replace("Sync:        True", "Sync:        False"))
    assert [run.settings["sync.mode"] for run in result.runs] == [None, "async"]


def test_megatrons_arguments_describe_the_run():
    result = read_text(sample("megatron"))
    assert result.settings == {
        **{"model.layers": 4, "model.hidden": 1024, "model.heads": 8, "model.kv_heads": 2},
        **{"model.ffn": 2816, "model.vocab": 32000, "model.gated": True, "model.tied": False},
        **{"software.framework": "megatron", "software.year": 2024, "software.model_code": "native"},
        **{"training.micro_batch": 2, "training.global_batch": 64, "training.seq_len": 2048},
        **{"training.precision": "bf16", "training.optimizer": "adam", "training.recompute": "selective"},
        **{"parallel.tensor": 2, "parallel.pipeline": 2, "parallel.sequence": True},
        **{"sync.sharding": "zero1", "sync.overlap": True},
    }
    assert "ramping up" in result.warnings[0]


def test_megatron_wrapped_anywhere_and_in_seconds():
    line = " iteration {}/ 90 | elapsed time per iteration (s): 12.50 | global batch size: 50 |"
    for width in (21, 30, 56):
        lines = (line.format(step) for step in (7, 8))
        text = "\n".join(one[at : at + width] for one in lines for at in range(0, len(one), width))
        assert timing(read_text(text)) == (12.5, 4, None)


def test_a_last_line_that_is_cut_short_changes_nothing():
    for end in ("(ms): 10", "(ms): 100.0 | global batch size:    6"):
        cut = f" iteration       35/     500 | elapsed time per iteration {end}"
        assert timing(read_text(sample("megatron") + cut)) == approx(RIGHT["megatron"])


def test_the_first_megatron_counted_its_batch_by_replica():
    result = read_text(
        "using world size: 8 and model-parallel size: 2\n  batch_size ...... 4\n  num_layers ...... 2\n"
        "  hidden_size ..... 256\n  fp16 ............ True\n  checkpoint_activations ... True\n"
        " iteration 100/ 900 | elapsed time per iteration (ms): 900.0 | lm loss 8.0E+00 |\n"
        " iteration 200/ 900 | elapsed time per iteration (ms): 500.0 | lm loss 7.0E+00 |\n"
    )
    assert timing(result) == (0.5, 32, 8)
    assert (result.settings["parallel.tensor"], result.settings["training.recompute"]) == (2, "full")


def test_a_model_that_is_no_plain_decoder_is_not_read_as_one():
    result = read_text(
        sample("megatron").replace("  swiglu ", "  multi_latent_attention ... True\n  swiglu ")
    )
    assert "model.layers" not in result.settings
    assert "latent attention" in result.warnings[0]


def with_arguments(**arguments):
    """The first of each name counts."""
    lines = "".join(f"  {name} ...... {value}\n" for name, value in arguments.items())
    return sample("megatron").replace("  bf16 ", f"{lines}  bf16 ", 1)


def parameters(result):
    model = {key: value for key, value in result.settings.items() if key.startswith("model.")}
    return predict(model | {"cluster": {"gpu": "h100-sxm", "gpus_per_node": 1}}).parameters


@pytest.mark.parametrize(
    ("arguments", "ffn"),
    [
        ({"num_experts": 8, "moe_router_topk": 3, "moe_ffn_hidden_size": 512, "moe_layer_freq": 1}, 512),
        ({"num_experts": [8], "topk": 3, "expert_interval": 1}, 2816),
    ],
)
def test_megatrons_experts(arguments, ffn):
    result = read_text(with_arguments(**arguments))
    block = 2 * 1024 * (1024 + 256) + 8 * 3 * 1024 * ffn
    assert parameters(result) == approx(4 * block + 2 * 32000 * 1024, rel=0.001)
    assert result.settings["model.top_k"] == 3


@pytest.mark.parametrize(
    "arguments",
    [{"expert_interval": 2}, {"moe_layer_freq": [0, 1, 1, 1]}, {"num_experts": [4, 8]}],
    ids=str,
)
def test_experts_that_differ_by_layer_are_not_read_as_even(arguments):
    result = read_text(with_arguments(**{"num_experts": 8} | arguments))
    assert "model.layers" not in result.settings
    assert "config.json" in result.warnings[0]


def test_megatrons_bert_is_an_encoder_of_its_own_size():
    result = read_text(with_arguments(tokenizer_type="BertWordPieceLowerCase", ffn_hidden_size=4096))
    assert result.settings["model.name"] == "bert-large"
    assert parameters(result) == approx(4 * 12 * 1024**2 + 32000 * 1024, rel=0.03)


def test_gpt_neox_gives_its_timing_and_none_of_its_arguments():
    text = re.sub(r"(?m)^  \w+ \.{3}.*", r"\g<0>.......updated", without("world size", sample("megatron")))
    result = read_text(text)
    assert (timing(result), "model.layers" in result.settings) == (approx((0.1, 640, None)), False)
    assert "`parallel`" in result.warnings[0]


def test_torchtitans_header_describes_the_run():
    settings = read_text(sample("torchtitan")).settings
    assert (settings["model.name"], settings["cluster.gpu"]) == ("llama3-8b", "a100-80gb-sxm")
    assert (settings["parallel.tensor"], settings["sync.sharding"], settings["sync.shard_group"]) == (
        2,
        "zero3",
        4,
    )


def test_torchtitan_without_its_header():
    steps = without(r"INFO - [A-Z]", sample("torchtitan"))
    assert timing(read_text(steps)) == (4, None, None)
    assert timing(read_text(without("device mesh", sample("torchtitan")))) == (4, 8, None)
    alone = read_text(steps.splitlines()[-1])
    assert (alone.runs, alone.facts["tokens_per_s_per_gpu"]) == ((), 2048)
    assert "'training.micro_batch': B" in alone.warnings[0]
    given = {
        "training.micro_batch": 1,
        "training.seq_len": 4096,
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 4,
    }
    assert timing(read_text(steps.splitlines()[-1], given)) == (2, 4, 8)


def test_one_workers_rate_is_never_the_jobs():
    worker = without(r"Speed: (299|641|638)", sample("mxnet"))
    assert timing(read_text(worker)) == (approx(128 / 640.5, rel=1e-4), None, None)
    assert "'cluster.nodes': N" in read_text(worker).warnings[0]
    assert timing(read_text(worker, {"cluster.nodes": 3}))[1:] == (approx(3 * 640.5, rel=1e-4), 12)
    assert timing(read_text(without("Total|Number", sample("horovod")))) == (0.2, None, None)
    with pytest.raises(ScenarioError, match=r"'cluster\.nodes': N"):
        read_text(without("Total|Number|Batch", sample("horovod")))


def test_runs_one_after_another_are_not_added_up_as_workers():
    lines = "Epoch[0] Batch [{}]\tSpeed: {}.00 samples/sec\n"
    result = read_text("".join(lines.format(batch, rate) for rate in (100, 101) for batch in (20, 40, 60)))
    assert result.facts["samples_per_s"] == approx(100)


def test_tf_cnn_counts_workers_however_the_version_prints_them():
    early = sample("tf-cnn").replace("256 global", "64 global")
    assert timing(read_text(early)) == approx((0.64, 400, 8))
    assert timing(read_text(without("total images", sample("tf-cnn")))) == approx((0.64, 400, 8), rel=0.002)
    assert timing(read_text(without("total images", early))) == (approx(0.64, rel=0.002), None, None)
    assert read_text(sample("tf-cnn").replace("400.00", "100.00")).facts["samples_per_s"] == 400


def test_a_rank_that_starts_late_begins_no_new_run():
    late = sample("tf-cnn").replace("10\timages", "Step\tImg/sec\ttotal_loss\n10\timages")
    assert (timing(read_text(late)), len(read_text(late).runs)) == (approx(RIGHT["tf-cnn"]), 1)


def test_inference_is_no_baseline():
    with pytest.raises(ScenarioError, match="forward-only"):
        read_text(sample("tf-cnn").replace("training", "forward-only"))


def test_the_trainer_without_a_progress_bar():
    quiet = without(r"%\|", sample("hf-trainer"))
    assert read_text(quiet).facts["step_s"] == approx(730 / 1200)
    assert "warm-up" in read_text(quiet).warnings[0]
    assert read_text("Continuing training from global step 470\n" + quiet).facts["step_s"] == 1
    results = {"train_runtime": 80.0, "train_samples_per_second": 64.0, "train_steps_per_second": 2.0}
    assert timing(read_text(json.dumps(results))) == (0.5, 64, None)
    assert timing(read_text(json.dumps({"train_batch_size": 8, "log_history": [results]}))) == (0.5, 64, None)


@pytest.mark.parametrize(
    "line", ["zero_optimization_stage ...... 2", "Creating torch.bfloat16 ZeRO stage 2 optimizer"]
)
def test_deepspeeds_stage_is_read_from_the_trainers_log(line):
    settings = read_text(f"{line}\n{sample('hf-trainer')}").settings
    assert (settings["software.framework"], settings["sync.sharding"]) == ("deepspeed", "zero2")


def test_an_early_trainer_calls_steps_samples():
    assert timing(read_text("{'train_runtime': 80.0, 'train_samples_per_second': 0.25}")) == (4, None, None)


def test_the_trainers_bar_is_told_from_others_without_the_header():
    assert read_text(without(r"\*\*|= ", sample("hf-trainer"))).facts["step_s"] == 0.5


@pytest.mark.skipif(not INPUTS.is_dir(), reason="needs the folder of real files")
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("mxnet_speedometer", (512 / 539.78, 539.78, 2)),
        ("mxnet_gluoncv", (1024 / 4952, 4952, 8)),
        ("tf_cnn_inception3", (64 / 95, 95, 2)),
        ("tf_cnn_horovod", (128 / 308.27, 308.27, 2)),
        ("horovod_synthetic", (None, 3756, 16)),
        ("horovod_style", (None, 2744.9, 32)),
        ("megatron_2021", (1.3804, 4 / 1.3804, 16)),
        ("megatron_deepspeed", (75.25, 27.215, None)),
        ("megatron_176b", (106.25, 19.276, None)),
        ("hf_trainer_2025", (3.66, 24 / 3.66, 24)),
        ("hf_trainer_zero3", (57.45, 64 / 57.45, 16)),
        ("nemo2", (46.9, 512 / 46.9, None)),
        ("trainer_state", (7.79, 14.427, None)),
        ("torchtitan", (None, None, None)),
    ],
)
def test_real_logs(name, right):
    (result,) = import_files(INPUTS.glob(f"{name}*")).files.values()
    assert timing(result) == tuple(figure and approx(figure, rel=0.01) for figure in right)


@pytest.mark.skipif(not INPUTS.is_dir(), reason="needs the folder of real files")
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("megatron_2025", {"trained_parameters": 28.107e9, "memory_gib": 72.3}),
        ("trainer_state", {"step_s": 7.79, "micro_batch": 2, "global_batch": 112, "tokens_per_sample": 286}),
        ("hf_trainer_2025", {"tokens_per_sample": 8192}),
    ],
)
def test_further_facts_of_real_logs(name, right):
    (result,) = import_files(INPUTS.glob(f"{name}*")).files.values()
    assert {name: result.facts[name] for name in right} == approx(right, rel=0.001)


def test_nemos_groups_give_its_degrees():
    settings = read_text(sample("nemo")).settings
    assert (settings["parallel.tensor"], settings["parallel.pipeline"]) == (2, 2)
    assert (settings["software.framework"], settings["training.global_batch"]) == ("megatron", 64)


def test_nemos_progress_bar():
    bar = (
        "Epoch 0: :  4%|4 | {0}/99 [00:09<03:00, v_num=1, global_step={0}.000, train_step_timing in s={1}]\r"
    )
    result = read_text("".join(bar.format(*one) for one in enumerate(["9.100", "2.310", "2.310", "2.310"])))
    assert timing(result) == (2.31, None, None)


def test_nemos_ramp_up_is_left_out():
    line = "iteration 1/9 | global_batch_size: {} | global_step: {} | train_step_timing in s: {}\n"
    steps = [(16, 0, 1), (16, 1, 1), (16, 2, 1), (32, 3, 2), (32, 4, 2)]
    assert timing(read_text("".join(line.format(*step) for step in steps))) == (2, 16, None)


@pytest.mark.parametrize(("factor", "is_doubted"), [(1, False), (1.3, True)])
def test_megatrons_own_count_gives_away_an_architecture_that_no_argument_names(tmp_path, factor, is_doubted):
    result = read_text(sample("megatron"))
    tensor, stages = result.facts["tensor"], result.facts["pipeline"]
    line = " > number of parameters on (tensor, pipeline) model parallel rank (0, {}): {}\n"
    each = round(factor * parameters(result) / tensor / stages)
    (path := tmp_path / "run.log").write_text(
        sample("megatron") + "".join(line.format(stage, each) for stage in range(stages))
    )
    assert any("parameters" in warning for warning in import_files(path).merged.warnings) == is_doubted


def test_torchtitan_from_0_4_on_counts_tokens_and_recomputes_by_default():
    result = read_text(sample("torchtitan-0.4"))
    assert timing(result) == approx((2.5, 6.4, 8), rel=0.001)
    keys = "model.name", "training.seq_len", "training.micro_batch", "training.recompute"
    assert [result.settings[key] for key in keys] == ["llama3-8b", 8192, 2, "selective"]
    told = read_text(sample("torchtitan-0.4"), {"training.recompute": "none"})
    assert (told.runs[0].settings["training.recompute"], told.warnings) == ("none", ())
    hybrid = sample("torchtitan-0.4").replace("dp_replicate=1", "dp_replicate=2")
    assert read_text(hybrid).settings["sync.every_pass"] is False


@pytest.mark.parametrize(
    ("line", "recompute"),
    [
        ("Applied SelectiveAC activation checkpointing to the model", "selective"),
        ("Applied FullActivationRematConfig to 32 transformer blocks. Save patterns: none", "full"),
        ("Applied ActivationRematConfig to 32 transformer blocks. Save patterns: ['*w2']", None),
    ],
)
def test_torchtitans_later_names_for_recomputation(line, recompute):
    result = read_text(sample("torchtitan-0.4").replace("Applied FSDP to the model", line))
    assert result.settings.get("training.recompute") == recompute
    assert bool(result.warnings) == (recompute is None)


@pytest.mark.parametrize(
    ("old", "new", "named"), [("ep=1", "ep=1, sp=2", "sp"), ("Llama3Model", "MuseModel", "Muse")]
)
def test_torchtitan_says_what_it_does_not_know(old, new, named):
    assert any(named in one for one in read_text(sample("torchtitan-0.4").replace(old, new)).warnings)


@pytest.mark.parametrize(("end", "layers"), [('with {\n  "dim": 4096,\n  "n_layers": 8\n}', 8), ("", None)])
def test_torchtitans_model_as_0_2_2_and_0_3_print_it(end, layers):
    settings = read_text(sample("torchtitan").replace(" with TransformerModelArgs(dim=4096)", end)).settings
    assert (settings["model.name"], settings.get("model.layers")) == ("llama3-8b", layers)


@pytest.mark.parametrize(
    "line",
    [
        '  "_name_or_path": "meta-llama/Meta-Llama-3-8B",',
        "from cache at /hub/models--meta-llama--Meta-Llama-3-8B/snapshots/8c/config.json",
        "Could not locate the custom_generate/generate.py inside meta-llama/Meta-Llama-3-8B.",
    ],
)
def test_the_trainers_model_is_its_hub_id(line):
    assert read_text(f"{line}\n{sample('hf-trainer')}").settings["model.name"] == "meta-llama/Meta-Llama-3-8B"
