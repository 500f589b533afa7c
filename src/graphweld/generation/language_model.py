"""`generate`, and the model that it opens."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any, Self

from graphweld.generation.decoder import Decoder
from graphweld.generation.folders import open_folder
from graphweld.generation.sampling import Sampler, check_count
from graphweld.generation.text import Prompt, Tokenizer


class Generation(Iterator[str]):
    """The text, piece by piece, and an account of it so far. The times leave out what the caller spends.

    tokens: those generated, without the end token. `guessed` of them needed no run of their own.
    ended: whether the model stopped by itself, rather than at `max_tokens`.
    """

    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, prompt: list[int], sampler: Sampler, max_tokens: int | None
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        self.guessed, self.ended = 0, False
        self.prompt_seconds = self._later_seconds = 0.0
        drawn = self._record(decoder.tokens(prompt, sampler), tokenizer.end_tokens, max_tokens)
        self._pieces = tokenizer.pieces(prompt, drawn)

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def tokens_per_second(self) -> float:
        """After the first token, whose time is the prompt's. Until there is a second, 0."""
        return (len(self.tokens) + self.ended - 1) / self._later_seconds if self._later_seconds else 0.0

    def _record(self, drawn: Iterator[tuple[int, bool]], ends: set[int], most: int | None) -> Iterator[int]:
        while len(self.tokens) != most:
            began = time.perf_counter()
            token, guessed = next(drawn)
            if self.tokens:
                self._later_seconds += time.perf_counter() - began
            else:
                self.prompt_seconds = time.perf_counter() - began
            if token in ends:
                self.ended = True
                return
            self.tokens.append(token)
            self.guessed += guessed
            yield token


class LanguageModel:
    """A decoder and its tokenizer, opened once for any number of prompts, from any number of threads.

    folder: a folder or `hf:OWNER/REPO`, or the model's file in one.
    file: which of the folder's models, such as "onnx/model_q4.onnx".
    cache: as in `Session.stream`.
    guess: "auto" guesses ahead where that leaves the text unchanged. Or "always", or "never".
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        file: str | None = None,
        threads: int | None = None,
        cache: str = "float32",
        guess: str = "auto",
    ) -> None:
        files = open_folder(folder, file)
        self._tokenizer = Tokenizer(files)
        self._decoder = Decoder(files.model, files.context_limit(), threads, cache, guess)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 512,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool | None = None,
    ) -> Generation:
        """Return an iterator of the text that follows `prompt`: a string, or messages with a role and content each.

        temperature: 0 is greedy. That is the default, unless `top_k` or `top_p` is given, and then it is 1.
        chat: whether a string goes through the chat template. By default it does, if the model has one.
        """
        check_count("max_tokens", max_tokens, 0)
        sampler, tokens = Sampler(temperature, top_k, top_p, seed), self._tokenizer.encode(prompt, chat)
        self._decoder.check_length(len(tokens))
        return Generation(self._decoder, self._tokenizer, tokens, sampler, max_tokens)

    def close(self) -> None:
        self._decoder.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def generate(folder: str | os.PathLike[str], prompt: Prompt, **options: Any) -> Generation:
    """Return an iterator of the text that follows `prompt`.

    The options are those of `LanguageModel` and of its `generate`. For several prompts, open one of those.
    """
    opening = {name: options.pop(name) for name in ("file", "threads", "cache", "guess") if name in options}
    return LanguageModel(folder, **opening).generate(prompt, **options)
