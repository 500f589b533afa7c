"""The record that says everything about one operator."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.graph.inference.facts import Call
    from graphweld.kernels.formulas.elements import Element, Translation
    from graphweld.operators.dtypes import ElementType
    from graphweld.operators.op import Op
    from graphweld.operators.shapes import PartialShape
    from graphweld.operators.signatures import Signature
    from graphweld.operators.terms import Term

    # For each output, a type or the position of the input whose type it has. The last entry serves further outputs.
    Types = Sequence[ElementType | int]

# Takes the inputs by position, and None for an omitted one.
Compute = Callable[..., Any]
Expansion = Callable[["Builder", "Use"], Sequence["ir.Value | None"] | None]


class Writing(enum.Enum):
    """Where an operator puts the entries that it adds to a cache."""

    AT_END = "after all the others"
    ANYWHERE = "where its data says, which may be over old ones"
    WITHIN = "likewise, in a buffer that keeps its size"


class View(enum.Enum):
    """How an operator that copies nothing changes the way its first input is read."""

    RESHAPE = "keeps the elements and their order"
    TRANSPOSE = "reorders the axes"
    SLICE = "keeps a part"
    BROADCAST = "repeats the elements"


class Numerics(enum.Flag):
    """What an operator does to magnitudes. Analyses assume the worst of one that says nothing."""

    UNKNOWN = 0
    STEADY = enum.auto()  # a tiny change in an input changes the result about as little
    BLIND = enum.auto()  # it gives for a tiny input what it gives for zero
    EXPONENTIAL = enum.auto()  # its results may be tiny, and a caller may take their logarithm
    WITHIN_ONE = enum.auto()  # no result is above 1 in magnitude
    NO_LARGER = enum.auto()  # no result is larger in magnitude than its input


@dataclass(eq=False, repr=False)  # not frozen, which would add a millisecond or two to each start
class Operator:
    """An operator's meaning. `name` is `"domain::Type"`, or `"Type"` in the standard domain.

    A custom operator gives the first five functions, and any of the traits `elementwise`, `random`, `controls` and
    `data_dependent`. Each function takes the inputs by position and the node's attributes as keywords.

    compute: from arrays to an array, or to a list of them.
    infer: from inputs that have a `dtype` and a `shape` to a `(dtype, shape)` for each output.
    gradient: from the output's gradient and the inputs, as terms, to a term or None for each input.
    expansion: from terms to a term for each output.
    formula: from terms that stand for one element each to the result, which becomes native code.

    `define` spells these out as the rules below, which see the whole node. Built-in operators give those directly.
    """

    name: str
    compute: Compute | None = None
    _: KW_ONLY
    infer: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None
    expansion: Callable[..., Any] | None = None
    formula: Callable[..., Any] | None = None

    # Reads a node's attributes once, and gives the function of arrays. None is for a variant that it does not cover.
    bind: Callable[[Op], Compute | None] | None = None
    many: bool = False  # that function returns a sequence of outputs

    # The one shape of all outputs, or a shape for each. With neither, ONNX's schema is asked, also for the types.
    shape: Callable[[Call], PartialShape] | None = None
    shapes: Callable[[Call], Sequence[PartialShape | None]] | None = None
    types: Types | Callable[[Call], Types] = (0,)
    # What it gives for elements that are symbolic sizes, or None if that is not known.
    on_sizes: Callable[..., Any] | None = None
    # How many elements it makes from these arrays, if a few numbers can ask for any amount.
    elements: Callable[..., float] | None = None

    # Gives a gradient of the input's own shape and type for each input. None, or a short list, means zero.
    # What nobody wants is dropped afterwards.
    backward: Callable[[Backward], Sequence[Term | None]] | None = None
    # Gives a value for each output that is read. It returns None, or raises `UnknownError`, to leave the node alone.
    expand: Expansion | None = None
    # What is honoured of an operator that may gain inputs and attributes without a new version.
    signature: Signature | None = None
    # Gives the result for one element in the instructions of native kernels.
    translate: Callable[[Translation], Element] | None = None

    elementwise: bool = False  # its inputs broadcast, and each result depends on their elements at its position
    row_wise: bool = False  # it keeps the shape, and works along an axis that is the last by default
    reduction: bool = False
    view: View | None = None
    reads_only_shape: bool = False
    keeps_types: bool = False  # the types of its operands are part of its meaning, so float16 is not widened
    flat: bool = False  # its outputs change in steps or not at all, so its gradient is zero
    numerics: Numerics = Numerics.UNKNOWN
    random: bool | Callable[[Op], bool] = False
    controls: tuple[int, ...] = ()  # the inputs whose values decide the shapes of the outputs; a node may omit some
    # Where an output is an input with entries added, as a decoder's cache is: the input, the output and the axis.
    lengthens: Callable[[Op], Sequence[tuple[int, int, int]]] | None = None
    writing: Writing = Writing.AT_END
    repacks: bool = False  # it computes nothing, and puts the numbers of its input in new containers
    joins_regions: bool = False  # though of another domain, it may be part of a static region
    data_dependent: bool = False  # only running it tells the shapes of its outputs

    def __repr__(self) -> str:
        return f"Operator({self.name!r})"

    @property
    def domain(self) -> str:
        return self.name.rpartition("::")[0]

    @property
    def type(self) -> str:
        return self.name.rpartition("::")[2]

    @property
    def is_custom(self) -> bool:
        return self.compute is not None or self.expansion is not None

    @property
    def has_shape_rule(self) -> bool:
        return self.elementwise or self.shape is not None or self.shapes is not None
