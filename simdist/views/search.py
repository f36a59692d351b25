"""A search for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.analysis.search.results import LITTLE_SPARE, TOO_CLOSE, Found, Search
from simdist.analysis.verdict import count_gpus
from simdist.scenario.units import format_duration
from simdist.views.notes import unseen_warnings
from simdist.views.prediction import memory, small_print, title
from simdist.views.terminal import Figures, labelled, text

_SCHEDULES = {"zero-bubble-1p": "zb-1p", "zero-bubble-2p": "zb-2p"}
_ASIDE = "rival", "written"  # rows that are there for comparison only
_IDLE = "1", ""  # a column of nothing else is left out


def search_view(search: Search) -> list[RenderableType | None]:
    best = search.winner.prediction
    source = (
        "as given" if search.global_batch_given else "as the scenario resolves; set training.global_batch"
    )
    return [
        Group(
            text(f"{title(best)}: {count_gpus(best.gpus)}", "bold"),
            labelled([("global batch", f"{search.global_batch:,} ({source})"), *_effort(search)]),
        ),
        Group(_table(search), *_legend(search)),
        Group(*(text(sentence, "bold" * (not index)) for index, sentence in enumerate(_verdict(search)))),
        _verbatim("The winner as a scenario:", search.winner.to_yaml().splitlines()),
        _arguments(search),
        small_print(best.assumed, unseen_warnings(best), best.factors.values()),
    ]


def _effort(search: Search) -> Iterator[tuple[str, str]]:
    counts = search.counts
    fates = {
        "do not fit": counts.too_big,
        "cannot be fast enough": counts.too_slow,
        "refused": counts.refused,
        "simulated": counts.simulated,
    }
    each = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count)
    yield "layouts", f"{counts.considered:,} considered: {each}"
    for reason in dict.fromkeys(search.kept.values()):
        yield "kept", f"{', '.join(key for key, why in search.kept.items() if why == reason)} ({reason})"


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
        "ps: parameter servers": any(one["kind"] == "ps" for one in layouts),
    }
    if used := [mark for mark, is_used in marks.items() if is_used]:
        yield text("; ".join(used), "dim")


def place_name(place: str, one: Found) -> str:
    if place == "rival":
        return "servers" if one.prediction.scenario.sync.kind == "ps" else "all-reduce"
    return "yours" if place == "written" else place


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
            layout["kind"], layout["kind"]
        ),
        "recompute": layout["recompute"].replace("none", ""),
    }


def _figures(search: Search, one: Found) -> dict[str, str]:
    prediction = one.prediction
    mark = "no fit:" if not prediction.fits else "!" * one.has_little_spare
    behind = f"{'≈ ' * search.is_too_close(one)}{search.behind(one):+.1%}"
    return {
        "step": format_duration(prediction.step_s),
        "behind": behind if prediction.fits and not search.is_winner(one) else "",
        "MFU": f"{prediction.mfu:.0%}" if prediction.mfu else "",
        "memory": f"{mark} {memory(prediction.memory_needed_bytes)}".strip(),
    }


def _verdict(search: Search) -> Iterator[str]:
    winner, rows = search.winner, search.rows()
    step, low, high = (
        format_duration(getattr(winner.prediction, f"step_s{end}")) for end in ("", "_low", "_high")
    )
    yield f"The fastest layout takes {step} a step (80% of real runs: {low} to {high})."
    if close := [place_name(place, one) for place, one in rows.items() if search.is_too_close(one)]:
        yield (
            f"≈ Too close to call: {', '.join(close)}. In published runs, layouts predicted within "
            f"{TOO_CLOSE:.0%} of each other often came in the other order, so time these before a long run."
        )
    if winner.has_little_spare:
        roomy = (place for place, one in rows.items() if place not in _ASIDE and not one.has_little_spare)
        instead = next((f" The fastest with more room is the row marked {place}." for place in roomy), "")
        spare = memory(winner.spare_bytes)
        yield f"! The winner has only {spare} to spare, and may run out of memory.{instead}"
    elif any(one.has_little_spare and one.prediction.fits for one in rows.values()):
        yield f"! Under {LITTLE_SPARE:.0%} of the memory is spare."
    if search.written is None:
        yield "The scenario's own layout does not work on this cluster."
    elif search.is_winner(search.written):
        yield "Your own layout is the winner."
    elif search.written.prediction.fits and search.behind(search.written) < -1e-6:
        yield "Your own layout is faster, but is not among those searched; --keep KEY takes its values in."


def _arguments(search: Search) -> RenderableType:
    """The winner's, or else those of the fastest layout that has any."""
    launch, parts = search.winner.launch, []
    if launch.reason:
        parts.append(text(f"No arguments for the winner: {launch.reason}."))
    for place, one in enumerate(search.layouts, 1):
        if one.launch.program:
            *first, last = one.launch.arguments
            whose = "The winner" if place == 1 else f"Layout {place}"
            heading = (
                f"{whose} for {one.launch.program}, beside your arguments for model, data and precision:"
            )
            return Group(*parts, _verbatim(heading, [*(f"{flag} \\" for flag in first), last]))
    return Group(*parts)


def _verbatim(heading: str, lines: list[str]) -> RenderableType:
    """Never wrapped, so that it can be copied."""
    kept = (Text(text(f"  {line}").plain, no_wrap=True, overflow="ignore") for line in lines)
    return Group(text(heading, "dim"), *kept)
