"""Whatever the reader: a real file ends in a prediction, and a damaged one in a result or a clear refusal."""

import csv
import json
import random
import re
from pathlib import Path

import pytest

from simdist import ScenarioError, import_files, predict
from simdist.files.yaml_reader import parse
from simdist.importing.saving import scenario_text

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())
INDEX = Path(__file__).parents[3] / "shared" / "inputs" / "index.csv"
ROWS = list(csv.DictReader(INDEX.read_text().splitlines())) if INDEX.exists() else []
KINDS = {
    "nvidia-smi-topo": "topology",
    "rocm-smi-topo": "topology",
    "p2p-bandwidth": "p2p",
    "ib_write_bw": "ib-write-bw",
    "kineto-trace": "trace",
}
# Not what they seem, or of a kind that simdist does not read. None may be mistaken for something else.
REFUSED = ("lookalike",)
MUTANTS = 60

STAND_INS = {"model": "gpt2", "cluster.gpu": "a100-80gb-sxm"}
NUMBER = re.compile(r"\d+(\.\d+)?")
BAD_NUMBERS = [
    "0",
    "0.0",
    "-1",
    "-0.5",
    "nan",
    "inf",
    "1e308",
    "1e999",
    "1e-320",
    "9" * 30,
    "9" * 5000,
    "7",
    "",
]
BAD_VALUES = [None, True, "text", [], {}, [1], {"a": 1}, 0, -1, 0.5, 1e308, 10**400, float("nan")]
RATES = ("step_s", "samples_per_s", "bytes_per_s", "peak_bus_bytes_per_s", "min_bytes_per_s", "ranks", "gpus")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_a_real_file_is_recognised_and_what_is_written_predicts(row, tmp_path):
    path = INDEX.parent / row["file"]
    if any(name in row["file"] for name in REFUSED):
        with pytest.raises(ScenarioError, match=re.escape(path.name)):
            import_files(path)
        return
    imported = import_files(path)
    assert imported.to_dicts()[0]["kind"] == KINDS.get(row["kind"], row["kind"])
    written = imported.write(tmp_path / "imported.yaml")
    assert written.problems == ()
    job = {"include": str(written.paths[0])} | {key: STAND_INS[key] for key in written.missing}
    if "training.global_batch" in imported.merged.values and "model" in written.missing:
        job["training.micro_batch"] = imported.merged.values.get(
            "training.micro_batch", 64
        )  # few passes are quick
    assert predict(job).step_s > 0


def with_damaged_lines(text, chance):
    lines = text.splitlines(keepends=True)
    one, other = chance.randrange(len(lines)), chance.randrange(len(lines))
    match chance.randrange(4):
        case 0:
            return text[: chance.randrange(len(text))]
        case 1:
            del lines[one]
        case 2:
            lines.insert(other, lines[one])
        case 3:
            lines[one], lines[other] = lines[other], lines[one]
    return "".join(lines)


def with_a_bad_number(text, chance):
    """In one place, or wherever that number stands."""
    target, bad = chance.choice(list(NUMBER.finditer(text))), chance.choice(BAD_NUMBERS)
    if chance.random() < 0.5:
        return text[: target.start()] + bad + text[target.end() :]
    return NUMBER.sub(lambda result: bad if result[0] == target[0] else result[0], text)


def with_a_bad_value(text, chance):
    document = json.loads(text)
    holder, key = chance.choice(list(places(document)))
    holder[key] = chance.choice(BAD_VALUES)
    return json.dumps(document)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def check(path):
    try:
        imported = import_files(path)
    except ScenarioError as error:
        assert re.fullmatch(rf"{re.escape(str(path))}(:\d+)?: .{{10,400}}", str(error))
        return
    (facts,) = json.loads(json.dumps(imported.to_dicts(), allow_nan=False))
    assert all(facts[name] > 0 for name in RATES if facts.get(name) is not None)
    parse(scenario_text(imported.merged, path.parent), "imported.yaml")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_damaged_file_gives_a_result_or_one_clear_line(sample, tmp_path):
    text, chance = sample.read_text(encoding="utf-8"), random.Random(sample.name)
    assert import_files(sample).files[sample].summary
    damages = [with_damaged_lines, with_a_bad_number, *[with_a_bad_value] * (sample.suffix == ".json")]
    for number in range(MUTANTS):
        path = tmp_path / f"{number}{sample.suffix}"
        path.write_text(chance.choice(damages)(text, chance), encoding="utf-8")
        check(path)
