import csv
import io
import json
from pathlib import Path

import pytest

import simdist as library
from simdist.views.figures.cost import plan_figure

HOSTILE = """
name: "<script>x</script>"
model: alexnet
cluster: {gpu: t4, gpus_per_node: 2}
run: {samples: 1B}
price: {currency: "<i>"}
plan:
  layout: written
  gpus: [2, 3]
  budget: 1M
  machines:
    "=1+1 [red]<b>\\e[2J": {price.gpu_hour: 1}
"""


def test_the_answer_comes_first_and_flags_replace_the_limits(simdist):
    lines = simdist("plan plan-lab").stdout.splitlines()
    assert lines[2].startswith("The cheapest that finishes in 12 h is own box (4 GPUs, owned)")
    assert any(line.startswith("> own box") and line.endswith("safe") for line in lines)
    result = json.loads(simdist("plan plan-lab --deadline none --budget 0.1k --json").stdout)
    assert (result["deadline_days"], result["budget"], result["currency"]) == (None, 100, "USD")
    chosen = result["options"][result["recommended"]]
    assert chosen["cost"] == chosen["prediction"]["run"]["rented"] <= 100


def test_the_recommended_option_is_handed_over(simdist):
    job = "model: {layers: 2, hidden: 1024}\ncluster: {gpu: t4}\ntraining: {global_batch: 2, seq_len: 128}\n"
    Path("p.yaml").write_text(
        job + "run: {tokens: 1B}\nplan: {gpus: [2], machines: {a: {price.gpu_hour: 1}}}"
    )
    assert "global-batch-size 2" in simdist("plan p.yaml -o best.yaml").stdout.replace("_", "-")
    (option,) = json.loads(simdist("plan p.yaml --json").stdout)["options"]
    again = json.loads(simdist("predict best.yaml --json").stdout)
    assert (again["step_s"], again["run"]) == (option["step_s"], option["prediction"]["run"])
    assert "exists" in simdist("plan p.yaml -o best.yaml", 2).stderr
    assert "no option qualifies" in simdist("plan p.yaml --deadline 1s -o late.yaml", 2).stderr
    assert not Path("late.yaml").exists()


@pytest.mark.parametrize("command", ["plan", "search"])
def test_a_written_scenario_can_be_moved_with_its_files_and_swept(simdist, command):
    Path("project/out").mkdir(parents=True)
    shape = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
    shape |= {"model_type": "llama", "vocab_size": 999}
    for name in ("config", "timed"):
        Path(f"project/{name}.json").write_text(json.dumps(shape))
    Path("project/p.yaml").write_text(
        "model: {hf_config: config.json}\ncluster: {gpu: t4, gpus_per_node: 1}\n"
        "training: {global_batch: 4, seq_len: 128}\n"
        "run: {tokens: 20B}\nprice: {gpu_hour: 0.5}\nplan: {gpus: [1]}\n"
        "baselines: [{step_s: 0.02, set: {model.hf_config: timed.json}}]\n"
    )
    simdist(f"{command} project/p.yaml -o project/out/best.yaml")
    Path("project").rename("moved")
    written = Path("moved/out/best.yaml").read_text()
    assert "../config.json" in written and "../timed.json" in written and "{tokens: 20000000000}" in written
    swept = simdist("sweep moved/out/best.yaml --vary training.micro_batch=1,2 --csv").stdout
    assert [float(row["step_s"]) > 0 for row in csv.DictReader(io.StringIO(swept))] == [True, True]


def test_a_purchase_that_is_over_the_budget_is_shown_so_everywhere(simdist):
    lines = simdist("plan plan-lab --budget 500").stdout.splitlines()
    assert any(line.startswith("> cloud") for line in lines)
    assert any(line.startswith("  own box") and "14k" in line and line.endswith("no") for line in lines)
    box = plan_figure(library.plan("plan-lab", budget=500, workers=1)).data[2]
    assert box.marker.symbol == ("square-open",) and "14,000 USD up front" in box.hovertext[0]
    assert library.report("plan-lab", budget=500, workers=1).headline.startswith("Choose cloud")
    assert "owned), with 14,000 USD up front" in library.report("plan-lab", workers=1).headline


def test_bad_limits_name_their_flag(simdist):
    assert simdist("plan plan-lab --deadline 30", 2).stderr.startswith("--deadline: 30 has no unit")
    assert simdist("plan plan-lab --budget 5,000", 2).stderr.startswith("--budget: ")
    assert "run: missing" in simdist("plan resnet50", 2).stderr


def test_a_users_text_stays_text(simdist):
    Path("p.yaml").write_text(HOSTILE)
    shown = simdist("plan p.yaml --plot p.html").stdout
    assert "=1+1 [red]<b> [2J" in shown and "\x1b" not in shown
    page = Path("p.html").read_text(encoding="utf-8")
    assert "<script>x" not in page and "[red]<b>" not in page and "[red]\\u003cb" not in page
    option, skipped = csv.DictReader(io.StringIO(simdist("plan p.yaml --csv").stdout))
    assert option["machine"].startswith("'=1+1") and option["recommended"] == "true"
    assert skipped["skipped"].startswith("3 GPUs")


def test_a_plan_without_options_says_why_in_every_form(simdist):
    Path("p.yaml").write_text(HOSTILE)
    for form in ("", "--json", "--csv", "--plot p.html"):
        assert "do not fill" in simdist(f"plan p.yaml --set plan.gpus=[3] {form}").stdout


def test_the_figure_has_the_front_the_intervals_and_both_limits():
    result = library.plan("plan-lab", budget=15_000, workers=1)
    figure, box = plan_figure(result), result.recommended
    front, interval = figure.data[:2]
    assert list(front.y) == [option.cost.expected for option in result.front]
    assert (interval.x[:2], interval.y[:2]) == (box.run.hours[1:], box.cost[1:])
    deadline, budget = figure.layout.shapes
    assert (deadline.x0, budget.y0) == (12, 15_000)


def test_predict_gives_the_whole_run_in_every_form(simdist):
    job = "predict resnet50 --set run.samples=1B --set 'price={gpu_hour: 3, purchase: 90k, currency: EUR}'"
    run = json.loads(simdist(f"{job} --json").stdout)["run"]
    assert run["rented_low"] < run["rented"] < run["rented_high"]
    shown = simdist(job).stdout
    assert f"{run['rented']:,.0f} EUR" in shown and "3,750 hours" in shown
    assert "The whole run" in simdist(f"{job} --gpus 8,32").stdout
    *_, row = csv.DictReader(io.StringIO(simdist(f"{job} --gpus 8,32 --csv").stdout))
    assert (float(row["days"]), float(row["owned_high"])) == (run["days"], run["owned_high"])
