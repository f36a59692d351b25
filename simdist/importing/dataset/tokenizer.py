"""A model's tokenizer and chat template, from its folder or the Hub. None of the model's code is run."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from simdist.advice import as_settings
from simdist.errors import require
from simdist.files.hub import HubError, hub_file, is_hub_id
from simdist.files.text import open_source
from simdist.importing.dataset.formats import Chat
from simdist.models.names import hub_id_of

if TYPE_CHECKING:
    import jinja2
    import tokenizers

_WAY_ROUND = "set model.hf_config to a local folder that holds the model's config.json and tokenizer.json"
_BARE_TEMPLATE = (
    "{{ bos_token }}{% for one in messages %}{{ one.role }}\n{{ one.content }}{{ eos_token }}\n{% endfor %}"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")  # it only marks what is scored


class TokenizerError(Exception):
    """The tokenizer cannot be had. The message says why, and what to do."""


class ModelTokenizer:
    """Of the model that the dotted keys name. Nothing is loaded, or missed, until it is needed."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._keys = keys
        self.lacks_template = False  # a chat was counted without one

    @cached_property
    def source(self) -> Path | str:
        """A folder or a Hub id. This and the other members raise `TokenizerError`."""
        if config := self._keys.get("model.hf_config"):
            path = Path(config) if Path(config).is_file() else Path(config, "config.json")
            origin = _object_in(path).get("_name_or_path")
            is_elsewhere = not path.with_name("tokenizer.json").is_file() and is_hub_id(str(origin))
            return str(origin) if is_elsewhere else path.parent
        if hub_id := (name := self._keys.get("model.name")) and hub_id_of(name):
            return str(hub_id)
        raise TokenizerError(
            "its tokens are counted with the model's tokenizer; give the model's Hub id, as in "
            f"{as_settings({'model': 'Qwen/Qwen3-8B'})}, or {_WAY_ROUND}"
        )

    def lengths_of_texts(self, texts: list[str]) -> list[int]:
        """With the tokens that the tokenizer adds and one that ends the text, as TRL's trainers count."""
        if not texts:
            return []
        lengths, end = self._lengths(texts, add_special_tokens=True), self._special_tokens.get("eos_token")
        return [size + (not (end and text.endswith(end))) for size, text in zip(lengths, texts, strict=True)]

    def lengths_of_chats(self, rendered: list[str]) -> list[int]:
        """Of what `render` gave, which has its special tokens already."""
        return self._lengths(rendered, add_special_tokens=False) if rendered else []

    def render(self, chat: Chat) -> str:
        """Raises `ValueError` if the template refuses the chat."""
        template, tokens = self._template, self._special_tokens
        try:
            return template.render(tokens | chat.options, messages=chat.messages, add_generation_prompt=False)
        except Exception as error:  # a template can fail as any expression can
            raise ValueError(f"the chat template of {self.source} refuses it: {error}") from None

    def _lengths(self, texts: list[str], add_special_tokens: bool) -> list[int]:
        # JSON can hold half of a surrogate pair, which is no character.
        whole = [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]
        return list(map(len, self._encoder.encode_batch_fast(whole, add_special_tokens=add_special_tokens)))

    @cached_property
    def _encoder(self) -> "tokenizers.Tokenizer":
        require("tokenizers")
        from tokenizers import Tokenizer

        if not (path := self._file("tokenizer.json")):
            raise self._unavailable("it has no tokenizer.json")
        try:
            encoder = Tokenizer.from_file(str(path))
        except Exception as error:  # it raises no narrower kind
            raise self._unavailable(f"its tokenizer.json cannot be read ({error})") from None
        encoder.no_truncation()
        encoder.no_padding()
        return encoder

    @cached_property
    def _config(self) -> dict[str, Any]:
        return _object_in(self._file("tokenizer_config.json"))

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        tokens = {
            name: one.get("content") if isinstance(one, dict) else one for name, one in self._config.items()
        }
        return {name: one for name, one in tokens.items() if name.endswith("_token") and isinstance(one, str)}

    @cached_property
    def _template(self) -> "jinja2.Template":
        from jinja2 import TemplateError

        text = self._config.get("chat_template")
        if isinstance(text, list):
            text = {one.get("name"): one.get("template") for one in text if isinstance(one, dict)}.get(
                "default"
            )
        if not text and (path := self._file("chat_template.jinja", "chat_template.json")):
            is_json = path.suffix == ".json"
            text = _object_in(path).get("chat_template") if is_json else path.read_text("utf-8", "replace")
        self.lacks_template = not text
        try:
            return _compiled(str(text or _BARE_TEMPLATE))
        except TemplateError as error:
            raise self._unavailable(f"its chat template cannot be read ({error})") from None

    def _file(self, *names: str) -> Path | None:
        if isinstance(self.source, Path):
            return next(filter(Path.is_file, map(self.source.joinpath, names)), None)
        try:
            return hub_file(self.source, *names)
        except HubError as error:
            raise self._unavailable(str(error)) from None

    def _unavailable(self, cause: str) -> TokenizerError:
        return TokenizerError(f"the tokenizer of {self.source} cannot be had: {cause}; {_WAY_ROUND}")


def _object_in(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    file = open_source(path)
    if not isinstance(file.json, dict):
        raise file.refusal(file.json_fault or "not a JSON object")
    return file.json


def _compiled(template: str) -> "jinja2.Template":
    """In a sandbox, with the options and names of transformers 5.27 (utils/chat_template_utils.py)."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    return sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with", template))
