import onnx

from graphweld.operators import Op, lookup, record_of

SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ""]
# What ONNX calls the inputs that hold sizes, or the axes to change.
SIZE_NAMES = {"axes", "depth", "ends", "output_shape", "pads", "repeats", "scales", "shape", "size", "sizes", "split"}


def controlling_inputs(schema):
    return record_of(Op(schema.name, schema.since_version)).controls


def test_every_input_that_holds_sizes_is_listed():
    missing = [
        (schema.name, schema.since_version, formal.name)
        for schema in SCHEMAS
        for position, formal in enumerate(schema.inputs)
        if formal.name in SIZE_NAMES and position not in controlling_inputs(schema)
    ]
    assert not missing


def test_every_listed_position_exists():
    for schema in SCHEMAS:
        most = max(len(other.inputs) for other in SCHEMAS if other.name == schema.name)
        if schema.name != "Upsample":  # it is read with the inputs of Resize
            assert all(position < most for position in controlling_inputs(schema))


def test_data_dependent_shapes():
    assert lookup("NonZero").data_dependent
    assert not lookup("TopK").data_dependent
