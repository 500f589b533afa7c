"""TfIdfVectorizer."""

from collections.abc import Iterator

import numpy as np

from graphweld.operators.dtypes import ElementType
from graphweld.operators.ml.tables import check_lengths, check_range, integers, reals, typed_list
from graphweld.operators.ml.vocabulary import Vocabulary
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.registry import choice, define, required


class _Grams:
    """The n-grams of one length, as a trie with a sorted table for each level. Tokens are numbers below `radix`."""

    def __init__(self, grams: np.ndarray, first: int, radix: int) -> None:
        self.length, self._radix, self._levels = grams.shape[1], radix, []
        prefixes = np.zeros(len(grams), np.int64)
        for column in grams.T:
            keys, prefixes = np.unique(prefixes * radix + column, return_inverse=True)
            self._levels.append(keys)
        self._numbers = np.empty(len(keys), np.int64)
        self._numbers[prefixes] = first + np.arange(len(grams))

    def find(self, tokens: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The row, and the number in the pool, of each n-gram whose tokens lie `stride` apart."""
        rows, columns = np.nonzero(tokens[:, : tokens.shape[1] - (self.length - 1) * stride] >= 0)
        prefixes = np.zeros(len(rows), np.int64)
        for level, table in enumerate(self._levels):
            token = tokens[rows, columns + level * stride]
            keys = prefixes * self._radix + token
            prefixes = np.searchsorted(table, keys)
            found = (table.take(prefixes, mode="clip") == keys) & (token >= 0)
            rows, columns, prefixes = rows[found], columns[found], prefixes[found]
        return rows, self._numbers[prefixes]


def _read_pool(op: Op, tokens: np.ndarray, gram_count: int) -> Iterator[_Grams]:
    shortest, longest = required(op, "min_gram_length"), required(op, "max_gram_length")
    if not 0 < shortest <= longest:
        raise ValueError(f"n-grams cannot have from {shortest} to {longest} tokens")
    starts, first = required(op, "ngram_counts"), 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(tokens)], strict=True), 1):
        if not 0 <= start <= end <= len(tokens) or (end - start) % length:
            raise ValueError(f"ngram_counts does not mark whole {length}-grams in its pool")
        if end > start and shortest <= length <= longest:
            yield _Grams(tokens[start:end].reshape(-1, length), first, len(tokens))
        first += (end - start) // length
    if first != gram_count:
        raise ValueError(f"its pool has {first} n-grams, but ngram_indexes has {gram_count}")


def _vectorizer(op: Op) -> Compute:
    mode, most_skipped = choice(op, "mode", "TF", "IDF", "TFIDF"), required(op, "max_skip_count")
    pool, places, weights = typed_list(op, "pool"), integers(op, "ngram_indexes"), reals(op, "weights")
    if mode == "TF" or not weights.size:
        weights = np.ones(len(places), np.float32)
    check_lengths(ngram_indexes=places, weights=weights)
    check_range("ngram_indexes", places, 2**31)
    number, width = Vocabulary(pool), int(places.max(initial=-1)) + 1
    lengths = list(_read_pool(op, number(pool), len(places)))

    def run(x: np.ndarray) -> np.ndarray:
        if x.ndim not in (1, 2):
            raise ValueError(f"its input must have rank 1 or 2, but has the shape {x.shape}")
        tokens = np.atleast_2d(number(x))
        result = np.zeros((len(tokens), width), np.float32)
        for grams in lengths:
            widest = 1 if grams.length == 1 else min(most_skipped + 1, (tokens.shape[1] - 1) // (grams.length - 1))
            for stride in range(1, widest + 1):
                rows, found = grams.find(tokens, stride)
                if mode == "IDF":
                    result[rows, places[found]] = weights[found]
                else:
                    pairs, counts = np.unique(rows * len(places) + found, return_counts=True)
                    rows, found = np.divmod(pairs, len(places))
                    np.add.at(result, (rows, places[found]), weights[found] * counts.astype(np.float32))
        return result.reshape(*x.shape[:-1], width)

    return run


define(
    Operator(
        "TfIdfVectorizer",
        bind=_vectorizer,
        shape=lambda call: [*call.shape()[:-1], max(call.attribute("ngram_indexes")) + 1],
        types=(ElementType.FLOAT,),
    )
)
