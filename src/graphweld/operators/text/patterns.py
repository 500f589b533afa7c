"""Operators with regular expressions. These are RE2's, whose syntax and matches differ from those of `re`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import define, required
from graphweld.operators.shapes import same_shape
from graphweld.operators.signatures import Signature
from graphweld.operators.text.strings import padded, texts_of

_START, _END = "\x02", "\x03"


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _compile(pattern: str, longest: bool = False) -> Any:
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(_bytes(pattern), options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression that RE2 takes: {error}") from None


def _full_match(op: Op) -> Compute:
    matches = _compile(required(op, "pattern")).fullmatch
    return lambda x: np.array([matches(_bytes(text)) is not None for text in texts_of(x)], bool).reshape(x.shape)


def _next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position


def _matches(pattern: Any, shortest: int, text: str) -> list[str]:
    data, position, tokens = text.encode(), 0, []
    while position < len(data) and (match := pattern.search(data, position)):
        start, end = match.span()
        token = data[start:end].decode()
        if len(token) >= shortest:
            tokens.append(token)
        position = end if len(token) >= shortest else _next_character(data, start)
    return tokens


def _between(separator: Any, text: str) -> list[str]:
    data, position, tokens = text.encode(), 0, []
    while position < len(data) and (match := separator.search(data, position)):
        start, end = match.span()
        tokens.append(data[position:start].decode())
        position = end if end > start else _next_character(data, start)
    return [*tokens, data[position:].decode()]


def _separated(separators: list[Any], shortest: int, text: str) -> list[str]:
    tokens = [text]
    for separator in separators:
        tokens = [part for token in tokens for part in _between(separator, token) if len(part) >= shortest]
    return tokens


def _tokenizer(op: Op) -> Compute:
    is_marked, filler, shortest = (required(op, name) for name in ("mark", "pad_value", "mincharnum"))
    separators, expression = op.attributes.get("separators"), op.attributes.get("tokenexp")
    by_character = separators == ("",) if separators else expression == "."
    if shortest < 1 or (by_character and shortest > 1):
        raise ValueError(f"mincharnum cannot be {shortest}")
    tokenize: Callable[[str], list[str]]
    if by_character:
        tokenize = list[str]
    elif separators:
        tokenize = functools.partial(_separated, [_compile(item, longest=True) for item in separators], shortest)
    elif expression:
        tokenize = functools.partial(_matches, _compile(expression, longest=True), shortest)
    else:
        raise ValueError("it needs separators or tokenexp")

    def run(x: np.ndarray) -> np.ndarray:
        rows = [tokenize(text) for text in texts_of(x)]
        return padded([[_START, *row, _END] for row in rows] if is_marked and any(rows) else rows, x.shape, filler)

    return run


define(
    Operator("RegexFullMatch", bind=_full_match, shape=same_shape, types=(ElementType.BOOL,)),
    Operator(
        "com.microsoft::Tokenizer",
        bind=_tokenizer,
        signature=Signature(1, "mark mincharnum pad_value separators tokenexp"),
        shape=lambda call: [*call.shape(), None],
        data_dependent=True,
    ),
)
