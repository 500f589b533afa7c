"""foreach, while_loop and cond, as Scan, Loop and If. Their bodies read outer values directly."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.assembly import assemble_body
from graphweld.formats.mxnet.attributes import Attributes
from graphweld.formats.mxnet.operators.table import Body, translates
from graphweld.formats.mxnet.tensor import Misfit, Tensor
from graphweld.formats.mxnet.translation import Shape, Translation
from graphweld.operators.sizes import Dim

# From a body's parameters to its results.
Step = Callable[[list[Tensor]], list[Tensor]]


def _trace(translation: Translation, name: str, models: Sequence[Tensor], step: Step) -> tuple[ir.Attr, list[Tensor]]:
    """The body as a graph attribute, and its results. Its parameters are shaped like `models`."""
    with translation.body() as nodes:
        parameters = [translation.track(ir.Value(), model.dtype, model.shape, model.inputs) for model in models]
        # A result must be made inside the body, and differ from the others.
        results = [result.apply("Identity") for result in step(parameters)]
    return ir.AttrGraph(name, assemble_body(f"{translation.label}/{name}", nodes, parameters, results)), results


def _outer_shape(translation: Translation, tensor: Tensor) -> Shape:
    return [size if translation.is_known_here(size) else None for size in tensor.shape]


def _trace_loop(
    translation: Translation, states: list[Tensor], trace: Callable[[], tuple[ir.Attr, list[Tensor]]], first_state: int
) -> tuple[ir.Attr, list[Tensor]]:
    """Trace a loop's body, and give blank sizes in the initial `states` those of the states it returns."""
    body, results = trace()
    updated = results[first_state : first_state + len(states)]
    for state, result in zip(states, updated, strict=True):
        if state.rank != result.rank:
            raise Misfit(f"a state enters the loop with rank {state.rank} and leaves with {result.rank}", state)
    if not any(state.has_blanks for state in states):
        return body, results
    for index, (state, result) in enumerate(zip(states, updated, strict=True)):
        if state.has_blanks:
            pairs = zip(_outer_shape(translation, result), state.shape, strict=True)
            states[index] = state.expand([own if size is None else size for size, own in pairs])
    return trace()


def _emit(
    translation: Translation,
    op_type: str,
    inputs: list[Tensor],
    attributes: list[ir.Attr],
    results: list[Tensor],
    shapes: list[Shape],
) -> list[Tensor]:
    types = [(result.dtype, shape) for result, shape in zip(results, shapes, strict=True)]
    outputs = translation.emit(op_type, inputs, attributes, types)
    for output, result in zip(outputs, results, strict=True):
        output.inputs |= result.inputs
        output.is_data, output.has_blanks = True, False
    return outputs


def _truth(results: list[Tensor]) -> Tensor:
    (flag,) = results
    return flag.cast(np.bool_).reshape([])


@translates("_foreach", "_npx_foreach")
def foreach(translation: Translation, attributes: Attributes, body: Body, *operands: Tensor) -> list[Tensor]:
    places = [attributes.integers(name, ()) for name in ("in_data_locs", "in_state_locs", "remain_locs")]
    sequence_count, state_count, stacked = len(places[0]), len(places[1]), attributes.integer("num_out_data")
    sequences = list(operands[:sequence_count])
    states = list(operands[sequence_count : sequence_count + state_count])
    constants = operands[sequence_count + state_count :]
    if not sequences:
        raise ValueError("it has no sequence to walk along")
    for sequence in sequences:
        sequence.axis(0)
    slices = [sequence.apply("Gather", translation.constant(0)) for sequence in sequences]  # only their types are used

    def step(parameters: list[Tensor]) -> list[Tensor]:
        items = [item if translation.numpy_shapes else item.at_least_vector() for item in parameters[state_count:]]
        bound = dict(zip(sum(places, ()), [*items, *parameters[:state_count], *constants], strict=True))
        results = body([bound[place] for place in range(len(bound))])
        return results[stacked:] + results[:stacked]

    graph, results = _trace_loop(
        translation, states, lambda: _trace(translation, "body", states + slices, step), first_state=0
    )
    shapes: list[Shape] = [state.shape for state in states]
    shapes += [[sequences[0].shape[0], *_outer_shape(translation, result)] for result in results[state_count:]]
    settings = [graph, ir.AttrInt64("num_scan_inputs", sequence_count)]
    outputs = _emit(translation, "Scan", states + sequences, settings, results, shapes)
    return outputs[state_count:] + outputs[:state_count]


def _padded_to(translation: Translation, rows: Tensor, count: int) -> Tensor:
    """MXNet leaves the rows that a loop did not reach undefined. Here they are zeros."""
    shape: list[Dim] = [count, *rows.shape[1:]]
    spare = translation.compute("Sub", count, rows.shape[0])
    # After no step at all, a runtime cannot know the other sizes of the stack.
    rows = rows.apply("Reshape", rows.shape, allowzero=1, shape=rows.shape)
    return rows.apply("Pad", [0] * rows.rank + [spare] + [0] * (rows.rank - 1), shape=shape)


@translates("_while_loop", "_npx_while_loop")
def while_loop(
    translation: Translation, attributes: Attributes, condition: Body, body: Body, *operands: Tensor
) -> list[Tensor]:
    tested, passed = attributes.integers("cond_input_locs", ()), attributes.integers("func_input_locs", ())
    state_places = [passed[place] for place in attributes.integers("func_var_locs", ())]
    states, stacked = [operands[place] for place in state_places], attributes.integer("num_out_data")

    def arguments(places: Sequence[int], current: Sequence[Tensor]) -> list[Tensor]:
        replaced = dict(zip(state_places, current, strict=True))
        return [replaced.get(place, operands[place]) for place in places]

    def step(parameters: list[Tensor]) -> list[Tensor]:
        results = body(arguments(passed, parameters[2:]))
        return [_truth(condition(arguments(tested, results[stacked:]))), *results[stacked:], *results[:stacked]]

    limit = attributes.positive("max_iterations")
    counters = [translation.constant(limit, np.int64), translation.constant(True)]
    graph, results = _trace_loop(
        translation, states, lambda: _trace(translation, "body", counters + states, step), first_state=1
    )
    rows = [_outer_shape(translation, result) for result in results[1 + len(states) :]]
    shapes: list[Shape] = [*(state.shape for state in states), *([None, *row] for row in rows)]
    starts = _truth(condition(arguments(tested, states)))
    outputs = _emit(translation, "Loop", [counters[0], starts, *states], [graph], results[1:], shapes)
    return [_padded_to(translation, stack, limit) for stack in outputs[len(states) :]] + outputs[: len(states)]


@translates("_cond", "_npx_cond")
def cond(
    translation: Translation, attributes: Attributes, condition: Body, then: Body, otherwise: Body, *operands: Tensor
) -> list[Tensor]:
    def call(body: Body, name: str) -> list[Tensor]:
        return body([operands[place] for place in attributes.integers(f"{name}_input_locs", ())])

    flag = _truth(call(condition, "cond"))
    then_graph, firsts = _trace(translation, "then_branch", [], lambda _: call(then, "then"))
    else_graph, seconds = _trace(translation, "else_branch", [], lambda _: call(otherwise, "else"))
    shapes: list[Shape] = []
    for first, second in zip(firsts, seconds, strict=True):
        for result in (first, second):
            result.expect_rank(max(first.rank, second.rank))
        first.inputs |= second.inputs
        shapes.append(
            [x if x == y else None for x, y in zip(_outer_shape(translation, first), second.shape, strict=True)]
        )
    return _emit(translation, "If", [flag], [then_graph, else_graph], firsts, shapes)
