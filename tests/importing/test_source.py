import gzip

import pytest

from simdist import ScenarioError
from simdist.files import text

DOCUMENT = '{"name": "caf\\u00e9", "sizes": [1.5e-3, -2, true, null], "block": {}}'


@pytest.fixture
def opened(tmp_path):
    def opened(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return text.open_source(tmp_path / "file")

    return opened


def test_gzip_is_known_by_its_content_and_may_hold_any_encoding(opened):
    assert opened(gzip.compress(DOCUMENT.encode("utf-16"))).json["name"] == "café"


def test_json_cut_anywhere_is_called_cut_short(opened):
    for length in range(2, len(DOCUMENT)):
        with pytest.raises(ScenarioError, match="cut short"):
            opened(DOCUMENT[:length])


def test_gzip_cut_anywhere_is_called_cut_short(opened):
    packed = gzip.compress(DOCUMENT.encode())
    for length in range(2, len(packed)):
        with pytest.raises(ScenarioError, match="cut short"):
            opened(packed[:length])


@pytest.mark.parametrize("log", ['{"loss": 2}\n{"loss": 1', "{'loss': 2}", "[1,0]<stdout>: step 1", "[0] {"])
def test_a_log_that_begins_with_a_bracket_is_not_broken_json(opened, log):
    assert (opened(log).json, opened(log).json_fault) == (None, None)


def test_a_slip_inside_json_is_located(opened):
    assert opened('{"a": 1\n "b": 2}').json_fault == "not valid JSON at line 2, column 2"


def test_nesting_is_read_up_to_the_limit(opened):
    assert opened("[" * 64 + "]" * 64).json
    for depth in (65, 100_000):
        with pytest.raises(ScenarioError, match="more than 64 deep"):
            opened("[" * depth + "]" * depth)


def test_gzip_may_not_expand_without_bound(opened, monkeypatch):
    monkeypatch.setattr(text, "ALWAYS_UNPACKED_BYTES", 2**20)
    assert len(opened(gzip.compress(b"x" * 2**20)).text) == 2**20
    with pytest.raises(ScenarioError, match="unpacks to more than 1 MiB"):
        opened(gzip.compress(b"x" * 2**21))


def test_damaged_gzip_is_refused(opened):
    with pytest.raises(ScenarioError, match="damaged"):
        opened(gzip.compress(DOCUMENT.encode())[:-8] + bytes(8))
