"""What a report's figures rest on, in the few lines that its first screen has room for."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from simdist.formatting import format_days, format_number, uncapitalised
from simdist.prediction.whole_run import format_money
from simdist.studies.plan.plan import Plan
from simdist.studies.report.assumptions import Assumption, Origin, spelled
from simdist.studies.report.prices import RENTS
from simdist.studies.report.report import Report, Study

_MOST_PRICE_LETTERS = 450  # with more, a phone's first screen would lose the assumptions
_MARKED: tuple[Origin, ...] = ("measured", "example", "default")

_OTHERWISE = ""
# A key's words, or the words for each of its values that is worth naming.
_LINES: dict[str, dict[str, str | dict[str, str]]] = {
    "Run": {
        "run.tokens": "{} tokens",
        "run.samples": "{} samples",
        "run.steps": "{} steps",
        "run.dataset_samples": "{} samples",
        "run.epochs": {"1": "one epoch", _OTHERWISE: "{} epochs"},
    },
    "Step": {
        "training.global_batch": "a batch of {}",
        "training.seq_len": "every sample {} tokens long",
        "training.lengths": "lengths: {}",
        "training.packing": {"yes": "packed"},
        "training.pad_to_seq_len": {"yes": "padded to the cap"},
        "training.objective": {"dpo": "DPO", "pairs": "pairs of sequences"},
    },
    "Method": {
        "training.lora_rank": "LoRA of rank {}",
        "training.base_weights": "frozen weights in {}",
        "training.precision": "{}",
        "software.framework": "{}",
    },
    "Network": {
        "cluster.network.kind": "{}",
        "cluster.network.bandwidth": "{} a card",
        "cluster.network.nics": "{} in a machine",
    },
    "Failures": {
        "run.failures_per_gpu_year": "{} per GPU-year",
        "run.restart_time": "{} a restart",
    },
}


class Clause(NamedTuple):
    words: str
    mark: Origin | None = None


class BasisLine(NamedTuple):
    name: str
    clauses: Sequence[Clause]


class Basis(NamedTuple):
    prices: Sequence[BasisLine]
    later_prices: Sequence[BasisLine]  # those of a large plan that the first screen has no room for
    has_example_prices: bool
    on_prices: str
    assumed: Sequence[BasisLine]


def basis_of(report: Report, study: Study) -> Basis:
    """The prices and the assumptions of a report, which describes `study`."""
    prices = [_line(name, terms) for name, terms in report.prices.items()]
    if not report.plan:
        prices = list(_by_tenure([one for terms in report.prices.values() for one in terms]))
    has_examples = any(clause.mark == "example" for line in prices for clause in line.clauses)
    assumed = [*_limits(report.plan), *_settings(study), _speeds(study)]
    letters = accumulate(len(line.name) + sum(len(one.words) for one in line.clauses) for line in prices)
    count = max(sum(so_far <= _MOST_PRICE_LETTERS for so_far in letters), 1)
    shown, later = prices[:count], prices[count:]
    return Basis(shown, later, has_examples, _on_prices(study, is_priced=bool(prices)), assumed)


def _by_tenure(terms: Sequence[Assumption]) -> Iterator[BasisLine]:
    by_name: dict[str, list[Assumption]] = {}
    for one in terms:
        name = "Rented" if one.subject in RENTS else "Servers" if "server" in one.subject else "Owned"
        by_name.setdefault(name, []).append(one)
    return (_line(name, some) for name, some in by_name.items())


def _on_prices(study: Study, *, is_priced: bool) -> str:
    prediction = study.explanation.prediction
    price = prediction.scenario.price
    if not prediction.run and (price.is_rented or price.is_owned):
        return "Not used: the scenario does not say how long the run is, so there is no time or cost."
    if not prediction.run:
        return "None given, nor the length of the run, so there is no total time or cost."
    if not is_priced:
        return "None given, so the cost is in GPU-hours."
    gaps = ["Electricity is left out."] * (price.is_owned and price.kwh is None)
    return " ".join(gaps + ["No currency was named."] * (not price.currency))


def _limits(plan: Plan | None) -> Iterator[BasisLine]:
    limits = []
    if plan and plan.deadline_days:
        limits.append(f"a deadline of {format_days(plan.deadline_days)}")
    if plan and plan.budget:
        limits.append(f"a budget of {format_money(plan.budget, plan.currency)}")
    if limits:
        yield BasisLine("Limits", [Clause(", ".join(limits))])


def _settings(study: Study) -> Iterator[BasisLine]:
    settings = {one.subject: one for one in study.settings}
    values = {key: one.value for key, one in settings.items()}
    run = study.explanation.prediction.scenario.run
    if run.failures_per_gpu_year:  # these two without the remarks on their sources
        values["run.failures_per_gpu_year"] = format_number(run.failures_per_gpu_year)
    if run.dataset_samples:
        values["run.dataset_samples"] = spelled("run.dataset_samples", run.dataset_samples)
    if "training.lengths" in values and "training.seq_len" in values:  # then it is only a cap
        values["training.lengths"] += f", cut at {values.pop('training.seq_len')} tokens"
    if not run.epochs:
        values.pop("run.dataset_samples", None)
    for name, phrases in _LINES.items():
        terms = [
            Assumption(key, words, settings[key].origin)
            for key, phrase in phrases.items()
            if key in values and (words := _filled(phrase, values[key]))
        ]
        if terms:
            yield _line(name, terms)


def _filled(phrase: str | Mapping[str, str], value: str) -> str:
    words = phrase if isinstance(phrase, str) else phrase.get(value, phrase.get(_OTHERWISE, ""))
    return words.format(value)


def _speeds(study: Study) -> BasisLine:
    def listed(origin: Origin) -> str:
        return "; ".join(uncapitalised(one.subject) for one in study.speeds if one.origin == origin)

    by_lead = {"Measured": listed("measured"), "Inferred from timings": listed("derived")}
    sentences = [f"{lead}: {subjects}." for lead, subjects in by_lead.items() if subjects]
    if study.explanation.prediction.breakdown_s["unexplained"]:
        sentences.append("The figures include time that a timed run took, and that nothing explains.")
    words = " ".join(sentences)
    return BasisLine("Speeds", [Clause(words) if words else Clause("not timed on this hardware", "default")])


def _line(name: str, terms: Sequence[Assumption]) -> BasisLine:
    """Neighbours of one origin share a mark."""
    alike = groupby(terms, lambda one: one.origin if one.origin in _MARKED else None)
    return BasisLine(name, [Clause(", ".join(one.value for one in some), mark) for mark, some in alike])
