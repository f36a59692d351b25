"""What the options of a plan assumed and warned of, each remark once, with the machines that it is about."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from simdist.analysis.planning.options import Option

_SAME_TRAINING = ("global_batch", "seq_len", "image_size", "optimizer", "precision", "lora_rank")


def assumptions(options: Sequence[Option]) -> dict[str, str]:
    def of_key(key: str) -> str:
        by_value = _gathered(
            options, lambda o: [o.prediction.assumed[key]] if key in o.prediction.assumed else []
        )
        return " or ".join(f"{value} {scope}".strip() for value, scope in by_value.items())

    return {key: of_key(key) for key in dict.fromkeys(k for o in options for k in o.prediction.assumed)}


def findings(options: Sequence[Option]) -> list[str]:
    """What the baselines showed."""
    by_meaning = _gathered(options, lambda option: [f.meaning for f in option.prediction.factors.values()])
    return [f"{scope} {meaning}".strip() for meaning, scope in by_meaning.items()]


def warnings(options: Sequence[Option]) -> list[str]:
    by_warning = _gathered(options, lambda option: (*option.warnings, *option.prediction.warnings))
    return [*_unlike_training(options), *(f"{scope} {text}".strip() for text, scope in by_warning.items())]


def _unlike_training(options: Sequence[Option]) -> list[str]:
    scenarios = [option.prediction.scenario for option in options]
    values = {f"training.{key}": {getattr(s.training, key) for s in scenarios} for key in _SAME_TRAINING}
    differences = [f"{key} ({_spread(found)})" for key, found in values.items() if len(found) > 1]
    differences += ["the model"] if len({scenario.model for scenario in scenarios}) > 1 else []
    lengths = {(s.run.tokens, s.run.samples, s.run.epochs, s.run.dataset_samples) for s in scenarios}
    differences += ["the length of the run"] if len(lengths) > 1 else []
    if not differences:
        return []
    return [
        f"The options are not the same training: they differ in {', '.join(differences)}. "
        "simdist predicts speed, not whether they reach the same quality."
    ]


def _spread(values: set[int | str | None]) -> str:
    if len(numbers := [value for value in values if isinstance(value, int)]) == len(values):
        return f"{min(numbers):,} to {max(numbers):,}"
    return " or ".join(sorted(str(value).lower() for value in values))


def _gathered(options: Sequence[Option], remarks: Callable[[Option], Iterable[str]]) -> dict[str, str]:
    """Each remark's scope, such as `(H100, A100 on 512)`; empty if it is about every option."""
    about: dict[str, list[Option]] = defaultdict(list)
    for option in options:
        for remark in dict.fromkeys(remarks(option)):
            about[remark].append(option)
    return {remark: _scope(own, options) for remark, own in about.items()}


def _scope(own: Sequence[Option], among: Sequence[Option]) -> str:
    def sizes(options: Sequence[Option], machine: str) -> list[int]:
        return sorted({option.gpus for option in options if option.machine == machine})

    def part(machine: str) -> str:
        if sizes(own, machine) == sizes(among, machine):
            return machine
        return f"{machine} on {', '.join(f'{gpus:,}' for gpus in sizes(own, machine))}"

    machines = dict.fromkeys(option.machine for option in own)
    return "" if len(own) == len(among) else f"({'; '.join(map(part, machines))})"
