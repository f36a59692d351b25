"""What a reader in a hurry relies on: the answer first, one screen, and advice that they can type."""

import ast
import re
from pathlib import Path

import pytest

import simdist
from simdist.advice import in_a_terminal

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "importing" / "samples"
EXAMPLES = sorted(path.stem for path in (ROOT / "scenarios").glob("*.yaml"))
OPTION = re.compile(r"(?<![\w-])--[a-z]")
JOB = {"model": "resnet50", "cluster": {"gpu": "t4", "nodes": 2, "network": {"bandwidth": "1 Gb/s"}}}
TOO_LARGE = {"model": "Qwen/Qwen3-8B", "cluster": {"gpu": "rtx4090", "gpus_per_node": 1}}


@pytest.mark.parametrize("job", [*EXAMPLES, TOO_LARGE], ids=str)
def test_a_prediction_fits_one_screen(job):
    prediction = simdist.predict(simdist.override(job, {"run": None, "price": None}))
    assert len(str(prediction).splitlines()) <= 30


def test_only_the_gravest_three_warnings_are_shown():
    idle = {"cluster.network.nodes_per_leaf": 4, "input.shared": True, "training.seq_len": 5}
    minor = {"run.samples": "1M", "price.node_hour": 1, "cluster": {"gpu": "t4", "gpus_per_node": 2}}
    job = {"model": "resnet50", **minor, **idle}
    prediction = simdist.predict(job)
    printed = " ".join(str(prediction).split())
    assert [one in printed for one in prediction.warnings] == [True, True, True, False]
    assert "whole machine" in prediction.warnings[-1] and "1 more" in printed


def test_a_trainers_caveats_do_not_hide_that_convergence_may_suffer():
    caveats = ["One.", "Two.", "Three."]
    printed = str(simdist.predict(JOB | {"software.caveats": caveats, "sync.kind": "local-sgd"}))
    assert "convergence" in printed and "not been checked" in printed


def test_running_out_of_memory_comes_first():
    for result in (simdist.predict(TOO_LARGE), simdist.explain(TOO_LARGE)):
        assert str(result).splitlines()[1].startswith("Out of memory")


def test_a_fix_is_shown_as_python_that_makes_it():
    why = simdist.explain(JOB)
    shown = [ast.literal_eval(one) for one in re.findall(r"\{.*?\}", " ".join(str(why).split()))]
    assert why.fixes[0].changes in shown
    assert simdist.predict(simdist.override(JOB, shown[0])).step_s == why.fixes[0].prediction.step_s


@pytest.mark.parametrize(
    "make",
    [lambda: simdist.explain(JOB), lambda: simdist.import_files([SAMPLES / "ib_write_bw.txt"])],
    ids=["explain", "import"],
)
def test_options_are_named_only_in_a_terminal(make):
    assert not OPTION.search(str(make()) + make()._repr_html_())
    with in_a_terminal():
        assert OPTION.search(str(make()))


def test_a_difference_names_no_saving_longer_than_the_step():
    why = simdist.explain(JOB, gpus=8, against=16)
    would, does = re.search(r"would take (.*), not (.*?s)\.", why.summary[1]).groups()
    assert would in str(simdist.predict(JOB, gpus=16)) and does in str(why.prediction)
