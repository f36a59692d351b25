import shlex

import pytest
from typer.testing import CliRunner

from simdist.cli import application


@pytest.fixture
def simdist(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(arguments, status=0):
        result = CliRunner().invoke(application(), shlex.split(arguments), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
