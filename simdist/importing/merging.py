"""Several files' settings and runs, as the keys and baselines of one scenario."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from simdist.advice import Blank, importing_again, spelled
from simdist.errors import ScenarioError
from simdist.formatting import counted, format_count
from simdist.hardware.presets import find_preset
from simdist.importing import deepspeed
from simdist.importing.imported_file import (
    HF_CONFIG,
    NODE_SIZE,
    NODES,
    Files,
    ImportedFile,
    ImportedRun,
    usual_node_size,
)
from simdist.job.model import find_model
from simdist.models.transformer import Transformer
from simdist.scenario.keys import is_within
from simdist.scenario.loading import OVERRIDES, load, load_cluster
from simdist.scenario.schema import MOST_BASELINES, Cluster
from simdist.scenario.settings import LENGTHS, RUN_LENGTHS, Settings, changed

_MICRO, _WHOLE, _PASSES = _BATCH = ("training.micro_batch", "training.global_batch", "training.accumulation")
_MODEL_MARKS = ("model.name", "model.layers", "model.hidden")

SAME_SIZE = 0.02  # vocabularies are padded, and tools count biases and tied weights in their own ways

_EXACT = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "gated", "tied", "experts", "top_k")
_ROUGH = ("vocab", "parameters")


class Entry(NamedTuple):
    value: Any
    origin: str  # a file, or `--set`


@dataclass
class Merged:
    """A scenario's dotted keys and baselines. Until it is saved, its new files go by their sources' names."""

    entries: dict[str, Entry] = field(default_factory=dict)
    baselines: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)  # warnings that the scenario must carry with it

    @property
    def values(self) -> dict[str, Any]:
        return {key: entry.value for key, entry in self.entries.items()}


def merge(files: Files, given: Mapping[str, Any]) -> Merged:
    """One scenario from the files. Later files win, and the user's keys, `given`, win over them all."""
    merged = Merged()
    for path, file in files.items():
        _lay_over(merged, _values_of(path, file, merged), str(path))
    size = node_size(files, given)
    assumed = size or usual_node_size(merged.values | dict(given))
    runs = [(run, str(path)) for path, file in files.items() for run in file.runs]
    _take_size_of_largest_run(merged, runs, size, assumed, given)
    _lay_over(merged, {key: value for key, value in given.items() if key != "baselines"}, OVERRIDES)
    _leave_one_batch_key_free(merged)
    _size_auto_bucket(merged, files)
    if "run.dataset_samples" in merged.entries and (epochs := trainers_epochs(files, merged.values)):
        merged.entries["run.epochs"] = epochs
    merged.baselines = [
        Entry(_baseline(run, Path(origin), assumed, merged, files), origin) for run, origin in runs
    ]
    merged.baselines += [Entry(baseline, OVERRIDES) for baseline in given.get("baselines") or ()]
    if len(merged.baselines) > MOST_BASELINES:
        merged.warnings.append(f"Of {len(merged.baselines)} runs, only the last {MOST_BASELINES} are kept.")
        del merged.baselines[:-MOST_BASELINES]
    return merged


def trainers_epochs(files: Files, values: Mapping[str, Any]) -> Entry | None:
    """Those of a trainer's file, unless `values` give the run a length. They need the size of the data."""
    stated = [
        Entry(epochs, str(path)) for path, file in files.items() if (epochs := file.facts.get("epochs"))
    ]
    return stated[-1] if stated and values.keys().isdisjoint(RUN_LENGTHS) else None


def node_size(files: Files, given: Mapping[str, Any]) -> int | None:
    """The GPUs in a node, if the user or a file says."""
    # The surest come last: a training run may use part of a node, and a link test may have to assume one.
    sizes = [file.settings.get(NODE_SIZE) for file in sorted(files.values(), key=lambda one: not one.runs)]
    if preset := given.get("cluster.preset"):
        sizes.append(find_preset(preset).cluster.get("gpus_per_node"))
    sizes += [file.facts["gpus"] for file in files.values() if file.kind == "topology"]
    return next(filter(None, [given.get(NODE_SIZE), *reversed(sizes)]), None)


def _named(origin: str) -> str:
    return spelled(OVERRIDES, "`settings`") if origin == OVERRIDES else origin


def model_warnings(files: Files, merged: Merged) -> Iterator[str]:
    """A warning for each file whose model, or count of parameters, contradicts the merged model."""
    chosen = _model_keys(merged.values)
    if not chosen:
        return
    origins = [merged.entries[key].origin for key in chosen]
    winner = OVERRIDES if OVERRIDES in origins else origins[0]
    for path, file in files.items():
        own = _config_of(path, file) | _model_keys(file.settings)
        own.pop("model.parameters", None)  # a bare count is the last resort, and contradicts nothing
        if str(path) != winner and (own or file.profile) and (what := _difference(own, chosen, files)):
            yield f"{path} and {_named(winner)} disagree on {what}; {_named(winner)} wins."
        if warning := _miscount(file, own or chosen, "training.lora_rank" in merged.entries, files):
            yield f"{path} {warning}"


def is_of_model(key: str) -> bool:
    """Whether a dotted key is `model` or lies within it."""
    return is_within(key, "model")


def preset_cluster(given: Mapping[str, Any]) -> Cluster | None:
    """The machine that the user's keys name as `cluster.preset`, if they do."""
    return load_cluster(find_preset(name).cluster) if (name := given.get("cluster.preset")) else None


def _config_of(path: Path, file: ImportedFile) -> dict[str, Any]:
    return {HF_CONFIG: str(path)} if file.config else {}


def _values_of(path: Path, file: ImportedFile, merged: Merged) -> dict[str, Any]:
    values = _config_of(path, file) | Settings(file.settings).values
    if NODES in values and values[NODES] < merged.values.get(NODES, 0):
        del values[NODES]  # a test of part of the cluster does not shrink it
    if file.profile:
        values["model.profile"] = str(path)
    if file.lengths:
        values[LENGTHS] = str(path)
    if any(map(is_of_model, merged.entries)):
        values.pop("model.parameters", None)  # a bare count is the last resort
    return {"model": None, **values} if any(map(is_of_model, values)) else values  # never half of each


def _lay_over(merged: Merged, values: Mapping[str, Any], origin: str) -> None:
    before, after = merged.entries, changed(merged.values, values)
    for disagreement in _disagreements(before, after, origin):
        if disagreement not in merged.warnings:
            merged.warnings.append(disagreement)
    if origin != OVERRIDES and any(key in before and before[key].value != after.get(key) for key in _BATCH):
        after = {key: after[key] for key in after if key in values or key not in _BATCH}  # one file's batch
    merged.entries = {key: Entry(after[key], origin) if key in values else before[key] for key in after}


def _disagreements(before: Mapping[str, Entry], after: Mapping[str, Any], winner: str) -> Iterator[str]:
    for key, (value, loser) in before.items():
        # A cluster may well be measured at several sizes, and two models are compared by their shapes.
        if after.get(key, value) != value and key != NODES and not is_of_model(key):
            name = _named(winner)
            yield f"{loser} and {name} disagree on {key} ({value} and {after[key]}); {name} wins."


def _leave_one_batch_key_free(merged: Merged) -> None:
    """All three would fit only one number of GPUs."""
    if all(key in merged.entries for key in _BATCH):
        imported = [key for key in (_PASSES, _WHOLE, _MICRO) if merged.entries[key].origin != OVERRIDES]
        for key in imported[:1]:
            del merged.entries[key]


def _size_auto_bucket(merged: Merged, files: Files) -> None:
    """It follows from the model, which another file gives."""
    values = merged.values
    is_open = "sync.bucket" not in values and any(file.kind == deepspeed.KIND for file in files.values())
    if not is_open or not (hidden := _figures(_model_keys(values), files).get("hidden")):
        return
    for path, file in files.items():
        if bucket := deepspeed.auto_bucket(file, hidden, values.get("training.precision")):
            merged.entries["sync.bucket"] = Entry(bucket, str(path))


def _take_size_of_largest_run(
    merged: Merged,
    runs: Sequence[tuple[ImportedRun, str]],
    size: int | None,
    assumed: int,
    given: Mapping[str, Any],
) -> None:
    """Unless it used only part of a node, which would make every node of a curve that small."""
    run, origin = max(reversed(runs), key=lambda pair: pair[0].gpus or 1, default=(ImportedRun(), ""))
    if (run.gpus or 1) == 1:
        return
    nodes, used = _spread(run, assumed)
    if size in (None, used):
        keys = {NODES: nodes, NODE_SIZE: used}
        merged.entries |= {key: Entry(value, origin) for key, value in keys.items() if key not in given}
    if size is None or (nodes > 1 and used != size and not run.nodes):
        reason = (
            f"{nodes * used} GPUs do not fill nodes of {size}"
            if size
            else "No file says how many GPUs a node has"
        )
        merged.warnings.append(
            f"{reason}, so the run in {origin} is taken to fill {counted(nodes, 'node')} of {used}; "
            f"{importing_again({NODE_SIZE: Blank('N')})} says otherwise."
        )


def _spread(run: ImportedRun, size: int) -> tuple[int, int]:
    """Its nodes, and the GPUs that it used on each."""
    gpus = run.gpus or 1
    if run.nodes:
        return run.nodes, max(gpus // run.nodes, 1)
    used = next(used for used in range(size, 0, -1) if gpus % used == 0)
    return gpus // used, used


def _baseline(run: ImportedRun, source: Path, size: int, merged: Merged, files: Files) -> dict[str, Any]:
    values, keys = merged.values, _config_of(source, files[source]) | Settings(run.settings).values
    if run.gpus:
        keys = dict(zip((NODES, NODE_SIZE), _spread(run, size), strict=True)) | keys
    knows_batch = bool(keys.get(_WHOLE) or (keys.get(_MICRO) and keys.get(_PASSES)))
    if knows_batch:  # so that the scenario's own batch cannot contradict it
        keys = keys | {key: None for key in (_WHOLE, _PASSES) if key not in keys}
    strangers = {str(path) for path, file in files.items() if file.runs and _is_another_job(file, run)}
    theirs = [key for key, entry in merged.entries.items() if entry.origin in strangers]
    keys |= {key: None for key in theirs if key not in keys and not key.startswith(("cluster.", "model."))}
    if any(map(is_of_model, keys)) and any(is_of_model(key) and key not in keys for key in values):
        keys = {"model": None} | keys
    by_step = run.step_s and (knows_batch or not run.samples_per_s)
    name, timing = ("step_s", run.step_s) if by_step else ("samples_per_s", run.samples_per_s)
    return {name: float(f"{timing:.6g}"), "set": keys}


def _is_another_job(file: ImportedFile, run: ImportedRun) -> bool:
    """Then what that log shows of its job says nothing of this run."""
    models = [{key: one.get(key) for key in _MODEL_MARKS} for one in (file.settings, run.settings)]
    frameworks = {one.get("software.framework") for one in (file.settings, run.settings)} - {None}
    return len(frameworks) > 1 or (all(any(model.values()) for model in models) and models[0] != models[1])


def _difference(one: Mapping[str, Any], other: Mapping[str, Any], files: Files) -> str | None:
    if one == other:
        return None
    ours, theirs = _figures(one, files), _figures(other, files)
    if not (ours and theirs):
        return "the model"
    unlike = [name for name in ours if name in theirs and not _agree(name, ours[name], theirs[name])]
    if len(unlike) > 1 and "parameters" in unlike:
        unlike.remove("parameters")  # it follows from the others
    listed = ", ".join(f"{name} {_shown(name, ours)} and {_shown(name, theirs)}" for name in unlike)
    return f"the model ({listed})" if unlike else None


def _shown(name: str, figures: Mapping[str, int]) -> str:
    return format_count(figures[name]) if name == "parameters" else str(figures[name]).lower()


def _miscount(file: ImportedFile, model: Mapping[str, Any], has_adapters: bool, files: Files) -> str | None:
    """A log that counts its parameters shows whether the model is the one that ran."""
    trained = file.facts.get("trained_parameters")
    expected = trained and _figures(model, files).get("parameters")  # which may ask the Hub
    if not (trained and expected) or has_adapters:
        return None
    # Under FSDP, the Trainer may count one GPU's shard.
    shards = file.facts.get("gpus", 1) if file.settings.get("sync.sharding") in ("zero2", "zero3") else 1
    if any(_agree("parameters", trained * copies, expected) for copies in (1, shards)):
        return None
    advice = "correct the model" + (
        ", or set training.lora_rank if it was frozen" if trained < expected else ""
    )
    return f"trains {format_count(trained)} parameters, but the model has {format_count(expected)}; {advice}."


def _agree(name: str, one: int, other: int) -> bool:
    return math.isclose(one, other, rel_tol=SAME_SIZE if name in _ROUGH else 0)


def _figures(keys: Mapping[str, Any], files: Files) -> dict[str, int]:
    """Empty for a model that cannot be built yet, such as a profile that is still to be written."""
    if "model.profile" in keys:
        return {}
    if (source := files.get(Path(keys.get(HF_CONFIG, "")))) and source.config:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(source.config, encoding="utf-8")
            return _figures({**keys, HF_CONFIG: folder}, {})
    try:
        _, model = find_model(load({"cluster.gpu": "cpu"}, keys).model)
    except ScenarioError:
        return {}
    figures = {"parameters": model.parameters(model.training_defaults.one_sample)}
    if isinstance(model, Transformer):
        figures |= {name: getattr(model.shape, name) for name in (*_EXACT, "vocab")}
    return figures


def _model_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if is_of_model(key)}
