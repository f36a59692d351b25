"""A search's layouts as a table, with its legend."""

from collections.abc import Iterator

from rich.console import Group
from rich.text import Text

from simdist.analysis.search.found import Found
from simdist.analysis.search.results import Search
from simdist.scenario.words import format_duration
from simdist.views.prediction import memory
from simdist.views.terminal import Figures, text

_SCHEDULES = {"zero-bubble-1p": "zb-1p", "zero-bubble-2p": "zb-2p"}
_ROLES = {"written": "yours", "without_context": "no cp"}
_IDLE = "1", ""  # a column of nothing else is left out


def layouts_table(search: Search) -> Group:
    return Group(_table(search), *_legend(search))


def _table(search: Search) -> Figures:
    rows = [
        {"": place_name(place, one)} | _layout(one) | _figures(search, one)
        for place, one in search.rows().items()
    ]
    always = "", "dp", "micro"
    headers = [name for name in rows[0] if name in always or any(row[name] not in _IDLE for row in rows)]
    if len({row["framework"] for row in rows}) == 1:
        headers.remove("framework")
    return Figures(headers, [[row[name] for name in headers] for row in rows], labels=1)


def _legend(search: Search) -> Iterator[Text]:
    layouts = [one.layout() for one in search.rows().values()]
    marks = {
        "s: with sequence parallelism": any(one["sequence"] and one["tensor"] > 1 for one in layouts),
        "virtual: interleaved stages": any(one["schedule"] == "interleaved" for one in layouts),
        "/n: replicas in a shard group": any(one["shard_group"] for one in layouts),
        "ps: parameter servers": any(one["sync"] == "ps" for one in layouts),
    }
    if used := [mark for mark, is_used in marks.items() if is_used]:
        yield text("; ".join(used), "dim")


def place_name(place: str, one: Found) -> str:
    if place == "rival":
        return "servers" if one.prediction.scenario.sync.kind == "ps" else "all-reduce"
    return _ROLES.get(place, place)


def _layout(one: Found) -> dict[str, str]:
    layout = one.layout()
    schedule = _SCHEDULES.get(layout["schedule"], layout["schedule"]) if layout["pipeline"] > 1 else ""
    sharding = layout["sharding"] + (f"/{layout['shard_group']}" if layout["shard_group"] else "")
    servers = f"{layout['servers']} ps" if layout["servers"] else "ps"
    return {
        "framework": layout["framework"],
        "tp": f"{layout['tensor']}{'s' * (layout['tensor'] > 1 and layout['sequence'])}",
        **{
            short: str(layout[name])
            for short, name in (("cp", "context"), ("pp", "pipeline"), ("ep", "expert"))
        },
        "dp": str(layout["data"]),
        "micro": str(layout["micro_batch"]),
        "schedule": f"{layout['virtual_stages']} virtual" if schedule == "interleaved" else schedule,
        "sync": {"ps": servers, "allreduce": sharding.replace("none", "")}.get(
            layout["sync"], layout["sync"]
        ),
        "recompute": layout["recompute"].replace("none", ""),
    }


def _figures(search: Search, one: Found) -> dict[str, str]:
    prediction = one.prediction
    mark = "no fit:" if prediction.is_too_large else "!" * one.has_little_spare
    behind = f"{'≈ ' * search.is_too_close(one)}{search.behind(one):+.1%}"
    return {
        "step": format_duration(prediction.step_s),
        "behind": behind if not prediction.is_too_large and not search.is_winner(one) else "",
        "MFU": f"{prediction.mfu:.0%}" if prediction.mfu else "",
        "memory": f"{mark} {memory(prediction.memory_needed_bytes)}".strip(),
    }
