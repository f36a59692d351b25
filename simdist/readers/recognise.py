"""Which tool wrote a file, going by its content alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from simdist.readers import hf_config, pipedream, trace
from simdist.readers.found import Found
from simdist.readers.source import SourceFile, open_source


class Reader(Protocol):
    """A module that knows one tool's files. It may recognise a lookalike, so as to refuse it by name."""

    def recognises(self, file: SourceFile) -> bool: ...

    def read(self, file: SourceFile) -> Found: ...


# The first that recognises a file reads it.
READERS: list[Reader] = [
    # JSON
    trace,
    hf_config,
    # text
    pipedream,
]


def read_file(path: Path, given: Mapping[str, Any] | None = None) -> Found:
    """`given` holds dotted keys that settle what the file leaves open. Raises `ScenarioError`."""
    file = open_source(path, given)
    for reader in READERS:
        if reader.recognises(file):
            return reader.read(file)
    raise file.refusal("not a file that simdist can import; `simdist import --help` lists the kinds")
