"""The frame of a scaling curve or a sweep as a figure. Only its cells count, so it may have been filtered."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from simdist.analysis.sweeping.grid import GPUS
from simdist.scenario.errors import refusal
from simdist.views.figures.curves import Line, lines_figure

MOST_PANELS = 12
_NEEDED = (GPUS, "samples_per_s", "step_s", "step_s_low", "step_s_high", "fits", "bottleneck")


def frame_figure(frame: pd.DataFrame) -> go.Figure:
    """The columns before `gpus` were varied. Along the axis goes the size if it varies, or else the last."""
    working = _working_rows(frame)
    varied = list(takewhile(lambda column: column != GPUS, frame.columns))
    is_curve = "speedup" in frame and frame[GPUS].nunique() > 1
    along = GPUS if is_curve or not varied else varied.pop()
    if frame.duplicated([*varied, along]).any():
        raise refusal(
            "plot", f"several rows are of one point; put a column that tells them apart before {GPUS}"
        )
    rows: dict[tuple[str, ...], list[Mapping[str, Any]]] = defaultdict(list)
    for row in working:
        rows[tuple(_named(key, row[key]) for key in varied)].append(row)
    if (panels := len({names[1:] for names in rows})) > MOST_PANELS:
        raise refusal(
            "plot", f"that would be {panels:,} panels, and {MOST_PANELS} fit; select some rows first"
        )
    lines = [Line(names, own) for names, own in rows.items()]
    return lines_figure(lines, along, list(dict.fromkeys(frame[along])))


def _working_rows(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    if "skipped" in frame and len(frame) and frame["skipped"].notna().all():
        raise refusal("plot", f"no point works: {frame['skipped'].iloc[0]}")
    if missing := [column for column in _NEEDED if column not in frame]:
        raise refusal(
            "plot", f"expected a frame from scaling_curve or sweep; this one lacks {', '.join(missing)}"
        )
    if frame.empty:
        raise refusal("plot", "the frame has no rows")
    return frame.dropna(subset="step_s").to_dict("records")


def _named(key: str, value: object) -> str:
    """A word speaks for itself, but a number does not."""
    return value if isinstance(value, str) else f"{key} = {str(value).lower()}"
