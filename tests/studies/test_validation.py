import csv
import json

import pytest
from typer.testing import CliRunner

import simdist
from simdist.cli import application
from simdist.studies.validate.runs import read_runs
from simdist.studies.validate.validation import blind_trials, run_trials, scored

BASE = {"model.name": "alexnet", "cluster.gpu": "k80", "cluster.gpus_per_node": 1, "training.micro_batch": 64}


def row(source, times, series="", **keys):
    """A run that took `times` as long as predicted."""
    scenario = BASE | {key.replace("__", "."): value for key, value in keys.items()}
    return {
        "source": source,
        "series": series,
        **scenario,
        "measured.step_s": simdist.predict(scenario).step_s * times,
    }


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        path = tmp_path / "runs.csv"
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for one in rows for key in one)))
            writer.writeheader()
            writer.writerows(rows)
        return path

    return write


def test_typical_error_is_the_mean_of_the_sources_medians(table):
    many = [row("large", 1 / (1 + error)) for error in (0.1, 0.1, -0.1, 0.9, 0.0)]
    validation = simdist.validate(table(*many, row("small", 1 / 1.3)), workers=1)
    assert validation.scores()["blind"] == pytest.approx((0.1 + 0.3) / 2)
    assert validation.worst(1)["where"].item() == "runs.csv:5"


def test_a_refused_row_counts_as_wholly_wrong(table):
    validation = simdist.validate(table(row("a", 1), row("b", 1) | {"parallel.pipeline": 3}), workers=1)
    assert validation.scores()["blind"] == pytest.approx(0.5)
    assert "pipeline" in validation.runs["refusal"].iloc[1]


def test_regret_is_how_much_slower_the_predicted_best_really_is(table):
    layouts = [row("a", 1, "s", training__micro_batch=batch) for batch in (8, 16, 32)]
    tempting = row("a", 10, "s", training__micro_batch=256)
    rates = [one["training.micro_batch"] / one["measured.step_s"] for one in (*layouts, tempting)]
    regret = simdist.validate(table(*layouts, tempting), workers=1).scores()["regret"]
    assert regret == pytest.approx(max(rates) / rates[-1] - 1)


def test_memory_is_scored_on_allocated_rows_alone(table):
    gib = simdist.predict(BASE).memory_bytes / 2**30
    rows = [
        row("a", 1) | {"measured.memory_gib": gib / 1.25, "measured.memory_kind": "allocated"},
        row("a", 1) | {"measured.memory_gib": gib * 9, "measured.memory_kind": "reserved"},
        row("a", 1) | {"measured.memory_gib": gib * 7},
        row("a", 1) | {"measured.memory_gib": gib * 7},
        row("a", 1) | {"measured.step_s": "", "measured.oom": "true"},
    ]
    summary = simdist.validate(table(*rows), workers=1).scores()
    assert summary["memory"] == pytest.approx(0.25)
    assert (summary["finished_said_to_fit"], summary["failed_said_not_to_fit"]) == (1, 0)


def weighed(source, error):
    """An untimed run whose memory is predicted with this error."""
    gib = simdist.predict(BASE).memory_bytes / 2**30 / (1 + error)
    return {"source": source, **BASE, "measured.memory_gib": gib, "measured.memory_kind": "allocated"}


def test_memory_has_a_typical_error_and_a_median_over_rows(table, tmp_path):
    path = table(*(weighed("large", error) for error in (0.1, -0.1, 0.1, 0.5)), weighed("small", -0.3))
    scores = simdist.validate(path, workers=1).scores()
    assert [scores[name] for name in ("memory", "memory_median", "memory_worst")] == pytest.approx(
        [0.2, 0.1, 0.5]
    )
    shown = CliRunner().invoke(application(), ["validate", str(path), "--plot", str(tmp_path / "out.html")])
    assert "20.0%" in shown.output and "20.0%" in (tmp_path / "out.html").read_text()


def test_each_table_is_scored_alone_and_the_headline_is_the_firsts(table, tmp_path):
    rows = {
        "transformers": [row("a", 1 / 1.1), weighed("a", 0.05)],
        "finetuning": [row("b", 1 / 1.4, "s", training__micro_batch=batch) for batch in (8, 16, 32, 64)],
        "traced": [weighed("c", 0.01)],
    }
    runs = [run for name in rows for run in read_runs(table(*rows[name]).rename(tmp_path / f"{name}.csv"))]
    validation = scored(run_trials(blind_trials(runs), workers=1), shipped=True)
    alone = {scores["table"]: scores for scores in validation.to_dict()["tables"]}
    assert validation.scores() | {"table": "transformers"} == alone["transformers"]
    assert validation.by_mode()["error"].tolist() == pytest.approx([0.1])
    assert (alone["finetuning"]["blind"], alone["traced"]["memory"]) == pytest.approx((0.4, 0.01))
    assert alone["finetuning"]["regret"] is None
    assert alone["traced"]["finished_said_to_fit"] is None


def test_anchored_and_pilot_runs_are_what_a_user_with_those_baselines_would_get(table):
    rows = [row("a", times, "s", cluster__nodes=nodes) for nodes, times in ((4, 1.7), (1, 1.2), (2, 1.6))]
    runs = simdist.validate(table(*rows), workers=2).runs.set_index(["mode", "gpus"])
    baselines = [
        {"step_s": one["measured.step_s"], "set": {"cluster.nodes": one["cluster.nodes"]}} for one in rows[1:]
    ]
    for mode, given in (("anchored", baselines[:1]), ("pilot", baselines)):
        expected = simdist.predict(BASE | {"cluster.nodes": 4, "baselines": given}).step_s
        assert runs.loc[(mode, 4), "predicted_s"] == pytest.approx(expected)
    assert sorted(runs.drop("blind", level="mode").index) == [("anchored", 2), ("anchored", 4), ("pilot", 4)]


def test_what_describes_a_row_does_not_move_its_prediction(table):
    described = row("pollux", 1) | {"name": "resnet50", "note": "slow", "assumed": "cluster.gpu", "url": "x"}
    assert simdist.validate(table(row("a", 1), described), workers=1).runs["predicted_s"].nunique() == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"cluster.node": 2}, "cluster.nodes"),
        ({"measured.steps": 2}, "measured.step_s"),
        ({"measured.step_s": "fast"}, "runs.csv:2: measured.step_s"),
        ({"measured.step_s": 0}, "runs.csv:2: measured.step_s"),
        ({"measured.memory_gib": 3, "measured.memory_kind": "peak"}, "measured.memory_kind"),
    ],
)
def test_a_bad_table_exits_with_its_cause(table, change, complaint):
    result = CliRunner().invoke(application(), ["validate", str(table(row("a", 1) | change))])
    assert result.exit_code == 2
    assert complaint in " ".join(result.output.split())


def test_the_command_prints_scores_and_plots_them(table, tmp_path):
    path, page = str(table(row("<b>lab</b>", 1 / 1.2))), tmp_path / "out.html"
    shown = CliRunner().invoke(application(), ["validate", path, "--plot", str(page)])
    assert "<b>lab</b>" in shown.output
    assert "+20.0%" in shown.output
    assert "blind: 20.0% typical error" in page.read_text()
    assert "<b>lab" not in page.read_text()
    result = json.loads(CliRunner().invoke(application(), ["validate", path, "--json"]).stdout)
    assert (result["blind"], result["pilot"]) == (pytest.approx(0.2), None)


def test_the_command_fails_only_if_every_run_is_refused(table):
    broken = row("a", 1) | {"cluster.gpu": "k8O"}
    result = CliRunner().invoke(application(), ["validate", str(table(broken))])
    assert result.exit_code == 2 and "runs.csv" in result.stderr
    assert CliRunner().invoke(application(), ["validate", str(table(broken, row("b", 1)))]).exit_code == 0


def test_refused_rows_flatter_no_score(table):
    broken = {"cluster.gpu": "k8O"}
    memory = {"measured.memory_gib": 1, "measured.memory_kind": "allocated"}
    layouts = [row("a", 1, "s", training__micro_batch=batch) for batch in (8, 16, 32)]
    rows = *layouts, row("a", 1, "s") | broken | memory, row("b", 1) | broken | {"measured.oom": 1}
    summary = simdist.validate(table(*rows), workers=1).scores()
    assert [summary[score] for score in ("memory", "regret", "failed_said_not_to_fit")] == [1, 1, 0]
    assert summary["anchored"] is None


def test_a_remark_cannot_change_how_numbers_are_read(table):
    runs = simdist.validate(table(row("a", 1) | {"measured.step_s": "1.250", "note": "0,1"}), workers=1).runs
    assert runs["measured_s"].item() == 1.25
