"""A plan in sentences, for the person who signs the order: what to choose, and what was assumed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from simdist.formatting import (
    by_remark,
    count_gpus,
    format_days,
    format_number,
    format_size,
    format_span,
    scoped_remarks,
)
from simdist.prediction.whole_run import describe_break_even, format_money
from simdist.studies.memory_needs import memory_needs
from simdist.studies.plan.options import Option, Rejected, Shortlist, cheapest_of, fastest_of
from simdist.studies.search.warnings import CONTEXT_DOUBT
from simdist.units import DAY_S, parse_span

_MOST_RIVALS_NAMED = 4

_REMEDIES = {
    "training.global_batch": "A larger training.global_batch, or plan.batch: growing, may let them in.",
    "plan.max_gpus": "Raise it to try them.",
}

# The keys of `training` that change the mathematics, and not only where or when it is done.
_SAME_TRAINING = (
    *("global_batch", "seq_len", "target_len", "image_size", "optimizer", "optimizer_in_backward"),
    *("precision", "autocast", "master_weights", "base_weights", "quantized_experts", "kbit_upcast"),
    *("lora_rank", "lora_targets", "lora_dropout", "packing", "objective"),
)


def advice(shortlist: Shortlist, rejected: Sequence[Rejected]) -> list[str]:
    """The first sentence is the answer. All that is said of it comes before another option is named."""
    if not shortlist.options:
        return [_why_no_options(rejected)]
    if not (best := shortlist.recommended):
        return list(_why_none_qualifies(shortlist, rejected))
    parts = (
        _answer,
        _basis_of_cost,
        _slow_end,
        _memory,
        _context,
        _safer,
        _bargain,
        _rivals,
        _other_end,
        _rent_or_buy,
    )
    return [sentence for part in parts for sentence in part(shortlist, best)]


def assumptions(options: Sequence[Option]) -> dict[str, str]:
    """Each key that was assumed, with its values and, where they differ, the options that took each."""

    def of_key(key: str) -> str:
        by_value = by_remark(
            options, lambda o: [o.prediction.assumed[key]] if key in o.prediction.assumed else []
        )
        scopes = {value: _scope(options, about) for value, about in by_value.items()}
        return " or ".join(f"{value} ({scope})" if scope else value for value, scope in scopes.items())

    return {key: of_key(key) for key in dict.fromkeys(k for o in options for k in o.prediction.assumed)}


def findings(options: Sequence[Option]) -> list[str]:
    """What the baselines showed, each once, with the options that it holds for."""
    return scoped_remarks(
        options, lambda o: (f.meaning for f in o.prediction.factors.values()), partial(_scope, options)
    )


def warnings(options: Sequence[Option]) -> list[str]:
    """Each warning once, with the options that it is about; first, whether they train differently."""
    each = scoped_remarks(options, lambda o: (*o.warnings, *o.prediction.warnings), partial(_scope, options))
    return [*_unlike_training(options), *each]


def up_front(option: Option) -> str:
    """`, with 14,000 USD up front`, or nothing if there is nothing to buy."""
    return f", with {option.money(option.purchase)} up front" if option.purchase else ""


def _answer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        within = f" within a budget of {best.money(shortlist.budget)}" if shortlist.budget else ""
        deadline = format_days(shortlist.deadline_days)
        yield f"The cheapest that finishes in {deadline}{within} is {_described(best)}."
    elif shortlist.budget:
        yield f"The fastest within a budget of {best.money(shortlist.budget)} is {_described(best)}."
    else:
        yield f"The cheapest is {_described(best)}."


def _basis_of_cost(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if best.purchase == 0:
        yield "That cost is its electricity, since there is nothing to buy."
    elif best.purchase and (owned := best.run.ownership):
        yield (
            "That cost is this run's part of owning it, if the GPUs have work for "
            f"{format_number(100 * owned.utilisation)}% of {format_days(owned.lifetime_hours / 24)}."
        )


def _slow_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if shortlist.deadline_days:
        verb = "meets" if shortlist.in_time(best.days.high) else "misses"
        yield f"It {verb} the deadline at the slow end of its 80% interval, {format_days(best.days.high)}."
    if shortlist.budget:
        verb = "stays within" if shortlist.affordable(best.outlay.high) else "breaks"
        yield f"It {verb} the budget at the slow end, {_slow_outlay(best)}."


def _memory(shortlist: Shortlist, best: Option) -> Iterator[str]:
    for host in memory_needs(best.prediction)[1:]:
        yield f"Offloading needs {host.amount} in a host's RAM{', which may run out' * host.is_narrow}."
    if not best.ranked.has_little_spare:
        return
    spare = format_size(best.ranked.spare_bytes, binary=True)
    yield f"Its layout has only {spare} of a GPU's memory to spare, and may run out."
    if roomy := best.with_room:
        yield f"In a layout with room, it takes {_figures(roomy)}{_broken_limits(shortlist, roomy)}."
    elif best.searched:
        yield "No layout has much more room there."
    else:
        yield "With plan.layout: best, the plan looks for a layout with room."


def _context(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if best.prediction.scenario.parallel.context > 1:
        yield f"Its layout may be slower than predicted: {CONTEXT_DOUBT}."
    if plain := best.laid_out(best.alternatives.without_context):
        tight = ", with little memory to spare" * plain.ranked.has_little_spare
        yield f"Without that, it takes {_figures(plain)}{tight}{_broken_limits(shortlist, plain)}."


def _broken_limits(shortlist: Shortlist, option: Option) -> str:
    broken = ["misses the deadline"] * (not shortlist.in_time(option.days.expected))
    broken += ["is over the budget"] * (not shortlist.affordable(option.outlay.expected))
    return f", which {' and '.join(broken)}" if broken else ""


def _safer(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """For each limit that a slow run would break, in the layout itself or in the one to fall back on."""
    if not any(option.with_room for option in shortlist.options):
        return
    roomy = best.with_room
    late = not (roomy and shortlist.in_time(max(best.days.high, roomy.days.high)))
    dear = not (roomy and shortlist.affordable(max(best.outlay.high, roomy.outlay.high)))
    limits = (
        (shortlist.deadline_days and late, shortlist.cheapest_safe, "cheapest", "meets the deadline"),
        (shortlist.budget and dear, shortlist.fastest_safe, "fastest", "stays within the budget"),
    )
    for is_at_risk, safe, aim, holds in limits:
        if not is_at_risk:
            continue
        if roomy := safe and safe.with_room:
            which = f"{_described(roomy)}{_broken_limits(shortlist, roomy)}"
            yield f"The {aim} that {holds} at the slow end, with memory to spare, is {which}."
        else:
            yield f"Nothing that qualifies both {holds} at the slow end and has memory to spare."


def _bargain(shortlist: Shortlist, best: Option) -> Iterator[str]:
    if not (other := _better_size(shortlist, best)):
        return
    if shortlist.goes_by_time:
        yield f"For {_more(other.days.expected, best.days.expected)} more time, see {_described(other)}."
        return
    dearer = _more(other.cost.expected, best.cost.expected)
    if other.purchase:
        price = f"{other.money(other.purchase)} up front and {dearer} more a run"
        yield f"For {price}, see {_described(other, with_purchase=False)}."
    else:
        yield f"For {dearer} more money, see {_described(other)}."


def _better_size(shortlist: Shortlist, best: Option) -> Option | None:
    """Another size of the same cluster is no rival, but may be much better on the other count."""
    sizes = [best, *(other for other in shortlist.too_close if other.offer == best.offer)]
    other = (cheapest_of if shortlist.goes_by_time else fastest_of)(sizes)
    return None if other is best else other


def _rivals(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """The nearest of each other kind, so that one machine's sizes do not crowd out another machine."""

    def gap(other: Option) -> str:
        days, cost = other.days.expected, other.cost.expected
        if shortlist.goes_by_time:
            return f"{_more(days, best.days.expected)} slower at a cost of {other.money(cost)}"
        return f"{_more(cost, best.cost.expected)} dearer and taking {format_days(days)}"

    nearest = {best.offer: best}
    for other in shortlist.too_close:
        nearest.setdefault(other.offer, other)
    others = [other for other in nearest.values() if other is not best]
    if rivals := [f"{other.label}, {gap(other)}{up_front(other)}" for other in others]:
        named, rest = rivals[:_MOST_RIVALS_NAMED], rivals[_MOST_RIVALS_NAMED:]
        named += [f"and {len(rest)} more"] if len(rest) > 1 else rest
        yield f"Too close to call on {'time' if shortlist.goes_by_time else 'cost'}: {'; '.join(named)}."


def _other_end(shortlist: Shortlist, best: Option) -> Iterator[str]:
    fastest = shortlist.fastest
    if fastest and fastest not in (best, _better_size(shortlist, best)):
        risk = "" if shortlist.affordable(fastest.outlay.high) else ", over the budget at the slow end"
        yield f"The fastest{' within the budget' * bool(shortlist.budget)} is {_described(fastest)}{risk}."


def _rent_or_buy(shortlist: Shortlist, best: Option) -> Iterator[str]:
    """Against the cheapest rental that qualifies, since a dearer one would flatter buying."""
    if not (rented := shortlist.cheapest_rental):
        if any(option.tenure == "rented" for option in shortlist.options):
            yield "No rental qualifies."
        return
    if best.tenure == "owned":
        yield f"The cheapest rental that qualifies is {_described(rented)}."
        if best.purchase:
            yield f"Against that, buying {_break_even(best, rented)}."
        return
    to_buy = [one for one in shortlist.options if one.purchase and shortlist.in_time(one.days.expected)]
    if owned := cheapest_of(filter(shortlist.qualifies, to_buy)):
        yield (
            f"Against the cheapest rental, {rented.label} at {rented.money(rented.cost.expected)} a run, "
            f"{owned.label}, bought for {owned.money(owned.purchase or 0)}, {_break_even(owned, rented)}."
        )
    elif owned := min(to_buy, key=lambda one: one.outlay.expected, default=None):
        yield (
            f"Buying is over the budget: it would take {owned.money(owned.outlay.expected)} "
            f"for {owned.label} and this run."
        )


def _break_even(owned: Option, rented: Option) -> str:
    assert owned.run.ownership
    hours = owned.run.hours.expected
    point = owned.run.ownership.break_even(rented.cost.expected / hours)
    runs = f", or {math.ceil(point.hours / hours):,} such runs" if point and point.is_reached else ""
    return describe_break_even(point) + runs


def _why_no_options(rejected: Sequence[Rejected]) -> str:
    largest = max(rejected, key=lambda one: (one.key != "plan.max_gpus", one.gpus))
    where = f"{largest.hardware} ({count_gpus(largest.gpus)})"
    return f"No candidate can run this job. On the largest, {where}, {largest.reason}."


def _why_none_qualifies(shortlist: Shortlist, rejected: Sequence[Rejected]) -> Iterator[str]:
    cheapest, fastest = min(shortlist.options, key=lambda one: one.outlay.expected), shortlist.front[-1]
    deadline_days, budget = shortlist.deadline_days, shortlist.budget
    in_time, affordable = shortlist.cheapest, shortlist.fastest
    if deadline_days and budget and in_time and affordable:
        limits = f"{format_days(deadline_days)} within a budget of {cheapest.money(budget)}"
        yield f"Nothing finishes in {limits}, though each limit can be met alone."
    if deadline_days and not in_time:
        skipped = list(_larger_sizes_skipped(shortlist, rejected))
        but = ", but larger sizes were skipped" * bool(skipped)
        yield f"Nothing finishes in {format_days(deadline_days)}{but}."
        yield from skipped
        yield f"The fastest{' that was tried' * bool(skipped)} is {_described(fastest)}."
        yield _what_would_be_in_time(shortlist, fastest, fastest.days.expected / deadline_days)
    if budget and not affordable:
        yield f"Nothing can be paid for with {cheapest.money(budget)}. The nearest is {_described(cheapest)}."
    if budget and in_time:
        lead = "It would take" if in_time is cheapest else "The deadline needs"
        yield f"{lead} a budget of {_ample_money(in_time.outlay.expected, in_time)}, for {_briefly(in_time)}."
    if deadline_days and affordable:
        lead = (
            "The soonest deadline that holds is"
            if affordable is fastest
            else "The budget needs a deadline of"
        )
        yield f"{lead} {_ample_span(affordable.days.expected)}, for {_briefly(affordable)}."


def _larger_sizes_skipped(shortlist: Shortlist, rejected: Sequence[Rejected]) -> Iterator[str]:
    """Larger than any of that machine's that runs. Those that fail alike come together."""
    largest = {one.machine: one.gpus for one in sorted(shortlist.options, key=lambda one: one.gpus)}
    sizes: dict[tuple[str, str], list[Rejected]] = defaultdict(list)
    for one in rejected:
        if one.gpus > largest.get(one.machine, math.inf):
            sizes[one.machine, one.key].append(one)
    for (machine, key), alike in sizes.items():
        listed = ", ".join(f"{gpus:,}" for gpus in sorted({one.gpus for one in alike}))
        yield f"{machine} on {listed} GPUs: {alike[0].reason}. {_REMEDIES.get(key, '')}".strip()


def _what_would_be_in_time(shortlist: Shortlist, fastest: Option, shortfall: float) -> str:
    if any(other.hardware == fastest.hardware and other.gpus > fastest.gpus for other in shortlist.options):
        return "More GPUs of that kind are no faster. It would take faster GPUs or links, or a larger batch."
    node = fastest.prediction.scenario.cluster.gpus_per_node or 1
    needed = count_gpus(node * math.ceil(fastest.gpus * shortfall / node))
    return (
        f"At that option's efficiency, the deadline would take about {needed}. "
        "Efficiency changes with the size, so try sizes near that in plan.gpus, and raise any plan.max_gpus."
    )


def _briefly(option: Option) -> str:
    slow_end = f"{format_days(option.days.high)} and costs {_slow_outlay(option)}"
    tight = ", and its layout may run out of memory" * option.ranked.has_little_spare
    return f"{option.label}{up_front(option)}. At the slow end, that takes {slow_end}{tight}"


def _described(option: Option, *, with_purchase: bool = True) -> str:
    mark = " in a layout with little memory to spare" * option.ranked.has_little_spare
    return f"{option.label}{mark}: {_figures(option)}{up_front(option) * with_purchase}"


def _figures(option: Option) -> str:
    """`3 days (2.7 days to 3.4 days) at a cost of 900 EUR (810 to 1,020)`."""
    days, cost = option.days, option.cost
    return (
        f"{format_days(days.expected)} ({format_days(days.low)} to {format_days(days.high)}) "
        f"at a cost of {option.money(cost.expected)} ({format_money(cost.low)} to {format_money(cost.high)})"
    )


def _slow_outlay(option: Option) -> str:
    return option.money(option.outlay.high) + " with the purchase" * bool(option.purchase)


def _more(larger: float, smaller: float) -> str:
    return f"{format_number(round(100 * (larger / smaller - 1), 1))}%"


def _ample_span(days: float) -> str:
    """Rounded up, so that it holds when it is given as a deadline."""
    unit_s = parse_span(f"1 {format_days(days).split()[-1]}")
    return format_span(_rounded_up(days * DAY_S / unit_s) * unit_s)


def _ample_money(amount: float, like: Option) -> str:
    """Rounded up, so that it holds when it is given as a budget."""
    unit = 1000 ** int(math.log10(amount) // 3) if amount >= 1e6 else 1
    return like.money(_rounded_up(amount / unit) * unit)


def _rounded_up(value: float) -> float:
    """To the digits that `format_number` shows."""
    last_digit = min(10.0 ** (math.floor(math.log10(value)) - 2), 1.0)
    return math.ceil(value / last_digit) * last_digit


def _unlike_training(options: Sequence[Option]) -> list[str]:
    scenarios = [option.prediction.scenario for option in options]
    values = {f"training.{key}": {getattr(s.training, key) for s in scenarios} for key in _SAME_TRAINING}
    differences = [f"{key} ({_spread(taken)})" for key, taken in values.items() if len(taken) > 1]
    differences += ["the model"] if len({scenario.model for scenario in scenarios}) > 1 else []
    runs = [(s.run, (s.run.steps or 0) * (s.training.global_batch or 0)) for s in scenarios]
    lengths = {(run.tokens, run.samples or stepped, run.epochs, run.dataset_samples) for run, stepped in runs}
    differences += ["the length of the run"] if len(lengths) > 1 else []
    if not differences:
        return []
    return [
        f"The options are not the same training: they differ in {', '.join(differences)}. "
        "simdist predicts speed, not whether they reach the same quality."
    ]


def _spread(values: set[object]) -> str:
    if len(numbers := [value for value in values if type(value) is int]) == len(values):
        return f"{min(numbers):,} to {max(numbers):,}"
    return " or ".join(sorted(str(value).lower() for value in values))


def _scope(among: Sequence[Option], about: Sequence[Option]) -> str:
    """Such as `H100; A100 on 512`, or nothing if a remark is about every option."""

    def sizes(options: Sequence[Option], machine: str) -> list[int]:
        return sorted({option.gpus for option in options if option.machine == machine})

    def part(machine: str) -> str:
        if sizes(about, machine) == sizes(among, machine):
            return machine
        return f"{machine} on {', '.join(f'{gpus:,}' for gpus in sizes(about, machine))}"

    machines = dict.fromkeys(option.machine for option in about)
    return "" if len(about) == len(among) else "; ".join(map(part, machines))
