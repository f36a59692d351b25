"""The scenario that a command was given: a file, options, or both."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from simdist.analysis.given import opened
from simdist.scenario.errors import refusal
from simdist.scenario.loading import OVERRIDES, Source
from simdist.scenario.schema import Scenario


def job_keys(model: str | None, gpu: str | None, preset: str | None) -> dict[str, str | None]:
    """The keys that --model, --gpu and --preset stand for."""
    return {"model.name": model, "cluster.gpu": gpu, "cluster.preset": preset}


def source_of(file: str | None) -> Source:
    return {} if file is None else file


def loaded(file: str | None, overrides: Mapping[str, Any]) -> AbstractContextManager[Scenario]:
    if file is None and not overrides:
        raise refusal("", "give a scenario file, an example (simdist list examples), or --model and --gpu")
    return opened(source_of(file), overrides, OVERRIDES)
