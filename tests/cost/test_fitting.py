import tomllib
from importlib.resources import files

import numpy as np
import pytest

from simdist.cost.constants import constants, read_table
from simdist_calibration.fitting.solver import fit, listed_keys, with_values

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
    assert with_values(TABLE, {("old", "floor_s"): 1.2345e-5}) == TABLE.replace("9e-6", "1.23e-5")
    assert with_values(TABLE, {("default", "floor_s"): 2.0}) == TABLE.replace("4e-6", "2.0")


def test_missing_entries_and_rows_are_added():
    text = with_values(TABLE, {("new", "floor_s"): 3.0, ("newest", "floor_s"): 5.0})
    assert tomllib.loads(text)["values"] == {
        "old": {"floor_s": 9e-6},
        "new": {"like": "old", "floor_s": 3.0},
        "newest": {"floor_s": 5.0},
    }


def test_what_is_no_constant_is_left_alone():
    text = (
        TABLE
        + """
[values."quoted.name"]
schedules = [
["gpipe"],  # a line that looks like a header
]

# After a blank line.
floor_s = 8e-6

[traits.old]
floor_s = "not this one"

[values.later]
floor_s = 7e-6
"""
    )
    changes = {("quoted.name", "floor_s"): 2e9, ("later", "floor_s"): 0.25}
    assert with_values(text, changes) == text.replace("8e-6", "2e9").replace("7e-6", "0.25")


@pytest.mark.parametrize("table", ["kernels", "links", "transports", "frameworks", "clocks", "uncertainty"])
def test_rewriting_a_shipped_table_changes_only_its_constants(table):
    text = (files("simdist.cost") / "data" / f"{table}.toml").read_text(encoding="utf-8")
    keys = listed_keys(table)
    assert {name for *_, name in keys} == set(read_table(table)["constants"])
    written = with_values(text, {(row, name): 98.76 for _, row, name in keys})
    changed = [new for old, new in zip(text.splitlines(), written.splitlines(), strict=True) if old != new]
    assert len(changed) == len(keys) and all("= 98.8" in line for line in changed)
    assert written.count("#") == text.count("#")


def test_the_fit_sees_past_an_outlier_and_leaves_idle_constants_alone():
    used, idle = ("kernels", "hopper", "floor_s"), ("kernels", "ampere", "floor_s")
    measured = np.array([7e-6] * 9 + [7e-4])
    fitted = fit(
        [used, idle], lambda: np.log(constants("kernels", "hopper")["floor_s"] / measured), np.ones(10)
    )
    assert fitted == {used: pytest.approx(7e-6, rel=0.03)}
