"""What programs may rely on. Add to these lists; never take from them."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import simdist
from simdist.cli import application

SPREAD = "workers scheduler progress"
FUNCTIONS = {
    "predict": "scenario * gpus exact",
    "override": "scenario changes",
    "scaling_curve": "scenario gpus * compare",
    "explain": "scenario * gpus against efficiency",
    "sweep": f"scenario vary * out force compare {SPREAD}",
    "search": f"scenario * gpus top keep simulations {SPREAD}",
    "plan": f"scenario * deadline budget {SPREAD}",
    "report": f"scenario * gpus deadline budget {SPREAD}",
    "import_files": "paths settings * progress",
    "validate": f"table * as_fitted {SPREAD}",
    "collective_time": "cluster op size_bytes transport",
    "calibrate": "out * device quick force",
    "plot": "result kind",
    "explore": "scenario gpus",
}
OTHER_NAMES = {"Prediction", "ScenarioError", "SimulationError", "__version__"}

JOB, OUT, CORES = "--model --gpu --preset --gpus --set", "-o --out --force", "--workers --scheduler"
COMMANDS = {
    "": "--version",
    "predict": f"{JOB} --compare --exact --json --csv --plot --plot-memory --force",
    "explain": f"{JOB} --efficiency --trace --plot --force --json",
    "sweep": f"{JOB} --vary --compare --json --csv {OUT} {CORES}",
    "search": f"{JOB} --keep --top --simulations --json --csv {OUT} {CORES}",
    "plan": f"--gpu --deadline --budget --set --all --json --csv --plot {OUT} {CORES}",
    "report": f"{JOB} --deadline --budget {OUT} {CORES}",
    "collective": "--gpu --preset --gpus --set --op --sizes --transport --json",
    "validate": f"--as-fitted --json --csv --plot --force {CORES}",
    "import": f"--gpu --set --json {OUT}",
    "capture": f"--gpus --gpu --preset --gpus-per-node {OUT}",
    "calibrate": f"--device --quick {OUT}",
    "calibrate all": "--device --quick --minutes --out -o",
    "calibrate capture": f"--device --quick {OUT}",
    "calibrate links": f"--device --quick --ranks-per-node {OUT}",
    "calibrate model": f"--device --quick --batches --precision --seq-len --image-size --shapes-only {OUT}",
    "calibrate check": "--device --quick --models --strategies --precision --set --json",
    "list": "",
}

RESULTS = {
    "prediction": "gpus parameters step_s step_s_low step_s_high samples_per_s tokens_per_s tflops_per_gpu "
    "mfu breakdown_s bottleneck memory_bytes memory_by_part memory_peak memory_needed_bytes "
    "memory_reserved_bytes estimated_share next_measurement "
    "memory_capacity_bytes host_memory_bytes host_capacity_bytes fits run warnings assumed scenario to_dict",
    "explanation": "prediction summary healthy efficiency parts limit fixes to_dict",
    "part": "cause resource seconds busy",
    "fix": "action kind changes gain prediction",
    "search": "winner layouts warnings to_frame to_dict",
    "layout": "prediction scenario changes launch to_yaml save",
    "launch": "program arguments environment notes reason omitted command file changes files",
    "plan": "summary recommended cheapest fastest cheapest_safe fastest_safe front too_close options "
    "warnings to_frame to_dict",
    "option": "machine network gpus days cost outlay prediction scenario launch to_yaml save",
    "run": "days gpu_hours rented owned to_dict",
    "figure": "expected low high",
    "report": "headline html save",
    "import": "to_dicts save",
    "validation": "scores tables by_mode by_source memory_by_source worst to_frame to_dict",
    "calibration": "path warnings",
}
MANUAL = (Path(__file__).parents[1] / "docs" / "library.md").read_text(encoding="utf-8")
PRINTED_KEYS = Path(__file__).with_name("printed_keys.txt")


def test_the_public_names():
    assert set(simdist.__all__) == set(FUNCTIONS) | OTHER_NAMES
    assert issubclass(simdist.ScenarioError, ValueError)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_functions_arguments(name):
    parameters = inspect.signature(getattr(simdist, name)).parameters.values()
    by_place, by_name = (
        [p.name for p in parameters if (p.kind == p.KEYWORD_ONLY) == only] for only in (0, 1)
    )
    assert [*by_place, *["*"] * bool(by_name), *by_name] == FUNCTIONS[name].split()
    assert f"`{name}({', '.join(FUNCTIONS[name].split())})`" in MANUAL


def options_by_command(command, name=""):
    yield name, {flag for one in command.params if one.param_type_name == "option" for flag in one.opts}
    for word, inner in getattr(command, "commands", {}).items():
        yield from options_by_command(inner, f"{name} {word}".strip())


def test_the_commands_and_their_options():
    found = dict(options_by_command(typer.main.get_command(application())))
    assert found == {name: set(options.split()) for name, options in COMMANDS.items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    from simdist.scenario.calibration import Calibration
    from simdist_calibration.machine import Calibrated

    job = {"model": "alexnet", "cluster": {"gpu": "t4", "nodes": 2, "gpus_per_node": 1}}
    job |= {"run.samples": "1M", "price.gpu_hour": 1}
    measured = job | {"baselines": [{"step_s": 5}]}
    table = tmp_path_factory.mktemp("runs") / "runs.csv"
    table.write_text("model.name,cluster.gpu,measured.step_s\nalexnet,t4,0.6\n")
    why, search = simdist.explain(measured, against=1, efficiency=0.5), simdist.search(job, workers=1)
    plan = simdist.plan(job | {"plan.gpus": [1, 2]}, deadline="1 day", workers=1)
    return {
        "prediction": why.prediction,
        "explanation": why,
        "part": why.limit,
        "fix": why.fixes[0],
        "search": search,
        "layout": search.winner,
        "launch": search.winner.launch,
        "plan": plan,
        "option": plan.recommended,
        "run": why.prediction.run,
        "figure": plan.recommended.cost,
        "report": simdist.report(job, workers=1),
        "import": simdist.import_files(Path(__file__).parent / "importing" / "samples" / "iperf3.txt"),
        "validation": simdist.validate(table, workers=1),
        "calibration": Calibrated(Path(), Calibration(), ()),
        "curve": simdist.scaling_curve(job, [1, 2]),
        "sweep": simdist.sweep(job, {"gpus": [1, 2]}, workers=1),
    }


@pytest.mark.parametrize("kind", RESULTS)
def test_a_results_attributes(results, kind):
    assert [name for name in RESULTS[kind].split() if not hasattr(results[kind], name)] == []
    row = re.search(rf"^\| {kind} \| (.*) \|$", MANUAL, re.MULTILINE)[1]
    assert re.findall(r"`(\w+)`", row) == RESULTS[kind].split()


def key_paths(value, path):
    """Below a prediction, a scenario or a mapping of names, the keys are pinned elsewhere or are data."""
    yield path
    if isinstance(value, list | tuple):
        for item in value:
            yield from key_paths(item, path)
    elif isinstance(value, dict) and not re.search(
        r"\.(scenario|prediction|before|assumed|change[ds]|kept|environment|files|factors|samples_per_s)$",
        path,
    ):
        for key, item in value.items():
            yield from key_paths(item, f"{path}.{key}")


def printed_keys(results):
    for kind in ("prediction", "explanation", "search", "plan", "validation"):
        yield from key_paths(results[kind].to_dict(), kind)
    frames = {"curve": results["curve"], "sweep": results["sweep"], "plan": results["plan"].to_frame()}
    frames |= {"search": results["search"].to_frame().reset_index()}
    yield from (f"{kind}.csv.{column}" for kind, frame in frames.items() for column in frame.columns)


def test_the_keys_of_json_and_the_columns_of_csv(results):
    assert set(PRINTED_KEYS.read_text().split()) - set(printed_keys(results)) == set()
