"""Samples of unlike lengths: how long a padded batch is, and how long a step waits for its longest."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from simdist.engine.ops import Floats, Ints
from simdist.errors import Problem, ScenarioError
from simdist.files.fingerprints import until_changed
from simdist.files.text import open_source
from simdist.formatting import shown
from simdist.job.notes import Notes
from simdist.models.layer import Architecture
from simdist.models.transformer import Transformer
from simdist.scenario.schema import Training
from simdist.scenario.settings import LENGTHS

_NOTABLY_CUT = 0.1
_MOST_BINS, _MOST_CELLS = 256, 2**18  # of one pass's time, and of a whole step's


@dataclass(frozen=True, eq=False)
class Lengths:
    """Each length that occurs, from the shortest up, and how many samples have it."""

    tokens: Ints
    counts: Ints

    @cached_property
    def samples(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def mean(self) -> float:
        return float(self.tokens @ (self.counts / self.samples))

    @property
    def around_a_token(self) -> int:
        """The mean length of the sample that a token, drawn at random, is in."""
        return round(float(np.average(self.tokens, weights=self.tokens * self.counts)))

    def cut(self, most: int) -> "Lengths":
        """With the longer samples cut short."""
        tokens, places = np.unique(self.tokens.clip(max=most), return_inverse=True)
        return Lengths(tokens, np.bincount(places, self.counts).astype(int))

    def chances(self, batch: int) -> Floats:
        """That the longest of so many samples, drawn at random, has each length."""
        return np.asarray(np.diff((self.counts.cumsum() / self.samples) ** batch, prepend=0.0))


def cut_lengths(training: Training, model: Architecture, notes: Notes) -> Lengths | None:
    """Of a filled block; None unless they are given for a transformer. A bad file raises `ScenarioError`."""
    if not (isinstance(model, Transformer) and model.training_defaults.seq_len and training.seq_len):
        notes.unused("training", training, "lengths packing pad_to_seq_len", "on this model")
        return None
    if not (given := training.lengths):
        return None
    whole = _whole(given)
    if (cut := whole.counts[whole.tokens > training.seq_len].sum() / whole.samples) > _NOTABLY_CUT:
        notes.warn(f"{cut:.0%} of the samples are longer than training.seq_len, and are cut short.")
    return whole.cut(training.seq_len)


def longest_sample(training: Training) -> int | None:
    """In tokens, if the lengths are given and rows are not packed. A bad file raises `ScenarioError`."""
    return int(_whole(training.lengths).tokens[-1]) if training.lengths and not training.packing else None


def _whole(given: str | tuple[int, ...]) -> Lengths:
    return _in_file(given) if isinstance(given, str) else _counted(given)


def _in_file(given: str) -> Lengths:
    try:
        return _read(Path(given))
    except ScenarioError as error:
        raise ScenarioError(*(Problem(LENGTHS, str(one)) for one in error.problems)) from None


def slowest_sum(seconds: Floats, chances: Floats, passes: int, ranks: int) -> float:
    """The mean time of the slowest of so many ranks, each of which draws so many passes."""
    least, spread = float(seconds.min()), float(np.ptp(seconds))
    if not spread:
        return passes * least
    # Each time is shared between the two nearest points of a grid, which keeps the mean.
    bins = max(min(_MOST_BINS, _MOST_CELLS // passes), 1)
    place = (seconds - least) / spread * bins
    below = place.astype(int).clip(max=bins - 1)
    one = np.bincount(below, chances * (below + 1 - place), bins + 1)
    one += np.bincount(below + 1, chances * (place - below), bins + 1)
    size = passes * bins + 1
    at_most = np.fft.irfft(np.fft.rfft(one, size) ** passes, size).cumsum().clip(0, 1)
    return passes * least + float((1 - at_most[:-1] ** ranks).sum()) * spread / bins


@lru_cache(maxsize=8)
def _counted(lengths: tuple[int, ...]) -> Lengths:
    return Lengths(*np.unique(lengths, return_counts=True))


@until_changed
def _read(path: Path) -> Lengths:
    """A spreadsheet may have added a heading or quotations, and pandas a fraction of 0."""
    file = open_source(path)
    lengths = []
    for number, line in enumerate(file.text.splitlines(), 1):
        word = line.strip(" \t\"',;").removesuffix(".0")
        if word.isascii() and word.isdecimal() and len(word) < 10:
            lengths.append(int(word))
        elif word and not word.startswith("#") and (lengths or word[0] in "0123456789[-"):
            raise file.refusal(f"line {number}: expected one whole number of tokens, not {shown(line)}")
    if not any(lengths):
        raise file.refusal("it has no lengths; `simdist import` counts those of a data set")
    return Lengths(*np.unique([one for one in lengths if one], return_counts=True))
