"""The published collective timings cannot be shipped. Set SIMDIST_KERNEL_TABLES to a folder that has them."""

import os
import tempfile
from functools import cache
from pathlib import Path

import pytest

from simdist_calibration.fitting.collectives import Bench, errors, read_setups, summary

BESIDE_CHECKOUT = Path(__file__).parents[3] / "shared" / "measured" / "kernels"
TABLES = Path(os.environ.get("SIMDIST_KERNEL_TABLES", BESIDE_CHECKOUT))
FITTED_ROWS = 2133  # only xGMI's efficiency has seen the table's later rows

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="the published collective timings are not here")


@cache
def fitted_setups():
    lines = (TABLES / "collectives.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "collectives.csv").write_text("".join(lines[: 1 + FITTED_ROWS]), encoding="utf-8")
        return read_setups(Path(folder))


@pytest.fixture(scope="module")
def setups():
    return fitted_setups()


@pytest.fixture(scope="module")
def scored(setups):
    return errors(setups)


def test_the_median_error_gets_no_worse(scored):
    assert scored["error"].abs().median() < 0.135
    assert summary(scored, "source")["error"].mean() < 0.165
    assert summary(scored, "size")["error"]["training"] < 0.10


def test_the_median_error_gets_no_worse_with_the_rows_that_were_not_fitted():
    scored = errors(read_setups(TABLES))
    assert len(scored) >= 2953  # none is left out for a card or a key that is not known
    assert scored["error"].abs().median() < 0.15


@pytest.mark.parametrize(("level", "worst"), [("op", 0.15), ("link", 0.27), ("transport", 0.17)])
def test_no_class_gets_worse_at_the_sizes_that_training_sends(scored, level, worst):
    assert summary(scored, level)["training"].max() < worst


def test_the_fit_prices_what_the_engine_times(setups, scored):
    priced_s = [seconds for setup in setups for seconds in Bench(setup).seconds()]
    assert priced_s == pytest.approx(list(scored["seconds"] * (1 + scored["error"])), rel=1e-3)
