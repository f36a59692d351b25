"""What a sample's fields hold, in the layouts of TRL, ShareGPT and Alpaca."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from simdist.formatting import shown

Record = Mapping[str, Any]
ChatMessage = dict[str, Any]

_MESSAGES = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "question", "query")
_CONTEXT = ("input", "context")
_ANSWER = ("completion", "output", "response", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MEDIA = ("image", "images", "videos", "audios")


@dataclass(frozen=True)
class Chat:
    """A conversation, with whatever else its template is given."""

    messages: list[ChatMessage]
    options: dict[str, Any]


Content = str | Chat | int  # plain text, or a number of tokens


class SampleFormat(NamedTuple):
    """A layout of fields. A sample has it if it has one field of each group."""

    name: str
    fields: tuple[tuple[str, ...], ...]
    contents: Callable[[Record], list[Content]]  # a sample is as long as the longest


def format_of(record: object) -> SampleFormat | None:
    """The first of `FORMATS` that the record has the fields of."""
    if not isinstance(record, dict):
        return None
    given = {name for name, value in record.items() if isinstance(value, str | list | dict)}
    return next((one for one in FORMATS if all(map(given.intersection, one.fields))), None)


def has_media(record: Record) -> bool:
    """Whether it has images or sound, whose tokens only the model's processor could count."""
    parts = (
        part for message in _objects(_first(record, _MESSAGES)) for part in _objects(message.get("content"))
    )
    return any(map(record.get, _MEDIA)) or any(part.get("type", "text") != "text" for part in parts)


def described(value: Any) -> str:
    """For a message: an object by the fields that it has."""
    if not isinstance(value, dict):
        return shown(value)
    return f"only {shown(', '.join(name for name in value if value[name] is not None))}"


def _objects(value: Any) -> list[Record]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _token_ids(record: Record) -> list[Content]:
    ids = record["input_ids"]
    if not isinstance(ids, list) or not all(type(one) is int for one in ids[:1]):
        raise ValueError(f"input_ids should be a list of whole numbers, not {shown(ids)}")
    return [len(ids)]


def _pair(record: Record) -> list[Content]:
    return [_answered(record, record[side]) for side in ("chosen", "rejected")]


def _conversation(record: Record) -> list[Content]:
    return [_chat(record, _messages(_first(record, _MESSAGES), "user"))]


def _completion(record: Record) -> list[Content]:
    return [_answered(record, _first(record, _ANSWER))]


def _plain(record: Record) -> list[Content]:
    return [_text(record["text"])]


def _answered(record: Record, answer: Any) -> Content:
    """The record's prompt, however it is given, and then this answer."""
    prompt = _first(record, ("prompt", *_MESSAGES))
    if prompt is None and (asked := [_first(record, names) for names in (_QUESTION, _CONTEXT)]) != [None] * 2:
        prompt = _messages("\n".join(_text(part) for part in asked if part), "user")
    if isinstance(answer, str) and isinstance(prompt, str | None):
        return (prompt or "") + answer
    replies = _messages(answer, "assistant")
    if prompt is None or any(one["role"] in ("system", "user") for one in replies[:1]):
        return _chat(record, replies)  # the answer repeats its prompt
    return _chat(record, _messages(prompt, "user") + replies)


def _chat(record: Record, messages: list[ChatMessage]) -> Chat:
    before = []
    if record.get("system") and all(one["role"] != "system" for one in messages[:1]):
        before += _messages(_text(record["system"]), "system")
    for turn in history if isinstance(history := record.get("history"), list) else ():
        if not (isinstance(turn, list) and len(turn) == 2):
            raise ValueError(f"history should hold pairs of a question and an answer, not {shown(turn)}")
        before += _messages(turn[0], "user") + _messages(turn[1], "assistant")
    tools, options = record.get("tools") or None, record.get("chat_template_kwargs")
    tools = json.loads(tools) if isinstance(tools, str) else tools
    return Chat(before + messages, {"tools": tools or None, **(options if isinstance(options, dict) else {})})


def _messages(value: Any, role: str) -> list[ChatMessage]:
    """Bare text is one message of this role."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [_message(one) for one in (value if isinstance(value, list) else [value])]


def _message(given: Any) -> ChatMessage:
    role = _first(given, ("role", "from")) if isinstance(given, dict) else None
    if not isinstance(role, str) or not {"content", "value", "tool_calls"} & set(given):
        raise ValueError(f"a message should have role and content, or from and value, not {described(given)}")
    content = _first(given, ("content", "value")) or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(_text(part.get("text") or "") for part in content)
    rest = {name: value for name, value in given.items() if value is not None}  # a table's empty columns
    return rest | {"role": _ROLES.get(role, role), "content": _text(content)}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {shown(value)}")
    return value


def _first(record: Record, names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


PAIRS = SampleFormat("preference pairs", (("chosen",), ("rejected",)), _pair)
# Data sets keep the fields that they were made from, so the most finished layout comes first.
FORMATS = (
    SampleFormat("token ids", (("input_ids",),), _token_ids),
    PAIRS,
    SampleFormat("chat messages", (_MESSAGES,), _conversation),
    SampleFormat("prompts and completions", (("prompt",), _ANSWER), _completion),
    SampleFormat("plain text", (("text",),), _plain),
    SampleFormat("instructions and answers", ((*_QUESTION, *_CONTEXT), _ANSWER), _completion),
)
FIELDS = (
    "text, messages, conversations, prompt and completion, instruction and output, chosen and rejected, "
    "or input_ids"
)
