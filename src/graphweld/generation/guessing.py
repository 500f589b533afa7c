"""Guesses the next tokens from what followed the same few tokens before."""

# One size, since each costs a plan.
GUESSED = 3
_MATCHED = 3
_LONGEST_PAUSE = 8


class Guesser:
    """After a guess that was wholly wrong it pauses, for longer each time."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _MATCHED
        self._pause = self._resume_at = 0

    def guess(self, tokens: list[int]) -> list[int]:
        """`GUESSED` tokens or none. `tokens` only grows from call to call."""
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - _MATCHED : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._followers.get(tuple(tokens[-_MATCHED:]))
        if start is None or len(tokens) < self._resume_at:
            return []
        return (tokens[start : start + GUESSED] * GUESSED)[:GUESSED]  # a short period repeats

    def learn(self, accepted: int, length: int) -> None:
        self._pause = 0 if accepted else min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._resume_at = length + self._pause
