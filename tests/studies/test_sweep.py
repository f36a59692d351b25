import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import simdist
from simdist import ScenarioError
from simdist.studies import scaling, sweep_results
from simdist.studies import sweep as sweeping

JOB = {"model": {"mlp": [512, 512, 10]}, "cluster": {"gpu": "v100-16gb-sxm", "nodes": 2, "gpus_per_node": 2}}
TIMED = JOB | {"baselines": [{"step_s": 0.004, "set": {"cluster.nodes": 1, "cluster.gpus_per_node": 1}}]}
BATCH, LINK = "training.micro_batch", "cluster.network.bandwidth"
GRID = {BATCH: [8, 16], "gpus": [1, 3, 4]}
PROFILE = "forward_s,backward_s,param_bytes,output_bytes,batch\n{},0.02,4000000,1000,8\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


def predicted_anew(scenario, vary, out, **options):
    """How many points a sweep had to predict."""
    totals = [0]
    simdist.sweep(scenario, vary, out=out, workers=1, progress=lambda _, n: totals.append(n), **options)
    return totals[-1]


def test_rows_are_those_of_scaling_curves():
    job = JOB | {"run": {"samples": 1e6}}
    swept = simdist.sweep(job, {BATCH: np.array([8, 16]), "gpus": [2, 1, 3]})
    assert list(swept[BATCH]) == [8, 8, 8, 16, 16, 16]
    curve = simdist.scaling_curve(job | {BATCH: 16}, [1, 2, 3])
    figures = list(curve.select_dtypes("number"))
    assert {"speedup", "days"} <= set(figures)
    pd.testing.assert_frame_equal(swept[figures][3:].reset_index(drop=True), curve[figures], check_exact=True)
    assert swept["skipped"][5] == curve["skipped"][2]
    assert "never meet" in swept["curve_warnings"][3] and swept["curve_warnings"][3] in curve["warnings"][0]


def test_values_may_have_units_be_null_or_be_blocks():
    vary = {LINK: ["1 Gb/s", None], "sync": [{"kind": "ps", "servers": 1}, "allreduce"]}
    swept = simdist.sweep(JOB | {LINK: "2 Gb/s"}, vary)
    assert list(swept["sync"]) == ["{kind: ps, servers: 1}", "allreduce"] * 2
    assert list(swept["step_s"]) == [
        simdist.predict(JOB | {LINK: link, "sync": sync}).step_s
        for link in vary[LINK]
        for sync in vary["sync"]
    ]


def test_baselines_are_fitted_once_and_keep_describing_the_past(monkeypatch):
    fit, fitted = sweeping.fit_baselines, []
    monkeypatch.setattr(sweeping, "fit_baselines", lambda scenario: fitted.append(scenario) or fit(scenario))
    slow = JOB | {LINK: "100 Mb/s"}
    measured_s = 1.5 * simdist.predict(slow).step_s
    swept = simdist.sweep(slow | {"baselines": [{"step_s": measured_s}]}, {LINK: ["100 Mb/s", "10 Gb/s"]})
    assert len(fitted) == 1
    assert swept["step_s"][0] == pytest.approx(measured_s, rel=0.05) and swept["step_s"][1] < measured_s / 8


def test_a_comparison_multiplies_the_grid():
    job = JOB | {"compare": {"how": {"ring": {}, "servers": {"sync.kind": "ps"}}}}
    swept = simdist.sweep(job, {"gpus": [2, 4]}, compare=True)
    assert list(swept["compare.how"]) == ["ring", "ring", "servers", "servers"]
    assert list(swept["step_s"]) == list(simdist.scaling_curve(job, [2, 4], compare=True)["step_s"])
    with pytest.raises(ScenarioError, match=r"sync\.kind: .*compare\.how"):
        simdist.sweep(job, {"sync": ["ps"]}, compare=True)


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({"training.microbatch": [1]}, "training.micro_batch"),
        ({BATCH: [8, 0]}, "micro_batch: must be"),
        ({LINK: ["1 Gb/s", 10]}, "bandwidth"),
        ({"cluster.gpu": ["a100-80gb-sxm", "h1000"]}, "h1000"),
        ({"model.profile": ["absent.csv"]}, "cannot be read"),
        ({"sync.kind": "ps"}, "expected a list of values"),
        ({BATCH: []}, "expected a list of values"),
        ({"gpus": [0]}, "from 1 up"),
        ({"gpus": [2], "cluster.nodes": [1]}, "both cluster.nodes and gpus"),
        ({"baselines": [[]]}, "cannot be varied"),
        ({"plan.deadline": ["1 h", "2 h"]}, "changes no prediction"),
        ({BATCH: range(1, 2000), "seed": range(2000)}, "at most 1,000,000"),
        ({}, "expected keys"),
    ],
)
def test_what_is_bad_everywhere_is_refused_before_any_work(out, vary, cause):
    with pytest.raises(ScenarioError, match=cause):
        simdist.sweep(JOB, vary, out=out, progress=lambda *_: pytest.fail("work began"))
    assert not out.exists()


def test_a_point_that_fails_is_recorded_and_the_rest_go_on(monkeypatch):
    predict = scaling.FittedScenario

    def failing(scenario, fit, **options):
        if scenario.training.micro_batch == 8:
            raise simdist.SimulationError("deadlock")
        return predict(scenario, fit, **options)

    monkeypatch.setattr(scaling, "FittedScenario", failing)
    swept = simdist.sweep(JOB, {BATCH: [8, 16]}, workers=1)
    assert swept["skipped"][0] == "the simulation failed: deadlock" and swept["step_s"][1] > 0


def test_an_interrupted_sweep_resumes_to_the_same_bytes(out, tmp_path):
    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simdist.sweep(JOB, GRID, out=out, progress=interrupt)
    assert len(pd.read_csv(out)) == 5
    assert predicted_anew(JOB, GRID, out) == 1
    fresh = simdist.sweep(JOB, GRID, out=tmp_path / "fresh.csv")
    assert out.read_bytes() == (tmp_path / "fresh.csv").read_bytes()
    pd.testing.assert_frame_equal(simdist.sweep(JOB, GRID, out=out), fresh, check_exact=True)


@pytest.mark.parametrize("lost", [1, 2, 9, 28, 42, 44, 100, -1])
def test_a_row_that_was_cut_short_costs_only_itself(out, lost):
    simdist.sweep(JOB, GRID, out=out)
    whole = out.read_bytes()
    out.write_bytes(whole[:-lost] if lost > 0 else whole[: whole.rindex(b"\n", 0, -1) + 2])
    assert predicted_anew(JOB, GRID, out) == (lost != 1)
    assert out.read_bytes() == whole


def test_a_grid_that_grew_reuses_what_is_there(out, tmp_path):
    job = JOB | {LINK: "1 Gb/s"}
    simdist.sweep(job, {BATCH: [8], "gpus": [2, 4]}, out=out)
    grown = {LINK: ["1Gbps", "2 Gb/s"], BATCH: [16, 8], "gpus": [1, 2, 4]}
    assert predicted_anew(job | {"name": "renamed"}, grown, out) == 10
    simdist.sweep(job, grown, out=tmp_path / "fresh.csv")
    assert out.read_bytes() == (tmp_path / "fresh.csv").read_bytes()


def test_input_files_count_by_content(out, tmp_path):
    def job(name):
        return JOB | {"model": {"profile": tmp_path / name}}

    (tmp_path / "a.csv").write_text(PROFILE.format(0.01))
    simdist.sweep(job("a.csv"), GRID, out=out)
    shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv")
    assert predicted_anew(job("b.csv"), GRID, out) == 0
    (tmp_path / "a.csv").write_text(PROFILE.format(0.125))
    with pytest.raises(ScenarioError, match="not a point of this sweep"):
        simdist.sweep(job("a.csv"), GRID, out=out)
    with pytest.raises(ScenarioError, match="inputs"):
        simdist.sweep(job("a.csv"), GRID, out=tmp_path / "a.csv", force=True)
    with pytest.raises(ScenarioError, match=r"a\.csv: changed"):
        simdist.sweep(
            job("a.csv"), GRID, progress=lambda *_: (tmp_path / "a.csv").write_text(PROFILE.format(1))
        )


@pytest.mark.parametrize(
    ("scenario", "vary", "edit", "cause", "anew"),
    [
        (JOB | {"training.precision": "fp16"}, GRID, str, "not a point of this sweep", 4),
        (TIMED, GRID, str, "not a point of this sweep", 4),
        (JOB, GRID | {BATCH: [8]}, str, "the grid lacks it", 0),
        (JOB, GRID, lambda text: text.replace("true", "false", 1), "changed since it was written", 1),
        (JOB, GRID, lambda text: text.replace(",1,0.1.0+", ",1,0.0.9+"), "computed by simdist '0.0.9", 6),
        (JOB, GRID, lambda text: text + "ask about prices", "something other than", 0),
        (JOB, GRID, lambda text: "my title\n" + text, "something other than", 0),
        (JOB, GRID, lambda text: "name,age\nAda,36\n", "something other than", 6),
    ],
)
def test_what_is_not_of_this_sweep_is_neither_mixed_in_nor_lost(
    out, monkeypatch, scenario, vary, edit, cause, anew
):
    monkeypatch.setattr(sweep_results, "build", lambda: "0.1.0+abc")
    simdist.sweep(JOB, GRID, out=out)
    out.write_text(before := edit(out.read_text()))
    with pytest.raises(ScenarioError, match=cause):
        simdist.sweep(scenario, vary, out=out)
    assert out.read_text() == before
    assert predicted_anew(scenario, vary, out, force=True) == anew
    simdist.sweep(scenario, vary, out=(fresh := out.with_name("fresh.csv")))
    assert out.read_bytes() == fresh.read_bytes()


def test_a_newer_format_is_refused_even_with_force(out):
    out.write_text(before := "gpus,novelty,sweep_version\n8,x,2\n")
    with pytest.raises(ScenarioError, match="version 2"):
        simdist.sweep(JOB, GRID, out=out, force=True)
    assert out.read_text() == before


def test_a_file_saved_another_way_is_still_reused(out):
    simdist.sweep(JOB, GRID, out=out)
    header, *rows = csv.reader(out.read_text().splitlines())
    with out.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL).writerows([header, [], *reversed(rows)])
    assert predicted_anew(JOB, GRID, out) == 0


def as_excel_saves(text):
    """At its worst: six digits, and with a decimal comma."""
    if text in ("true", "false"):
        return text.upper()
    try:
        return f"{float(text):.6G}".replace(".", ",")
    except ValueError:
        return text


def saved_by_excel(path):
    records = [
        [as_excel_saves(text) for text in cells] for cells in csv.reader(path.read_text().splitlines())
    ]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(records)


def saved_by_pandas(path):
    frame = pd.read_csv(path).astype({"gpus": float})
    frame[frame.columns[::-1]].sort_values("step_s").to_csv(path)


@pytest.mark.parametrize("save", [saved_by_excel, saved_by_pandas])
def test_a_file_that_another_program_saved_is_resumed(out, save):
    job, grid = (
        JOB | {"run.samples": "1B", "price.gpu_hour": 2},
        {LINK: ["1 Gb/s", None], BATCH: range(8, 14)},
    )
    simdist.sweep(job, grid | {"gpus": [3, 4]}, out=out)
    save(out)
    grown = grid | {"gpus": [1, 3, 4]}
    assert predicted_anew(job, grown, out) == 12
    pd.testing.assert_frame_equal(simdist.sweep(job, grown, out=out), simdist.sweep(job, grown), rtol=2e-5)


def test_rounding_over_the_edge_of_a_digit_is_told_from_an_edit():
    written = sweep_results.checksum({"step_s": 0.123449996, "mfu": 0.567850004})
    assert sweep_results.has_checksum({"mfu": 0.56785, "step_s": 0.12345}, written)
    assert not sweep_results.has_checksum({"mfu": 0.56785, "step_s": 0.1236}, written)


def test_every_column_of_a_prediction_is_saved():
    curve = simdist.scaling_curve(JOB | {"run.samples": "1B"}, [1])
    assert list(curve.drop(columns=["speedup", "efficiency"])) == list(sweep_results.COLUMNS)


def test_a_user_s_own_columns_stay_with_their_rows(out):
    simdist.sweep(JOB, {BATCH: [8, 16]}, out=out)
    frame = pd.read_csv(out).assign(note=["ask, then buy", "-5"], speedup=[1.5, None])
    frame.to_csv(out, index=False)
    assert predicted_anew(JOB, {BATCH: [4, 16, 8]}, out) == 1
    kept = pd.read_csv(out, dtype=str, keep_default_na=False)[[BATCH, "note", "speedup"]]
    assert kept.to_numpy().tolist() == [["4", "", ""], ["16", "-5", ""], ["8", "ask, then buy", "1.5"]]


def test_results_are_read_and_plotted_whatever_the_build(out, monkeypatch):
    swept = simdist.sweep(JOB, GRID, out=out)
    monkeypatch.setattr(sweep_results, "build", lambda: "9.0+later")
    with pytest.raises(ScenarioError, match="computed by simdist"):
        simdist.sweep(JOB, GRID, out=out)
    drawn = {y for trace in simdist.plot(pd.read_csv(out)).data for y in map(round, trace.y)}
    assert drawn >= set(swept["samples_per_s"].dropna().round())


def test_text_stays_text_in_the_file_and_resumes(out):
    vary = {"name": ["=1+1", "a;@b", "\x1b[2J+x", "\x00-y", "é,\n"]}
    simdist.sweep(JOB, vary, out=out)
    assert list(pd.read_csv(out)["name"]) == ["'=1+1", "a;'@b", "[2J+x", "'-y", "é,"]
    assert predicted_anew(JOB, vary, out) == 0


def swept_bytes(tmp_path, name, **where):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 2, "n_positions": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 1000}))
    vary = {"model": [JOB["model"], {"hf_config": tmp_path}], "sync": ["ps", "allreduce"], "gpus": [1, 3, 4]}
    assert simdist.sweep(TIMED, vary, out=tmp_path / name, **where)["step_s"].count() == 8
    return (tmp_path / name).read_bytes()


def test_a_pool_gives_the_same_bytes(tmp_path):
    assert swept_bytes(tmp_path, "pool.csv", workers=2) == swept_bytes(tmp_path, "here.csv", workers=1)


def test_dask_gives_the_same_bytes(tmp_path):
    distributed = pytest.importorskip("distributed")
    here = swept_bytes(tmp_path, "here.csv", workers=1)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert swept_bytes(tmp_path, "address.csv", scheduler=cluster.scheduler_address) == here
        with distributed.Client(cluster, set_as_default=False) as client:
            assert swept_bytes(tmp_path, "client.csv", scheduler=client) == here
            assert client.status == "running"


def test_a_note_that_excel_saved_in_its_own_encoding_survives_resuming(out):
    job, vary = JOB | {"training": {"global_batch": 64, "micro_batch": 8}}, {"gpus": [1, 6]}
    assert simdist.sweep(job, vary, out=out, workers=1)["skipped"][1]
    header, first, second = out.read_bytes().decode("cp1252").splitlines()
    out.write_bytes(f"{header},note\n{first},café\n{second}\n".encode("cp1252"))
    assert predicted_anew(job, vary, out) == 0
    assert pd.read_csv(out)["note"][0] == "café"
