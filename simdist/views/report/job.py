"""The sections about one job's step: its scaling, where its time and memory go, and the fixes."""

from collections.abc import Iterator

from simdist.analysis.explaining.explanation import Explanation
from simdist.analysis.explaining.fixes import Fix
from simdist.analysis.explaining.sentences import gain_in_words
from simdist.analysis.limit import useful_share
from simdist.analysis.planning.plan import Plan
from simdist.analysis.predict import Prediction
from simdist.analysis.reporting.headline import is_narrow
from simdist.analysis.reporting.report import Study
from simdist.analysis.scaling import Curve, Point
from simdist.scenario.words import (
    capitalised,
    count_gpus,
    format_days,
    format_duration,
    format_number,
    format_rate,
    uncapitalised,
)
from simdist.views.explanation import as_options, with_the_rest
from simdist.views.figures import curves
from simdist.views.figures.breakdown import CAUSES, breakdown_figure
from simdist.views.figures.memory import memory_figure
from simdist.views.figures.plan import ring
from simdist.views.figures.timeline import timeline_figure
from simdist.views.notes import notes
from simdist.views.prediction import memory
from simdist.views.report.pieces import (
    Plot,
    Row,
    Section,
    Table,
    amount,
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


def scaling(study: Study, plan: Plan | None) -> Section:
    curve, own, title = study.curve, study.explanation.prediction, "Would more GPUs help?"
    skipped = [f"Left out: {words}." for kind, words in notes([curve]) if kind == "skipped"]
    if len(curve.points) == 1:
        return Section(title, "No other size that was tried works, so there is no curve.", notes=skipped)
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
    return Section(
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


def breakdown(study: Study) -> Section:
    own = study.explanation.prediction
    lead = f"On {count_gpus(own.gpus)}, {useful_share(own.breakdown_s):.0%} of a step is useful work: "
    lead += "computing, and updating the weights."
    figure = breakdown_figure([point.prediction for point in study.curve.points])
    caption = (
        "Each bar is one step, with its length on the left. Traffic counts only while it holds a GPU up."
    )
    rows = [
        Row(
            [
                capitalised(CAUSES[part.cause][0] if part.cause else part.resource),
                part.resource if part.cause else "",
                format_duration(part.seconds),
                f"{part.seconds / own.step_s:.1%}",
            ]
        )
        for part in with_the_rest(study.explanation.parts, own.step_s)
    ]
    table = Table([f"On {count_gpus(own.gpus)}", "Because of", "Time", "Share"], rows, ["Time", "Share"])
    return Section("Where does the time go?", lead, Plot("breakdown", figure, caption), [table])


def fullness(own: Prediction) -> Section:
    needed, capacity = own.memory_needed_bytes, own.memory_capacity_bytes
    lead = {True: "Yes.", False: "No.", None: "That is not known."}[own.fits]
    lead += f" The fullest GPU needs {memory(needed)} of its {memory(capacity)}"
    lead += ", and room for activations, which a parameter count does not give." if own.fits is None else "."
    if is_narrow(own):
        lead += " The margin is narrow, so try it before you rely on that."
    caption = "At the peak. Activations are the results that the model keeps until it has learnt from them."
    return Section("Does it fit in memory?", lead, Plot("memory", memory_figure(own), caption))


def timeline(found: Explanation) -> Section:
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
    return Section(
        "What happens in a step?", lead, Plot("timeline", timeline_figure(found.timeline), caption)
    )


def fixes(study: Study) -> Section:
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
        return Section(title, "Nothing that was tried would.", notes=small_print)
    rows = [_fix(fix, fix.action) for fix in shown]
    if found.in_turn:
        together = "Together: " + "; ".join(uncapitalised(fix.action) for fix in found.in_turn)
        rows.append(_fix(found.in_turn[-1], together)._replace(marked=True))
    runs = ["The run takes"] * bool(found.prediction.run)
    table = Table(["Change", "What it takes", "Speed", *runs], rows, ["Speed", *runs])
    lead = "Each row was simulated by itself, so the gains do not add up. The figures above include none."
    if found.prediction.breakdown_s["unexplained"] and found.has_fault:
        lead += " None is credited with removing the unexplained time."
    return Section(title, lead, tables=[table], notes=small_print)


def _fix(fix: Fix, action: str) -> Row:
    run = fix.prediction.run
    cells = [
        action,
        _TAKES[fix.kind],
        gain_in_words(fix.gain),
        *([format_days(run.days.expected)] if run else []),
    ]
    return Row(cells, aside=as_options(fix.changes or {}))


def faults(found: Explanation) -> Iterator[Section]:
    """One for each timed run that fell short."""
    for one in found.diagnoses:
        if one.candidates:
            measured, expected = amount(one.measured_samples_per_s), amount(one.expected_samples_per_s)
            lead = f"On {count_gpus(one.gpus)} it reached {measured} samples a second, and not {expected}."
            rows = [
                Row([f"{capitalised(c.name)}: {c.claim}", c.likelihood], aside=c.check)
                for c in one.candidates
            ]
            if one.experiments:
                lead += f" To tell the suspects apart, first {uncapitalised(one.experiments[0].action)}."
            table = Table(["Suspect, and how to check it", "Verdict"], rows, ["Verdict"])
            yield Section(f"Why was timed run {one.baseline} slow?", lead, tables=[table])
