"""The section on cost against time: of one job's sizes, or of a plan's options."""

from collections.abc import Iterator

from simdist.analysis.money import describe_break_even
from simdist.analysis.planning.options import Option
from simdist.analysis.planning.plan import Plan
from simdist.analysis.predict import Prediction
from simdist.analysis.reporting.report import Study
from simdist.analysis.whole_run import WholeRun
from simdist.scenario.words import count_gpus, format_days, format_number
from simdist.views.figures.cost import cost_figure
from simdist.views.figures.plan import plan_figure
from simdist.views.plan import OUTLOOKS_EXPLAINED, plan_notes
from simdist.views.report.pieces import Plot, Section, amount, money, priced, table_of, with_range

MOST_OPTIONS = 24  # past it, those that are beaten on both time and cost are only counted
_TITLE = "What does it cost, and how long does it take?"
_CAPTION = (
    "Lower is cheaper, and further left is sooner. Numbers are GPUs. Each stroke is the range of real runs: "
    "a slower run is also a dearer one. Both axes are logarithmic."
)


def job_costs(study: Study) -> Section:
    own = study.explanation.prediction
    if not (run := own.run):
        how = "“run: {samples: 100M}” and “price: {gpu_hour: 2.5}”"
        return Section(
            _TITLE, f"To see this, add the length of the run and a price to the scenario, as in {how}."
        )
    sizes = [point.prediction for point in study.curve.points]
    takes = "if it did fit, the run would take" if own.is_too_large else "the run takes"
    lead = f"On {count_gpus(own.gpus)}, {takes} {format_days(run.days.expected)}. {_interruptions(run)}"
    table = table_of(
        [_size(one, one.run) for one in sizes if one.run], [one.gpus == own.gpus for one in sizes]
    )
    hollow = " A hollow point does not fit in memory." * any(one.is_too_large for one in sizes)
    plot = Plot("cost", cost_figure(sizes, own.gpus), _CAPTION + hollow)
    return Section(_TITLE, lead, plot, [table], list(_on_prices(run)))


def _size(own: Prediction, run: WholeRun) -> dict[str, str]:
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


def plan_costs(plan: Plan, studied: Option | None) -> Section:
    skipped = [f"Left out: {words}." for kind, words in plan_notes(plan) if kind == "skipped"]
    if not studied:
        return Section("What was tried?", "Each candidate had to be left out.", notes=skipped)
    notable = {*plan.notable, studied}
    shown = [option for option in plan.options if len(plan.options) <= MOST_OPTIONS or option in notable]
    shown.sort(key=lambda option: option.cost.expected)
    table = table_of([_option(plan, one) for one in shown], [one is studied for one in shown], ["Machine"])
    days = format_days(studied.days.expected)
    lead = f"On {studied.label}, the run takes {days}. {_interruptions(studied.run)}"
    caption = f"{_CAPTION} The front joins the options that no other beats on both."
    plot = Plot("cost", plan_figure(plan).update_layout(height=480), caption)
    return Section(_TITLE, lead, plot, [table], [*_on_options(plan, studied, len(shown)), *skipped])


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
