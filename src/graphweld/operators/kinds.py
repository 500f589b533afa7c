"""The standard operators of each kind, for rules to select by. Importing this imports every family."""

from graphweld.operators.record import View
from graphweld.operators.registry import standard_types


def views(*kinds: View) -> tuple[str, ...]:
    """The operators that give a view of one of these kinds, or by default of any. Identity is not among them."""
    return tuple(
        sorted(standard_types(lambda operator: operator.view in (kinds or tuple(View)) and not operator.elementwise))
    )


# Native kernels apply these lane by lane. Values inside a kernel are float32 or bool.
ELEMENTWISE = standard_types(lambda operator: operator.elementwise and operator.translate)
# Native kernels apply these along the last axis, which reductions must keep.
ROW_WISE = standard_types(lambda operator: (operator.row_wise or operator.reduction) and operator.translate)
REDUCTIONS = standard_types(lambda operator: operator.reduction)
RESHAPES = views(View.RESHAPE)
SHAPE_READERS = standard_types(lambda operator: operator.reads_only_shape)
