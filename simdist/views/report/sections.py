"""The sections of a report, one for each question. All their words are text, which the template escapes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

from simdist.formatting import (
    capitalised,
    count_gpus,
    format_days,
    format_duration,
    format_number,
    format_rate,
    uncapitalised,
)
from simdist.prediction.bottleneck import CAUSES, useful_share
from simdist.prediction.predict import Prediction
from simdist.prediction.whole_run import WholeRun, describe_break_even
from simdist.studies.explain.explanation import Explanation
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.parts import Part
from simdist.studies.explain.summary import actions_in_words, gain_in_words
from simdist.studies.memory_needs import memory_needs, narrow_needs
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan
from simdist.studies.report.report import Report, Study
from simdist.studies.scaling import Curve, Point
from simdist.views.curves import curve_notes
from simdist.views.explanation import as_options, helpful_and_idle, with_the_rest
from simdist.views.figures.breakdown import breakdown_figure
from simdist.views.figures.cost import cost_figure, plan_figure, ring
from simdist.views.figures.curves import curves_figure
from simdist.views.figures.memory import memory_timeline_figure
from simdist.views.figures.timeline import timeline_figure
from simdist.views.plan import BUDGET_EXPLAINED, OUTLOOKS_EXPLAINED, plan_notes
from simdist.views.prediction import memory
from simdist.views.quantities import priced, rate, rough, rough_money, with_range
from simdist.views.terminal import Note

_MEMORY_HEADERS = {"GPU": "Memory", "host": "Host memory"}
_TAKES = {
    "repair": "a repair",
    "setting": "only a setting",
    "hardware": "may cost money",
    "mathematics": "may affect learning",
}

_MOST_OPTIONS = 24  # past it, those that are beaten on both time and cost are only counted
_HOLLOW = " A hollow point does not fit in memory."
_COST_TITLE = "What does it cost, and how long does it take?"
_COST_CAPTION = (
    "Lower is cheaper, and further left is sooner. Numbers are GPUs. Each stroke is the range of real runs: "
    "a slower run is also a dearer one. Both axes are logarithmic."
)


class ReportPlot(NamedTuple):
    id: str
    figure: go.Figure
    caption: str


class ReportRow(NamedTuple):
    cells: Sequence[str]
    marked: bool = False
    aside: str = ""  # small print under the first cell


class ReportTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[ReportRow]
    numeric: Collection[str] = ()

    @property
    def letters(self) -> list[int]:
        """The width that each column needs on a phone, where a cell may take two lines."""
        columns = zip(self.headers, *(row.cells for row in self.rows), strict=True)
        return [
            max(max(len(cell) // 2, *map(len, cell.split(" "))) for cell in column) + 2 for column in columns
        ]


class ReportSection(NamedTuple):
    title: str
    lead: str
    plot: ReportPlot | None = None
    tables: Sequence[ReportTable] = ()
    notes: Sequence[str] = ()


def sections_of(report: Report) -> Iterator[ReportSection]:
    """The sections that a report has, in their order. A plan with no option has only what was tried."""
    study, plan = report.study, report.plan
    if study:
        yield _scaling(study, plan)
        yield _breakdown(study)
        yield _memory(study.explanation.prediction)
        yield _timeline(study.explanation)
    if plan:
        yield _plan_costs(plan, report.option)
    elif study:
        yield _job_costs(study)
    if study:
        yield from _faults(study.explanation)
        yield _fixes(study)


def _scaling(study: Study, plan: Plan | None) -> ReportSection:
    curve, prediction, title = study.curve, study.explanation.prediction, "Would more GPUs help?"
    skipped = _skipped(curve_notes([curve]))
    if len(curve.points) == 1:
        return ReportSection(
            title, "No other size that was tried works, so there is no curve.", notes=skipped
        )
    figure = curves_figure([curve]).update_layout(height=380, margin_t=40, yaxis_title="samples a second")
    figure.add_trace(ring([prediction.gpus], [prediction.samples_per_s]))
    caption = "The band is the range of real runs. On the dashed line, twice the GPUs are twice as fast. "
    caption += "Both axes are logarithmic."
    if any(point.prediction.is_too_large for point in curve.points):
        caption += _HOLLOW
    if plan:
        offered = [option.prediction for option in plan.options]
        is_offered = all(point.prediction in offered for point in curve.points)
        caption += f" The other sizes are {'also' if is_offered else 'not'} options of the plan."
    table = _table_of(
        [_size(point) for point in curve.points], [point.gpus == prediction.gpus for point in curve.points]
    )
    plot = ReportPlot("scaling", figure, caption)
    return ReportSection(title, curve.verdict, plot, [table], [*_along(curve, prediction), *skipped])


def _size(point: Point) -> dict[str, str]:
    prediction = point.prediction
    return {
        "GPUs": f"{prediction.gpus:,}",
        "Samples a second": with_range(rate(prediction), rough),
        "Speed-up": f"{format_number(point.speedup)}×",
        "Efficiency": f"{point.efficiency:.0%}",
        "Samples in a step": f"{prediction.scenario.training.global_batch:,}",
        **_memory_cells(prediction),
    }


def _memory_cells(prediction: Prediction) -> dict[str, str]:
    cells = dict.fromkeys(_MEMORY_HEADERS.values(), "")
    for need in memory_needs(prediction):
        cells[_MEMORY_HEADERS[need.holder]] = memory(need.needed_bytes) + ", too much" * bool(
            need.excess_bytes
        )
    cells["Memory"] += " and activations" * (prediction.fits is None)
    return cells


def _along(curve: Curve, prediction: Prediction) -> Iterator[str]:
    """What changes with the size, and so is not among the job's own assumptions."""
    if len({point.prediction.scenario.training.global_batch for point in curve.points}) > 1:
        yield "More GPUs take larger steps here, which may change how well the model learns."
    largest = curve.points[-1].prediction.scenario.cluster
    if prediction.scenario.cluster.nodes == 1 < largest.nodes:
        network = largest.network
        cards = f"{network.nics} × {format_rate(network.bandwidth or 0.0, bits=True)}"
        node = count_gpus(largest.gpus_per_node or 1)
        yield f"Past {node}, machines are joined by {network.kind}, {cards}."


def _breakdown(study: Study) -> ReportSection:
    prediction = study.explanation.prediction
    gpus = count_gpus(prediction.gpus)
    lead = f"On {gpus}, {useful_share(prediction.breakdown_s):.0%} of a step is useful work: "
    lead += "computing, and updating the weights."
    figure = breakdown_figure([point.prediction for point in study.curve.points])
    caption = "Each bar is one step, labelled with its length. Traffic counts only while it holds a GPU up."
    step_s, numbers = prediction.step_s, ["Time", "Share"]
    rows = [_part(part, step_s) for part in with_the_rest(study.explanation.parts, step_s)]
    table = ReportTable([f"On {gpus}", "Because of", *numbers], rows, numbers)
    return ReportSection("Where does the time go?", lead, ReportPlot("breakdown", figure, caption), [table])


def _part(part: Part, step_s: float) -> ReportRow:
    what, why = (CAUSES[part.cause].activity, part.resource) if part.cause else (part.resource, "")
    return ReportRow([capitalised(what), why, format_duration(part.seconds), f"{part.seconds / step_s:.1%}"])


def _memory(prediction: Prediction) -> ReportSection:
    gpu, *hosts = memory_needs(prediction)
    lead = {True: "Yes.", False: "No.", None: "That is not known."}[prediction.fits]
    lead += f" The fullest GPU needs {gpu.amount}"
    lead += (
        ", and room for activations, which a parameter count does not give."
        if prediction.scenario.model.parameters
        else f", at its peak in {prediction.memory_peak}."
    )
    for host in hosts:
        has = f"it has {memory(host.capacity_bytes)}" if host.capacity_bytes else "check that it has so much"
        lead += f" Offloading needs {memory(host.needed_bytes)} in the machine that holds the GPUs; {has}."
    if narrow_needs(prediction):
        lead += " The margin is narrow, so try it before you rely on that."
    caption = (
        "A GPU has room if the dotted line is below the dashed one. Activations are the results that the "
        "model keeps until it has learnt from them, and logits are its scores for each possible answer."
    )
    plot = ReportPlot("memory", memory_timeline_figure(prediction), caption)
    return ReportSection("Does it fit in memory?", lead, plot)


def _timeline(explanation: Explanation) -> ReportSection:
    lead = "Time runs from left to right. A gap in a GPU's computing is time that is paid for and not used."
    if unexplained_s := explanation.prediction.breakdown_s["unexplained"]:
        lead += f" The {format_duration(unexplained_s)} that the timed runs do not explain are not drawn."
    if explanation.prediction.staleness is not None:
        lead += (
            " These workers do not wait for each other, so on average each works from weights that are "
            f"{format_number(explanation.prediction.staleness)} updates old."
        )
    caption = (
        "A rank is one GPU; only a few are shown. A low bar is a GPU or a link that is only partly in use."
    )
    plot = ReportPlot("timeline", timeline_figure(explanation.timeline), caption)
    return ReportSection("What happens in a step?", lead, plot)


def _job_costs(study: Study) -> ReportSection:
    prediction = study.explanation.prediction
    if not (run := prediction.run):
        how = "“run: {samples: 100M}” and “price: {gpu_hour: 2.5}”"
        return ReportSection(
            _COST_TITLE, f"To see this, add the length of the run and a price to the scenario, as in {how}."
        )
    sizes = [point.prediction for point in study.curve.points]
    takes = "if it did fit, the run would take" if prediction.is_too_large else "the run takes"
    lead = (
        f"On {count_gpus(prediction.gpus)}, {takes} {format_days(run.days.expected)}. {_interruptions(run)}"
    )
    table = _table_of(
        [_cost_of_size(one, one.run) for one in sizes if one.run],
        [one.gpus == prediction.gpus for one in sizes],
    )
    hollow = _HOLLOW * any(one.is_too_large for one in sizes)
    plot = ReportPlot("cost", cost_figure(sizes, prediction.gpus), _COST_CAPTION + hollow)
    return ReportSection(_COST_TITLE, lead, plot, [table], list(_on_prices(run)))


def _cost_of_size(prediction: Prediction, run: WholeRun) -> dict[str, str]:
    return {
        "GPUs": f"{prediction.gpus:,}" + " (out of memory)" * prediction.is_too_large,
        "Time": with_range(run.days, format_days),
        "GPU-hours": rough(run.gpu_hours.expected),
        priced("Rented", run.currency): with_range(run.rented, rough),
        priced("Owned", run.currency): with_range(run.owned, rough),
    }


def _interruptions(run: WholeRun) -> str:
    failures = f" (about {format_number(round(run.failures))} expected)" if run.failures >= 1 else ""
    share = f"{1 - run.goodput:.1%}" if run.goodput < 0.999 else "under 0.1%"
    return f"Saving progress and recovering from failures{failures} take {share} of that time."


def _on_prices(run: WholeRun) -> Iterator[str]:
    if run.ownership and not run.ownership.purchase:
        yield "The cost of owning is this run's electricity, since there is nothing to buy."
    elif run.ownership:
        purchase = rough_money(run.ownership.purchase, run.currency)
        power = "with" if run.ownership.electricity_per_hour else "without"
        yield f"The cost of owning is this run's part of a purchase of {purchase}, {power} electricity."
    if run.rented and run.owned:
        yield f"Against renting, owning {describe_break_even(run.break_even)}."
    if not run.rented and not run.owned:
        yield "To see money, add a price to the scenario, as in “price: {gpu_hour: 2.5}”."


def _plan_costs(plan: Plan, studied: Option | None) -> ReportSection:
    skipped = _skipped(plan_notes(plan))
    if not studied:
        return ReportSection("What was tried?", "Each candidate had to be left out.", notes=skipped)
    notable = {*plan.notable, studied}
    shown = [option for option in plan.options if len(plan.options) <= _MOST_OPTIONS or option in notable]
    shown.sort(key=lambda option: option.cost.expected)
    table = _table_of([_option(plan, one) for one in shown], [one is studied for one in shown], ["Machine"])
    days = format_days(studied.days.expected)
    lead = f"On {studied.label}, the run takes {days}. {_interruptions(studied.run)}"
    caption = f"{_COST_CAPTION} The grey line joins the options that no other beats on both."
    plot = ReportPlot("cost", plan_figure(plan).update_layout(height=480), caption)
    return ReportSection(
        _COST_TITLE, lead, plot, [table], [*_on_options(plan, studied, len(shown)), *skipped]
    )


def _option(plan: Plan, option: Option) -> dict[str, str]:
    return {
        "Machine": f"{option.hardware}, {option.tenure}",
        "GPUs": f"{option.gpus:,}",
        "Time": with_range(option.days, format_days),
        priced("Cost", plan.currency): with_range(option.cost, rough),
        "Up front": rough(option.purchase) if option.purchase else "",
        "In time": plan.deadline_outlook(option) or "",
        "In budget": plan.budget_outlook(option) or "",
    }


def _on_options(plan: Plan, studied: Option, shown: int) -> Iterator[str]:
    if plan.deadline_days or plan.budget:
        yield OUTLOOKS_EXPLAINED
    if any(option.purchase for option in plan.options):
        budget = f" {BUDGET_EXPLAINED}" if plan.budget else ""
        yield f"The cost of an owned machine is this run's part of owning it.{budget}"
    if hidden := len(plan.options) - shown:
        yield f"{hidden:,} more options are in the plot only, since another is both cheaper and faster."
    yield f"For the engineer, the layout on {studied.label}: {studied.layout}."


def _faults(explanation: Explanation) -> Iterator[ReportSection]:
    """One for each timed run that fell short."""
    for one in explanation.diagnoses:
        if one.candidates:
            measured, expected = rough(one.measured_samples_per_s), rough(one.expected_samples_per_s)
            lead = f"On {count_gpus(one.gpus)} it reached {measured} samples a second, and not {expected}."
            rows = [
                ReportRow([f"{capitalised(c.name)}: {c.claim}", c.likelihood], aside=c.check)
                for c in one.candidates
            ]
            if one.experiments:
                lead += f" To tell the suspects apart, first {uncapitalised(one.experiments[0].action)}."
            table = ReportTable(["Suspect, and how to check it", "Verdict"], rows, ["Verdict"])
            yield ReportSection(f"Why was timed run {one.baseline} slow?", lead, tables=[table])


def _fixes(study: Study) -> ReportSection:
    explanation, fits = study.explanation, not study.explanation.prediction.is_too_large
    title = "What would make it faster?" if fits else "What would make it fit?"
    shown, idle = helpful_and_idle(explanation)
    small_print = [f"Tried, and of no help alone: {idle}."] if idle else []
    if study.skipped_fixes:
        skipped = "; ".join(study.skipped_fixes)
        small_print.append(
            f"Not tried, since so many asynchronous workers are slow to simulate: {skipped}. "
            "The command “simdist explain” tries them all, and their combinations."
        )
    if not shown:
        return ReportSection(title, "Nothing that was tried would.", notes=small_print)
    rows = [_fix(fix, fix.action) for fix in shown]
    if explanation.in_turn:
        together = f"Together: {actions_in_words(explanation.in_turn)}"
        rows.append(_fix(explanation.in_turn[-1], together)._replace(marked=True))
    runs = ["The run takes"] * bool(explanation.prediction.run)
    table = ReportTable(["Change", "What it takes", "Speed", *runs], rows, ["Speed", *runs])
    lead = "Each row was simulated by itself, so the gains do not add up. The figures above include none."
    if explanation.prediction.breakdown_s["unexplained"] and explanation.has_fault:
        lead += " None is credited with removing the unexplained time."
    return ReportSection(title, lead, tables=[table], notes=small_print)


def _fix(fix: Fix, action: str) -> ReportRow:
    days = [format_days(run.days.expected)] if (run := fix.prediction.run) else []
    return ReportRow(
        [action, _TAKES[fix.kind], gain_in_words(fix.gain), *days],
        aside=as_options(fix.changes or {}),
    )


def _skipped(notes: Sequence[Note]) -> list[str]:
    return [f"Left out: {words}." for kind, words in notes if kind == "skipped"]


def _table_of(
    rows: Sequence[Mapping[str, str]], marked: Sequence[bool], words: Collection[str] = ()
) -> ReportTable:
    """A column with nothing in it is left out. All but those of `words` are numbers."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    cells = [
        ReportRow([row[header] for header in headers], mark) for row, mark in zip(rows, marked, strict=True)
    ]
    return ReportTable(headers, cells, [header for header in headers if header not in words])
