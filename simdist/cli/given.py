"""The scenario that a command was given: a file, options, or both."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from simdist.cli.arguments import refusal
from simdist.job.resolve import NAME_CHECKS
from simdist.scenario.loading import Source, load, located
from simdist.scenario.schema import Scenario


def job_keys(model: str | None, gpu: str | None, preset: str | None) -> dict[str, str | None]:
    """The keys that --model, --gpu and --preset stand for."""
    return {"model.name": model, "cluster.gpu": gpu, "cluster.preset": preset}


def source_of(file: str | None) -> Source:
    return {} if file is None else file


@contextmanager
def loaded(file: str | None, overrides: Mapping[str, Any]) -> Iterator[Scenario]:
    """A fault that the block finds in the scenario is reported at the line or the option that it is from."""
    if file is None and not overrides:
        raise refusal("", "give a scenario file, an example (simdist list examples), or --model and --gpu")
    scenario = load(source_of(file), overrides, NAME_CHECKS)
    with located(source_of(file), overrides):
        yield scenario
