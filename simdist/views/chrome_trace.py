"""A timeline as a Chrome trace, laid out as PyTorch's profiler does so that the same tools read it."""

import json
from collections.abc import Iterator
from typing import Any

from simdist.studies.explain.timeline import Event, Tracks

_LINKS_PROCESS = 10**7  # beyond any rank

_CATEGORIES = {"kernel": "kernel", "collective": "kernel", "transfer": "transfer", "host": "host"}


def chrome_trace(tracks: Tracks) -> str:
    """JSON with a process for each rank, a thread for each stream, and a counter for each link."""
    streams = {
        key: number for number, key in enumerate(dict.fromkeys(event[:2] for event in tracks.events), 1)
    }
    events = [
        *(
            _title("process", rank, 0, title + f" and {alike - 1:,} like it" * (alike > 1))
            for rank, (title, alike) in tracks.ranks.items()
        ),
        *(_title("thread", rank, number, stream) for (rank, stream), number in streams.items()),
        *(_slice(event, streams[event[:2]], index) for index, event in enumerate(tracks.events, 1)),
        _title("process", _LINKS_PROCESS, 0, "links"),
        *_counters(tracks),
    ]
    lines = ",\n".join(map(json.dumps, events))
    return f'{{"schemaVersion": 1,\n"distributedInfo": {{"rank": 0}},\n"traceEvents": [\n{lines}\n]}}\n'


def _title(what: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "pid": process, "tid": thread, "args": {"name": name}}


def _slice(event: Event, stream: int, index: int) -> dict[str, Any]:
    category, start = _CATEGORIES[event.kind], _microseconds(event.start_s)
    return {
        "ph": "X",
        "cat": category,
        "name": f"ncclKernel {event.name}" if event.kind == "collective" else event.name,
        "pid": event.rank,
        "tid": stream,
        "ts": start,
        "dur": round(_microseconds(event.end_s) - start, 3),
        "args": {"cause": event.cause}
        | ({"stream": stream, "correlation": index} if category == "kernel" else {}),
    }


def _counters(tracks: Tracks) -> Iterator[dict[str, Any]]:
    for (name, place), levels in tracks.links.items():
        for time_s, level in levels:
            used = {"% used": round(100 * level, 1)}
            yield {
                "ph": "C",
                "name": f"{name} ({place})",
                "pid": _LINKS_PROCESS,
                "tid": 0,
                "ts": _microseconds(time_s),
                "args": used,
            }


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
