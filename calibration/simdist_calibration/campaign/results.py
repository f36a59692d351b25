"""What `simdist calibrate all` leaves: a table of runs, and a page of predicted against measured."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from simdist.files.tables import csv_text
from simdist.files.writing import write_whole
from simdist.formatting import counted
from simdist.prediction.collectives import calibration_warnings, curve_misfits
from simdist.scenario.calibration import Calibration
from simdist.scenario.keys import SECTIONS
from simdist.studies.validate.validation import validate
from simdist.views.calibration import calibration_view, comparison_table, run_name
from simdist.views.figures.validation import validation_figure
from simdist.views.page import render
from simdist.views.terminal import Figures, notes_table, plain, show, text
from simdist_calibration.campaign.parts import CALIBRATION
from simdist_calibration.launchers import Placement

RUNS, PAGE = "runs.csv", "report.html"
_FIGURE_HEIGHT = 460


@dataclass
class Findings:
    """All that is known so far. `runs` are as `simdist calibrate check --json` prints them."""

    folder: Path
    place: Placement
    calibration: Calibration = field(default_factory=Calibration)
    parts: dict[str, str] = field(default_factory=dict)  # how each ended
    runs: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    log: str = ""

    def add_check(self, report: Mapping[str, Any]) -> None:
        """Takes what one check printed, and writes the table anew."""
        self.runs += [*report["runs"], *report["fine_tunes"]]
        # The page speaks of the file itself, and shows no prediction from a profile.
        self.warnings += [
            one for one in report["warnings"] if CALIBRATION not in one and "'s profile" not in one
        ]
        if rows := [row for run in self.runs for row in self._rows(run)]:
            columns = sorted(
                {column: None for row in rows for column in row},
                key=lambda name: name.startswith("measured."),
            )
            write_whole(csv_text([columns, *(map(row.get, columns) for row in rows)]), self.folder / RUNS)

    def _rows(self, run: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """A row holds one kind of memory, so a reserved peak gets a second."""
        device, measured = self.calibration.device, run["measured"]
        assert device
        keys = run["scenario"] | {"cluster.gpu": device.listed_as, "cluster.calibration": CALIBRATION}
        row = {"source": device.name, "name": run_name(run)} | dict(_flat(keys))
        for kind, name, step_s in (
            ("allocated", "memory_bytes", measured["step_s"]),
            ("reserved", "reserved_bytes", None),
        ):
            if size_bytes := measured.get(name):
                seen = {
                    "step_s": step_s and float(f"{step_s:.6g}"),
                    "memory_gib": float(f"{size_bytes / 2**30:.6g}"),
                    "memory_kind": kind,
                }
                yield row | {f"measured.{key}": value for key, value in seen.items()}


def present(findings: Findings) -> None:
    """Writes the page, and prints its gist."""
    calibration, folder, place = findings.calibration, findings.folder, findings.place
    headers, rows = comparison_table(findings.runs)
    warnings = _distinct([*calibration_warnings(calibration), *findings.warnings])
    misfits = curve_misfits(calibration, str(folder / CALIBRATION)) if calibration.curves else {}
    device = calibration.device
    title = (
        f"Calibration of {counted(place.ranks, 'rank')} on {device.name}"
        if device
        else "Nothing was measured"
    )
    content = render(
        "calibration.html",
        title=title,
        versions=device.versions if device else {},
        figure=_figure(folder / RUNS) if rows else None,
        headers=headers,
        rows=[(name, cells) for name, *cells in rows],
        parts=findings.parts,
        measured=plain(*calibration_view(calibration, misfits, ())[1:-1]),
        skipped=calibration.skipped,
        warnings=warnings,
    )
    write_whole(content, folder / PAGE)
    failed = [(name, ending) for name, ending in findings.parts.items() if not ending.startswith("done")]
    skipped = [("skipped", f"{counted(len(calibration.skipped), 'measurement')}, which the page lists")]
    written = [
        (str(folder / PAGE), "all of this, as a page"),
        (str(folder / CALIBRATION), "name it in a scenario as cluster.calibration"),
        (str(folder / RUNS), "for `simdist validate`; to share it, send the whole folder"),
    ]
    show(
        text(title, "bold"),
        Figures(headers, rows, labels=1) if rows else None,
        notes_table(
            [*failed, *skipped * bool(calibration.skipped), *(("warning", one) for one in warnings)], "yellow"
        ),
        notes_table([(path, use) for path, use in written if Path(path).exists()]),
    )


def _distinct(warnings: Sequence[str]) -> list[str]:
    """Each part warns of a busy machine with a figure of its own. The last one is kept."""
    return list({re.sub(r"\b\d+\.?\d*\b", "", one): one for one in warnings}.values())


def _figure(table: Path) -> go.Figure:
    """As `simdist validate` draws the table, so that the page shows what the table holds."""
    figure = validation_figure(validate(table, workers=1))
    figure.for_each_annotation(
        lambda title: title.update(text=title.text.split("<br>")[1].replace("blind", "step"))
    )
    return figure.update_layout(showlegend=False, height=_FIGURE_HEIGHT).update_traces(marker_symbol="circle")


def _flat(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys, each with what its cell holds."""
    for key, value in keys.items():
        if prefix + key in SECTIONS and isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value) if isinstance(value, list | Mapping) else value
