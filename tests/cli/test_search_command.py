import json
from pathlib import Path

import pytest

from simdist.formatting import format_size

JOB = """\
name: "[bold]tiny"
model: {layers: 4, hidden: 2048, heads: 1, vocab: 4000}
cluster:
  gpu: {memory_gib: 3.2, mem_bw_gbs: 1500, fp32_tflops: 19, fp16_tflops: 300}
  gpus_per_node: 4
software: megatron
training: {global_batch: 4, seq_len: 1024}
"""


@pytest.fixture(autouse=True)
def job(simdist):
    Path("job.yaml").write_text(JOB)


def test_the_winner_is_shown_and_written(simdist):
    shown = simdist("search job.yaml -o best.yaml --workers 1").stdout
    for words in ("[bold]tiny", "4 samples a step (as given)", "simulated", "yours", "--global-batch-size 4"):
        assert words in shown
    assert all(line in shown for line in Path("best.yaml").read_text().splitlines())
    winner = json.loads(simdist("search job.yaml --json --top 1").stdout)["layouts"][0]
    assert json.loads(simdist("predict best.yaml --json").stdout) == winner["prediction"]


def test_keys_on_the_command_line_are_kept(simdist):
    found = json.loads(simdist("search job.yaml --json --set parallel.pipeline=4 --keep recompute").stdout)
    assert set(found["kept"]) == {"parallel.pipeline", "training.recompute"}
    assert [(one["layout"]["pipeline"], one["layout"]["recompute"]) for one in found["layouts"]] == [
        (4, "none")
    ]


def test_a_winner_with_little_room_is_flagged(simdist):
    needed = json.loads(simdist("search job.yaml --json").stdout)["layouts"][0]["prediction"][
        "memory_needed_bytes"
    ]
    shown = simdist(f"search job.yaml --set cluster.gpu.memory_gib={needed / 2**30 / 0.95}").stdout
    assert format_size(needed / 0.95 - needed, binary=True) in shown


def test_when_nothing_fits_nothing_is_written(simdist):
    result = simdist("search job.yaml --set cluster.gpu.memory_gib=1.5 -o best.yaml", 2)
    assert "nearest" in result.stderr
    assert not Path("best.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a scenario file"),
        ("job.yaml -o job.yaml", "inputs"),
        ("job.yaml -o job.yaml --force", "inputs"),
        ("job.yaml -o best.txt", "ends in .yaml"),
        ("job.yaml --keep cluster.nodes", "cluster.nodes"),
        ("job.yaml --gpus 6", "cluster.gpus_per_node"),
    ],
)
def test_bad_input_gets_one_line(simdist, arguments, cause):
    (line,) = simdist(f"search {arguments}", 2).stderr.splitlines()
    assert cause in line
    assert Path("job.yaml").read_text() == JOB
