import codecs
import json

import pytest

from simdist import ScenarioError
from simdist.errors import refusing
from simdist.files.text import read_text
from simdist.files.yaml_reader import MAX_BYTES, document_in

TEXT = "name: café\nmodel: vgg16\ncluster:\n  nodes: 4\n"
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 9))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "s.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with refusing(path):
            text = read_text(path, MAX_BYTES)
        return document_in(text, path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace(" ", "\u00a0").encode(),
    ],
)
def test_every_way_of_saving_gives_the_same_values_and_lines(read, content):
    document = read(content)
    assert document == {"name": "café", "model": "vgg16", "cluster": {"nodes": "4"}}
    assert document["cluster"].places["nodes"].endswith("s.yaml:4")


def test_json_with_tabs_and_escapes(read):
    document = {"name": "\N{ROCKET}", "seed": None}
    assert read(json.dumps(document, indent="\t", separators=(",", ":"))) == document


def test_a_merge_fills_in_only_what_is_not_given(read):
    assert read("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")["b"] == {"x": "1", "y": "3"}


def test_a_tag_constructs_nothing(read):
    assert read("name: !!python/object/apply:os.getcwd []") == {"name": []}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("", "empty", id="empty"),
        pytest.param("# only a comment\n", "empty", id="comment"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0", "binary", id="binary"),
        pytest.param("- model\n", "not a scenario", id="list"),
        pytest.param("a,b\n1,2\n", "not a scenario", id="csv"),
        pytest.param("a: 1\nb: 2\na: 3\n", r"s.yaml:3: a: given twice; first at .*s.yaml:1", id="twice"),
        pytest.param("a:\n\tb: 1\n", "s.yaml:2: not valid YAML: a tab", id="tab"),
        pytest.param("a: b: c\n", "s.yaml:1: .*in quotes", id="colon"),
        pytest.param("a: {b: 1\nc: 2\n", "from line 1", id="unclosed"),
        pytest.param("a: 1\n---\nb: 2\n", "one scenario", id="two documents"),
        pytest.param("a: &a [*a]\n", "contains itself", id="cycle"),
        pytest.param("a: " + "[" * 30 + "]" * 30, "more than 20 deep", id="deep"),
        pytest.param("- " * 5000, "more than 20 deep", id="deeper than the stack"),
        pytest.param(LAUGHS, "100,000 values", id="aliases"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_a_file_that_is_no_scenario_gets_one_clear_line(read, content, message):
    with pytest.raises(ScenarioError, match=message) as caught:
        read(content)
    assert len(str(caught.value).splitlines()) == 1
