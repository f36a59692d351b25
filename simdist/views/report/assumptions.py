"""The assumptions as a report lists them: the weighty ones in plain words, and the rest by key."""

from simdist.analysis.reporting.assumptions import Assumption, Origin, spelled
from simdist.analysis.reporting.report import Study
from simdist.scenario.schema import Planning

ORIGINS: dict[Origin, str] = {
    "measured": "from a test or a timed run",
    "given": "written by the author of the scenario",
    "preset": "from the named machine's specification",
    "chosen": "picked by the plan",
    "derived": "worked out from other figures",
    "default": "simdist's own guess at what is usual",
}
_MONEY = ("price.gpu_hour", "price.node_hour", "price.purchase", "price.kwh")
_LEADING = {
    "model.name": "Model",
    "cluster.gpu": "GPU",
    "cluster.gpus_per_node": "GPUs in a machine",
    "cluster.interconnect.kind": "Links within a machine",
    "cluster.network.kind": "Network",
    "cluster.network.bandwidth": "Speed of a network card",
    "cluster.network.nics": "Network cards in a machine",
    "software.framework": "Training software",
    "training.precision": "Number format",
    "training.seq_len": "Tokens in a sample",
    "training.micro_batch": "Samples that a GPU takes at a time",
    "training.global_batch": "Samples in a step",
    "run.tokens": "Tokens in the run",
    "run.samples": "Samples in the run",
    "run.epochs": "Passes over the data",
    "run.dataset_samples": "Samples in the data",
    "run.failures_per_gpu_year": "Failures of a GPU in a year",
    "run.restart_time": "Time to restart after one",
    "price.gpu_hour": "Rent of a GPU for an hour",
    "price.node_hour": "Rent of a machine for an hour",
    "price.purchase": "Price of a machine",
    "price.lifetime": "Its lifetime",
    "price.utilisation": "The share of that in which it has work",
    "price.kwh": "Price of electricity for a kWh",
    "price.power": "Power that a machine draws",
}


def leading(study: Study) -> list[Assumption]:
    by_key = {one.subject: one for one in study.settings}
    currency = study.explanation.prediction.scenario.price.currency

    def in_words(key: str) -> Assumption:
        unit = f" {currency}" if currency and key in _MONEY else ""
        return Assumption(_LEADING[key], by_key[key].value + unit, by_key[key].origin)

    return [*study.speeds, *(in_words(key) for key in _LEADING if key in by_key)]


def candidates(plan: Planning) -> dict[str, list[Assumption]]:
    """What each of a plan's machines and networks sets, its prices among them."""
    named = {f"Machine: {name}": keys for name, keys in plan.machines.items()}
    named |= {f"Network: {name}": keys for name, keys in plan.networks.items()}
    return {
        name: [
            Assumption(key, "unset" if one is None else spelled(key, one), "given")
            for key, one in keys.items()
        ]
        for name, keys in named.items()
    }


def the_rest(study: Study) -> dict[Origin, list[Assumption]]:
    others = [one for one in study.settings if one.subject not in _LEADING]
    by_origin = {origin: [one for one in others if one.origin == origin] for origin in ORIGINS}
    return {origin: settings for origin, settings in by_origin.items() if settings}


def origins(study: Study) -> dict[Origin, str]:
    """Those that occur, with what they mean."""
    used = {one.origin for one in (*study.speeds, *study.settings)}
    return {origin: meaning for origin, meaning in ORIGINS.items() if origin in used}
