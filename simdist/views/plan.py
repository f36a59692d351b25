"""A plan for the terminal."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.text import Text

from simdist.formatting import format_count, format_number
from simdist.studies.memory_needs import LITTLE_SPARE
from simdist.studies.plan.options import Option, Outlook
from simdist.studies.plan.plan import Plan
from simdist.views.launch import launch_view
from simdist.views.prediction import small_print_notes
from simdist.views.quantities import priced, ranged, time_unit
from simdist.views.terminal import Cell, Figures, Note, Paragraphs, notes_table, text

OUTLOOKS_EXPLAINED = (
    "Safe: it meets the limit even at the slow end of its interval, in a layout with memory to spare. "
    "Likely: it meets it as predicted. Unlikely: only at the fast end."
)
BUDGET_EXPLAINED = "The budget has to cover the whole purchase, and this run's electricity."
_OUTLOOK_STYLES = {"safe": "green", "likely": "yellow", "unlikely": "red", "no": "dim"}


def plan_view(plan: Plan, *, everything: bool = False) -> Paragraphs:
    """What `simdist plan` prints. The table holds the notable options, or else `everything`."""
    answer, *rest = plan.summary
    shown = [option for option in plan.options if everything or option in plan.notable]
    shown.sort(key=lambda option: option.days.expected, reverse=True)
    return [
        text(plan.name, "bold") if plan.name else None,
        Group(text(answer, "bold"), *map(text, rest), *_batch(plan)),
        Group(_table(plan, shown), *_legend(plan, shown)) if shown else None,
        notes_table(layouts(plan)),
        *_launches(plan),
        notes_table(plan_notes(plan)),
    ]


def _batch(plan: Plan) -> list[Text]:
    """One that nobody gave follows from the scenario's own cluster, and limits the GPUs that can be used."""
    batches = {option.run.global_batch for option in plan.options}
    if "training.global_batch" not in plan.assumed or len(batches) != 1:
        return []
    batch = f"a global batch of {batches.pop():,}, as the job has on the scenario's own cluster"
    return [text(f"Every option trains with {batch}. If that is wrong, give training.global_batch.")]


def layouts(plan: Plan) -> list[Note]:
    """The label and the layout of each option that the summary rests on."""
    picks = [
        plan.recommended or plan.cheapest,
        plan.cheapest_safe if plan.deadline_days else None,
        plan.fastest,
        plan.cheapest_rental if plan.recommended and plan.recommended.tenure == "owned" else None,
    ]
    rows = []
    for option in filter(None, dict.fromkeys(picks)):
        roomy = option.laid_out(option.alternatives.roomy)
        rows += [(option.label, option.layout), *([("  with room", roomy.layout)] if roomy else [])]
    return rows


def plan_notes(plan: Plan) -> list[Note]:
    """The candidates that were `skipped`, and then the small print of all the options."""
    skipped: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rejected in plan.rejected:
        skipped[rejected.hardware, rejected.reason].append(f"{rejected.gpus:,}")
    notes = [("skipped", f"({name} on {', '.join(sizes)}) {why}") for (name, why), sizes in skipped.items()]
    return notes + small_print_notes(plan.assumed, plan.warnings, plan.findings)


def _launches(plan: Plan) -> list[RenderableType]:
    """Of the recommended layout, and of the one with room if that may run out of memory."""
    if not (best := plan.recommended):
        return []
    options = {"The recommended layout": best, "The layout with room": best.laid_out(best.alternatives.roomy)}
    return [launch_view(name, one.launch) for name, one in options.items() if one and one.launch.program]


def _table(plan: Plan, shown: list[Option]) -> Figures:
    recommended, too_close = plan.recommended, plan.too_close
    unit, per_day = time_unit(option.days.expected for option in shown)
    both_tenures = len({option.tenure for option in plan.options}) > 1
    any_bought = any(option.purchase for option in shown)
    batches_differ = len({option.run.global_batch for option in plan.options}) > 1

    def row(option: Option) -> dict[str, Cell]:
        mark = ">" if option is recommended else "~" if option in too_close else " "
        tight = " !" * option.ranked.has_little_spare
        purchase = format_count(option.purchase) if option.purchase else ""
        cells: dict[str, Cell | None] = {
            "  machine": f"{mark} {option.hardware}" + f", {option.tenure}" * both_tenures + tight,
            "GPUs": f"{option.gpus:,}",
            "batch": f"{option.run.global_batch:,}" if batches_differ else None,
            unit: ranged(option.days.times(per_day), format_number),
            priced("cost", plan.currency): ranged(option.cost, format_count),
            "up front": purchase if any_bought else None,
            "deadline": _outlook(plan.deadline_outlook(option)),
            "budget": _outlook(plan.budget_outlook(option)),
        }
        return {header: cell for header, cell in cells.items() if cell is not None}

    rows = [row(option) for option in shown]
    return Figures(list(rows[0]), [list(cells.values()) for cells in rows], labels=1)


def _outlook(word: Outlook | None) -> Text | None:
    return None if word is None else text(word, _OUTLOOK_STYLES[word])


def _legend(plan: Plan, shown: list[Option]) -> list[Text]:
    marks = ["> recommended"] * bool(plan.recommended) + ["~ too close to call"] * bool(plan.too_close)
    if any(option.ranked.has_little_spare for option in shown):
        marks.append(f"! under {LITTLE_SPARE:.0%} of the memory is spare")
    lines = ["; ".join([*marks, "80% intervals in brackets"]) + "."]
    if plan.deadline_days or plan.budget:
        lines.append(OUTLOOKS_EXPLAINED)
    if plan.budget and any(option.purchase for option in shown):
        lines.append(BUDGET_EXPLAINED)
    if hidden := len(plan.options) - len(shown):
        lines.append(f"--all adds {hidden} more, each slower and dearer than another option.")
    return [text(" ".join(lines), "dim")]
