"""With another job in its first cell, all that a notebook shows is about that job.

The cells run in this process, which is quicker than a kernel and gives the results themselves.
"""

import ast
import json
from pathlib import Path
from types import SimpleNamespace

import plotly.graph_objects as go
import pytest

import simdist

ipywidgets = pytest.importorskip("ipywidgets")
pytest.importorskip("anywidget")

from tests.support.controls import parts_of  # noqa: E402

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "v1"

DDP = {
    "model": "alexnet",
    "cluster": {"gpu": "t4", "nodes": 2, "gpus_per_node": 2},
    "cluster.network": {"kind": "ethernet", "bandwidth": "3 Gb/s"},
    "training.micro_batch": 24,
}
FSDP = {  # it fits only while it is sharded
    "model": "llama3-8b",
    "cluster": {"gpu": "a100-80gb-sxm", "gpus_per_node": 4},
    "software": "pytorch",
    "training": {"micro_batch": 1, "seq_len": 3000, "recompute": "full"},
    "sync.sharding": "zero3",
}
TOO_LARGE = {"include": "fine-tune", "training.seq_len": 8000}
HOPELESS = {"model": "llama3-405b", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
CAPTURE = {"model.capture": str(STORED / "step.capture"), "cluster.preset": "dgx-h100"}
TRAINER = {"include": str(ROOT / "tests/importing/samples/trainer-torchtune.yaml"), "cluster.gpu": "l40s"}
TIMED = str(ROOT / "tests" / "cases" / "slow-second-node.yaml")
PRICED = {"run.samples": "1M", "price.gpu_hour": 2, "plan.layout": "written", "plan.max_gpus": 16}


class Ran:
    """What the notebook of that number showed for the job."""

    def __init__(self, number, job):
        (path,) = (ROOT / "notebooks").glob(f"{number}-*.ipynb")
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        first, *rest = (ast.parse("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code")
        assert [ast.unparse(*line.targets) for line in first.body] == ["job"]
        self.shown, self.printed = [], ""
        names = {"job": job, "display": lambda *results: self.shown.extend(results), "print": self._print}
        for cell in rest:
            last = cell.body.pop() if isinstance(cell.body[-1], ast.Expr) else None
            exec(compile(cell, path, "exec"), names)
            if last:
                self.shown.append(eval(compile(ast.Expression(last.value), path, "eval"), names))
        self.figures = parts_of(SimpleNamespace(children=self.shown), go.Figure | go.FigureWidget)
        self.results = [one for one in self.shown if not isinstance(one, go.Figure | ipywidgets.Widget)]

    def _print(self, *words, sep=" "):
        self.printed += sep.join(map(str, words)) + "\n"

    @property
    def sliders(self):
        return parts_of(self.shown[0], ipywidgets.SelectionSlider)


@pytest.fixture(params=["file", "mapping"])
def given(request, tmp_path):
    """Gives a mapping in each of the two forms."""

    def as_file(job):
        (tmp_path / "job.json").write_text(json.dumps(job))
        return str(tmp_path / "job.json")

    return as_file if request.param == "file" else dict


def each(**jobs):
    return pytest.mark.parametrize("job", jobs.values(), ids=jobs)


def peak_bytes(figure):
    return pytest.approx(figure.layout.annotations[0].y * 2**30)


def line_of(figure, name="predicted"):
    (line,) = (trace for trace in figure.data if trace.name == name and not trace.fill)
    return dict(zip(line.x, line.y, strict=True))


def reasons(function, job):
    with pytest.raises(simdist.ScenarioError) as caught:
        function(job)
    return [problem.cause for problem in caught.value.problems]


@each(ddp=DDP, fsdp=FSDP)
def test_fine_tuning_starts_from_the_jobs_memory(job, given):
    ran, own = Ran(1, given(job)), simdist.predict(job)
    (figure,) = ran.figures
    assert own.memory_bytes == peak_bytes(figure)
    assert ran.sliders[0].value == str(own.to_dict()["scenario"]["training"]["micro_batch"])


@each(trainer=TRAINER, capture=CAPTURE, hopeless=HOPELESS)
def test_fine_tuning_draws_only_the_job_if_no_change_is_needed_or_found(job):
    (figure,) = Ran(1, job).figures
    assert simdist.predict(job).memory_bytes == peak_bytes(figure)


def test_a_fine_tune_that_does_not_fit_is_drawn_again_after_its_first_fix():
    ran, why = Ran(1, TOO_LARGE), simdist.explain(TOO_LARGE)
    assert [why.prediction.memory_bytes, why.fixes[0].prediction.memory_bytes] == [
        *map(peak_bytes, ran.figures)
    ]
    assert why.fixes[0].action in ran.printed


@each(ddp=DDP, fsdp=FSDP, capture=CAPTURE, trainer=TRAINER)
def test_the_scaling_curve_passes_through_the_job(job, given):
    (figure,), own = Ran(2, given(job)).figures, simdist.predict(job)
    curve = line_of(figure)
    assert curve[own.gpus] == pytest.approx(own.samples_per_s)
    assert min(curve) < own.gpus < max(curve)


def test_another_network_leaves_a_timed_run_in_the_past():
    ran = Ran(2, TIMED)
    assert line_of(ran.figures[0])[16] == pytest.approx(1760)
    network = ran.sliders[0]
    network.value = network.options[-1]
    assert line_of(ran.figures[0])[16] > 2 * 1760


@each(ddp=DDP, fsdp=FSDP, too_large=TOO_LARGE)
def test_a_slow_job_gets_its_own_best_fix(job, given):
    ran = Ran(3, given(job))
    before, after = ran.results
    fix = before.fixes[0]
    assert before.prediction.step_s == simdist.predict(job).step_s
    assert after.prediction.step_s == pytest.approx(fix.prediction.step_s)
    assert after.prediction.fits and fix.action in ran.printed
    assert len(ran.figures) == 2


def test_a_repair_without_keys_is_drawn_from_its_prediction():
    ran = Ran(3, TIMED)
    (why,) = ran.results
    assert why.fixes[0].changes is None and why.fixes[0].action in ran.printed
    assert ran.figures[1] == simdist.plot(why.fixes[0].prediction)


@each(no_faster=CAPTURE, hopeless=HOPELESS)
def test_without_a_helpful_fix_none_is_applied(job):
    ran = Ran(3, job)
    (why,) = ran.results
    assert len(ran.figures) == 1 and ran.printed
    assert not any(fix.action in ran.printed for fix in why.fixes)


def test_the_layouts_are_the_jobs(given):
    ran, own = Ran(4, given(FSDP)), simdist.predict(FSDP)
    best = ran.results[0].winner.prediction
    assert (best.parameters, best.gpus) == (own.parameters, own.gpus)
    assert best.samples_per_s * best.step_s == pytest.approx(own.samples_per_s * own.step_s)
    assert ran.figures == [simdist.plot(ran.results[0]), simdist.plot(best, "memory")]


def test_without_a_layout_there_is_a_reason_and_no_figure():
    captured, hopeless = Ran(4, CAPTURE), Ran(4, HOPELESS)
    assert not captured.shown and reasons(simdist.search, CAPTURE)[0] in captured.printed
    assert not hopeless.figures and not hopeless.results[0].layouts


@each(deadline=DDP | PRICED | {"plan.deadline": "3 days"}, budget=FSDP | PRICED | {"plan.budget": "90k"})
def test_a_plans_what_ifs_come_from_the_plan_and_keep_its_other_limit(job, given):
    ran, own = Ran(5, given(job)), simdist.plan(job)
    limits = [(one["deadline_days"], one["budget"]) for one in (plan.to_dict() for plan in ran.results)]
    (days, budget), best = (own.to_dict()[key] for key in ("deadline_days", "budget")), own.recommended
    assert limits == [
        (days, budget),
        (pytest.approx(best.days.expected / 2, rel=1e-4), budget),
        (days, pytest.approx(best.outlay.expected / 2)),
    ]
    assert ran.figures == [simdist.plot(own)]


def test_a_plan_that_recommends_nothing_has_no_what_ifs():
    ran = Ran(5, DDP | PRICED | {"plan.deadline": "1 s"})
    (plan,) = ran.results
    assert plan.recommended is None and len(ran.figures) == 1


@each(no_run=DDP, no_price=DDP | {"run.samples": "1M"})
def test_a_job_that_cannot_be_planned_is_told_what_it_lacks(job):
    ran = Ran(5, job)
    assert not ran.shown and reasons(simdist.plan, job)[0] in ran.printed


@pytest.fixture
def on_a_cpu(monkeypatch):
    """Calibrating gives a stored CPU's measurements."""
    measured = SimpleNamespace(path=STORED / "calibration.json")
    monkeypatch.setitem(vars(simdist), "calibrate", lambda *_, **__: measured)
    return {"cluster.calibration": str(measured.path)}


@each(named={"cluster.gpu": "cpu"}, unnamed={})
def test_the_job_is_predicted_with_the_calibration(job, given, on_a_cpu):
    job = job | {"model": "alexnet", "training.micro_batch": 24}
    ran, own = Ran(6, given(job)), simdist.predict(job | on_a_cpu)
    assert ran.results[-1].step_s == own.step_s
    assert line_of(*ran.figures)["24"] == pytest.approx(own.samples_per_s)


@each(fsdp=FSDP, timed=TIMED, capture=CAPTURE)
def test_a_job_on_another_gpu_does_not_pass_for_calibrated(job, on_a_cpu):
    ran = Ran(6, job)
    assert ran.results[-1].step_s == simdist.predict(job).step_s
    assert not ran.figures and ran.printed


@pytest.mark.parametrize(("sync", "own_line"), [({}, "all-reduce"), ({"sync.kind": "ps"}, "your job")])
def test_servers_are_set_against_the_job(sync, own_line, given):
    job = DDP | sync
    curves, swept = Ran(7, given(job)).figures
    assert line_of(curves, own_line)[4] == pytest.approx(simdist.predict(job).samples_per_s)
    assert line_of(curves, "all-reduce")[4] == pytest.approx(simdist.predict(DDP).samples_per_s)
    two = {"sync.kind": "ps", "sync.servers": 2, "sync.colocated": False, "sync.placement": "split"}
    assert line_of(swept, "split")["2"] == pytest.approx(simdist.predict(DDP | two).samples_per_s)


def test_an_fsdp_job_is_told_why_servers_do_not_apply(given):
    ran = Ran(7, given(FSDP))
    assert not ran.shown and reasons(simdist.predict, FSDP | {"sync.kind": "ps"})[0] in ran.printed
