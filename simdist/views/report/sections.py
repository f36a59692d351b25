"""The sections about a job: its scaling, where its time and memory go, its cost, and the fixes."""

from collections.abc import Iterator

from simdist.formatting import (
    capitalised,
    count_gpus,
    format_days,
    format_duration,
    format_number,
    format_rate,
    uncapitalised,
)
from simdist.prediction.bottleneck import useful_share
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import WholeRun, describe_break_even
from simdist.studies.explain.explanation import Explanation
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.summary import gain_in_words
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.report.report import Study, is_narrow
from simdist.studies.scaling import Curve, Point
from simdist.views.explanation import as_options, with_the_rest
from simdist.views.figures import curves
from simdist.views.figures.breakdown import CAUSES, breakdown_figure, memory_figure
from simdist.views.figures.cost import cost_figure, plan_figure, ring
from simdist.views.figures.timeline import timeline_figure
from simdist.views.plan import OUTLOOKS_EXPLAINED, plan_notes
from simdist.views.prediction import memory, notes
from simdist.views.report.pieces import (
    Plot,
    ReportRow,
    ReportSection,
    ReportTable,
    amount,
    money,
    priced,
    rate,
    table_of,
    with_range,
)

_MEMORY_NOTES = {True: "", False: ", too much", None: " and activations"}
_TAKES = {
    "repair": "a repair",
    "setting": "only a setting",
    "hardware": "may cost money",
    "mathematics": "may affect learning",
}

MOST_OPTIONS = 24  # past it, those that are beaten on both time and cost are only counted
_TITLE = "What does it cost, and how long does it take?"
_CAPTION = (
    "Lower is cheaper, and further left is sooner. Numbers are GPUs. Each stroke is the range of real runs: "
    "a slower run is also a dearer one. Both axes are logarithmic."
)


def scaling(study: Study, plan: Plan | None) -> ReportSection:
    curve, own, title = study.curve, study.explanation.prediction, "Would more GPUs help?"
    skipped = [f"Left out: {words}." for kind, words in notes([curve]) if kind == "skipped"]
    if len(curve.points) == 1:
        return ReportSection(
            title, "No other size that was tried works, so there is no curve.", notes=skipped
        )
    figure = curves.figure([curve]).update_layout(height=380, margin_t=40, yaxis_title="samples a second")
    figure.add_trace(ring([own.gpus], [own.samples_per_s]))
    caption = "The band is the range of real runs. On the dashed line, twice the GPUs are twice as fast. "
    caption += "Both axes are logarithmic."
    if any(point.prediction.is_too_large for point in curve.points):
        caption += " A hollow point does not fit in memory."
    if plan:
        offered = [option.prediction for option in plan.options]
        is_offered = all(point.prediction in offered for point in curve.points)
        caption += f" The other sizes are {'also' if is_offered else 'not'} options of the plan."
    table = table_of(
        [_size(point) for point in curve.points], [point.gpus == own.gpus for point in curve.points]
    )
    return ReportSection(
        title, curve.verdict, Plot("scaling", figure, caption), [table], [*_along(curve, own), *skipped]
    )


def _size(point: Point) -> dict[str, str]:
    own = point.prediction
    return {
        "GPUs": f"{own.gpus:,}",
        "Samples a second": with_range(rate(own), amount),
        "Speed-up": f"{format_number(point.speedup)}×",
        "Of ideal": f"{point.efficiency:.0%}",
        "Samples in a step": f"{own.scenario.training.global_batch:,}",
        "Memory": memory(own.memory_needed_bytes) + _MEMORY_NOTES[own.fits],
    }


def _along(curve: Curve, own: Prediction) -> Iterator[str]:
    """What changes with the size, and so is not among the job's own assumptions."""
    if len({point.prediction.scenario.training.global_batch for point in curve.points}) > 1:
        yield "More GPUs take larger steps here, which may change how well the model learns."
    largest = curve.points[-1].prediction.scenario.cluster
    if own.scenario.cluster.nodes == 1 < largest.nodes:
        network = largest.network
        cards = f"{network.nics} × {format_rate(network.bandwidth or 0.0, bits=True)}"
        node = count_gpus(largest.gpus_per_node or 1)
        yield f"Past {node}, machines are joined by {network.kind}, {cards}."


def breakdown(study: Study) -> ReportSection:
    own = study.explanation.prediction
    lead = f"On {count_gpus(own.gpus)}, {useful_share(own.breakdown_s):.0%} of a step is useful work: "
    lead += "computing, and updating the weights."
    figure = breakdown_figure([point.prediction for point in study.curve.points])
    caption = (
        "Each bar is one step, with its length on the left. Traffic counts only while it holds a GPU up."
    )
    rows = [
        ReportRow(
            [
                capitalised(CAUSES[part.cause][0] if part.cause else part.resource),
                part.resource if part.cause else "",
                format_duration(part.seconds),
                f"{part.seconds / own.step_s:.1%}",
            ]
        )
        for part in with_the_rest(study.explanation.parts, own.step_s)
    ]
    table = ReportTable(
        [f"On {count_gpus(own.gpus)}", "Because of", "Time", "Share"], rows, ["Time", "Share"]
    )
    return ReportSection("Where does the time go?", lead, Plot("breakdown", figure, caption), [table])


def fullness(own: Prediction) -> ReportSection:
    needed, capacity = own.memory_needed_bytes, own.memory_capacity_bytes
    lead = {True: "Yes.", False: "No.", None: "That is not known."}[own.fits]
    lead += f" The fullest GPU needs {memory(needed)} of its {memory(capacity)}"
    lead += ", and room for activations, which a parameter count does not give." if own.fits is None else "."
    if is_narrow(own):
        lead += " The margin is narrow, so try it before you rely on that."
    caption = "At the peak. Activations are the results that the model keeps until it has learnt from them."
    return ReportSection("Does it fit in memory?", lead, Plot("memory", memory_figure(own), caption))


def timeline(found: Explanation) -> ReportSection:
    lead = "Time runs from left to right. A gap in a GPU's computing is time that is paid for and not used."
    if unexplained_s := found.prediction.breakdown_s["unexplained"]:
        lead += f" The {format_duration(unexplained_s)} that the timed runs do not explain are not drawn."
    if found.prediction.staleness is not None:
        lead += (
            " These workers do not wait for each other, so on average each works from weights that are "
            f"{format_number(found.prediction.staleness)} updates old."
        )
    caption = (
        "A rank is one GPU; only a few are shown. A low bar is a GPU or a link that is only partly in use."
    )
    return ReportSection(
        "What happens in a step?", lead, Plot("timeline", timeline_figure(found.timeline), caption)
    )


def fixes(study: Study) -> ReportSection:
    found, fits = study.explanation, not study.explanation.prediction.is_too_large
    title = "What would make it faster?" if fits else "What would make it fit?"
    shown = [fix for fix in found.fixes if fix.helps or not fits]
    idle = [f"{fix.action} ({gain_in_words(fix.gain)})" for fix in found.fixes if fix not in shown]
    small_print = [f"Tried, and of no help alone: {'; '.join(idle)}."] if idle else []
    if study.left_out:
        left_out = "; ".join(study.left_out)
        small_print.append(
            f"Not tried, since so many asynchronous workers are slow to simulate: {left_out}. "
            "The command “simdist explain” tries them all, and their combinations."
        )
    if not shown:
        return ReportSection(title, "Nothing that was tried would.", notes=small_print)
    rows = [_fix(fix, fix.action) for fix in shown]
    if found.in_turn:
        together = "Together: " + "; ".join(uncapitalised(fix.action) for fix in found.in_turn)
        rows.append(_fix(found.in_turn[-1], together)._replace(marked=True))
    runs = ["The run takes"] * bool(found.prediction.run)
    table = ReportTable(["Change", "What it takes", "Speed", *runs], rows, ["Speed", *runs])
    lead = "Each row was simulated by itself, so the gains do not add up. The figures above include none."
    if found.prediction.breakdown_s["unexplained"] and found.has_fault:
        lead += " None is credited with removing the unexplained time."
    return ReportSection(title, lead, tables=[table], notes=small_print)


def _fix(fix: Fix, action: str) -> ReportRow:
    run = fix.prediction.run
    cells = [
        action,
        _TAKES[fix.kind],
        gain_in_words(fix.gain),
        *([format_days(run.days.expected)] if run else []),
    ]
    return ReportRow(cells, aside=as_options(fix.changes or {}))


def faults(found: Explanation) -> Iterator[ReportSection]:
    """One for each timed run that fell short."""
    for one in found.diagnoses:
        if one.candidates:
            measured, expected = amount(one.measured_samples_per_s), amount(one.expected_samples_per_s)
            lead = f"On {count_gpus(one.gpus)} it reached {measured} samples a second, and not {expected}."
            rows = [
                ReportRow([f"{capitalised(c.name)}: {c.claim}", c.likelihood], aside=c.check)
                for c in one.candidates
            ]
            if one.experiments:
                lead += f" To tell the suspects apart, first {uncapitalised(one.experiments[0].action)}."
            table = ReportTable(["Suspect, and how to check it", "Verdict"], rows, ["Verdict"])
            yield ReportSection(f"Why was timed run {one.baseline} slow?", lead, tables=[table])


def job_costs(study: Study) -> ReportSection:
    own = study.explanation.prediction
    if not (run := own.run):
        how = "“run: {samples: 100M}” and “price: {gpu_hour: 2.5}”"
        return ReportSection(
            _TITLE, f"To see this, add the length of the run and a price to the scenario, as in {how}."
        )
    sizes = [point.prediction for point in study.curve.points]
    takes = "if it did fit, the run would take" if own.is_too_large else "the run takes"
    lead = f"On {count_gpus(own.gpus)}, {takes} {format_days(run.days.expected)}. {_interruptions(run)}"
    table = table_of(
        [_cost_of_size(one, one.run) for one in sizes if one.run], [one.gpus == own.gpus for one in sizes]
    )
    hollow = " A hollow point does not fit in memory." * any(one.is_too_large for one in sizes)
    plot = Plot("cost", cost_figure(sizes, own.gpus), _CAPTION + hollow)
    return ReportSection(_TITLE, lead, plot, [table], list(_on_prices(run)))


def _cost_of_size(own: Prediction, run: WholeRun) -> dict[str, str]:
    return {
        "GPUs": f"{own.gpus:,}" + " (does not fit)" * own.is_too_large,
        "Time": with_range(run.days, format_days),
        "GPU-hours": amount(run.gpu_hours.expected),
        priced("Rented", run.currency): with_range(run.rented, amount),
        priced("Owned", run.currency): with_range(run.owned, amount),
    }


def _interruptions(run: WholeRun) -> str:
    failures = f" (about {format_number(round(run.failures))} expected)" if run.failures >= 1 else ""
    share = f"{1 - run.goodput:.1%}" if run.goodput < 0.999 else "under 0.1%"
    return f"Saving progress and recovering from failures{failures} take {share} of that time."


def _on_prices(run: WholeRun) -> Iterator[str]:
    if run.ownership and not run.ownership.purchase:
        yield "The cost of owning is this run's electricity, since there is nothing to buy."
    elif run.ownership:
        purchase = money(run.ownership.purchase, run.currency)
        power = "with" if run.ownership.electricity_per_hour else "without"
        yield f"The cost of owning is this run's part of a purchase of {purchase}, {power} electricity."
    if run.rented and run.owned:
        yield f"Against renting, owning {describe_break_even(run.break_even)}."
    if not run.rented and not run.owned:
        yield "To see money, add a price to the scenario, as in “price: {gpu_hour: 2.5}”."


def plan_costs(plan: Plan, studied: Option | None) -> ReportSection:
    skipped = [f"Left out: {words}." for kind, words in plan_notes(plan) if kind == "skipped"]
    if not studied:
        return ReportSection("What was tried?", "Each candidate had to be left out.", notes=skipped)
    notable = {*plan.notable, studied}
    shown = [option for option in plan.options if len(plan.options) <= MOST_OPTIONS or option in notable]
    shown.sort(key=lambda option: option.cost.expected)
    table = table_of([_option(plan, one) for one in shown], [one is studied for one in shown], ["Machine"])
    days = format_days(studied.days.expected)
    lead = f"On {studied.label}, the run takes {days}. {_interruptions(studied.run)}"
    caption = f"{_CAPTION} The front joins the options that no other beats on both."
    plot = Plot("cost", plan_figure(plan).update_layout(height=480), caption)
    return ReportSection(_TITLE, lead, plot, [table], [*_on_options(plan, studied, len(shown)), *skipped])


def _option(plan: Plan, option: Option) -> dict[str, str]:
    return {
        "Machine": f"{option.hardware}, {option.tenure}",
        "GPUs": f"{option.gpus:,}",
        "Time": with_range(option.days, format_days),
        priced("Cost", plan.currency): with_range(option.cost, amount),
        "Up front": amount(option.purchase) if option.purchase else "",
        "In time": plan.deadline_outlook(option) or "",
        "In budget": plan.budget_outlook(option) or "",
    }


def _on_options(plan: Plan, studied: Option, shown: int) -> Iterator[str]:
    if plan.deadline_days or plan.budget:
        yield OUTLOOKS_EXPLAINED
    if any(option.purchase for option in plan.options):
        yield "The cost of an owned machine is this run's part of owning it." + (
            " The budget has to cover the whole purchase, and this run's electricity." * bool(plan.budget)
        )
    if hidden := len(plan.options) - shown:
        yield f"{hidden:,} more options are in the plot only, since another is both cheaper and faster."
    yield f"For the engineer, the layout on {studied.label}: {studied.layout}."
