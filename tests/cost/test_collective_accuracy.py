"""The published collective timings cannot be shipped. Set SIMDIST_KERNEL_TABLES to a folder that has them."""

import os
from pathlib import Path

import pytest

from simdist_calibration.fitting.collectives import Bench, errors, read_setups, summary

BESIDE_CHECKOUT = Path(__file__).parents[3] / "shared" / "measured" / "kernels"
TABLES = Path(os.environ.get("SIMDIST_KERNEL_TABLES", BESIDE_CHECKOUT))

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason="the published collective timings are not here")


@pytest.fixture(scope="module")
def setups():
    return read_setups(TABLES)


@pytest.fixture(scope="module")
def scored(setups):
    return errors(setups)


def test_the_median_error_gets_no_worse(scored):
    assert len(scored) >= 2953  # none is left out for a card or a key that is not known
    assert summary(scored, "source")["error"].mean() < 0.15
    assert summary(scored, "size")["error"]["training"] < 0.13


@pytest.mark.parametrize(("level", "worst"), [("op", 0.16), ("link", 0.36), ("transport", 0.15)])
def test_no_class_gets_worse_at_the_sizes_that_training_sends(scored, level, worst):
    on_sound_hosts = scored.query(
        "not (source == 'aiconfigurator' and link == 'pcie4')"
    )  # one very poor L40S
    assert summary(on_sound_hosts, level)["training"].max() < worst


def test_the_fit_prices_what_the_engine_times(setups, scored):
    priced_s = [seconds for setup in setups for seconds in Bench(setup).seconds()]
    assert priced_s == pytest.approx(list(scored["seconds"] * (1 + scored["error"])), rel=1e-3)
