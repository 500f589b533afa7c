"""Users' own operators. Their short forms are checked, and spelled out as the rules that any record has."""

import dataclasses
import functools
import re

from graphweld.errors import GraphweldError
from graphweld.operators import registry
from graphweld.operators.custom import declarations, rules
from graphweld.operators.op import GROUP_DOMAIN
from graphweld.operators.record import Operator

_FUNCTIONS = ("compute", "infer", "gradient", "expansion", "formula")


def define(operator: Operator) -> None:
    """Make the operator known to everything in this process. Defining a name again affects later compiles."""
    if not isinstance(operator, Operator):
        raise GraphweldError(f"define takes an Operator, not {operator!r}")
    if problem := _problem_with(operator):
        raise GraphweldError(f"operator {operator.name!r} {problem}")
    declares = operator.elementwise or operator.infer is not None
    registry.define(
        dataclasses.replace(
            operator,
            bind=None if operator.compute is None else functools.partial(rules.bind, operator),
            many=True,
            shapes=functools.partial(declarations.shapes, operator) if declares else None,
            types=functools.partial(declarations.types, operator),
            backward=None if operator.gradient is None else functools.partial(rules.backward, operator),
            expand=None if operator.expansion is None else functools.partial(rules.expand, operator),
            translate=None if operator.formula is None else functools.partial(rules.translate, operator),
        )
    )


def _problem_with(operator: Operator) -> str | None:
    if not isinstance(operator.name, str) or not re.fullmatch(r"[^:\s]+::[^:\s]+", operator.name):
        return "needs a name of the form 'domain::Type'"
    existing = registry.lookup(operator.type, operator.domain)
    if operator.domain in ("ai.onnx", GROUP_DOMAIN) or (existing is not None and not existing.is_custom):
        return "is built in. To run it your own way, write a Property with a kernel"
    for name in _FUNCTIONS:
        if (given := getattr(operator, name)) is not None and not callable(given):
            return f"needs a function for {name}, not {given!r}"
    if not operator.is_custom:
        return "needs compute or expansion"
    if operator.compute is not None and not operator.elementwise and operator.infer is None:
        return "must declare its results, with elementwise=True or with infer"
    if operator.formula is not None and (not operator.elementwise or operator.compute is None):
        return "has a formula, and so needs elementwise=True, and compute for the types that native kernels lack"
    if not isinstance(operator.controls, tuple | list) or not all(isinstance(item, int) for item in operator.controls):
        return f"needs the positions of inputs for controls, not {operator.controls!r}"
    return None
