"""One file, read through `import_files`."""

import tempfile
from pathlib import Path

import pytest

from simdist import ScenarioError, import_files

_FOLDER = tempfile.TemporaryDirectory()


def read_file(path, given=None):
    return import_files(path, given).files[path]


def read_text(text, given=None, name="saved.txt"):
    (path := Path(_FOLDER.name, name)).write_text(text, encoding="utf-8")
    return read_file(path, given)


def refusal(text):
    """The cause, once it is seen that the refusal is a single problem and names the file."""
    with pytest.raises(ScenarioError) as refused:
        read_text(text)
    (problem,) = refused.value.problems
    assert "saved.txt" in problem.where
    return problem.cause
