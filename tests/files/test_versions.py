"""Files carry their format's version, and a later one is refused before anything else is said of it."""

import json
from pathlib import Path

import pytest

from simdist import ScenarioError, predict, search, sweep
from simdist.importing.import_files import import_files
from simdist.importing.imported_file import profile_text
from simdist.models.kernels import read_kernels
from simdist.models.profile import read_profile
from simdist.scenario.loading import load

JOB = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 1}}
PROFILE = "batch,forward_s,backward_s,param_bytes,output_bytes,profile_version\n8,0.1,0.2,400,80,{}\n"
NOVEL_SCENARIO = "novelty: 1\nmodel: {quantum: true}\nVersion: 12\n"
NOVEL_CALIBRATION = json.dumps({"kind": "simdist-calibration", "novelty": 1, "version": 12})


@pytest.mark.parametrize(
    ("noun", "name", "text", "use"),
    [
        ("scenario", "a.yaml", NOVEL_SCENARIO, predict),
        ("scenario", "a.yaml", NOVEL_SCENARIO, lambda path: predict({"include": path, "novelty": 1})),
        ("profile", "a.csv", "novelty,profile_version\nx,12\n", read_profile),
        ("profile", "a.csv", PROFILE.format(1) + PROFILE.format(12), read_profile),
        (
            "calibration",
            "a.json",
            NOVEL_CALIBRATION,
            lambda path: predict(JOB | {"cluster.calibration": path}),
        ),
        ("sweep", "a.csv", "novelty,sweep_version\nx,12\n", lambda path: sweep(JOB, {"seed": [1]}, out=path)),
    ],
)
def test_a_later_version_gets_one_refusal(tmp_path, noun, name, text, use):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ScenarioError) as refusal:
        use(path)
    (problem,) = map(str, refusal.value.problems)
    assert str(path) in problem
    assert problem.endswith(
        f"written in version 12 of the {noun} format, and this simdist reads up to version 1; upgrade simdist"
    )
    assert path.read_text() == text


@pytest.mark.parametrize("version", [1, "1", "1.0", None])
def test_the_first_version_is_the_default(tmp_path, version):
    assert load(JOB | {"version": version}) == load(JOB)
    (path := tmp_path / "a.csv").write_text(PROFILE.format(version or ""))
    assert read_profile(path).timings[8][0].backward_s == 0.2


@pytest.mark.parametrize("version", [0, -1, 1.5, "one", True, [1]])
def test_what_is_no_version_is_refused(tmp_path, version):
    with pytest.raises(ScenarioError, match=r"^version: expected 1, not"):
        load(JOB | {"version": version})
    (path := tmp_path / "a.csv").write_text(PROFILE.format(version))
    with pytest.raises(ScenarioError, match="profile_version: expected 1, not"):
        read_profile(path)


def test_what_simdist_writes_is_stamped(tmp_path):
    assert predict(JOB).to_dict()["scenario"]["version"] == 1
    assert search(JOB, top=1, workers=1).winner.to_yaml().startswith("version: 1\n")
    assert profile_text([{"batch": 8}]) == "batch,profile_version\n8,1\n"
    import_files(Path(__file__).parents[1] / "importing/samples/iperf3.txt").save(tmp_path / "a.yaml")
    assert "\nversion: 1\n" in (tmp_path / "a.yaml").read_text()


def test_a_kernels_unknown_field_is_not_dropped():
    with pytest.raises(ValueError, match="matmul with the unknown field 'batches'"):
        read_kernels('[{"matmul": {"m": 8, "n": 8, "k": 8, "batches": 4}}]')
