"""The values of a file of JSON lines, or of a JSON array, one at a time: the file is never held whole."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from simdist.files.text import ends_early
from simdist.formatting import format_count
from simdist.workers import Progress

_LONGEST_RECORD = 2**26  # characters
_LONGEST_FIRST_RECORD = 2**22  # a profiler's trace is one value of any size
_CHUNK = 2**20
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x00\x1a]*")  # arrays and marks recur where files were joined


def first_record(path: Path) -> Any:
    """None unless the file begins with a JSON value of modest size. Faults further on do not matter."""
    with suppress(ValueError):
        return next(records(path, longest=_LONGEST_FIRST_RECORD, errors="replace"), None)
    return None


def records(
    path: Path, progress: Progress | None = None, longest: int = _LONGEST_RECORD, errors: str = "strict"
) -> Iterator[Any]:
    """Of a plain or gzipped file. Raises `ValueError` at its first fault, or a value that is too long.

    `progress` is told the megabytes read.
    """
    try:
        with path.open("rb") as saved:
            stream = gzip.GzipFile(fileobj=saved) if saved.peek(2).startswith(b"\x1f\x8b") else saved
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text, size = io.TextIOWrapper(stream, encoding, errors), path.stat().st_size

            def read(characters: int) -> str:
                if progress:
                    progress(saved.tell() // 10**6, size // 10**6)
                return text.read(characters)

            yield from _values(read, longest)
    except UnicodeError:
        raise ValueError("not Unicode text, as JSON must be; save it as UTF-8") from None
    except EOFError:
        raise ValueError("cut short: its gzip data stops in the middle; copy the whole file") from None
    except (OSError, zlib.error) as error:
        raise ValueError(f"cannot be read: {error}") from None
    except RecursionError:
        raise ValueError("its JSON nests too deep") from None


def _values(read: Callable[[int], str], longest: int) -> Iterator[Any]:
    decode = json.JSONDecoder().raw_decode
    text, start, lines_before, open_arrays = "", 0, 0, 0
    while True:
        between = _BETWEEN.match(text, start)
        assert between
        start, open_arrays = between.end(), open_arrays + between[0].count("[") - between[0].count("]")
        try:
            value, start = decode(text, start)
        except json.JSONDecodeError as error:
            if not ends_early(error):
                raise ValueError(f"not valid JSON at line {lines_before + error.lineno}") from None
            if len(text) - start > longest:
                raise ValueError(f"a sample has over {format_count(longest)} characters") from None
            if not (more := read(max(_CHUNK, len(text) - start))):
                break
            text, start, lines_before = text[start:] + more, 0, lines_before + text.count("\n", 0, start)
        else:
            yield value
    if open_arrays or start < len(text):
        line = lines_before + text.count("\n", 0, start) + 1
        raise ValueError(f"cut short: its JSON stops in the middle, at line {line}; copy the whole file")
