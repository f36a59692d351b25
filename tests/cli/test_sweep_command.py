import csv
import signal
from pathlib import Path

import pytest

from simdist.formatting import format_count, format_number
from simdist.studies import scaling

SWEEP = "sweep --model alexnet --gpu v100-16gb-sxm --set cluster.nodes=2 --workers 1"


def test_commas_within_brackets_and_quotations_do_not_part_values(simdist):
    vary = """--vary 'sync={kind: ps, servers: 1}, allreduce' --vary 'name="a, b",null' --gpus 16"""
    rows = list(csv.DictReader(simdist(f"{SWEEP} {vary} --csv").stdout.splitlines()))
    assert [(row["sync"], row["name"]) for row in rows] == [
        (sync, name) for sync in ("{kind: ps, servers: 1}", "allreduce") for name in ("a, b", "null")
    ]
    assert rows[0]["step_s"] == rows[1]["step_s"] != rows[2]["step_s"]


def test_the_table_shows_text_as_text_and_why_points_were_skipped(simdist):
    output = simdist(f"{SWEEP} --vary 'name=x[/bold]\x1b[2J' --gpus 8,12").stdout
    assert "x[/bold] [2J" in output and "\x1b" not in output
    assert "(1 of 2) cluster.gpus_per_node:" in output


def test_the_table_has_the_speed_up_and_the_whole_run(simdist):
    command = f"{SWEEP} --set run.samples=10B --set price.currency=EUR --vary price.gpu_hour=1,3 --gpus 1,2"
    dear = list(csv.DictReader(simdist(f"{command} --csv").stdout.splitlines()))[-1]
    step, _, run = simdist(command).stdout.partition("The whole run")
    assert f"{format_number(float(dear['speedup']))}×" in step
    (line,) = (line for line in run.splitlines() if line.split()[:2] == ["3", "2"])
    assert line.split()[2] == format_number(float(dear["days"]))
    assert f" {format_count(float(dear['rented']))} (" in line and "EUR" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "say what to vary"),
        ("--vary sync.kind", "expected KEY=A,B,C"),
        ("--vary sync.kinds=ps", "--vary: sync.kinds:"),
        ("--vary sync.kind=ps,", "one value is empty"),
        ("--vary 'sync={kind: ps'", "--vary: sync: "),
        ("--vary training.micro_batch=8,-1", "--vary: training.micro_batch: must be"),
        ("--vary training.micro_batch=512,1,024", "thousands separators"),
        ("--vary 'training.micro_batch=8 128'", "8128"),
        ("--vary run.tokens=1,400B", "1400B"),
        ("--vary cluster.network.bandwidth=10.000Mb/s,1Gb/s", "10000Mb/s"),
        ("--gpus '512, 16,384'", "16384"),
        ("--vary gpus=8 --gpus 16", "given twice"),
        ("--gpus 8 -o out.xlsx", "ends in .csv"),
        ("--gpus 8 -o absent/out.csv", "cannot write"),
        ("--gpus 12", "No point"),
    ],
)
def test_bad_input_is_named(simdist, arguments, cause):
    assert cause in simdist(f"{SWEEP} {arguments}", status=2).stderr


def test_a_terminated_sweep_says_how_to_go_on(simdist, monkeypatch):
    predict = scaling.FittedScenario

    def terminated_at_two(scenario, fit, **options):
        if scenario.cluster.nodes * scenario.cluster.gpus_per_node == 2:
            signal.raise_signal(signal.SIGTERM)
        return predict(scenario, fit, **options)

    with monkeypatch.context() as patched:
        patched.setattr(scaling, "FittedScenario", terminated_at_two)
        assert "out.csv" in simdist(f"{SWEEP} --gpus 1,2,4 -o out.csv", status=143).stderr
    assert "3 points, 1 reused, 0 skipped" in simdist(f"{SWEEP} --gpus 1,2,4 -o out.csv").stderr
    assert len(Path("out.csv").read_text().splitlines()) == 4
