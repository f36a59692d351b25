"""What `simdist calibrate` found, and a collective's times as nccl-tests lays them out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from simdist.cost.collectives import bus_factor
from simdist.formatting import counted, format_duration, format_number, format_rate, format_size
from simdist.prediction.collectives import CollectiveTiming
from simdist.scenario.calibration import Calibration, Copy, MeasuredCompute, MeasuredCurve
from simdist.views.prediction import memory, small_print
from simdist.views.terminal import Figures, Note, Paragraphs, notes_table, text

_COMPARISON_HEADERS = (
    *("run", "step: measured", "predicted", "error"),
    *("memory: measured", "predicted", "error", "reserved"),
)
_TIMING_HEADERS = ("size", "time", "algbw (GB/s)", "busbw (GB/s)", "algorithm")


def calibration_view(
    calibration: Calibration, misfits: Mapping[MeasuredCurve, float], warnings: Sequence[str]
) -> Paragraphs:
    """Measured kernels, copies and collectives. `misfits` is the relative error of each curve's fit."""
    compute, device, curves = calibration.compute, calibration.device, calibration.curves
    threads = f", {counted(device.threads, 'thread')}" if device and device.threads else ""
    remarks = [("skipped", line) for line in calibration.skipped] + [("warning", line) for line in warnings]
    return [
        text(device.name + threads if device else "", "bold"),
        _kernel_table(compute) if compute else None,
        notes_table(_figures(calibration)),
        _curve_table(curves, misfits) if curves else None,
        notes_table(remarks, "yellow"),
    ]


def comparison_table(runs: Sequence[Mapping[str, Any]]) -> tuple[Sequence[str], list[list[str]]]:
    """Headers and rows, for runs as `simdist calibrate check --json` prints them. A CPU reserves nothing."""
    rows = [_comparison_cells(run) for run in runs]
    end = None if any(row[-1] for row in rows) else -1
    return _COMPARISON_HEADERS[:end], [row[:end] for row in rows]


def run_name(run: Mapping[str, Any]) -> str:
    """What such a run is called in tables."""
    return f"{run['model']}, {run['strategy']}"


def _comparison_cells(run: Mapping[str, Any]) -> list[str]:
    measured, predicted, cells = run["measured"], run["from_kernels"], [run_name(run)]
    for name, shown in (("step_s", format_duration), ("memory_bytes", memory)):
        cells += [
            shown(measured[name]),
            shown(predicted[name]),
            f"{predicted[name] / measured[name] - 1:+z.1%}",
        ]
    return [*cells, memory(reserved) if (reserved := measured.get("reserved_bytes")) else ""]


def _figures(calibration: Calibration) -> list[Note]:
    """What was found of the memory, the host, the clocks, the optimizers and the copies."""
    compute, device, figures = calibration.compute, calibration.device, []
    if device and device.memory_bytes and device.context_bytes:
        whole, context = (
            format_size(one, binary=True) for one in (device.memory_bytes, device.context_bytes)
        )
        figures.append(("memory", f"{whole}, of which the context takes {context}"))
    if calibration.operators:
        figures.append(("timed", counted(len(calibration.operators), "distinct operator")))
    return [*figures, *(_compute_figures(compute) if compute else ()), *_copy_figures(calibration.copies)]


def collective_view(
    title: str, timings: Sequence[CollectiveTiming], assumed: Mapping[str, str], warnings: Sequence[str]
) -> Paragraphs:
    """A row for each size: its time, its two bandwidths and its algorithm."""
    return [
        text(title, "bold"),
        Figures(_TIMING_HEADERS, map(_timing_row, timings)),
        small_print(assumed, warnings),
    ]


def _kernel_table(compute: MeasuredCompute) -> Figures:
    groups = defaultdict(list)
    for timing in compute.timings:
        groups[timing.kernel, timing.precision].append(timing)
    rows = []
    for names, timings in groups.items():
        errors = [abs(timing.error) for timing in timings if timing.error is not None]
        fit = [f"{median(errors):.1%}", f"{max(errors):.0%}"] if errors else ["", ""]
        rows.append([*names, str(len(timings)), f"{median(t.spread for t in timings):.1%}", *fit])
    return Figures(("kernel", "precision", "shapes", "spread", "fit: median error", "worst"), rows, labels=2)


def _compute_figures(compute: MeasuredCompute) -> list[Note]:
    host = {"launch": compute.launch_s, "transformer's operator": compute.operator_s}
    fused = {f"{name}, fused": seconds for name, seconds in compute.fused_optimizer_s_per_parameter.items()}
    return [
        *(
            (name, f"{format_duration(seconds)} of the host's time")
            for name, seconds in host.items()
            if seconds
        ),
        *(
            (f"long run in {name}", f"{speed:.0%} of a burst's speed")
            for name, speed in compute.sustained_speed.items()
        ),
        *(
            (f"optimizer {name}", f"{format_duration(seconds * 1e6)} a million parameters")
            for name, seconds in (*compute.optimizer_s_per_parameter.items(), *fused.items())
        ),
    ]


def _copy_figures(copies: Sequence[Copy]) -> list[tuple[str, str]]:
    figures = [
        (f"copy, {c.source} to {c.target}", format_rate(c.bytes_per_s)) for c in copies if c.p2p is None
    ]
    if rates := [copy.bytes_per_s for copy in copies if copy.p2p is not None]:
        figures.append(("copy between GPUs", f"{format_rate(min(rates))} to {format_rate(max(rates))}"))
    return figures


def _curve_table(curves: Sequence[MeasuredCurve], misfits: Mapping[MeasuredCurve, float]) -> Figures:
    def row(curve: MeasuredCurve) -> list[str]:
        first, *_, last = curve.points
        bus_rate = bus_factor(curve.op, curve.ranks) * last.size_bytes / last.seconds
        return [
            f"{curve.transport} {curve.op}",
            f"{curve.nodes} × {curve.ranks_per_node}",
            format_duration(first.seconds),
            format_size(last.size_bytes, binary=True),
            format_rate(bus_rate),
            f"{misfits[curve]:.1%}" if curve in misfits else "",
        ]

    headers = "collective", "nodes × ranks", "least time", "up to", "busbw", "fit error"
    return Figures(headers, map(row, curves), labels=1)


def _timing_row(timing: CollectiveTiming) -> list[str]:
    return [
        format_size(timing.size_bytes, binary=timing.size_bytes % 1000 != 0),
        format_duration(timing.seconds),
        format_number(timing.algorithm_bytes_per_s / 1e9),
        format_number(timing.bus_bytes_per_s / 1e9),
        timing.algorithm,
    ]
