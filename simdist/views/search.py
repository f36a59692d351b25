"""A search for the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.advice import spelled
from simdist.formatting import counted, format_duration, format_number
from simdist.job.pipeline_schedules import INTERLEAVED, SCHEDULES
from simdist.studies.explain.summary import as_fast
from simdist.studies.memory_needs import LITTLE_SPARE, memory_needs, unmet_needs
from simdist.studies.search.branch_and_bound import TIE
from simdist.studies.search.ranked_layout import (
    RankedLayout,
    fused_parts,
    layout_in_words,
    offloaded_parts,
)
from simdist.studies.search.search import TOO_CLOSE, Search
from simdist.studies.search.stack import MATHEMATICS_KEYS
from simdist.studies.search.warnings import CONTEXT_DOUBT, in_keys, other_stack_in_words
from simdist.views.launch import launch_view
from simdist.views.prediction import brief_notes, heading, memory, prediction_notes, run_view
from simdist.views.quantities import step_with_interval
from simdist.views.terminal import Figures, Paragraphs, text, verbatim

_ROLES = {"written": "yours", "without_context": "no cp"}
_IDLE = "1", ""  # a column of nothing else is left out


def search_view(search: Search) -> Paragraphs:
    """What `simdist search` prints. Raises `ScenarioError` if it found no layout."""
    winner, (answer, *rest) = search.winner, _verdict(search)
    best = winner.prediction
    return [
        Group(heading(best), text(answer, "bold"), *map(text, rest)),
        Group(_table(search), _legend(search)),
        run_view(best.run) if best.run else None,
        None if winner.launch.file else verbatim("The winner as a scenario:", winner.to_yaml().splitlines()),
        _arguments(search),
        brief_notes([*_effort(search), *prediction_notes(best, *search.warnings)]),
    ]


def place_name(place: str, one: RankedLayout) -> str:
    """What a row of `Search.rows` is called: its rank, or a word for why it is shown."""
    if place == "rival":
        return "servers" if one.prediction.scenario.sync.kind == "ps" else "all-reduce"
    return _ROLES.get(place, place)


def _effort(search: Search) -> Iterator[tuple[str, str]]:
    source = "as given" if search.global_batch_given else "as in your layout; training.global_batch sets it"
    yield "batch", f"{counted(search.global_batch, 'sample')} a step ({source})"
    counts = search.counts
    fates = {
        "out of memory": counts.too_big,
        "too slow to win": counts.outdone,
        "untried": counts.untried,
        "refused": counts.refused,
        "simulated": counts.simulated,
    }
    each = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count)
    yield "layouts", f"{counts.considered:,} considered: {each}"
    for reason in dict.fromkeys(search.kept.values()):
        yield "kept", f"{', '.join(key for key, why in search.kept.items() if why == reason)} ({reason})"


def _verdict(search: Search) -> Iterator[str]:
    best, rows = search.winner.prediction, search.rows()
    yield f"The best layout: {layout_in_words(best.scenario)}."
    yield f"A step takes {step_with_interval(best)}."
    yield from _on_your_layout(search)
    if any(search.behind(one) < 0 for one in search.layouts):
        yield f"Layouts within {TIE:.0%} of the fastest count as a tie, which the simplest with room wins."
    if close := [place_name(place, one) for place, one in rows.items() if search.is_too_close(one)]:
        yield (
            f"≈ Too close to call: {', '.join(close)}. In published runs, layouts predicted within "
            f"{TOO_CLOSE:.0%} of each other often came in the other order, so time these before a long run."
        )
    yield from _warnings(search)
    if other := search.other_mathematics:
        changed = {key: value for key, value in other.changes.items() if key in MATHEMATICS_KEYS and value}
        yield f"With {in_keys(changed)}, which may affect convergence, {_instead(search, other)}."
    if other := search.other_stack:
        yield f"{other_stack_in_words(search.winner, other)}."


def _instead(search: Search, other: RankedLayout) -> str:
    times = format_number(search.winner.step_s / other.step_s)
    return f"a layout is {times}× as fast ({layout_in_words(other.prediction.scenario)})"


def _on_your_layout(search: Search) -> Iterator[str]:
    yours = search.written
    if yours is None:
        yield "The scenario's own layout does not work on this cluster."
    elif search.is_winner(yours):
        yield "Your own layout is the winner."
    elif not yours.prediction.is_too_large and yours.step_s * (1 + TIE) < search.winner.step_s:
        keep = spelled("--keep", "`keep`")
        yield f"Your own layout is faster, but has a value that is not searched. Name its key in {keep}."
    elif search.behind(yours) <= TIE and not yours.has_little_spare:
        yield f"Keep your own layout: it is within {TIE:.0%} of the winner, so nothing needs to change."
    elif yours.prediction.is_too_large:
        yield "Your own layout runs out of memory."
    elif search.behind(yours) > TIE:
        yield f"Against your own layout, it is {as_fast(search.behind(yours))}."


def _warnings(search: Search) -> Iterator[str]:
    def row(one: RankedLayout) -> str:
        place = next(place for place, other in search.rows().items() if other == one)
        return f"the row marked {place_name(place, one)}, at {search.behind(one):+.1%}"

    winner, (roomy, without_context, unported) = search.winner, search.alternatives
    if winner.has_little_spare:
        instead = f"The best with more room is {row(roomy)}" if roomy else "No layout has much more"
        spare = memory(winner.spare_bytes)
        yield f"! The winner has only {spare} to spare, and may run out of memory. {instead}."
    elif any(one.has_little_spare and one.prediction.fits for one in search.rows().values()):
        yield f"Rows marked ! have under {LITTLE_SPARE:.0%} of their memory to spare."
    if winner.layout()["context"] > 1:
        instead = f" The best without it is {row(without_context)}." if without_context else ""
        yield f"The winner may be slower than this: {CONTEXT_DOUBT}.{instead}"
    if unported:
        yield f"The best that stays in {unported.layout()['framework']}, as timed, is {row(unported)}."


def _arguments(search: Search) -> RenderableType:
    """The winner's, or else those of the best layout that has any."""
    reason = search.winner.launch.reason
    excuse = [text(f"No arguments for the winner: {reason}.")] if reason else []
    for place, one in enumerate(search.layouts, 1):
        if one.launch.program:
            return Group(*excuse, launch_view("The winner" if place == 1 else f"Layout {place}", one.launch))
    return Group(*excuse)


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


def _legend(search: Search) -> Text:
    layouts = [one.layout() for one in search.rows().values()]
    degrees = {"tp": "tensor", "cp": "context", "pp": "pipeline", "ep": "expert", "dp": "data"}
    used = {
        short: name
        for short, name in degrees.items()
        if name == "data" or any(one[name] > 1 for one in layouts)
    }
    marks = {
        f"{', '.join(used)}: {', '.join(used.values())} parallelism": True,
        "micro: the micro-batch": True,
        "s: with sequence parallelism": any(one["sequence"] and one["tensor"] > 1 for one in layouts),
        "virtual: chunks on each stage": any(map(_chosen_virtual_stages, layouts)),
        "/n: replicas in a shard group": any(one["shard_group"] for one in layouts),
        "ps: parameter servers": any(one["sync"] == "ps" for one in layouts),
    }
    return text("; ".join(mark for mark, is_used in marks.items() if is_used), "dim")


def _chosen_virtual_stages(layout: dict[str, Any]) -> int | None:
    """None if there are none, or the schedule's name already says how many."""
    count: int = layout["virtual_stages"] or 1
    return count if count > 1 and not SCHEDULES[layout["schedule"]].fixes_virtual_stages else None


def _layout(one: RankedLayout) -> dict[str, str]:
    layout, scenario = one.layout(), one.prediction.scenario
    schedule = layout["schedule"].replace("zero-bubble", "zb") if layout["pipeline"] > 1 else ""
    if virtual := _chosen_virtual_stages(layout):
        is_implied = schedule == INTERLEAVED.name  # it is the default with virtual stages
        schedule = f"{virtual} virtual" if is_implied else f"{schedule}, {virtual} virtual"
    sharding = layout["sharding"] + (f"/{layout['shard_group']}" if layout["shard_group"] else "")
    servers = f"{layout['servers']} ps" if layout["servers"] else "ps"
    by_sync = {"ps": servers, "allreduce": sharding.replace("none", "")}
    return {
        "framework": layout["framework"],
        "tp": f"{layout['tensor']}{'s' * (layout['tensor'] > 1 and layout['sequence'])}",
        "cp": str(layout["context"]),
        "pp": str(layout["pipeline"]),
        "ep": str(layout["expert"]),
        "dp": str(layout["data"]),
        "micro": str(layout["micro_batch"]),
        "schedule": schedule,
        "sync": by_sync.get(layout["sync"], layout["sync"]),
        "recompute": layout["recompute"].replace("none", ""),
        "fused": ", ".join(fused_parts(scenario)) * (scenario.software.model_code == "transformers"),
        "offload": ", ".join(offloaded_parts(scenario)),
    }


def _figures(search: Search, one: RankedLayout) -> dict[str, str]:
    prediction = one.prediction
    need = (unmet_needs(prediction) or memory_needs(prediction))[0]
    mark = "OOM:" if prediction.is_too_large else "!" * one.has_little_spare
    behind = f"{'≈ ' * search.is_too_close(one)}{search.behind(one):+z.1%}"
    return {
        "step": format_duration(prediction.step_s),
        "behind": behind if not prediction.is_too_large and not search.is_winner(one) else "",
        "MFU": f"{prediction.mfu:.0%}" if prediction.mfu else "",
        "memory": f"{mark} {memory(need.needed_bytes)}".strip() + " host" * (need.holder == "host"),
    }
