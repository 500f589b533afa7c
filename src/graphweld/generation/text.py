"""Turns prompts into tokens, and tokens into text."""

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from graphweld.errors import GraphweldError
from graphweld.generation.folders import Folder

Prompt = str | Sequence[Mapping[str, Any]]
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# transformers' own tag, which marks the assistant's words for training and prints nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            import jinja2  # noqa: F401
            import tokenizers
        except ImportError as error:
            raise GraphweldError(f"generating text needs {error.name}: pip install tokenizers jinja2") from error
        if (description := folder.read("tokenizer.json")) is None:
            raise GraphweldError(f"{folder.name} has no tokenizer.json. Copy it there from the original model")
        try:
            whole_texts = json.loads(description) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole_texts))
            # From version 1 it must be compiled, and transformers still requires an earlier one.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises no narrower class
            raise GraphweldError(f"{folder.name}: cannot read tokenizer.json: {error}") from error
        self._name = folder.name
        config = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
        named = {key: item.get("content") if isinstance(item, dict) else item for key, item in config.items()}
        self._special = {key: word for key, word in named.items() if key.endswith("_token") and isinstance(word, str)}
        template = folder.read("chat_template.jinja") or (folder.settings("chat_template.json") | config).get(
            "chat_template"
        )
        if isinstance(template, list):
            defaults = (item for item in template if isinstance(item, dict) and item.get("name") == "default")
            template = next(defaults, {}).get("template")
        self._template = template
        end = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        self.end_tokens = folder.end_tokens() | ({end} - {None})

    def encode(self, prompt: Prompt, chat: bool | None) -> list[int]:
        """With `chat` None, a string is a user's message if the model has a chat template."""
        if isinstance(prompt, str) and (chat is False or (chat is None and not self._template)):
            text, is_plain = prompt, True
        else:
            text, is_plain = self._render(_as_messages(prompt, chat)), False
        try:
            text.encode()
        except UnicodeError as error:
            raise GraphweldError(f"the prompt is not valid Unicode: {error}") from error
        # A template writes its own special tokens.
        tokens = [int(token) for token in self._tokenizer.encode(text, add_special_tokens=is_plain).ids]
        if not tokens:
            raise GraphweldError("the prompt is empty")
        return tokens

    def pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, in whole characters. Each piece is decoded behind the last, which sets its spaces."""
        earlier, waiting, piece = prompt, [], ""
        for token in tokens:
            waiting.append(token)
            before, after = self._tokenizer.decode(earlier), self._tokenizer.decode(earlier + waiting)
            # One stray byte can spoil the decoding of the bytes before it.
            piece = after[len(before) :] if after.startswith(before) else self._tokenizer.decode(waiting)
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                earlier, waiting = waiting, []
        if waiting and (rest := piece.rstrip(_INCOMPLETE)):
            yield rest

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The template came with the model, so it runs in a sandbox, with the helpers that transformers gives it."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if not self._template:
            raise GraphweldError(f"{self._name} has no chat template, so its prompt must be plain text")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda item, **options: json.dumps(item, **{"ensure_ascii": False} | options)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: f"{datetime.datetime.now():{form}}")
        try:
            template = sandbox.from_string(_GENERATION_TAG.sub(r"\1with", self._template))
            return template.render(messages=messages, add_generation_prompt=True, tools=None, **self._special)
        except Exception as error:  # a template can raise whatever Python's operators do
            raise GraphweldError(f"{self._name}: the chat template failed: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _as_messages(prompt: Prompt, chat: bool | None) -> Sequence[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    if not is_list or not all(isinstance(item, Mapping) and {"role", "content"} <= item.keys() for item in prompt):
        raise GraphweldError("the prompt must be a string, or a list of messages, each a dict with role and content")
    if chat is False:
        raise GraphweldError("a list of messages needs the chat template, which is switched off")
    return prompt
