import tomllib

import numpy as np
import pytest

from simdist.cost.constants import constants
from simdist_calibration.fitting.solver import fit, with_value

TABLE = """# A title.

[constants.floor_s]
range = [1e-6, 1e-4]
default = 4e-6

[values.old]
floor_s = 9e-6  # why

[values.new]
like = "old"
"""


def test_a_value_is_replaced_in_place_to_three_digits():
    assert with_value(TABLE, "old", "floor_s", 1.2345e-5) == TABLE.replace("9e-6", "1.23e-5")
    assert with_value(TABLE, "default", "floor_s", 2.0) == TABLE.replace("4e-6", "2.0")


def test_missing_entries_and_rows_are_added():
    text = with_value(with_value(TABLE, "new", "floor_s", 3.0), "newest", "floor_s", 5.0)
    assert tomllib.loads(text)["values"] == {
        "old": {"floor_s": 9e-6},
        "new": {"like": "old", "floor_s": 3.0},
        "newest": {"floor_s": 5.0},
    }


def test_the_fit_sees_past_an_outlier_and_leaves_idle_constants_alone():
    used, idle = ("kernels", "hopper", "floor_s"), ("kernels", "ampere", "floor_s")
    measured = np.array([7e-6] * 9 + [7e-4])
    fitted = fit(
        [used, idle], lambda: np.log(constants("kernels", "hopper")["floor_s"] / measured), np.ones(10)
    )
    assert fitted == {used: pytest.approx(7e-6, rel=0.03)}
