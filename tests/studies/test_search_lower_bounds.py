"""The search prunes by lower bounds, so one above the engine's figure would lose a winner without a trace."""

import math
import random

import pytest

import simdist
from simdist.job.memory import MemoryUse
from simdist.job.pipeline_schedules import SCHEDULES, Action, PipelineSchedule, v_shaped
from simdist.job.resolve import resolve
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.steady_state import steady_state
from simdist.scenario.loading import load
from simdist.studies.search.branch_and_bound import simulated
from simdist.studies.search.lower_bounds.screening import LayoutJobs, Screen
from simdist.studies.search.lower_bounds.step import close_lower_bound_s, quick_lower_bound_s
from simdist.studies.search.space import Space
from tests.support.layouts import random_scenario

ROUNDING = 1 + 1e-9
LAID_OUT = ("micro_batch", "accumulation", "recompute")
SMALL_GPU = {"memory_gib": 2.2, "mem_bw_gbs": 1500, "fp32_tflops": 19, "fp16_tflops": 300}


def varied(seed):
    """Half are left alike enough to fold, as most real jobs are."""
    scenario = random_scenario(seed)
    if seed % 2:
        scenario["cluster"] |= {"slow_gpus": {}, "jitter": None}
    return scenario


# Its gradients leave while the GPU waits for the host to launch the rest of the pass.
LAUNCH_BOUND = {
    "model": "resnet101",
    "cluster": {"gpu": "h100-sxm", "nodes": 6, "gpus_per_node": 1, "network": {"bandwidth": "10 Gb/s"}},
    "training": {"micro_batch": 2, "accumulation": 2},
    "parallel": {"pipeline": 2},
}


@pytest.mark.parametrize("scenario", [*map(varied, range(70)), LAUNCH_BOUND])
def test_no_lower_bound_lies_above_the_simulated_step(scenario):
    job = resolve(load(scenario)).job
    step_s = steady_state(job).step_s
    assert 0 < quick_lower_bound_s(job) <= step_s * ROUNDING
    assert 0 < close_lower_bound_s(job) <= step_s * ROUNDING


@pytest.mark.parametrize("seed", range(16))
def test_screening_never_overstates_time_or_memory(seed):
    rng, drawn = random.Random(seed), varied(seed)
    cluster = drawn["cluster"] | {"gpu": SMALL_GPU, "nodes": 2, "gpus_per_node": 4, "interconnect": "pcie4"}
    scenario = load(
        {
            "model": drawn["model"] | {"layers": rng.choice([4, 6, 7])},
            "cluster": cluster,
            "software": drawn["software"],
            "training": {key: value for key, value in drawn["training"].items() if key not in LAID_OUT}
            | {"global_batch": 8, "seq_len": 2048},
        }
    )
    space = Space(scenario)
    screen = Screen(LayoutJobs(scenario, BaselineFit()), space.usable_bytes)
    choices = list(space.choices())
    meshes = {choice[:4] for choice in rng.sample(choices, 4)}  # of each, every layout is screened
    screened = {choice: screen.closely(choice) for choice in choices if choice[:4] in meshes}
    for choice in rng.sample([choice for choice in screened if screened[choice]], 8):
        prediction = simulated(scenario, BaselineFit(), choice).prediction
        is_too_big = prediction.memory_needed_bytes > space.usable_bytes
        for needed_bytes, step_s in (screened[choice], screen.roughly(choice)):
            assert needed_bytes <= prediction.memory_needed_bytes + 10
            assert step_s <= prediction.step_s * ROUNDING or is_too_big


@pytest.mark.parametrize(
    ("model", "memory_gib"), [({"layers": 13, "hidden": 2048}, 9), ("deepseek-ai/DeepSeek-V2-Lite", 90)]
)
def test_no_cut_that_fits_beats_the_best_deal_of_blocks(model, memory_gib):
    """The GPU is so small that many of the pipelines have to be cut anew."""
    scenario = load(
        {
            "model": model,
            "cluster": {"gpu": SMALL_GPU | {"memory_gib": memory_gib}, "gpus_per_node": 4},
            "software": "other",
            "training": {"global_batch": 32, "seq_len": 2048},
            "parallel": {"pipeline": 4},
        }
    )
    space = Space(scenario, ["pipeline", "sharding"])
    jobs = LayoutJobs(scenario, BaselineFit())
    screen, fitting = Screen(jobs, space.usable_bytes), 0
    for choice in random.Random(0).sample(list(space.choices()), 40):
        if job := jobs.job(choice):
            bounds, needed_bytes = screen.closely(choice), MemoryUse.of(job).needed_bytes
            assert bounds.needed_bytes <= needed_bytes + 10
            if needed_bytes <= space.usable_bytes:
                fitting += 1
                assert bounds.step_s <= close_lower_bound_s(job) * ROUNDING
    assert 0 < fitting < 40


SLOW_PAIRS = {"gpu": "t4", "nodes": 2, "gpus_per_node": 2, "network": {"bandwidth": "10 Gb/s"}}
LADDERED = {
    "a tree that is cheaper than NCCL believes": {"model": "gpt2", "cluster": SLOW_PAIRS},
    "convolutions": {"model": "resnet50", "cluster": SLOW_PAIRS},
    "a fully connected net": {"model": {"mlp": [1000, 3001, 77]}, "cluster": SLOW_PAIRS},
    "experts": {"model": "Qwen/Qwen3-30B-A3B", "software": "megatron", "parallel.expert_overlap": True},
    "block scaling": {"model": "llama3-8b", "training.precision": "mxfp8", "parallel.tensor_overlap": True},
    "adapters": {"model": "Qwen/Qwen3-8B", "training": {"lora_rank": 8, "base_weights": "nf4"}},
    "padding": {"model": "Qwen/Qwen3-8B", "training.lengths": [30, 40, 900]},
}


@pytest.mark.parametrize("name", LADDERED)
def test_an_endless_micro_batch_bounds_every_other(name):
    scenario = load({"cluster": "dgx-b200"} | LADDERED[name] | {"training.global_batch": 96})
    screen, ladders = Screen(LayoutJobs(scenario, BaselineFit()), math.inf), list(Space(scenario).ladders())
    shares = []
    for ladder in random.Random(0).sample(ladders, min(len(ladders), 12)):
        for choice in ladder.choices():
            rough, close = screen.roughly(choice), screen.closely(choice)
            assert rough.needed_bytes <= close.needed_bytes * ROUNDING
            assert screen.least_s(ladder.first) <= rough.step_s * ROUNDING <= close.step_s * ROUNDING**2
            shares.append(screen.least_s(choice) / close.step_s)
    assert max(shares) > 0.8 or name in ("padding", "a fully connected net")


@pytest.mark.parametrize(
    ("example", "changes"),
    [
        ("gpt3-175b", {"training.global_batch": 256}),
        ("mixtral-8x7b", {}),
        ("llama3-70b-fsdp", {}),
        ("llama3-70b-fsdp", {"training.offload": True}),
    ],
)
def test_lower_bounds_are_close_enough_to_prune_with(example, changes):
    scenario = load(example, changes)
    assert close_lower_bound_s(resolve(scenario).job) > 0.97 * simdist.predict(scenario).step_s


@pytest.mark.parametrize(("pipeline", "share"), [(1, 0.95), (4, 0.7)])
def test_an_offloaded_optimizer_counts_also_where_stages_share_a_host(pipeline, share):
    scenario = {
        "model": {"layers": 4, "hidden": 4096, "vocab": 4000},
        "cluster": {"preset": "dgx-h100"},
        "training": {"micro_batch": 1, "accumulation": 4, "seq_len": 128, "offload": True},
        "parallel": {"pipeline": pipeline},
    }
    job, step_s = resolve(load(scenario)).job, simdist.predict(scenario).step_s
    assert (
        share * step_s
        < quick_lower_bound_s(job)
        <= close_lower_bound_s(job) * ROUNDING
        <= step_s * ROUNDING**2
    )


def test_replicas_that_share_a_nic_are_known_to_crowd_it():
    scenario = {
        "model": "llama3-8b",
        "cluster": {
            "gpu": "a100-80gb-sxm",
            "nodes": 4,
            "gpus_per_node": 4,
            "network": {"bandwidth": "10 Gb/s"},
        },
        "training": {"micro_batch": 1, "accumulation": 8, "seq_len": 2048},
        "parallel": {"pipeline": 4},
    }
    job, step_s = resolve(load(scenario)).job, simdist.predict(scenario).step_s
    assert quick_lower_bound_s(job) < 0.8 * step_s
    assert 0.95 * step_s < close_lower_bound_s(job) <= step_s * ROUNDING


@pytest.mark.parametrize("schedule", ["zero-bubble-v", "dualpipe-v"])
@pytest.mark.parametrize(("bandwidth", "share"), [("1 Gb/s", 0.3), ("400 Gb/s", 0.95)])
@pytest.mark.parametrize("stages", [2, 3])
def test_the_bounds_follow_a_v_down_and_up(schedule, bandwidth, share, stages):
    scenario = {
        "model": {"layers": 12, "hidden": 2048, "vocab": 4000},
        "cluster": {"gpu": "a100-80gb-sxm", "nodes": stages, "gpus_per_node": 1},
        "cluster.network": {"kind": "infiniband", "bandwidth": bandwidth},
        "training": {"micro_batch": 2, "accumulation": 7, "seq_len": 2048},
        "parallel": {"pipeline": stages, "schedule": schedule},
    }
    job = resolve(load(scenario)).job
    step_s = steady_state(job).step_s
    assert quick_lower_bound_s(job) <= step_s * ROUNDING
    assert share * step_s < close_lower_bound_s(job) <= step_s * ROUNDING


def in_a_v(at):
    """Whichever pass can start first goes next, so the first stage, which holds both ends, hardly waits."""
    way = [("forward", chunk) for chunk in range(2 * at.stages)]
    way += [("backward", chunk) for _, chunk in way[::-1]]
    home = [v_shaped(chunk, at.stages) for _, chunk in way]
    free, order = [0] * at.stages, []
    ready = dict.fromkeys(range(at.micro_batches), (0, 0))  # each one's next step of the way, and when
    while ready:
        start, *_, step, batch = min(
            (max(when, free[home[step]]), step == len(way) - 1, step >= len(way) / 2, -way[step][1], step, n)
            for n, (step, when) in ready.items()
        )
        (kind, chunk), stage = way[step], home[step]
        free[stage] = start + (1 + (kind == "backward")) * (1 + (chunk == 2 * at.stages - 1))
        ready[batch] = step + 1, free[stage]
        ready = {n: place for n, place in ready.items() if place[0] < len(way)}
        order += [Action(kind, chunk, batch)] * (stage == at.stage)
    return order


def test_the_bounds_hold_where_the_head_is_on_the_first_stage(monkeypatch):
    monkeypatch.setitem(SCHEDULES, "interleaved", PipelineSchedule("interleaved", in_a_v, v_shaped, 2))
    scenario = load(
        {
            "model": "gpt2",
            "cluster": {"gpu": "h100-sxm", "gpus_per_node": 3},
            "parallel": {"pipeline": 3, "schedule": "interleaved"},
            "training": {"micro_batch": 32, "global_batch": 192},
        }
    )
    keep = ["parallel.pipeline", "parallel.schedule", "parallel.virtual_stages", "training.micro_batch"]
    jobs = LayoutJobs(scenario, BaselineFit())
    screen, choices = Screen(jobs, math.inf), list(Space(scenario, keep).choices())
    assert choices
    for choice in choices:
        job = jobs.job(choice)
        bounds_s = screen.closely(choice).step_s, quick_lower_bound_s(job), close_lower_bound_s(job)
        assert max(bounds_s) <= steady_state(job).step_s * ROUNDING


@pytest.mark.parametrize("training", [{"recompute_layers": 1}, {"lengths": [30, 60, 120]}], ids=str)
def test_a_larger_micro_batch_is_found_where_the_smallest_does_not_fit(training):
    scenario = {
        "model": {"layers": 24, "hidden": 2048, "heads": 16, "vocab": 32000},
        "cluster": {"gpu": "a100-40gb-sxm", "gpus_per_node": 4},
        "software": "pytorch",
        "training": {"global_batch": 64, "seq_len": 128} | training,
        "parallel": {"pipeline": 4, "schedule": "gpipe"},
    }
    sizes = [simdist.predict(scenario | {"training.micro_batch": size}) for size in (1, 2, 4, 8, 16)]
    assert sizes[0].memory_bytes > sizes[-1].memory_bytes
    winner = simdist.search(scenario, keep=["pipeline", "schedule", "tensor"], workers=1).winner
    assert winner.step_s <= 1.02 * min(one.step_s for one in sizes if one.fits)


def test_unexplained_time_is_bounded_whichever_padded_layout_is_resolved_first():
    scenario = load(
        {
            "model": "gpt2",
            "cluster": {"gpu": "a100-40gb-sxm", "gpus_per_node": 2},
            "training": {"global_batch": 32, "seq_len": 1024, "lengths": [30, 60, 900]},
            "baselines": [{"step_s": 5}],
        }
    )
    jobs, choices = LayoutJobs(scenario, fit_baselines(scenario)), list(Space(scenario).choices())
    jobs.job(max(choices, key=lambda choice: choice.micro_batch))
    smallest = min(choices, key=lambda choice: choice.micro_batch)
    predicted = simulated(scenario, jobs.fit, smallest).prediction
    assert 0 < jobs.least_step_s(0.0) <= predicted.breakdown_s["unexplained"] * ROUNDING
