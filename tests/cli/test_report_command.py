import re
from pathlib import Path

import pytest

import simdist as library
from simdist.formatting import format_duration
from simdist.views.figures.breakdown import breakdown_figure

JOB = "--model alexnet --gpu t4 --set cluster.gpus_per_node=2 --workers 1"
RUN = "--set run.samples=100M --set price.gpu_hour=1"
SCENARIO = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 2}}


def read(path="report.html"):
    """The page's words, and the ids of its plots."""
    body = Path(path).read_text(encoding="utf-8").rpartition("<body>")[2]
    words = re.sub(r"<script>.*?</script>|<[^>]*>", " ", body)
    return " ".join(words.split()), re.findall(r'class="plot" id="(\w+)"', body)


def test_a_report_leads_with_the_decision_and_is_the_library_s(simdist):
    printed = " ".join(simdist(f"report {JOB} -o out.html").stdout.split())
    words, plots = read("out.html")
    assert 0 < words.index(printed) < words.index(format_duration(library.predict(SCENARIO).step_s)) < 1000
    assert plots == ["scaling", "breakdown", "memory", "timeline"]
    assert "add the length of the run and a price" in words
    library.report(SCENARIO, workers=1).save("again.html")
    assert Path("again.html").read_bytes() == Path("out.html").read_bytes()
    assert Path("out.html").read_text(encoding="utf-8").count("* plotly.js v") == 1


@pytest.mark.parametrize(
    ("arguments", "expected", "plots"),
    [
        ("lm-out-of-memory", "what the job would do if it did fit", 4),
        (f"{JOB} --gpus 1 --set run.samples=1M", "To see money, add a price", 5),
        (f"{JOB} --set sync.kind=ps --set sync.mode=async --gpus 2,4", "updates old", 4),
        (f"{JOB} {RUN} --set price.purchase=5k", "Against renting, owning pays after", 5),
        (f"{JOB} {RUN} --set price.purchase=5k --gpus 1,2", "of 5,000, without electricity", 5),
        (f"{JOB} {RUN} --budget 1", "describes the option that comes nearest", 5),
        ("lm-out-of-memory --set plan.layout=written " + RUN, "none of these machines can run the job", 0),
    ],
)
def test_awkward_jobs_are_reported_as_they_are(simdist, arguments, expected, plots):
    simdist(f"report {arguments}")
    assert expected in read()[0]
    assert len(read()[1]) == plots


def test_settings_that_add_up_are_named_under_the_headline(simdist):
    wasteful = "--set training.recompute=full --set software.attention=standard"
    simdist(f"report --model gpt2 --preset dgx-a100 --set cluster.gpus_per_node=1 --gpus 1,2 {wasteful}")
    first_screen = read()[0].partition("These are predictions")[0]
    gain = re.search(r"at no cost, the job would run (.*?)\. ", first_screen)[1]
    assert re.search(rf"By settings alone: [^.]*;[^.]*\. The job would run {gain}\.", first_screen)


def test_only_an_earlier_report_is_replaced_unasked(simdist):
    Path("report.html").write_text("my own page")
    assert "--force" in simdist(f"report {JOB}", status=2).stderr
    assert Path("report.html").read_text() == "my own page"
    simdist(f"report {JOB} --gpus 1,2 --force")
    simdist(f"report {JOB} --gpus 1,4")
    assert "on 4 GPUs in 2 machines" in read()[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give a scenario file"),
        ("resnet50 -o out.pdf", "ends in .html"),
        ("resnet50 -o missing/out.html", "cannot write"),
        ("resnet50 --deadline 3days", "a plan needs the run's length"),
        ("plan-lab --budget lots", "--budget"),
    ],
)
def test_bad_input_writes_nothing(simdist, arguments, cause):
    assert cause in simdist(f"report {arguments}", status=2).stderr
    assert not list(Path().iterdir())


def test_the_figures_add_up_to_the_step_and_to_the_memory():
    own = library.predict(SCENARIO)
    shares = {bar.name: bar.x[0] for bar in breakdown_figure(own).data}
    assert shares["computing"] == own.breakdown_s["compute"] / own.step_s
    assert sum(shares.values()) == pytest.approx(1, abs=0.01)
    figure = library.plot(own, "memory")
    assert sum(bar.x[0] for bar in figure.data) * 2**30 == pytest.approx(own.memory_needed_bytes)
    assert figure.layout.shapes[0].x0 == 15  # a T4's, with ECC
