"""The published kernel timings cannot be shipped. Set SIMDIST_KERNEL_TABLES to a folder that has them."""

import os
from pathlib import Path

import pandas as pd
import pytest

import simdist
from simdist.models.catalog import MODELS
from simdist_calibration.fitting.kernels import errors, read_timings, summary

BESIDE_CHECKOUT = Path(__file__).parents[3] / "shared" / "measured" / "kernels"
TABLES = Path(os.environ.get("SIMDIST_KERNEL_TABLES", BESIDE_CHECKOUT))

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="the published kernel timings are not here")


@pytest.fixture(scope="module")
def scored():
    return errors(read_timings(TABLES))


@pytest.mark.parametrize(
    ("table", "overall", "worst_source"),
    [("gemm", 0.10, 0.12), ("conv", 0.29, 0.43), ("attention", 0.17, 0.18), ("steps", 0.09, 0.17)],
)
def test_median_errors_get_no_worse(scored, table, overall, worst_source):
    rows = scored[scored["table"] == table]
    assert rows["error"].abs().median() < overall
    assert summary(rows, ["source"])["error"].max() < worst_source


def test_whole_predictions_of_one_gpu_steps_get_no_worse():
    errors = []
    for row in pd.read_csv(TABLES / "steps.csv").query(f"model in {list(MODELS)}").itertuples():
        size = "image_size" if MODELS[row.model].training_defaults.image_size else "seq_len"
        frameworks = {"pytorch": "pytorch", "tensorflow": "tensorflow1", "torch7": "other"}
        scenario = {
            "model": row.model,
            "cluster": {"gpu": row.gpu, "gpus_per_node": 1},
            "software": frameworks[row.framework.partition("-")[0]],
            "training.micro_batch": row.batch,
            "training.precision": row.precision.replace("amp", "fp16"),
            f"training.{size}": None if pd.isna(row.image_size) else int(row.image_size),
        }
        errors.append(abs(row.samples_per_s / simdist.predict(scenario).samples_per_s - 1))
    assert len(errors) == 147
    assert pd.Series(errors).median() < 0.135
