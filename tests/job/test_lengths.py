"""The user's data: padded batches, packing, and pairs of sequences."""

from itertools import product
from statistics import fmean

import numpy as np
import pytest

from simdist import ScenarioError, explain, predict
from simdist.job.lengths import slowest_sum

JOB = {
    "model": "gpt2-xl",
    "software.model_code": "transformers",
    "cluster.gpu": "a100-80gb-sxm",
    "cluster.gpus_per_node": 1,
    "cluster.jitter": 0,
    "training.seq_len": 1024,
    "training.micro_batch": 2,
}
MIXED = JOB | {"training.lengths": [64, 512, 5000]}


def at(tokens, **changes):
    return predict(JOB | {"training.seq_len": tokens} | changes)


def test_the_step_is_the_mean_batchs_and_the_memory_the_longests():
    result, steps_s = predict(MIXED), {tokens: at(tokens).step_s for tokens in (64, 512, 1024)}
    assert result.step_s == pytest.approx(
        fmean(steps_s[max(pair)] for pair in product(steps_s, repeat=2)), rel=0.03
    )
    assert result.memory_bytes == at(1024).memory_bytes
    assert result.tokens_per_s == pytest.approx(result.samples_per_s * (64 + 512 + 1024) / 3)


def test_samples_shorter_than_the_cap_need_only_their_own_memory():
    result = predict(JOB | {"training.lengths": [300, 300]})
    assert (result.step_s, result.memory_bytes) == (pytest.approx(at(300).step_s), at(300).memory_bytes)


@pytest.mark.parametrize(("passes", "ranks"), [(1, 1), (1, 3), (2, 2), (3, 2)])
def test_the_slowest_rank_against_every_draw(passes, ranks):
    seconds = [1.0, 2.0, 5.0]
    sums = [sum(draw) for draw in product(seconds, repeat=passes)]
    expected = fmean(map(max, product(sums, repeat=ranks)))
    assert slowest_sum(np.array(seconds), np.full(3, 1 / 3), passes, ranks) == pytest.approx(expected)


def test_accumulation_evens_out_the_wait_unless_ranks_meet_in_every_pass():
    def waiting(changes):
        result = predict(MIXED | {"cluster.gpus_per_node": 8} | changes)
        return result.breakdown_s["straggler"] / result.breakdown_s["compute"]

    once, many = waiting({}), waiting({"training.accumulation": 64})
    assert 0 < many < once / 3
    assert waiting({"training.accumulation": 64, "sync.sharding": "zero3"}) > 2 * many


def test_an_epoch_has_the_datas_tokens_and_packing_needs_fewer_steps_for_them():
    job = JOB | {"training.lengths": [64, 192] * 800, "run.epochs": 3}
    padded, packed = predict(job), predict(job | {"training.packing": True})
    assert (padded.run.steps, packed.run.steps) == (3 * 1600 / 2, 3 * 1600 * 128 / 1024 / 2)
    assert 0.95 < packed.step_s / at(1024).step_s < 1  # attention stays inside each sample
    assert any(fix.changes == {"training.packing": True} and fix.gain > 0.5 for fix in explain(job).fixes)


def test_without_lengths_the_output_says_that_samples_fill_the_cap():
    assert "1,024" in predict(JOB).assumed["training.lengths"]
    assert "training.lengths" not in predict(MIXED).assumed


@pytest.mark.parametrize("text", ["64\n512\n5000", '\ufefftokens\r\n"64"\r\n512.0\r\n\r\n5000;\r\n'])
def test_a_file_gives_what_its_list_does(tmp_path, text):
    (tmp_path / "lengths.txt").write_bytes(text.encode())
    assert predict(JOB | {"training.lengths": str(tmp_path / "lengths.txt")}).step_s == predict(MIXED).step_s


@pytest.mark.parametrize("text", ["", "64\n1,024", "64\n-3", "1.024", '{"text": "hello"}'])
def test_a_faulty_file_is_refused(tmp_path, text):
    (tmp_path / "lengths.txt").write_text(text)
    with pytest.raises(ScenarioError, match=r"training\.lengths"):
        predict(JOB | {"training.lengths": str(tmp_path / "lengths.txt")})


def test_dpo_is_two_sequences_and_a_frozen_reference():
    def flops(result):
        return result.tflops_per_gpu * result.step_s

    doubled = predict(JOB | {"training.micro_batch": 4})
    pairs, dpo = (predict(JOB | {"training.objective": name}) for name in ("pairs", "dpo"))
    assert (pairs.step_s, pairs.samples_per_s) == (doubled.step_s, doubled.samples_per_s / 2)
    assert flops(dpo) == pytest.approx(flops(doubled) * 4 / 3, rel=0.01)
    copy_bytes = dpo.memory_by_part["weights"] - doubled.memory_by_part["weights"]
    assert copy_bytes == pytest.approx(4 * dpo.parameters, rel=0.01)


def test_with_adapters_the_reference_needs_no_weights_of_its_own():
    job = JOB | {"training.lora_rank": 8}
    plain, dpo = predict(job), predict(job | {"training.objective": "dpo"})
    assert dpo.memory_by_part["weights"] == plain.memory_by_part["weights"]
    assert dpo.step_s > 2 * plain.step_s


def test_one_long_sample_hardly_slows_the_offloading_of_the_others():
    job = JOB | {"training.offload_activations": True, "training.lengths": [128] * 9999}
    with_one_long = predict(job | {"training.lengths": [128] * 9999 + [1024]})
    assert with_one_long.step_s == pytest.approx(predict(job).step_s, rel=0.02)


def test_a_packed_row_attends_only_inside_its_samples():
    job = JOB | {"model": "Qwen/Qwen3-1.7B", "training.seq_len": 16384, "training.lengths": [256]}
    packed = predict(job | {"training.packing": True, "training.micro_batch": 1})
    assert packed.step_s == pytest.approx(predict(job | {"training.micro_batch": 64}).step_s, rel=0.03)


def one_f_one_b_s(forwards_s, stages):
    """Replays the schedule; a backward pass takes twice its forward pass."""
    count, ended, free = len(forwards_s), {}, [0.0] * stages
    queues = []
    for stage in range(stages):
        ahead = stages - 1 - stage
        turns = sorted([(at - ahead, 1, at) for at in range(count)] + [(at, 2, at) for at in range(count)])
        queues.append([turn[1:] for turn in turns])
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                cost, at = queue[0]
                source = stage - 1 if cost == 1 else stage + 1
                if 0 <= source < stages and (source, cost, at) not in ended:
                    break
                free[stage] = max(free[stage], ended.get((source, cost, at), 0)) + cost * forwards_s[at]
                ended[stage, cost, at] = free[stage]
                queue.pop(0)
    return max(free)


def test_a_pipeline_stalls_behind_its_long_batches():
    lengths, draw = [2048] * 6 + [4096] * 3 + [8192], np.random.default_rng(0).choice
    job = {"model": "llama3-8b", "cluster.gpu": "a100-80gb-sxm", "parallel.pipeline": 8}
    job |= {"training.micro_batch": 1, "training.accumulation": 64}
    uneven = predict(job | {"training.seq_len": 8192, "training.lengths": lengths})
    even = predict(job | {"training.seq_len": round(fmean(lengths))})
    replayed = fmean(one_f_one_b_s(draw(lengths, 64), 8) for _ in range(50))
    assert uneven.step_s / even.step_s == pytest.approx(
        replayed / one_f_one_b_s([fmean(lengths)] * 64, 8), rel=0.15
    )
