"""What a command says when a trainer's file is not enough."""

import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "importing" / "samples"


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name in ("trl.yaml", "accelerate.yaml"):
        shutil.copy(SAMPLES / f"trainer-{name}", tmp_path / name)


def test_a_missing_gpu_names_its_option(simdist):
    assert "--gpu" in simdist("predict trl.yaml", status=2).stderr


def test_accelerates_file_alone_leads_to_the_trainers(simdist):
    said = simdist("predict accelerate.yaml --gpu h100-sxm", status=2).stderr
    assert "simdist import" in said and "--model" in said


@pytest.mark.parametrize("command", ["predict", "search", "plan"])
def test_two_files_lead_to_the_import_that_joins_them(command, simdist):
    said = simdist(f"{command} trl.yaml accelerate.yaml", status=2).stderr
    simdist(said.split("`")[-2].removeprefix("simdist "))
    assert "zero3" in Path("job.yaml").read_text()
