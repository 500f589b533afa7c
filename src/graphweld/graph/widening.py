"""Runs the float16 parts of a model in float32.

Each operator is wrapped in casts, and the casts between two such operators cancel. The model's inputs and outputs keep
their types, and a Cast that the model itself makes to float16 still rounds.
"""

import onnx_ir as ir

from graphweld.graph.editing import Edit, Editor
from graphweld.graph.queries import constant_tensor, is_op, producer_of
from graphweld.operators import lookup
from graphweld.system.pages import release

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


# A key in the `meta` of the casts that round a result, so that a later sweep can still cancel them.
_ROUNDS = "graphweld.rounds"
# A key in the `meta` of a float32 tensor that was folded from one of 16 bits.
_STORED = "graphweld.stored"


class Widener:
    name = "widen_halves"

    def __init__(self) -> None:
        # For a float16 value that only copies another, the Cast of ours that made that one.
        self._roundings: dict[ir.Value | None, ir.Node | None] = {}

    def __call__(self, editor: Editor, node: ir.Node) -> bool:
        if not any(is_half(editor, value) for value in node.inputs):
            return False
        if is_op(node, "Cast", "Identity") and len(node.outputs) == 1:
            return self._pass_through(editor, node)
        operator = lookup(node.op_type, node.domain)
        if operator is None or operator.keeps_types or not operator.has_shape_rule:
            return False
        if node.domain != "" and not (operator.signature and operator.bind):
            return False
        build = editor.after(node)
        results = build.repeat(node, [self.widen(build, value) for value in node.inputs])
        pairs = zip(node.outputs, results, strict=True)
        return build.finish(
            [self.narrow(build, new) if old.name and is_half(editor, old) else new for old, new in pairs]
        )

    def widen(self, build: Edit, value: ir.Value | None) -> ir.Value | None:
        if value is None or not is_half(build.editor, value):
            return value
        return self._unrounded(value) or build.cast(value, SINGLE)

    def narrow(self, build: Edit, value: ir.Value) -> ir.Value:
        rounded = build.cast(value, HALF)
        if (cast := rounded.producer()) is not None and rounded is not value:
            cast.meta[_ROUNDS] = True
        return rounded

    def _unrounded(self, value: ir.Value | None) -> ir.Value | None:
        rounding = self._rounding(value)
        return None if rounding is None else rounding.inputs[0]

    def _rounding(self, value: ir.Value | None) -> ir.Node | None:
        cast = producer_of(value, "Cast")
        return cast if cast is not None and _ROUNDS in cast.meta else self._roundings.get(value)

    def _pass_through(self, editor: Editor, node: ir.Node) -> bool:
        """A Cast that was written to undo float16 storage, or to do nothing, need not see a rounded value."""
        unrounded, target = self._unrounded(node.inputs[0]), editor.fact(node.outputs[0]).dtype
        if unrounded is None or target not in (HALF, SINGLE):
            return False
        if target == HALF:
            self._roundings[node.outputs[0]] = self._rounding(node.inputs[0])
        else:
            editor.replace(node, [unrounded])
        return target == SINGLE


def is_half(editor: Editor, value: ir.Value | None) -> bool:
    return value is not None and (fact := editor.fact(value)).dtype == HALF and fact.container is None


def note_widening(source: ir.Value | None, result: ir.Value) -> None:
    """Let a constant that a Cast has been folded into remember its 16-bit form."""
    narrow, wide = constant_tensor(source), result.const_value
    if (
        narrow is not None
        and wide is not None
        and wide.dtype == SINGLE
        and narrow.dtype in (HALF, ir.DataType.BFLOAT16)
    ):
        wide.meta[_STORED] = narrow
        release(narrow.numpy())


def stored_in_16_bits(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of the model that this float32 constant was widened from."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.meta.get(_STORED)
