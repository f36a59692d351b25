"""`simdist.report`: puts the page together, and lists what was assumed."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from simdist.files.writing import check_page_output, write_whole
from simdist.prediction.arguments import Budget, Deadline, limits, opened
from simdist.scenario.keys import is_within
from simdist.scenario.loading import Source, input_files
from simdist.scenario.schema import Planning
from simdist.studies.report.assumptions import Assumption, Origin, spelled
from simdist.studies.report.prices import MONEY
from simdist.studies.report.report import Report, Study, gather
from simdist.views.curves import curve_notes
from simdist.views.page import render
from simdist.views.prediction import assumed_in_words, name_of, with_meaning
from simdist.views.report.basis import basis_of
from simdist.views.report.front import front_of, trust
from simdist.views.report.sections import sections_of
from simdist.workers import Progress, Scheduler

_ORIGINS: dict[Origin, str] = {
    "measured": "from a test or a timed run",
    "given": "written by the author of the scenario",
    "example": "from one of simdist's examples, and no quote",
    "preset": "from the named machine's specification",
    "chosen": "picked by the plan",
    "derived": "worked out from other figures",
    "default": "simdist's own guess at what is usual",
}
_LEADING = {
    "model.name": "Model",
    "cluster.gpu": "GPU",
    "cluster.gpus_per_node": "GPUs in a machine",
    "cluster.interconnect.kind": "Links within a machine",
    "cluster.network.kind": "Network",
    "cluster.network.bandwidth": "Speed of a network card",
    "cluster.network.nics": "Network cards in a machine",
    "software.framework": "Training software",
    "software.model_code": "The model's code",
    "training.precision": "Number format",
    "training.master_weights": "Master copy of the weights",
    "training.lora_rank": "Rank of the LoRA adapters",
    "training.lora_targets": "Where the adapters are",
    "training.base_weights": "Format of the frozen weights",
    "training.seq_len": "Tokens in a sample",
    "training.lengths": "Lengths of the samples",
    "training.micro_batch": "Samples that a GPU takes at a time",
    "training.global_batch": "Samples in a step",
    "run.tokens": "Tokens in the run",
    "run.samples": "Samples in the run",
    "run.steps": "Steps in the run",
    "run.epochs": "Passes over the data",
    "run.dataset_samples": "Samples in the data",
    "run.failures_per_gpu_year": "Failures of a GPU in a year",
    "run.restart_time": "Time to restart after one",
    "price.gpu_hour": "Rent of a GPU for an hour",
    "price.node_hour": "Rent of a machine for an hour",
    "price.network_node_hour": "Rent of its network for an hour",
    "price.purchase": "Price of a machine",
    "price.network_purchase": "Price of its network",
    "price.lifetime": "Lifetime of a machine",
    "price.utilisation": "The share of that in which it has work",
    "price.kwh": "Price of electricity for a kWh",
    "price.power": "Power that a machine draws",
}


@dataclass(frozen=True)
class Document:
    """A report as a web page that needs no network."""

    headline: str
    html: str = field(repr=False)
    inputs: frozenset[Path] = field(repr=False, compare=False)

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes the page. Only `force` replaces a file that is not simdist's, and nothing an input."""
        path = Path(out)
        check_page_output(path, force=force, inputs=self.inputs)
        write_whole(self.html, path)
        return path


def report(
    scenario: Source,
    *,
    gpus: int | Iterable[int] | None = None,
    deadline: Deadline = None,
    budget: Budget = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Document:
    """The report of a scenario, or of its plan if it has a `plan` block, a `deadline` or a `budget`.

    `gpus` are the sizes of the plan or of the curve. One size alone is the job's.
    """
    with opened(scenario, limits(deadline, budget)) as loaded:
        gathered = gather(loaded, gpus, workers, scheduler, progress)
    return Document(gathered.headline, report_page(gathered), input_files(loaded))


def report_page(gathered: Report) -> str:
    """A report as HTML."""
    study, plan = gathered.study, gathered.plan
    return render(
        "report.html",
        title=gathered.scenario.name or (name_of(study.explanation.prediction) if study else "A plan"),
        front=front_of(gathered),
        basis=study and basis_of(gathered, study),
        sections=list(sections_of(gathered)),
        leading=study and _leading(study),
        rest=study and _the_rest(study),
        origins=study and _origins(study),
        candidates=_candidates(gathered.scenario.plan),
        plan_assumed=plan and assumed_in_words(plan.assumed),
        warnings=plan.warnings if plan else study and _warnings(study),
        trust=study and list(trust(study, is_planned=plan is not None)),
    )


def _warnings(study: Study) -> list[str]:
    return [words for kind, words in curve_notes([study.curve]) if kind == "warning"]


def _leading(study: Study) -> list[Assumption]:
    by_key = {one.subject: one for one in study.settings}
    currency = study.explanation.prediction.scenario.price.currency

    def in_words(key: str) -> Assumption:
        unit = f" {currency}" if currency and key in MONEY else ""
        return Assumption(_LEADING[key], with_meaning(key, by_key[key].value) + unit, by_key[key].origin)

    return [*study.speeds, *(in_words(key) for key in _LEADING if key in by_key)]


def _candidates(plan: Planning) -> dict[str, list[Assumption]]:
    """What each of a plan's machines and networks sets, but for its prices, which have their own list."""
    named = {f"Machine: {name}": keys for name, keys in plan.machines.items()}
    named |= {f"Network: {name}": keys for name, keys in plan.networks.items()}
    return {
        name: [
            Assumption(key, "unset" if one is None else spelled(key, one), "given")
            for key, one in keys.items()
            if not is_within(key, "price")
        ]
        for name, keys in named.items()
    }


def _the_rest(study: Study) -> dict[Origin, list[Assumption]]:
    others = [one for one in study.settings if one.subject not in _LEADING]
    by_origin = {origin: [one for one in others if one.origin == origin] for origin in _ORIGINS}
    return {origin: settings for origin, settings in by_origin.items() if settings}


def _origins(study: Study) -> dict[Origin, str]:
    """Those that occur, with what they mean."""
    used = {one.origin for one in (*study.speeds, *study.settings)}
    return {origin: meaning for origin, meaning in _ORIGINS.items() if origin in used}
