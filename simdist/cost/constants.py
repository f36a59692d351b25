"""The model's constants. Each has a physical name, a unit, and a plausible range with its source.

They live in TOML files under `data/`. A file has a `[constants.NAME]` table for each constant (`means`,
`unit`, `range`, `source`, `default`), and `[values.ROW]` tables with the values for one GPU generation, link,
transport or framework. A row takes what it lacks from the row that it is `like`, and then from the defaults.
Tables inside a row hold facts that are never fitted.

`fitted.STAGE` lists the rows whose value that stage of the fit sets. It starts from `prior`, or else from the
middle of the range. Any other value is as its source states.
"""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.resources import files
from typing import Any

Key = tuple[str, str, str]  # table, row, constant

_trial: ContextVar[Mapping[Key, float]] = ContextVar("trial")


@cache
def read_table(table: str) -> dict[str, Any]:
    """A file's `constants`, their `defaults`, its rows' `values`, and each row's inner tables as `facts`."""
    content = tomllib.loads((files("simdist.cost") / "data" / f"{table}.toml").read_text(encoding="utf-8"))
    content["facts"] = {
        row: {name: values.pop(name) for name in list(values) if isinstance(values[name], dict)}
        for row, values in content["values"].items()
    }
    content["defaults"] = {name: spec["default"] for name, spec in content["constants"].items()}
    return content


def constants(table: str, row: str) -> dict[str, float]:
    """Every constant of `table`, as it stands for `row`."""
    content = read_table(table)
    own = dict(content["values"].get(row, {}))
    like = own.pop("like", None)
    inherited = constants(table, like) if like else content["defaults"] | _tried(table, "default")
    return inherited | own | _tried(table, row)


@contextmanager
def trying(values: Mapping[Key, float]) -> Iterator[None]:
    """Predict with other values for a while, as a fit does. The row `default` stands for the defaults."""
    token = _trial.set({**_trial.get({}), **values})
    try:
        yield
    finally:
        _trial.reset(token)


def _tried(table: str, row: str) -> dict[str, float]:
    return {key[2]: value for key, value in _trial.get({}).items() if key[1] == row and key[0] == table}
