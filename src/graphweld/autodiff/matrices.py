"""Gradients of matrix products."""

import string
from typing import Any

from graphweld.autodiff.rules import NoGradient, Step, product, rule, unbroadcast
from graphweld.operators.terms import Term


def _swapped(x: Term, rank: int) -> Term:
    return x.transpose(*range(rank - 2), rank - 1, rank - 2) if rank > 1 else x


def _through_matrix(left: Term, matrix: Term, gradient: Term) -> list[Term]:
    """The gradients of `left @ matrix`. All the leading axes count as rows, so no batch of products is summed."""
    *leading, depth = left.sizes()
    rows = product(leading)
    flat_gradient = gradient if left.rank == 2 else gradient.reshape([rows, matrix.size(1)])
    flat_left = left if left.rank == 2 else left.reshape([rows, depth])
    return [gradient @ matrix.transpose(1, 0), flat_left.transpose(1, 0) @ flat_gradient]


@rule("MatMul")
def _matmul(step: Step) -> list[Term]:
    (left, y, gradient), right = step.first(), step.inputs[1]
    if right.rank == 2:
        return _through_matrix(left, right, gradient)
    if right.rank == 1:
        gradient = gradient.apply("Unsqueeze", [-1])
        return [gradient * right, (gradient * left).sum(range(left.rank - 1), keep=False)]
    if left.rank == 1:
        gradient = gradient.apply("Unsqueeze", [-2])
        to_left = (gradient * right).sum([*range(right.rank - 2), right.rank - 1], keep=False)
        return [to_left, left.apply("Unsqueeze", [-1]) * gradient]
    parts = gradient @ _swapped(right, right.rank), _swapped(left, left.rank) @ gradient
    return [
        unbroadcast(part, operand, [*_inferred(y)[:-2], *_inferred(operand)[-2:]] if y.value.shape else None)
        for part, operand in zip(parts, step.inputs, strict=True)
    ]


def _inferred(term: Term) -> list[Any]:
    return list(term.value.shape or ())


@rule("Gemm")
def _gemm(step: Step) -> list[Term | None]:
    (left, y, gradient), right, bias = step.first(), step.inputs[1], step.input(2)
    alpha, beta = step.get("alpha", 1.0), step.get("beta", 1.0)
    scaled = gradient if alpha == 1 else gradient * alpha
    rank = 2 if step.op.opset < 29 else left.rank
    to_left = scaled @ (right if step.get("transB", 0) else right.transpose(1, 0))
    if step.get("transA", 0):
        left, to_left = _swapped(left, rank), _swapped(to_left, rank)
    if rank != 2:
        rows = product(y.sizes()[:-1])
        left, scaled = left.reshape([rows, left.size(-1)]), scaled.reshape([rows, y.size(-1)])
    to_right = scaled.transpose(1, 0) @ left if step.get("transB", 0) else left.transpose(1, 0) @ scaled
    if bias is None:
        return [to_left, to_right]
    return [to_left, to_right, unbroadcast(gradient if beta == 1 else gradient * beta, bias, y.value.shape)]


def _subscripts(step: Step) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipsis spelled out."""
    equation = step.get("equation").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        once = [letter for letter in operands if letter.isalpha() and operands.count(letter) == 1]
        result = "..." + "".join(sorted(once))
    words = operands.split(",")
    hidden = [term.rank - len(word) + 3 if "..." in word else 0 for word, term in zip(words, step.inputs, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    words = [word.replace("...", spare[len(spare) - count :]) for word, count in zip(words, hidden, strict=True)]
    return words, result.replace("...", spare)


@rule("Einsum")
def _einsum(step: Step) -> list[Term | None]:
    (_, _, gradient), (words, result) = step.first(), _subscripts(step)
    gradients: list[Term | None] = []
    for position, (word, operand) in enumerate(zip(words, step.inputs, strict=True)):
        if not step.wanted[position]:
            gradients.append(None)
            continue
        if len(set(word)) < len(word):
            raise NoGradient(f"its operand {word!r} repeats an index")
        sources = [result, *words[:position], *words[position + 1 :]]
        shared = "".join(letter for letter in word if any(letter in source for source in sources))
        others = [*step.inputs[:position], *step.inputs[position + 1 :]]
        part = gradient.apply("Einsum", *others, equation=f"{','.join(sources)}->{shared}")
        if shared != word:
            part = part.apply("Unsqueeze", [axis for axis, letter in enumerate(word) if letter not in shared])
        # Einsum broadcasts, so an axis may be longer here than in the operand, or shorter.
        gradients.append(unbroadcast(part.apply("Expand", operand.shape()), operand, [None] * len(word)))
    return gradients
