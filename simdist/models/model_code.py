"""Whose code runs a transformer, and so which kernels it launches and what they save."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from simdist.models.block_scaling import Library

Loss = Literal["plain", "in-place", "compiled", "chunked", "with-head"]
Experts = Literal["loop", "grouped", "dispatched"]


@dataclass(frozen=True, slots=True)
class ModelCode:
    """`model_codes.toml` explains the fields."""

    follows_family: bool = False
    joins_projections: bool = False
    fused_kernels: bool = False
    fuses_all: bool = False
    loss: Loss = "plain"
    fused_loss: Loss = "chunked"
    loss_from_flash: bool = False
    experts: Experts = "dispatched"
    fused_optimizer: bool = False
    loads_as_saved: bool = False
    stops_early: bool = False
    recomputes_by_operator: bool = False
    remakes_outputs: bool = False
    overlaps_tensor_gradients: bool = False
    scales_blocks_with: Library = "torchao"


@cache
def model_code(name: str, year: int, switches: tuple[str, ...] = ()) -> ModelCode:
    """A row of `model_codes.toml` as it stood in `year`, with the rows of these switches laid over it."""
    fields = in_year(_rows()[name], year)
    for switch in switches:
        fields |= _rows()[switch]
    return ModelCode(**{name: value for name, value in fields.items() if name != "source"})


def in_year(table: dict[str, Any], year: int) -> dict[str, Any]:
    """A table's values, after the changes that it lists under `since` up to that year."""
    fields = {name: value for name, value in table.items() if name != "since"}
    for since, changes in sorted(table.get("since", {}).items()):
        if int(since) <= year:
            fields |= changes
    return fields


@cache
def _rows() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("model_codes.toml").read_text(encoding="utf-8"))
