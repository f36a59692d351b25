"""The benchmark still runs. No figure of it is judged here."""

import subprocess
import sys

import pytest

from benchmarks import cases

pytest.importorskip("resource")


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.speed", "--runs", "1", *arguments]
    return subprocess.run(command, cwd=cases.ROOT, capture_output=True, text=True, check=False)


def test_a_chosen_row_is_printed_without_its_target():
    done = benchmark("a CNN on one node", "--through", "library", "--through", "command")
    _header, _rule, row = (line.split("|")[1:-1] for line in done.stdout.splitlines() if "|" in line)
    assert done.returncode == 0 and [bool(cell.strip()) for cell in row] == [True, True, True, False, True]
    assert "target" in done.stderr and "target" not in done.stdout


def test_a_word_that_chooses_nothing_fails():
    assert benchmark("no such row").returncode == 1


def test_every_row_is_in_the_docs_under_its_name():
    tables = (table.splitlines()[2:] for table in benchmark("--list").stdout.split("\n\n"))
    names = {row.strip("| ") for rows in tables for row in rows} - {"llm-analysis"}
    page = (cases.ROOT / "docs" / "speed.md").read_text(encoding="utf-8")
    assert names and [name for name in names if f"\n| {name} |" not in page] == []
