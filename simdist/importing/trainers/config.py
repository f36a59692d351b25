"""A trainer's configuration file, with the files that it names or that are given beside it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError, refusing
from simdist.files.hub import is_hub_id
from simdist.files.text import SourceFile, open_source
from simdist.files.yaml_reader import MAX_BYTES
from simdist.formatting import counted, shown
from simdist.importing import deepspeed
from simdist.importing.imported_file import NODE_SIZE, NODES, ImportedFile
from simdist.importing.trainers.arithmetic import shape_of
from simdist.importing.trainers.document import Document, flattened, keys_in
from simdist.importing.trainers.setup import ACCELERATE, Reading, Setup, deepspeed_config
from simdist.importing.trainers.table import table, trainer_of
from simdist.scenario.settings import CAVEATS, TRAINER_FILE, Settings

KIND = "trainer-config"

# Tested before parsing, since most files that come this way are logs.
_SIGN = re.compile(
    r"""(^|[{,])[ \t"']*(distributed_type|compute_environment|base_model|model_name_or_path|_component_
    |template|per_device_train_batch_size|num_train_epochs|use_peft|max_length|flavor|dump_folder)
    ["']?[ \t]*[:=]""",
    re.MULTILINE | re.VERBOSE,
)
_RECIPE = re.compile(r"^\s*#.*\btune run\b.*?(\w+_(?:single_device|distributed))\b", re.MULTILINE)
_SCENARIO_BLOCKS = {"cluster", "cluster.gpu", "software", "parallel", "sync", "baselines", "include"}
_OTHER_FILES = {"log_history", "architectures", "peft_type"}  # the Trainer's state, a model's, an adapter's
_MOST_LEVELS_UP = 4  # trainers run from a repository's root, and name files from there


def recognises(file: SourceFile) -> bool:
    """Whether it is a configuration of one of the trainers, or of accelerate."""
    return _alone(file) is not None


def check_syntax(file: SourceFile) -> None:
    """Raises `ScenarioError` if a file that no reader knows has a trainer's keys, and cannot be parsed."""
    if file.path.suffix.lower() in (".yaml", ".yml", ".toml"):
        _keys(file)


def read(file: SourceFile, beside: Sequence[SourceFile] = ()) -> ImportedFile:
    """The job that the trainer runs with this file, and with accelerate's or DeepSpeed's `beside` it.

    Raises `ScenarioError` for a wrong value, and for a method that generates text.
    """
    setup, notes, followed = setup_of(file, beside)
    with refusing(file.path):
        reading, version = setup.reading, list(setup.version_caveat())
    settings, caveats = reading.settings, [*version, *reading.caveats, *notes, *setup.left_out()]
    is_launcher = setup.trainer.name == ACCELERATE
    if is_launcher and any(_is_a_trainers(other) for other in beside):
        settings, caveats = {key: settings[key] for key in (NODES, NODE_SIZE) if key in settings}, []
    elif not is_launcher and file.path.is_file():
        settings[TRAINER_FILE] = str(file.path)
    facts: dict[str, Any] = {"trainer": setup.trainer.name, "read_as": setup.trainer.title}
    facts |= {"epochs": reading.keys.get("derived.epochs"), "follows": list(map(str, followed))}
    settings |= {CAVEATS: caveats} if caveats else {}
    return ImportedFile(KIND, _summary(setup, reading), facts, settings, warnings=tuple(caveats))


def settings_of(path: Path, text: str, beside: Iterable[Path]) -> Settings | None:
    """A trainer's or DeepSpeed's file as a scenario's keys, or None if `text` is neither."""
    file = SourceFile(path, text)
    if not recognises(file) and not deepspeed.recognises(file):
        check_syntax(file)
        return None
    others = [open_source(other) for other in beside if other != path and other.is_file()]
    if recognises(file):
        result = read(file, others)
        keys, followed = result.settings, result.facts["follows"]
    else:  # a trainer's file takes it in, and knows better what it leaves out
        keys, followed = {} if any(map(_is_a_trainers, others)) else deepspeed.read(file).settings, []
    settings = Settings(keys, str(path), is_stored=True)
    settings.files.update(Path(other).resolve() for other in followed)
    return settings


def setup_of(file: SourceFile, beside: Sequence[SourceFile] = ()) -> tuple[Setup, list[str], list[Path]]:
    """A recognised file with those that belong to it, what was assumed of absent ones, and the paths read."""
    setup = _alone(file)
    assert setup
    notes: list[str] = []
    followed: list[Path] = []

    def follow(name: Any, origin: Path) -> SourceFile | None:
        path = _find(str(name), origin)
        followed.extend([path] if path else [])
        return open_source(path) if path else None

    if isinstance(name := setup.value("fsdp_config"), str):
        if block := (other := follow(name, file.path)) and keys_in(other):
            inner = Document.of({f"fsdp_config.{k}": v for k, v in block.items()}, setup.trainer.aliases)
            names = {**inner.names, **setup.document.names}
            setup = replace(setup, document=Document({**setup.document.values, **inner.values}, names))
        else:
            notes.append(f"{name} was not found, so FSDP is taken to have its defaults.")
    key = setup.trainer.copies.get("model.name", "")
    if setup.value(key) and (local := _find(f"{setup.value(key)}/config.json", file.path)):
        setup = replace(setup, local_model=str(local), document=setup.document.edited({key: None}))
    elif stand_in := _built_in_namesake(str(setup.value(key))):
        notes.append(f"The folder {setup.value(key)} was not found, so the model is taken to be {stand_in}.")
        setup = replace(setup, document=setup.document.edited({key: stand_in}))
    if setup.trainer.code != "transformers":
        return setup, notes, followed

    origin = file.path
    for other in beside if setup.trainer.name != ACCELERATE else ():
        if (launcher := _alone(other)) and launcher.trainer.name == ACCELERATE:
            setup = replace(setup, accelerate=launcher.document)
            origin = origin if setup.value("deepspeed") else other.path
    with refusing(file.path):
        named = setup.reading.keys.get("derived.deepspeed")
    if given := [other for other in beside if deepspeed.recognises(other)]:
        config, written = deepspeed.read(given[-1]), given[-1].json
    elif isinstance(named, Mapping):
        config, written = deepspeed_config(named, file.path), named
    elif not named:
        return setup, notes, followed
    elif other := follow(named, origin):
        if not deepspeed.recognises(other):
            raise other.refusal(f"{file.path.name} names it as DeepSpeed's configuration, which it is not")
        config, written = deepspeed.read(other), other.json
    else:
        config, written = _by_name(file, str(named)), None
        notes.append(f"{named} was not found, so it is read by its name, as: {config.summary[0]}")
    return replace(setup, deepspeed=config, deepspeed_keys=written or {}), notes, followed


def _alone(file: SourceFile) -> Setup | None:
    try:
        keys = _keys(file)
    except ScenarioError:  # a log may well quote a trainer's keys
        return None
    if not keys or _is_simdists(keys) or _OTHER_FILES & set(keys) or not (trainer := trainer_of(keys)):
        return None
    document, recipe = Document.of(keys, trainer.aliases), _RECIPE.search(file.plain)
    # In `dpo/config_full.yaml`, the folder says what the file is for.
    folder = f"{file.path.absolute().parent.name}/" * file.path.name.startswith("config")
    about = {
        "name": folder + file.path.name,
        "keys": " ".join(document.values),
        "nulls": " ".join(key for key, value in keys.items() if value is None),
        "recipe": recipe[1] if recipe else file.path.stem,
    }
    values = {**document.values, **dict(flattened(about, "file."))}
    return Setup(trainer, replace(document, values=values), given=file.given)


def _keys(file: SourceFile) -> dict[str, Any] | None:
    return keys_in(file) if len(file.text) <= MAX_BYTES and _SIGN.search(file.plain) else None


def _is_simdists(keys: Mapping[str, Any]) -> bool:
    """A scenario with a trainer's key in it by mistake is still a scenario."""
    names_model = isinstance(keys.get("model"), str) and "template" not in keys  # as LLaMA-Factory's v1 does
    return names_model or not _SCENARIO_BLOCKS.isdisjoint(keys)


def _is_a_trainers(file: SourceFile) -> bool:
    setup = _alone(file)
    return bool(setup and setup.trainer.name != ACCELERATE and setup.trainer.code == "transformers")


def _find(name: str, origin: Path) -> Path | None:
    """From the naming file's folder, those above, or the current one; or else beside that file."""
    folder = origin.absolute().parent
    bases = (folder, *folder.parents[:_MOST_LEVELS_UP], Path())
    beside = [] if name.endswith("/config.json") else [folder / Path(name).name]
    try:
        return next(
            (one for one in (*(base / Path(name).expanduser() for base in bases), *beside) if one.is_file()),
            None,
        )
    except (OSError, RuntimeError, ValueError):  # what cannot be a path is no file either
        return None


def _built_in_namesake(folder: str) -> str | None:
    """A model that was downloaded on another machine is usually in a folder of its own name."""
    name = folder.rstrip("/").rpartition("/")[2]
    return name if name != folder and not is_hub_id(folder) and shape_of({"model.name": name}) else None


def _by_name(file: SourceFile, name: str) -> ImportedFile:
    rows = [
        row
        for pattern, row in table("deepspeed_files").items()
        if re.fullmatch(pattern, Path(name).name.lower())
    ]
    zero = {key: value for row in rows for key, value in row.items()}
    if "stage" not in zero:
        raise file.refusal(
            f"it names DeepSpeed's configuration {shown(name)}, which was not found; put that beside it"
        )
    return deepspeed_config({"zero_optimization": zero, "bf16": {"enabled": deepspeed.AUTO}})


def _summary(setup: Setup, reading: Reading) -> tuple[str, ...]:
    keys = reading.keys
    wording = {
        "model.name": "{}",
        "training.objective": "objective {}",
        "training.lora_rank": "LoRA of rank {}",
        "training.base_weights": "frozen weights in {}",
        "training.precision": "{}",
        "training.seq_len": "up to {:,} tokens a sample",
        "training.micro_batch": "micro-batch {}",
        "training.accumulation": "accumulation {}",
        "training.global_batch": "global batch {:,}",
        "training.recompute": "recompute {}",
    }
    parts = [words.format(keys[key]) for key, words in wording.items() if keys.get(key, "none") != "none"]
    library = "DeepSpeed" if keys["software.framework"] == "deepspeed" else "FSDP"
    parts += [f"{library} {keys['sync.sharding']}"] if keys["sync.sharding"] != "none" else []
    parts += ["offloading"] if keys.get("training.offload") or keys.get("training.offload_weights") else []
    parts += [f"{counted(keys[NODES], 'node')} of {keys[NODE_SIZE]}"] if NODES in keys else []
    return (f"Read as for {setup.trainer.title}: {', '.join(parts)}.",)
