"""A model known only by its measured per-layer times."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from simdist.models.kernels import Measured
from simdist.models.layer import Feature, Habits, Layer, Setting, Tensor
from simdist.scenario.errors import Problem, ScenarioError, suggest
from simdist.scenario.schema import Precision
from simdist.scenario.tables import Row, read_table

KEY = "model.profile"
COLUMNS = ("forward_s", "backward_s", "param_bytes", "output_bytes", "batch")
PRECISIONS: dict[str, Precision] = {name: name for name in get_args(Precision)}
MOST_PROBLEMS = 20

# Operations that work in place or return a view, and so add nothing to what autograd holds.
ALIASING = frozenset({"relu", "add", "view", "flatten", "reshape", "identity"})


class Timing(NamedTuple):
    """One layer, measured on a whole batch."""

    name: str
    kind: str
    forward_s: float
    backward_s: float
    param_bytes: float
    output_bytes: float


@dataclass(frozen=True)
class Profile:
    """Timings by batch size. `gpu` and `precision` are what the file says they were taken with."""

    timings: dict[int, tuple[Timing, ...]]
    gpu: str | None = None
    precision: Precision | None = None
    features: frozenset[Feature] = frozenset()

    @property
    def batches(self) -> tuple[int, ...]:
        return tuple(sorted(self.timings))

    @property
    def habits(self) -> Habits:
        return Habits(self.batches[-1], "momentum", mixed_precision=self._value_bytes == 2)

    def parameters(self, setting: Setting) -> int:
        return sum(map(self._parameters, self.timings[self.batches[0]]))

    def sample_bytes(self, setting: Setting) -> float:
        return 0.0  # a profile starts at the first layer's output

    def warnings(self, setting: Setting) -> list[str]:
        warnings = []
        if not self.batches[0] <= setting.micro_batch <= self.batches[-1]:
            warnings.append(self._scaling_warning(setting.micro_batch))
        if setting.recompute == "full":
            warnings.append("Recomputation is timed, but a profile does not show what memory it would free.")
        return warnings

    def layers(self, setting: Setting) -> tuple[Layer, ...]:
        layers: list[Layer] = []
        for timing in self._at(setting.micro_batch):
            layers.append(self._layer(timing, layers[-1].output_bytes if layers else 0.0, setting))
        return tuple(layers)

    def _scaling_warning(self, batch: int) -> str:
        smallest, largest = self.batches[0], self.batches[-1]
        if smallest == largest:
            how = f"was measured only at batch {largest}; its times are scaled in proportion"
        else:
            how = f"covers batches {smallest} to {largest}; its times are extrapolated"
        caveat = ", though small batches usually run slower than that" if batch < smallest else ""
        return f"The profile {how} to batch {batch}{caveat}."

    @property
    def _value_bytes(self) -> int:
        return 4 if self.precision in (None, "fp32", "tf32") else 2

    def _parameters(self, timing: Timing) -> int:
        return round(timing.param_bytes / self._value_bytes)

    def _at(self, batch: int) -> list[Timing]:
        """Interpolated between measured batches; beyond them, in proportion to the nearest."""
        batches = self.batches
        index = bisect_left(batches, batch)
        low, high = batches[max(index - 1, 0)], batches[min(index, len(batches) - 1)]
        if low == high:
            weights = 0.0, batch / high
        else:
            weights = (high - batch) / (high - low), (batch - low) / (high - low)
        return [_blend(*pair, *weights) for pair in zip(self.timings[low], self.timings[high], strict=True)]

    def _layer(self, timing: Timing, input_bytes: float, setting: Setting) -> Layer:
        # A row such as `x.size()` yields no activations: what crosses a cut after it is still its input.
        carries = timing.output_bytes >= setting.micro_batch
        widening = setting.value_bytes / self._value_bytes if self.precision else 1.0
        made_bytes = timing.output_bytes * widening if carries else 0.0
        parameters = self._parameters(timing)
        half = timing.backward_s / 2
        split = Measured(half), Measured(half, weight_gradient=True)
        layer = Layer(
            name=timing.name,
            forward=(Measured(timing.forward_s),),
            backward=split if parameters else (Measured(timing.backward_s),),
            tensors=(Tensor((parameters,)),) if parameters else (),
            output_bytes=made_bytes or input_bytes,
            saved_bytes=0.0 if timing.kind in ALIASING else made_bytes,
            working_bytes=input_bytes + made_bytes,
        )
        return layer.checkpointed(layer.saved_bytes) if setting.recompute == "full" else layer


def _blend(low: Timing, high: Timing, low_weight: float, high_weight: float) -> Timing:
    return Timing(
        high.name,
        high.kind,
        forward_s=low_weight * low.forward_s + high_weight * high.forward_s,
        backward_s=low_weight * low.backward_s + high_weight * high.backward_s,
        param_bytes=high.param_bytes,
        output_bytes=low_weight * low.output_bytes + high_weight * high.output_bytes,
    )


def read_profile(path: Path) -> Profile:
    """Read a CSV of per-layer times. Raises `ScenarioError` with the faults of the whole file."""
    rows = read_table(path, KEY, COLUMNS).rows
    _refuse([*_label_faults(rows), *(problem for row in rows for problem in _cell_faults(row))])
    by_batch: dict[int, list[Row]] = {}
    for row in rows:
        by_batch.setdefault(int(row.number("batch")), []).append(row)
    _refuse(list(_batch_faults(by_batch)))
    return Profile(
        {batch: tuple(map(_timing, group, range(len(group)))) for batch, group in by_batch.items()},
        gpu=next(iter(_labels(rows, "gpu")), None),
        precision=PRECISIONS.get(next(iter(_labels(rows, "precision")), "")),
    )


def _timing(row: Row, index: int) -> Timing:
    kind = row.cells.get("kind", "").lower()
    return Timing(row.cells.get("name") or f"{kind or 'layer'} {index}", kind, *map(row.number, COLUMNS[:4]))


def _refuse(problems: list[Problem]) -> None:
    if len(problems) > MOST_PROBLEMS:
        problems[MOST_PROBLEMS:] = [Problem(KEY, f"and {len(problems) - MOST_PROBLEMS} more faults")]
    if problems:
        raise ScenarioError(*problems)


def _labels(rows: Sequence[Row], column: str) -> dict[str, Row]:
    """Each value in an optional column, with the first row that has it."""
    labels: dict[str, Row] = {}
    for row in rows:
        if label := row.cells.get(column, "").lower():
            labels.setdefault(label, row)
    return labels


def _label_faults(rows: Sequence[Row]) -> Iterator[Problem]:
    for column in ("model", "gpu", "precision"):
        if len(labels := _labels(rows, column)) > 1:
            cause = f"the {column} column mixes {', '.join(labels)}; keep the rows of one {column}"
            yield Problem(KEY, cause, list(labels.values())[1].where)
    for label, row in _labels(rows, "precision").items():
        if label not in PRECISIONS:
            yield Problem(KEY, f"unknown precision {label!r}; {suggest(label, PRECISIONS)}", row.where)


def _cell_faults(row: Row) -> Iterator[Problem]:
    if any(cell.lower() == "total" for cell in row.cells.values()):
        yield Problem(KEY, "this row is a total, not a layer; delete it", row.where)
        return
    for column in COLUMNS:
        try:
            value = row.number(column)
        except ValueError as error:
            yield Problem(KEY, str(error), row.where)
            continue
        if column == "batch" and (value < 1 or not value.is_integer()):
            yield Problem(KEY, f"batch is {row.cells[column]}; it must be a whole number above 0", row.where)
        elif not 0 <= value <= 1e18:
            yield Problem(KEY, f"{column} is {row.cells[column]}; it must lie between 0 and 1e18", row.where)


def _batch_faults(by_batch: dict[int, list[Row]]) -> Iterator[Problem]:
    first_batch, first = next(iter(by_batch.items()))
    for batch, rows in by_batch.items():
        if not any(row.number("forward_s") or row.number("backward_s") for row in rows):
            yield Problem(KEY, f"every time at batch {batch} is zero", rows[0].where)
        if len(rows) != len(first):
            cause = f"batch {batch} has {len(rows)} layers, but batch {first_batch} has {len(first)}"
            yield Problem(KEY, cause, rows[0].where)
            continue
        for row, twin in zip(rows, first, strict=True):
            if row.number("param_bytes") != twin.number("param_bytes"):
                cause = f"param_bytes differs from the same layer's at batch {first_batch}"
                yield Problem(KEY, cause, row.where)
