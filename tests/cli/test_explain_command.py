import json
import shlex
from pathlib import Path

import pytest

from simdist.views.explanation import as_options

JOB = "model: resnet50\ncluster: {preset: aws-p3.16xlarge, nodes: 2, network: {bandwidth: %s Gb/s}}\n"


@pytest.fixture(autouse=True)
def _files(simdist):
    Path("slow.yaml").write_text("name: '[bold]x</script>'\n" + JOB % 1)
    Path("fast.yaml").write_text(JOB % 25)


def test_it_names_the_limit_and_each_fix_can_be_typed(simdist):
    printed = " ".join(simdist("explain slow.yaml").stdout.split())
    assert "[bold]x</script>" in printed and "network card" in printed
    for fix in json.loads(simdist("explain slow.yaml --json").stdout)["fixes"]:
        predicted = json.loads(simdist(f"predict slow.yaml --json {as_options(fix['changes'])}").stdout)
        assert predicted["step_s"] == pytest.approx(fix["step_s"])


def test_two_files_and_two_sizes(simdist):
    files = json.loads(simdist("explain fast.yaml slow.yaml --json").stdout)["difference"]
    assert files["changed"] == {"cluster.network.bandwidth": ["25 Gb/s", "1 Gb/s"]}
    sizes = " ".join(simdist("explain slow.yaml --gpus 8,16 --efficiency 80%").stdout.split())
    assert "on 8 GPUs" in sizes and "for 80% efficiency" in sizes


def test_two_sizes_with_baselines_and_a_diagnosis(simdist):
    printed = " ".join(simdist("explain tiny-on-16-k80s --gpus 8,16").stdout.split())
    assert "on 8 GPUs" in printed and "if the fault is in" in printed


def test_it_writes_a_trace_and_a_page(simdist):
    simdist("explain slow.yaml --trace out.json --plot out.html")
    assert json.loads(Path("out.json").read_text())["traceEvents"]
    assert "x&lt;/script&gt;" in Path("out.html").read_text()
    assert "--force" in simdist("explain slow.yaml --trace out.json", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a scenario"),
        ("slow.yaml --gpus 1,8,16", "between two"),
        ("slow.yaml fast.yaml fast.yaml", "between two"),
        ("slow.yaml --gpus 12", "cluster.gpus_per_node"),
        ("slow.yaml --efficiency 90", "such as 90%"),
        ("slow.yaml --trace slow.yaml --force", "inputs"),
        ("slow.yaml --trace a.html --plot a.html", "--plot"),
        ("nowhere.yaml slow.yaml", "no such file"),
    ],
)
def test_refusals(simdist, arguments, cause):
    assert cause in simdist(f"explain {shlex.join(arguments.split())}", status=2).stderr
