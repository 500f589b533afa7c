"""Rewrites a graph to run its token-wise layers on the kept tokens only."""

import functools

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, operand
from graphweld.backends.cpu.skipping.bounds import Bounds
from graphweld.backends.cpu.skipping.masks import deepest_bias, needed_gap, total_bias, visible_keys
from graphweld.backends.cpu.skipping.places import is_per_tensor, row_use
from graphweld.backends.cpu.skipping.proof import Proof, UnprovenError
from graphweld.rules import RESHAPES, Builder, UnknownError, exact_quotient, is_op

# Each number of packed rows needs a plan of its own, so a few padded rows are kept to reach a multiple of this.
_ROW_STEP = 8
# Against a bias this far down, a rough bound on the scores does as well as a close one.
_DEEP = 1e30
_STEM = "skip_padding"


class Packer:
    """Values of rank 3 are packed as [1, rows, width], and flattened ones as [rows, width].

    That keeps the meaning of every axis attribute and broadcast. Making a Packer only adds nodes that nothing reads.
    """

    def __init__(self, proof: Proof) -> None:
        self._proof, self._tokens, self._editor = proof, proof.tokens, proof.tokens.editor
        self._results: dict[ir.Value, ir.Value] = {}
        # The keys here and below say whether the unpacked value is time-major. The packed rows never are.
        self._packed: dict[tuple[ir.Value, bool], ir.Value] = {}
        depths = {key: deepest_bias(key[0]) for key in proof.maskings}
        self._bounds = Bounds(
            self._editor.model, proof.downstream, rough=all((depth or 0) > _DEEP for depth in depths.values())
        )
        self._gaps = {key: needed_gap(self._bounds, scores) for key, scores in proof.maskings.items()}
        for key, depth in depths.items():
            if depth is not None and depth <= (gap := self._gaps[key](0)):
                raise UnprovenError(
                    f"scores may outweigh a bias of {-depth:.3g}; only {-gap:.3g} is sure to hide a key"
                )
        build = self._editor.after(next(iter(proof.packed)), _STEM)
        self._kept = self._kept_tokens(build)
        flags = build.cast(build.reshape(self._kept, [-1]), ir.DataType.INT64)
        missing = build.op("Mod", build.op("Neg", build.reduce("ReduceSum", flags, [0])), _ROW_STEP)
        skipped_so_far = build.op("CumSum", build.op("Sub", 1, flags), 0)
        flags = build.op("Where", build.op("Greater", skipped_so_far, missing), flags, 1)
        rows = build.op("NonZero", flags)
        # A skipped token gets the kept row before it, which is of its own sequence because first tokens are kept.
        back = build.op("Sub", build.op("CumSum", flags, 0), 1)
        batch, length = build.sizes([self._tokens.batch]), build.sizes([self._tokens.length])
        by_time = build.op("Add", build.op("Mul", build.op("Mod", rows, length), batch), build.op("Div", rows, length))
        table = build.reshape(back, [self._tokens.batch, self._tokens.length])
        swapped = build.transpose(table, [1, 0])
        # Indices by order, for values of rank 2 and of rank 3.
        self._rows = {False: (build.squeeze(rows, [0]), rows), True: (build.squeeze(by_time, [0]), by_time)}
        self._back = {False: (back, table), True: (build.reshape(swapped, [-1]), swapped)}

    def pack_layers(self) -> None:
        for node, (time_major, result_order) in self._proof.packed.items():
            build, result = self._editor.after(node), node.outputs[0]
            packed = self._results[result] = self._run_packed(build, node, time_major)
            outside = [(reader, index) for reader, index in result.uses() if reader not in self._proof.packed]
            if outside or result.is_graph_output():
                unpacked = self._gather(build, packed, self._back[result_order])
                self._editor.take_over(result, unpacked, readers=False)
                for reader, index in outside:
                    reader.replace_input_with(index, unpacked)

    def blank(self, output: ir.Value, axis: int) -> None:
        """Put zeros at the skipped tokens of a graph output, which has them along `axis`."""
        producer = output.producer()
        assert producer is not None
        build = self._editor.after(producer, _STEM)
        others = [other for other in range(1, len(build.shape(output))) if other != axis]
        blanked = build.op("Where", build.unsqueeze(self._kept, others), output, build.scalar(0, output))
        self._editor.take_over(output, blanked, readers=False)
        output.name = self._editor.value_names.fresh(f"{output.name}_unblanked")

    def _run_packed(self, build: Builder, node: ir.Node, time_major: bool) -> ir.Value:
        if is_op(node, "Transpose", *RESHAPES):
            packed, shape = self._pack(build, operand(node, 0), time_major), build.shape(node.outputs[0])
            return (
                packed
                if len(build.shape(packed)) == len(shape)
                else build.reshape(packed, [1, -1, shape[-1]][-len(shape) :])
            )
        inputs, whole = list(node.inputs), row_use(self._editor, node).whole
        for index, value in enumerate(inputs):
            if value is not None and index not in whole and self._tokens.layout(value, time_major):
                inputs[index] = self._pack(build, value, time_major)
        return build.repeat(node, inputs)[0]

    def _pack(self, build: Builder, value: ir.Value, time_major: bool) -> ir.Value:
        if value in self._results:
            return self._results[value]
        if (value, time_major) not in self._packed:
            producer = value.producer()
            if producer is not None and is_per_tensor(self._editor, producer):
                # A quantized layer is recognized by the DequantizeLinear right before it.
                source = self._pack(build, operand(producer, 0), time_major)
                self._packed[value, time_major] = build.repeat(producer, [source, *producer.inputs[1:]])[0]
            else:
                self._packed[value, time_major] = self._gather(build, value, self._rows[time_major])
        return self._packed[value, time_major]

    def _gather(self, build: Builder, value: ir.Value, indices: tuple[ir.Value, ir.Value]) -> ir.Value:
        *rows, width = build.shape(value)
        return build.op(
            "Gather", value if len(rows) == 1 else build.reshape(value, [-1, width]), indices[len(rows) - 1]
        )

    def _kept_tokens(self, build: Builder) -> ir.Value:
        """Flags of the shape [batch, length]."""
        proof = self._proof
        positions = build.op("Range", 0, build.squeeze(build.sizes([self._tokens.length]), [0]), 1)
        needed = [build.op("Equal", positions, 0)]
        for selection in proof.selections:
            if selection.indices != (0,):
                picked = build.unsqueeze(selection.apply(build, positions, 0), [0, 2])
                needed.append(self._per_token(build, build.op("Equal", picked, positions), 2))
        for (masking, rank), gap in self._gaps.items():
            bias = total_bias(build, masking)
            bias = build.unsqueeze(bias, range(rank - len(build.shape(bias))))
            visible = visible_keys(build, bias, gap, self._bounds.measured)
            needed.append(self._per_token(build, visible, rank - 1))
        for value, axis, inverted in proof.gates:
            flags = build.cast(value, ir.DataType.BOOL)
            needed.append(self._per_token(build, build.op("Not", flags) if inverted else flags, axis))
        kept = functools.reduce(functools.partial(build.op, "Or"), needed)
        whole = (self._tokens.batch, self._tokens.length)
        return kept if build.shape(kept) == whole else build.op("Expand", kept, build.sizes(whole))

    def _per_token(self, build: Builder, flags: ir.Value, axis: int) -> ir.Value:
        """Whether any flag is set, for each sequence and each position along `axis`."""
        shape = build.shape(flags)
        heads = 1 if shape[0] == 1 else exact_quotient(shape[0], self._tokens.batch)
        if heads is None or shape[axis] != self._tokens.length:
            raise UnknownError("a mask does not have an entry for each token")
        others = [other for other in range(1, len(shape)) if other != axis]
        if heads == 1 and all(shape[other] == 1 for other in others):
            return build.squeeze(flags, others)
        counts = build.reduce("ReduceSum", build.cast(flags, FLOAT), others, keep=False)
        if heads != 1:
            apart = build.reshape(counts, [self._tokens.batch, heads, self._tokens.length])
            counts = build.reduce("ReduceSum", apart, [1], keep=False)
        return build.op("Greater", counts, 0.0)
