"""The published kernel timings cannot be shipped. Set SIMDIST_KERNEL_TABLES to a folder that has them."""

import os
from pathlib import Path

import pytest

from simdist_calibration.fitting.kernel_tables import read_timings
from simdist_calibration.fitting.kernels import errors, summary

BESIDE_CHECKOUT = Path(__file__).parents[3] / "shared" / "measured" / "kernels"
TABLES = Path(os.environ.get("SIMDIST_KERNEL_TABLES", BESIDE_CHECKOUT))

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="the published kernel timings are not here")


@pytest.fixture(scope="module")
def scored():
    return errors(read_timings(TABLES))


@pytest.mark.parametrize(
    ("table", "overall", "worst_source"),
    [("gemm", 0.10, 0.12), ("conv", 0.29, 0.43), ("attention", 0.125, 0.135), ("steps", 0.09, 0.17)],
)
def test_median_errors_get_no_worse(scored, table, overall, worst_source):
    rows = scored[scored["table"] == table]
    assert rows["error"].abs().median() < overall
    assert summary(rows, ["source"])["error"].max() < worst_source
