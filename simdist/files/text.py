"""A user's file as text, however it was saved, and whatever kind of file it turns out to be."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from simdist.errors import ScenarioError, refusal, refusing
from simdist.formatting import format_size

MAX_BYTES = 2 * 2**30  # as saved, and once unpacked
_MAX_EXPANSION = 200  # profiler traces shrink about 20 times
ALWAYS_UNPACKED_BYTES = 64 * 2**20  # however well it packed
MAX_DEPTH = 64
_CHUNK_BYTES = 2**20
_SAMPLE_LENGTH = 2**16
_MOST_CONTROL_SHARE = 0.05  # random bytes have 0.09

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]  # the last fits any bytes
_NOT_TEXT = {
    rb"PK\x03\x04": "a workbook or a zip archive; save it as text or CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as text or CSV",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.){257}ustar[\0 ]": "an archive; unpack it first",
    rb"%PDF-": "a PDF document",
}
_CONTROL = re.compile(r"\x00{2,}|[\x01-\x06\x0e-\x19\x1c-\x1f]")  # not those that terminals use
_FENCE = re.compile(r"^```[^\r\n]*", re.MULTILINE)
_HOLE = re.compile(r"\x00{4,}")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]{0,12}\s*")
_TOO_DEEP = f"its JSON nests more than {MAX_DEPTH} deep"


def read_text(path: Path, most_bytes: int) -> str:
    """The text without byte-order marks and NULs, with its own line ends. Raises `ValueError` if none."""
    return _as_text(_read_bytes(path, most_bytes))


@dataclass(frozen=True)
class SourceFile:
    """Another tool's file, as text, lines or JSON."""

    path: Path
    text: str
    given: Mapping[str, Any] = field(default_factory=dict)  # the user's dotted keys, as hints

    @cached_property
    def lines(self) -> list[str]:
        """Without colour codes. A progress bar's carriage returns end lines too."""
        return _ESCAPE.sub("", self.text).splitlines()

    @cached_property
    def plain(self) -> str:
        """`lines` as one text, to search."""
        return "".join(f"{line}\n" for line in self.lines)

    @property
    def json(self) -> Any:
        """None unless the whole file is JSON."""
        return self._parsed[0]

    @property
    def json_fault(self) -> str | None:
        """Why a file that begins like a JSON document is none."""
        return self._parsed[1]

    def refusal(self, cause: str) -> ScenarioError:
        """The error to raise for a fault in this file."""
        return refusal(self.path, cause)

    @cached_property
    def _parsed(self) -> tuple[Any, str | None]:
        try:
            value = json.loads(self.text, strict=False)  # profilers leave control characters in names
        except RecursionError:
            raise self.refusal(_TOO_DEEP) from None
        except ValueError as error:
            if not isinstance(error, json.JSONDecodeError) or not _meant_as_json(error):
                return None, None
            if ends_early(error):
                raise self.refusal("cut short: its JSON stops in the middle; copy the whole file") from None
            return None, f"not valid JSON at line {error.lineno}, column {error.colno}"
        if _nests_too_deep(value):
            raise self.refusal(_TOO_DEEP)
        return value, None


def open_source(path: Path, given: Mapping[str, Any] | None = None) -> SourceFile:
    """The file, unpacked if it is gzip. Raises `ScenarioError` for one that no reader could use."""
    with refusing(path):
        file = SourceFile(path, _as_text(_unpacked(_read_bytes(path, MAX_BYTES))), given or {})
    _ = file.json  # a JSON file that is cut short must not pass for a log
    return file


def value_at(document: Any, dotted: str, absent: Any = None) -> Any:
    """The value at a dotted key in JSON of any shape, or else `absent`."""
    for key in dotted.split("."):
        if not isinstance(document, Mapping) or key not in document:
            return absent
        document = document[key]
    return document


def _read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = None if path.stat().st_size > most_bytes else _read_at_most(file, most_bytes)
    except OSError as error:
        cause = "it is a folder, not a file" if isinstance(error, IsADirectoryError) else error.strerror
        raise ValueError(f"cannot be read: {cause}") from None
    if content is None:
        raise ValueError(f"larger than the limit of {format_size(most_bytes, binary=True)} for such a file")
    return content


def _read_at_most(stream: io.BufferedIOBase, most_bytes: int) -> bytes | None:
    """All of `stream`, or None if it holds more. A pipe or an archive does not tell its size beforehand."""
    content = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        content.write(chunk)
        if content.tell() > most_bytes:
            return None
    return content.getvalue()


def _as_text(content: bytes) -> str:
    from charset_normalizer import from_bytes

    for signature, what in _NOT_TEXT.items():
        if re.match(signature, content):
            raise ValueError(f"not a text file, but {what}")
    # With no sample to score, the first encoding that fits wins. Scores misread short files, and a lone `€`.
    matches = from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    sample = str(matches[0])[:_SAMPLE_LENGTH]
    if len(_CONTROL.findall(sample)) > _MOST_CONTROL_SHARE * len(_HOLE.sub("", sample)):
        raise ValueError("not a text file, but binary data")
    text = _tidied(str(matches[0]))
    if not text or text.isspace():
        raise ValueError("the file is empty")
    return text


def _tidied(text: str) -> str:
    if "\0" in text:
        # A crash leaves a run of NULs in place of lost text, whose two sides must not join.
        text = _HOLE.sub("\n", text).replace("\0", "")
    # Joined files have marks inside, web pages give no-break spaces, and Ctrl-Z ends old Windows files.
    text = text.replace("\ufeff", "").replace("\u00a0", " ").rstrip("\x1a")
    return _FENCE.sub("", text) if text.startswith("```") else text  # copied from a chat or a page


def _unpacked(content: bytes) -> bytes:
    if not content.startswith(b"\x1f\x8b"):
        return content
    most_bytes = min(MAX_BYTES, max(ALWAYS_UNPACKED_BYTES, _MAX_EXPANSION * len(content)))
    try:
        unpacked = _read_at_most(gzip.GzipFile(fileobj=io.BytesIO(content)), most_bytes)
    except EOFError:
        raise ValueError("cut short: its gzip data stops in the middle; copy the whole file") from None
    except (OSError, zlib.error):
        raise ValueError("its gzip data is damaged") from None
    if unpacked is None:
        limit = format_size(most_bytes, binary=True)
        raise ValueError(f"unpacks to more than {limit}, the limit for a gzip file of its size")
    return unpacked


def _meant_as_json(error: json.JSONDecodeError) -> bool:
    """A log with an object on each line is not: its first value is whole."""
    return bool(_JSON_START.match(error.doc)) and error.msg != "Extra data"


def ends_early(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend the fault."""
    return error.msg.startswith("Unterminated") or bool(_UNFINISHED_VALUE.fullmatch(error.doc, error.pos))


def _nests_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
    return bool(level)
