"""A file that may be of any kind."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from simdist.scenario.errors import ScenarioError, refusal
from simdist.scenario.text import decode, read_at_most, read_bytes
from simdist.scenario.words import format_size

MAX_BYTES = 2 * 2**30  # as saved, and once unpacked
MAX_EXPANSION = 200  # profiler traces shrink about 20 times
ALWAYS_UNPACKED_BYTES = 64 * 2**20  # however well it packed
MAX_DEPTH = 64

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]{0,8}\s*")
_TOO_DEEP = f"its JSON nests more than {MAX_DEPTH} deep"


@dataclass(frozen=True)
class SourceFile:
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
            if _ends_early(error):
                raise self.refusal("cut short: its JSON stops in the middle; copy the whole file") from None
            return None, f"not valid JSON at line {error.lineno}, column {error.colno}"
        if _nests_too_deep(value):
            raise self.refusal(_TOO_DEEP)
        return value, None


def open_source(path: Path, given: Mapping[str, Any] | None = None) -> SourceFile:
    """Raises `ScenarioError` for a file that no reader could use."""
    try:
        file = SourceFile(path, decode(_unpacked(read_bytes(path, MAX_BYTES))), given or {})
    except ValueError as error:
        raise refusal(path, str(error)) from None
    _ = file.json  # a JSON file that is cut short must not pass for a log
    return file


def value_at(document: Any, dotted: str, absent: Any = None) -> Any:
    """In JSON of any shape."""
    for key in dotted.split("."):
        if not isinstance(document, Mapping) or key not in document:
            return absent
        document = document[key]
    return document


def _unpacked(content: bytes) -> bytes:
    if not content.startswith(b"\x1f\x8b"):
        return content
    most_bytes = min(MAX_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * len(content)))
    try:
        unpacked = read_at_most(gzip.GzipFile(fileobj=io.BytesIO(content)), most_bytes)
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


def _ends_early(error: json.JSONDecodeError) -> bool:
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
