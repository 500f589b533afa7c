"""A compiled decoder, and the loop that draws tokens from it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from graphweld import formats
from graphweld.errors import GraphweldError
from graphweld.generation import heads
from graphweld.generation.guessing import GUESSED, Guesser
from graphweld.runtime.compiled import is_compiled
from graphweld.runtime.compiler import compile

if TYPE_CHECKING:
    from graphweld.generation.sampling import Sampler
    from graphweld.runtime.streams.stream import Stream

GUESSING = ("auto", "always", "never")
# Of the largest logit. Rounding gives far less, and the wrong token's row far more.
_AGREEMENT = {"auto": 1e-4, "always": 0.1}


class Decoder:
    """`obstacle` says why it does not guess ahead, if it does not."""

    def __init__(self, file: str, limit: int | None, threads: int | None, cache: str, guess: str) -> None:
        if guess not in GUESSING:
            raise GraphweldError(f"guess must be one of {', '.join(GUESSING)}, not {guess!r}")
        self.limit, self._cache, self._guess = limit, cache, guess
        model = None if is_compiled(file) else formats.load(file)
        self.obstacle = "guessing is switched off" if guess == "never" else None
        if guess == "auto":
            self.obstacle = "the file is compiled" if model is None else heads.obstacle_to_guessing(model)
            self.obstacle = self.obstacle or (None if cache == "float32" else "the cache is rounded")
        self._chooses_rows = (
            model is not None
            and not (self.obstacle and heads.gives_last_row_only(model))
            and heads.add_choice_of_rows(model)
        )
        self.session = compile(model if self._chooses_rows else file, threads=threads)
        inputs, outputs = ([port.name for port in ports] for ports in (self.session.inputs, self.session.outputs))
        if "input_ids" not in inputs or any(name.startswith("encoder_") for name in inputs):
            raise GraphweldError(f"{file} is not a decoder-only model of input_ids: it takes {', '.join(inputs[:4])}")
        if len(outputs) == 1 or not any("past" in name or "cache" in name or "state" in name for name in inputs):
            raise GraphweldError(f"{file} takes no cache of past tokens. Export it as text-generation-with-past")
        self._logits = "logits" if "logits" in outputs else outputs[0]
        self.session.stream(cache)  # refuses a bad cache now

    def tokens(self, prompt: list[int], sampler: Sampler) -> Iterator[tuple[int, bool]]:
        """Each next token, without end, and whether a guess saved its run."""
        stream, known, guesser = self.session.stream(self._cache), [*prompt], Guesser()
        may_guess = True
        while True:
            self.check_length(len(known))
            has_room = self.limit is None or len(known) + GUESSED < self.limit
            guess = guesser.guess(known) if may_guess and has_room and stream.length == len(known) - 1 else []
            if guess and not self._verifies_guesses:
                guess, may_guess = [], False
            start, accepted = stream.length, 0
            for logits in self._run(stream, known[start:] + guess, 1 + len(guess)):
                known.append(sampler.choose(logits))
                yield known[-1], accepted > 0
                if guess[accepted : accepted + 1] != known[-1:]:
                    break
                accepted += 1
            if guess:
                guesser.learn(accepted, len(known))
                try:
                    stream.rewind(len(known) - 1)
                except GraphweldError:  # a window that has begun to slide goes back only by whole runs
                    stream.rewind(start)
                    may_guess = False

    def check_length(self, length: int) -> None:
        if self.limit is not None and length >= self.limit:
            raise GraphweldError(
                f"the context has {length:,} tokens, which leaves no room within the model's limit of {self.limit:,}"
            )

    def _run(self, stream: Stream, tokens: list[int], rows: int) -> np.ndarray:
        """The logits of the last `rows` tokens, or of fewer if the model gives no more."""
        feeds = {"input_ids": np.array([tokens])}
        if self._chooses_rows:
            feeds[heads.ROWS] = np.arange(-rows, 0)
        logits = stream.run(feeds)[self._logits]
        return logits.reshape(-1, logits.shape[-1])[-rows:]

    @functools.cached_property
    def _verifies_guesses(self) -> bool:
        """Try, once, whether a run of several tokens can be rewound, and gives each the logits that it has alone."""
        if self.obstacle is None:
            stream, tokens = self.session.stream(self._cache), list(range(1, GUESSED + 2))
            try:
                self._run(stream, [0], 1)
                together = self._run(stream, tokens, len(tokens))
                stream.rewind(2)
                alone = np.concatenate([self._run(stream, [token], 1) for token in tokens[1:]])
            except GraphweldError as error:
                self.obstacle = f"the model cannot verify a guess ({error})"
                return False
            tolerance = _AGREEMENT[self._guess] * float(np.abs(alone[np.isfinite(alone)]).max(initial=0))
            if len(together) != len(tokens):
                self.obstacle = "the model gives only the last token's logits"
            elif not np.allclose(together[1:], alone, rtol=0, atol=tolerance):
                self.obstacle = "the model's logits depend on how many tokens run together"
        return self.obstacle is None
