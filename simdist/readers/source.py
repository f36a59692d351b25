"""A file that may be of any kind."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from simdist.scenario.errors import Problem, ScenarioError

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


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
    def json(self) -> Any:
        """None unless the whole file is JSON."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None

    def refusal(self, cause: str) -> ScenarioError:
        return ScenarioError(Problem("", cause, str(self.path)))


def open_source(path: Path) -> SourceFile:
    import gzip

    content = path.read_bytes()
    return SourceFile(path, (gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content).decode())
