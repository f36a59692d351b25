"""Writes the files that cases name. A file's size is in its name, and its content is seeded."""

import csv
import json
import random
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.cases import ROOT, Case

_STEPS_TRACED, _EVENTS_IN_A_PASS = 5, 14


def write_inputs(case: Case) -> None:
    """Those that it names and the current folder lacks."""
    for pattern, write in WRITERS.items():
        for match in re.finditer(pattern, repr((case.subject, case.options))):
            if not (path := Path(match[0])).exists():
                write(path, *map(int, match.groups()))


def capture_command(layers: int | str, out: Path | str) -> list[str]:
    """Of a GPT under DDP on 64 GPUs."""
    script = ["python", str(ROOT / "tests/capture/scripts/gpt.py"), "--layers", str(layers)]
    return ["capture", "--gpus", "64", "--gpu", "h100-sxm", "-o", str(out), "--", *script]


def _capture(path: Path, layers: int) -> None:
    command = [sys.executable, "-m", "simdist", *capture_command(layers, path)]
    subprocess.run(command, check=True, capture_output=True)


def _lengths(path: Path, samples: int) -> None:
    draw = random.Random(0).lognormvariate
    path.write_text("".join(f"{1 + int(draw(6, 1))}\n" for _ in range(samples)))


def _runs(path: Path, count: int) -> None:
    """A sample of the published transformers."""
    with (ROOT / "simdist/studies/validate/data/transformers.csv").open(newline="") as published:
        header, *rows = csv.reader(published)
    with path.open("w", newline="") as out:
        csv.writer(out).writerows([header, *random.Random(count).sample(rows, count)])


def _log(path: Path, steps: int) -> None:
    """Megatron's, with its last iteration repeated."""
    lines = (ROOT / "tests/importing/samples/log-megatron.txt").read_text().splitlines()
    iteration = re.compile(r"iteration +\d+/ *\d+")
    timed = [line for line in lines if iteration.search(line)]
    more = (iteration.sub(f"iteration {step:8}/{steps:8}", timed[-1]) for step in range(1, steps + 1))
    path.write_text("\n".join([*lines[: lines.index(timed[0])], *more, ""]))


def _trace(path: Path, events: int) -> None:
    from tests.support.traces import recorded

    passes = events // (_STEPS_TRACED * _EVENTS_IN_A_PASS)
    path.write_text(json.dumps(recorded(_STEPS_TRACED, passes=passes), indent=1))


def _sentences(count: int) -> list[str]:
    """Of 20 to 200 words, which recur by Zipf's law."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 9))) for _ in range(20_000)]
    text = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=10**6)
    starts = draw.choices(range(len(text) - 200), k=count)
    return [" ".join(text[start : start + draw.randint(20, 200)]) for start in starts]


def _chats(path: Path, count: int) -> None:
    sentences = iter(_sentences(2 * count))
    chats = (
        [{"role": role, "content": next(sentences)} for role in ("user", "assistant")] for _ in range(count)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def _tokenizer(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    folder.mkdir()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_sentences(2000), show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for one in messages %}<{{ one.role }}>\n{{ one.content }}</s>\n{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))


WRITERS: dict[str, Callable[..., None]] = {
    r"captured-(\d+)\.yaml": _capture,
    r"lengths-(\d+)\.txt": _lengths,
    r"runs-(\d+)\.csv": _runs,
    r"log-(\d+)\.txt": _log,
    r"trace-(\d+)\.json": _trace,
    r"chats-(\d+)\.jsonl": _chats,
    r"tokenizer": _tokenizer,
}
