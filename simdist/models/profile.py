"""A model known only by its layers' measured times or captured kernels, and the CSV that holds them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.files.fingerprints import until_changed
from simdist.files.tables import Row, read_table
from simdist.files.versions import PROFILE
from simdist.models.kernels import Kernel, Measured, Pointwise, read_kernels
from simdist.models.layer import Feature, Layer, LayerConfig, Parameter, TrainingDefaults, simple_layer
from simdist.scenario import limits
from simdist.scenario.schema import Precision, bytes_per_value
from simdist.scenario.values import read_value

# Operations that work in place or return a view, and so add nothing to what autograd holds.
ALIASING = frozenset({"relu", "add", "view", "flatten", "reshape", "identity"})

_KEY = "model.profile"
_COLUMNS = ("forward_s", "backward_s", "param_bytes", "output_bytes", "batch")
MEMORY_COLUMNS = ("saved_bytes", "working_bytes")
KERNEL_COLUMNS = ("forward_kernels", "backward_kernels")
GRADIENTS_COLUMN = "gradient_bytes"
_MOST_PROBLEMS = 20


class MeasuredLayer(NamedTuple):
    """One layer, measured on a whole batch."""

    name: str
    kind: str
    forward_s: float
    backward_s: float
    param_bytes: float
    output_bytes: float
    saved_bytes: float | None = None  # this and the rest are None where the file does not say
    working_bytes: float | None = None
    gradient_bytes: tuple[int, ...] | None = None  # of each trained tensor, as their gradients become ready
    kernels: tuple[tuple[Kernel, ...], ...] | None = None  # forward and backward, in place of the times


@dataclass(frozen=True, eq=False)
class Profile:
    """Timings by batch size. `gpu` and `precision` are what the file says they were taken with."""

    timings: dict[int, tuple[MeasuredLayer, ...]]
    gpu: str | None = None
    precision: Precision | None = None
    features: frozenset[Feature] = frozenset()

    @property
    def batches(self) -> tuple[int, ...]:
        return tuple(sorted(self.timings))

    @property
    def captured(self) -> bool:
        """Whether it holds kernels for simdist to time, and no times."""
        return self.timings[self.batches[0]][0].kernels is not None

    @property
    def training_defaults(self) -> TrainingDefaults:
        return TrainingDefaults(self.batches[-1], "momentum", mixed_precision=self._value_bytes == 2)

    def parameters(self, config: LayerConfig) -> int:
        """The file's `param_bytes`, in values of its precision."""
        return sum(map(self._parameters, self.timings[self.batches[0]]))

    def sample_bytes(self, config: LayerConfig) -> float:
        """Nothing, since a profile starts at the first layer's output."""
        return 0.0

    def warnings(self, config: LayerConfig) -> list[str]:
        """What has to be extrapolated or guessed to run it under `config`."""
        warnings = []
        if not self.batches[0] <= config.micro_batch <= self.batches[-1]:
            warnings.append(self._scaling_warning(config.micro_batch))
        if config.recompute == "full":
            warnings.append("Recomputation is timed, but a profile does not show what memory it would free.")
        if self.precision and config.value_bytes != self._value_bytes:
            warnings.append(
                "The profile is of another precision: its activations are only scaled, and may be half off."
            )
        outputs_bytes = {sum(row.output_bytes for row in rows) for rows in self.timings.values()}
        if len(self.batches) > 1 and len(outputs_bytes) == 1:
            warnings.append(
                "The profile's outputs are the same at every batch; did its inputs follow the batch size?"
            )
        return warnings

    @lru_cache(maxsize=8)  # noqa: B019 (as for a `ConvNet`)
    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """One for each row, at `config`'s batch. Raises `LayoutError` if a capture lacks that batch."""
        if self.captured and config.micro_batch not in self.timings:
            batches = ", ".join(map(str, self.batches))
            cause = f"the profile has shapes for batch {batches}; capture {config.micro_batch} as well"
            raise LayoutError(Problem("training.micro_batch", cause))
        layers: list[Layer] = []
        for timing in self._at(config.micro_batch):
            layers.append(self._layer(timing, layers[-1].output_bytes if layers else 0.0, config))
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
        return bytes_per_value(self.precision or "fp32")

    def _parameters(self, timing: MeasuredLayer) -> int:
        return round(timing.param_bytes / self._value_bytes)

    def _at(self, batch: int) -> list[MeasuredLayer]:
        """Interpolated between measured batches; beyond them, in proportion to the nearest."""
        batches = self.batches
        index = bisect_left(batches, batch)
        low, high = batches[max(index - 1, 0)], batches[min(index, len(batches) - 1)]
        if low == high:
            weights = 0.0, batch / high
        else:
            weights = (high - batch) / (high - low), (batch - low) / (high - low)
        return [_blend(*pair, *weights) for pair in zip(self.timings[low], self.timings[high], strict=True)]

    def _layer(self, timing: MeasuredLayer, input_bytes: float, config: LayerConfig) -> Layer:
        # A row such as `x.size()` yields no activations: what crosses a cut after it is still its input.
        carries = timing.output_bytes >= config.micro_batch
        widening = config.value_bytes / self._value_bytes if self.precision else 1.0
        made_bytes = timing.output_bytes * widening if carries else 0.0
        tensors = self._tensors(timing)
        forward, backward = _work(timing, widening, trained=any(tensor.trained for tensor in tensors))

        def given_or(size_bytes: float | None, assumed_bytes: float) -> float:
            return assumed_bytes if size_bytes is None else size_bytes * widening

        saved_bytes = given_or(timing.saved_bytes, 0.0 if timing.kind in ALIASING else made_bytes)
        return simple_layer(
            config,
            timing.name,
            forward=forward,
            backward=backward,
            tensors=tensors,
            output_bytes=made_bytes or input_bytes,
            saved_bytes=saved_bytes,
            working_bytes=given_or(timing.working_bytes, input_bytes + made_bytes),
            input_bytes=saved_bytes,
        )

    def _tensors(self, timing: MeasuredLayer) -> tuple[Parameter, ...]:
        """A layer's last tensor is the first to get its gradient. Those that get none are frozen."""
        ready_bytes = (timing.param_bytes,) if timing.gradient_bytes is None else timing.gradient_bytes
        trained = [round(size_bytes / self._value_bytes) for size_bytes in reversed(ready_bytes)]
        frozen = Parameter((self._parameters(timing) - sum(trained),), trained=False)
        return tuple(one for one in (frozen, *(Parameter((size,)) for size in trained)) if one.size > 0)


@until_changed
def read_profile(path: Path) -> Profile:
    """Read a CSV of per-layer times. Raises `ScenarioError` with the faults of the whole file."""
    rows = read_table(
        path, _KEY, _COLUMNS, remarks=("name",), versioned=PROFILE, most_rows=limits.PROFILE_ROWS.most
    ).rows
    tensors = sum(row.cells.get(GRADIENTS_COLUMN, "").count(" ") + 1 for row in rows)
    limits.TENSORS.check(tensors, _KEY, where=str(path))
    layers = max(Counter(row.cells["batch"] for row in rows).values())
    limits.LAYERS.check(layers, _KEY, where=str(path))
    _refuse([*_label_faults(rows), *(problem for row in rows for problem in _cell_faults(row))])
    _refuse([problem for row in rows for problem in _list_faults(row)])
    by_batch: dict[int, list[Row]] = {}
    for row in rows:
        by_batch.setdefault(int(row.number("batch")), []).append(row)
    _refuse([problem for group in by_batch.values() for problem in _repeat_faults(group)])
    _refuse(list(_batch_faults(by_batch)))
    return Profile(
        {batch: tuple(map(_timing, group, range(len(group)))) for batch, group in by_batch.items()},
        gpu=next(iter(_labels(rows, "gpu")), None),
        precision=next((read_value(label, Precision) for label in _labels(rows, "precision")), None),
    )


def _work(timing: MeasuredLayer, widening: float, *, trained: bool) -> tuple[tuple[Kernel, ...], ...]:
    """Forward, then backward."""
    if timing.kernels is not None:
        return tuple(tuple(_widened(kernel, widening) for kernel in one_way) for one_way in timing.kernels)
    half = timing.backward_s / 2
    split = Measured(half), Measured(half, weight_gradient=True)
    return (Measured(timing.forward_s),), split if trained else (Measured(timing.backward_s),)


def _widened(kernel: Kernel, widening: float) -> Kernel:
    if isinstance(kernel, Pointwise):
        return Pointwise(kernel.size_bytes * widening, kernel.launches)
    return kernel


def _blend(low: MeasuredLayer, high: MeasuredLayer, low_weight: float, high_weight: float) -> MeasuredLayer:
    blended = {
        column: low_weight * getattr(low, column) + high_weight * getattr(high, column)
        for column in ("forward_s", "backward_s", "output_bytes", "saved_bytes", "working_bytes")
        if getattr(high, column) is not None
    }
    return high._replace(**blended)


def _timing(row: Row, index: int) -> MeasuredLayer:
    kind = row.cells.get("kind", "").lower()
    numbers = {column: row.number(column) for column in _number_columns(row)}
    return MeasuredLayer(
        name=row.cells.get("name") or f"{kind or 'layer'} {index}",
        kind=kind,
        forward_s=numbers.get("forward_s", 0.0),
        backward_s=numbers.get("backward_s", 0.0),
        param_bytes=numbers["param_bytes"],
        output_bytes=numbers["output_bytes"],
        saved_bytes=numbers.get("saved_bytes"),
        working_bytes=numbers.get("working_bytes"),
        gradient_bytes=_gradient_bytes(row),
        kernels=_kernels(row),
    )


def _is_captured(row: Row) -> bool:
    return all(column in row.cells for column in KERNEL_COLUMNS)


def _number_columns(row: Row) -> list[str]:
    required = _COLUMNS[2:] if _is_captured(row) else _COLUMNS
    return [*required, *(column for column in MEMORY_COLUMNS if column in row.cells)]


def _gradient_bytes(row: Row) -> tuple[int, ...] | None:
    if GRADIENTS_COLUMN not in row.cells:
        return None
    words = row.cells[GRADIENTS_COLUMN].split()
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"{GRADIENTS_COLUMN} must be whole numbers with spaces between them")
    if sum(map(int, words)) > row.number("param_bytes"):
        raise ValueError(f"{GRADIENTS_COLUMN} adds up to more than param_bytes")
    return tuple(map(int, words))


def _kernels(row: Row) -> tuple[tuple[Kernel, ...], ...] | None:
    if not _is_captured(row):
        return None
    if row.cells["forward_s"] or row.cells["backward_s"]:
        raise ValueError("this row has both times and kernels; keep one or the other")
    try:
        return tuple(read_kernels(row.cells[column]) for column in KERNEL_COLUMNS)
    except ValueError as error:
        raise ValueError(f"{' or '.join(KERNEL_COLUMNS)} {error}") from None


def _refuse(problems: list[Problem]) -> None:
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [Problem(_KEY, f"and {len(problems) - _MOST_PROBLEMS} more faults")]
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
            yield Problem(_KEY, cause, list(labels.values())[1].where)
    for label, row in _labels(rows, "precision").items():
        try:
            read_value(label, Precision)
        except ValueError as error:
            yield Problem(_KEY, f"unknown precision: {error}", row.where)


def _cell_faults(row: Row) -> Iterator[Problem]:
    if any(cell.lower() == "total" for cell in row.cells.values()):
        yield Problem(_KEY, "this row is a total, not a layer; delete it", row.where)
        return
    for column in _number_columns(row):
        try:
            value = row.number(column) if column.endswith("_s") else row.number(column, float.is_integer)
        except ValueError as error:
            yield Problem(_KEY, str(error), row.where)
            continue
        if column == "batch" and (value < 1 or not value.is_integer()):
            yield Problem(_KEY, f"batch is {row.cells[column]}; it must be a whole number above 0", row.where)
        elif not 0 <= value <= 1e18:
            yield Problem(_KEY, f"{column} is {row.cells[column]}; it must lie between 0 and 1e18", row.where)


def _list_faults(row: Row) -> Iterator[Problem]:
    for read in (_gradient_bytes, _kernels):
        try:
            read(row)
        except ValueError as error:
            yield Problem(_KEY, str(error), row.where)


def _repeat_faults(rows: list[Row]) -> Iterator[Problem]:
    """The same layers at the same batch, under a header of their own, are a second measurement."""
    seen = set()
    for _, group in groupby(rows, key=lambda row: row.part):
        part = list(group)
        layers = tuple(
            (row.cells.get("name"), row.number("param_bytes"), row.number("output_bytes")) for row in part
        )
        if layers in seen:
            cause = "the same layers begin again under a second header; keep one copy, or one header"
            yield Problem(_KEY, cause, part[0].where)
        seen.add(layers)


def _batch_faults(by_batch: dict[int, list[Row]]) -> Iterator[Problem]:
    first_batch, first = next(iter(by_batch.items()))
    for batch, rows in by_batch.items():
        if not any(_is_captured(row) or row.number("forward_s") or row.number("backward_s") for row in rows):
            yield Problem(_KEY, f"every time at batch {batch} is zero", rows[0].where)
        if len(rows) != len(first):
            cause = f"batch {batch} has {len(rows)} layers, but batch {first_batch} has {len(first)}"
            yield Problem(_KEY, cause, rows[0].where)
            continue
        for row, twin in zip(rows, first, strict=True):
            if row.number("param_bytes") != twin.number("param_bytes"):
                cause = f"param_bytes differs from the same layer's at batch {first_batch}"
                yield Problem(_KEY, cause, row.where)
