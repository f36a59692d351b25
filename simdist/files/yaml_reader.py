"""YAML as plain mappings, lists and strings that remember their lines.

Scalars stay text, because only the key knows whether `no`, `1e3` or `2024-01-01` is a word or a number.
No tag is ever constructed, so nothing in a file can run.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from simdist.errors import Problem, ScenarioError, refusal, refusing
from simdist.units import check_list, two_readings

MAX_BYTES = 2**20
_MAX_DEPTH = 20
_MAX_VALUES = 100_000  # counted with aliases expanded

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_TOO_DEEP = f"values nest more than {_MAX_DEPTH} deep, or an alias contains itself"


class LocatedMapping(dict[str, Any]):
    """A mapping, and where each of its keys was written."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}


def document_in(text: str, path: Path) -> LocatedMapping:
    """The mapping in a scenario's file. Raises `ScenarioError` if its `text` holds anything else."""
    document = parse(text, str(path))
    if document is None:
        raise refusal(path, "the file is empty; a scenario needs a model and a cluster")
    if not isinstance(document, LocatedMapping):
        raise refusal(path, "not a scenario: expected lines of `key: value`, such as `model: vgg16`")
    return document


def parse(text: str, origin: str, *, is_foreign: bool = False) -> Any:
    """The one YAML value in `text`. `origin` names the text in places and errors.

    In another program's file, as for PyYAML, a repeated key takes its last value and `[1,000]` is a list.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except (YAMLError, AssertionError, ValueError, OverflowError):  # ruamel on odd directives and escapes
        raise refusal(origin, "not valid YAML text") from None
    except RecursionError:
        raise refusal(origin, _TOO_DEEP) from None
    builder = _Builder(origin, is_foreign)
    value = None if root is None else builder.build(root)
    if builder.duplicates and not is_foreign:
        raise ScenarioError(*dict.fromkeys(builder.duplicates))
    return value


class _Builder:
    """Turns composed nodes into values, within the limits."""

    def __init__(self, origin: str, is_foreign: bool) -> None:
        self.origin, self.is_foreign = origin, is_foreign
        self.values_left = _MAX_VALUES
        self.duplicates: list[Problem] = []

    def build(self, node: Node, path: tuple[str, ...] = (), depth: int = 0) -> Any:
        self.values_left -= 1
        if self.values_left < 0:
            raise refusal(self.origin, f"more than {_MAX_VALUES:,} values once aliases are expanded")
        if depth > _MAX_DEPTH:
            raise refusal(self._place(node), _TOO_DEEP)
        if isinstance(node, MappingNode):
            return self._block(node, path, depth + 1)
        if isinstance(node, SequenceNode):
            with refusing(self._place(node)):
                check_list([] if self.is_foreign else _as_listed(node.value))
            return [self.build(item, path, depth + 1) for item in node.value]
        return None if node.tag == _NULL else _text(node)

    def _block(self, node: MappingNode, path: tuple[str, ...], depth: int) -> LocatedMapping:
        block, merged = LocatedMapping(), []
        for key_node, value_node in _with_whole_numbers(node.value):
            if not isinstance(key_node, ScalarNode):
                raise refusal(self._place(key_node), "a key must be a word, not a list or a mapping")
            key, place = _text(key_node), self._place(key_node)
            if key_node.tag == _MERGE:
                merged += self._merged(value_node, path, depth)
                continue
            if key in block:
                cause = f"given twice; first at {block.places[key]}"
                self.duplicates.append(Problem(".".join((*path, key)), cause, place))
            value = self.build(value_node, (*path, key), depth)
            block[key] = float(value) if _is_json_fraction(key_node, value_node) else value
            block.places[key] = place
        for other in merged:
            block.update({key: value for key, value in other.items() if key not in block})
            block.places = other.places | block.places
        return block

    def _merged(self, node: Node, path: tuple[str, ...], depth: int) -> list[LocatedMapping]:
        value = self.build(node, path, depth)
        blocks = value if isinstance(value, list) else [value]
        if not all(isinstance(block, LocatedMapping) for block in blocks):
            raise refusal(self._place(node), "`<<` merges mappings only")
        return blocks

    def _place(self, node: Node) -> str:
        return f"{self.origin}:{node.start_mark.line + 1}"


def _with_whole_numbers(pairs: Sequence[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """To YAML, `{step_s: 1,25}` is a step of 1 and an empty key. This puts such a number together again."""
    joined: list[tuple[Node, Node]] = []
    for key, value in pairs:
        if joined and value.value == "" and _parted_by_a_comma(before := joined[-1][1], key):
            number = ScalarNode(key.tag, f"{before.value},{key.value}", before.start_mark, key.end_mark)
            joined[-1] = joined[-1][0], number
        else:
            joined.append((key, value))
    return joined


def _as_listed(items: Sequence[Node]) -> list[str]:
    """The scalars of a list, each after a space unless it touches the comma and the digit before it."""
    return [
        " " * (not before or not _parted_by_a_comma(before, item)) + item.value
        for before, item in itertools.pairwise([None, *items])
        if isinstance(item, ScalarNode)
    ]


def _is_json_fraction(key: ScalarNode, value: Node) -> bool:
    """In `"samples_per_s": 1.234`, the point is a decimal point: programs that write JSON have no other."""
    readings = isinstance(value, ScalarNode) and not value.style and two_readings(value.value)
    return bool(key.style == '"' and readings and readings.is_as_programs_write and not readings.unit)


def _parted_by_a_comma(left: Node, right: Node) -> bool:
    """Whether nothing but a comma stands between a digit of one and a digit of the other."""
    if not all(isinstance(node, ScalarNode) and not node.style for node in (left, right)):
        return False
    touch = right.start_mark.index == left.end_mark.index + 1 and right.start_mark.line == left.end_mark.line
    return bool(touch and left.value[-1:].isdigit() and right.value[:1].isdigit())


def _text(scalar: Node) -> str:
    # JSON escapes a rare character as two halves, which YAML leaves apart.
    return str(scalar.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _syntax_error(error: MarkedYAMLError, text: str, origin: str) -> ScenarioError:
    problem, line = str(error.problem), error.problem_mark.line + 1
    if "'\\t'" in problem:
        problem = "a tab; YAML is indented with spaces"
    elif "mapping values are not allowed" in problem:
        problem = "unexpected `:`; check the indentation, and put text that holds a colon in quotes"
    elif "another document" in problem:
        problem = "a second document begins; a file holds one scenario"
    elif error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return refusal(f"{origin}:{min(line, len(text.splitlines()))}", f"not valid YAML: {problem}")
