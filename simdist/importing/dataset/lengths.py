"""Counts the tokens of each sample in a file of training data."""

from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from simdist.advice import importing_again
from simdist.errors import ScenarioError, refusal
from simdist.formatting import counted, format_count
from simdist.importing.dataset.formats import FIELDS, PAIRS, Chat, Content, described, format_of, has_media
from simdist.importing.dataset.records import first_record, records
from simdist.importing.dataset.tokenizer import ModelTokenizer, TokenizerError
from simdist.importing.imported_file import ImportedFile
from simdist.workers import Progress

_BATCH_CHARACTERS = 2**20  # enough to occupy the tokenizer's threads
_BATCH_SAMPLES = 2**12


def is_dataset(path: Path) -> bool:
    """Whether the file begins with a sample. A pipe is left unread."""
    with suppress(OSError, ValueError):
        return path.is_file() and format_of(first_record(path)) is not None
    return False


def read_dataset(path: Path, keys: Mapping[str, Any], progress: Progress | None = None) -> ImportedFile:
    """The lengths, by the tokenizer of the model in the scenario's dotted `keys`. Raises `ScenarioError`."""
    tally = _Tally(ModelTokenizer(keys))
    try:
        for record in records(path, progress):
            tally.add(record)
        tally.flush()
    except ScenarioError:
        raise
    except (ValueError, TokenizerError) as error:
        raise refusal(path, str(error)) from None
    kept = array("L", filter(None, tally.lengths))
    if not (lengths := np.asarray(kept)).size:
        raise refusal(path, "every sample is empty")
    facts: dict[str, Any] = {
        "format": " and ".join(sorted(tally.formats)),
        "samples": lengths.size,
        "tokens": int(lengths.sum()),
        "mean_tokens": float(lengths.mean()),
        "median_tokens": float(np.median(lengths)),
        "longest_tokens": int(lengths.max()),
        "tokenizer": str(tally.tokenizer.source) if tally.has_text else None,
    }
    summary = list(_summary(facts))
    if (cap := keys.get("training.seq_len")) and (cut := int((lengths > cap).sum())):
        summary.append(f"training.seq_len cuts {counted(cut, 'sample')} to {cap:,} tokens.")
    # Without epochs, it would begin a run that has no length.
    settings = {"run.dataset_samples": lengths.size} if keys.get("run.epochs") else {}
    warnings = tuple(_warnings(tally, len(tally.lengths) - len(kept), keys))
    return ImportedFile("dataset", tuple(summary), facts, settings, lengths=kept, warnings=warnings)


@dataclass
class _Tally:
    """Holds only a batch of text at a time."""

    tokenizer: ModelTokenizer
    lengths: "array[int]" = field(default_factory=lambda: array("L"))
    formats: set[str] = field(default_factory=set)
    with_media: int = 0
    has_text: bool = False
    _texts: list[tuple[int, str]] = field(default_factory=list)  # each with its sample's index
    _chats: list[tuple[int, str]] = field(default_factory=list)
    _characters: int = 0

    def add(self, record: Any) -> None:
        self.lengths.append(0)
        try:
            if not (layout := format_of(record)):
                raise ValueError(f"expected {FIELDS}, not {described(record)}")
            for content in layout.contents(record):
                self._queue(content)
        except ScenarioError:
            raise
        except ValueError as error:
            raise ValueError(f"sample {len(self.lengths):,}: {error}") from None
        self.formats.add(layout.name)
        self.with_media += has_media(record)
        if self._characters > _BATCH_CHARACTERS or len(self._texts) + len(self._chats) > _BATCH_SAMPLES:
            self.flush()

    def flush(self) -> None:
        tokenizer = self.tokenizer
        for queue, count in (
            (self._texts, tokenizer.lengths_of_texts),
            (self._chats, tokenizer.lengths_of_chats),
        ):
            for (index, _), length in zip(queue, count([text for _, text in queue]), strict=True):
                self.lengths[index] = max(self.lengths[index], length)
            queue.clear()
        self._characters = 0

    def _queue(self, content: Content) -> None:
        if isinstance(content, int):
            self.lengths[-1] = content
        elif content.messages if isinstance(content, Chat) else content:
            is_text = isinstance(content, str)
            text = content if isinstance(content, str) else self.tokenizer.render(content)
            (self._texts if is_text else self._chats).append((len(self.lengths) - 1, text))
            self._characters, self.has_text = self._characters + len(text), True


def _summary(facts: Mapping[str, Any]) -> Iterator[str]:
    by = f", by the tokenizer of {facts['tokenizer']}" if facts["tokenizer"] else ""
    samples, tokens = counted(facts["samples"], "sample"), format_count(facts["tokens"])
    yield f"{samples} of {facts['format']}: {tokens} tokens{by}."
    yield (
        f"The mean is {facts['mean_tokens']:,.0f} tokens, the median {facts['median_tokens']:,.0f} "
        f"and the longest {facts['longest_tokens']:,}."
    )


def _warnings(tally: _Tally, empty: int, keys: Mapping[str, Any]) -> Iterator[str]:
    if PAIRS.name in tally.formats and keys.get("training.objective") in (None, "plain"):
        yield (
            "Each pair is counted as its longer side, and costed as one sequence. For both, add "
            f"{importing_again({'training.objective': 'dpo'})}, or `pairs` if there is no reference model."
        )
    if tally.tokenizer.lacks_template:
        yield (
            "The model has no chat template, so each message is counted with its role and an end token. "
            "A trainer's own template may add some tens of tokens to a sample."
        )
    if tally.with_media:
        yield f"The images, video or sound of {counted(tally.with_media, 'sample')} are not counted."
    if empty:
        yield f"Left out: {counted(empty, 'empty sample')}."
