import mmap
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphweld as gw
from graphweld.system.mapped_files import PreservedFile
from tests.small_models import dense, normal, parse


def weight(model, name="w"):
    return model.graph.initializers[name].const_value.numpy()


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", None), PreservedFile)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    proto, path = dense(), tmp_path / "mon modèle.onnx"
    onnx.save(proto, path)
    for source in (path, str(path), proto, proto.SerializeToString(), ir.from_proto(proto)):
        model = gw.load(source)
        assert [node.op_type for node in model.graph] == ["MatMul", "Add", "Relu"]
        np.testing.assert_array_equal(weight(model), normal(8, 8))


def test_editing_the_model_leaves_the_proto_alone():
    proto = dense()
    gw.load(proto).graph.initializers["w"].const_value.name = "other"
    assert proto == dense()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_weights_are_mapped_wherever_they_stand(tmp_path, mapped):
    def constant():
        return helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(normal(40)))

    branch = helper.make_graph([constant()], "branch", [], [helper.make_empty_tensor_value_info("c")])
    proto = dense()
    proto.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, [40], normal(40).tolist()))
    proto.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=branch, else_branch=branch))
    proto.functions.append(helper.make_function("local", "f", [], ["c"], [constant()], proto.opset_import))
    onnx.save(proto, tmp_path / "m.onnx")
    model = gw.load(tmp_path / "m.onnx")

    nodes = [model.graph[-1].attributes["else_branch"].value[0], model.functions["local", "f", ""][0]]
    for array in [weight(model), weight(model, "listed"), *(node.attributes["value"].value.numpy() for node in nodes)]:
        assert is_mapped(array)
        np.testing.assert_array_equal(array, normal(*array.shape))


@pytest.mark.parametrize("name", ["FLOAT16", "BFLOAT16", "INT4", "FLOAT8E4M3FN", "BOOL", "INT64", "COMPLEX64"])
@pytest.mark.parametrize("raw", [True, False])
def test_element_types(tmp_path, mapped, name, raw):
    kind = getattr(TensorProto, name)
    array = (np.arange(301) % 5).astype(helper.tensor_dtype_to_np_dtype(kind))
    proto = dense()
    proto.graph.initializer.append(
        numpy_helper.from_array(array, "t") if raw else helper.make_tensor("t", kind, [301], array)
    )
    onnx.save(proto, tmp_path / "m.onnx")
    loaded = weight(gw.load(tmp_path / "m.onnx"), "t")
    assert (loaded.dtype, loaded.tolist()) == (array.dtype, array.tolist())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_over_2_gb_is_neither_copied_nor_touched(tmp_path):
    proto = dense()
    with open(tmp_path / "data", "wb") as file:
        file.truncate(300 * 2**23)
    for number in range(300):
        tensor = proto.graph.initializer.add(name=f"t{number}", data_type=1, dims=[2**21], data_location=1)
        tensor.external_data.add(key="location", value="data")
        tensor.external_data.add(key="offset", value=str(number * 2**23))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())

    def usage():
        with open("/proc/self/statm") as file:
            return np.array([int(file.read().split()[1]) * mmap.PAGESIZE, len(os.listdir("/proc/self/fd"))])

    before = usage()
    model = gw.load(tmp_path / "m.onnx")
    memory, descriptors = usage() - before
    assert memory < 2**26
    assert descriptors <= 1
    assert weight(model, "t299")[-1] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (dense().SerializeToString()[:200], "cut short"),
        (dense().SerializeToString()[:2], "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n  <!DOCTYPE html><html>404</html>", "HTML"),
        (b"PK\x03\x04....", "zip archive"),
        (b"some notes about a model", "not an ONNX model"),
    ],
)
@pytest.mark.parametrize("large", [False, True])
def test_files_that_are_no_model(tmp_path, request, content, message, large):
    if large:
        request.getfixturevalue("mapped")
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(gw.GraphweldError, match=f"bad.onnx: .*{message}"):
        gw.load(tmp_path / "bad.onnx")


def test_sources_that_are_no_file(tmp_path):
    for source, message in (tmp_path / "gone.onnx", "gone.onnx: no such"), (tmp_path, "a folder"), (3, "not int"):
        with pytest.raises(gw.GraphweldError, match=message):
            gw.load(source)
    with pytest.raises(gw.GraphweldError, match="MXNet"):
        gw.load(dense(), epoch=3)


@pytest.mark.parametrize("dims", [[8, 9], [8, 7], [-8, -8], [2**40, 2**40]])
@pytest.mark.parametrize("large", [False, True])
def test_a_shape_that_disagrees_with_its_data(tmp_path, request, dims, large):
    if large:
        request.getfixturevalue("mapped")
    proto = dense()
    proto.graph.initializer[0].dims[:] = dims
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(gw.GraphweldError, match=r"m.onnx: tensor w: its shape"):
        gw.load(tmp_path / "m.onnx")


def test_a_tensor_without_data_is_not_taken_for_zeros():
    proto = dense()
    proto.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(gw.GraphweldError, match="needs 64 values, but it holds 0"):
        gw.load(proto)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle: .*a_node"),
        ("y = If(x) <then_branch = t () => (float z) { z = Relu(y) }>", "cycle: y_node"),
        ("y = Add(x, ghost)", "y_node.* reads ghost"),
        ("y = Relu(x) y = Abs(x)", "writes y, which is already defined"),
        ("a = Relu(x)", "output y"),
    ],
)
def test_bad_wiring(nodes, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.load(parse(f"g (float x) => (float y) {{ {nodes} }}"))


def test_a_recursive_function():
    function = '<domain: "local", opset_import: ["local" : 1]> f (a) => (b) { b = local.f(a) }'
    with pytest.raises(gw.GraphweldError, match="function f is recursive"):
        gw.load(parse("g (float x) => (float y) { y = local.f(x) }", function))


def test_nesting_has_a_limit():
    proto = dense()
    graph = proto.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "body"
    for source in (proto, proto.SerializeToString()):
        with pytest.raises(gw.GraphweldError, match="nested"):
            gw.load(source)


def test_nodes_out_of_order_are_sorted():
    model = gw.load(parse("g (float x) => (float y) { y = Relu(a) a = Abs(x) }"))
    assert [node.op_type for node in model.graph] == ["Abs", "Relu"]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights_become_dense(indices):
    proto = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, positions = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.int64(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 3]))
    assert weight(gw.load(proto)).tolist() == [[0, 7, 0], [0, 0, 9]]


def test_shapes_narrow_the_inputs_of_a_copy():
    model = gw.load(dense())
    assert gw.load(model, shapes={"x": (5, None)}).graph.inputs[0].shape == [5, 8]
    assert model.graph.inputs[0].shape == ["batch", 8]
    for shapes in {"z": (1, 8)}, {"x": (1, 9)}, {"x": (8,)}, {"x": (-1, 8)}, {"x": 3}:
        with pytest.raises(gw.GraphweldError, match=f"input {next(iter(shapes))}"):
            gw.load(model, shapes=shapes)


def test_a_size_holds_for_every_axis_of_that_name():
    proto = parse("g (float[b, s, ?] x, float[b, s, ?] mask) => (float[b, s, ?] y) { y = Mul(x, mask) }")
    assert gw.load(proto, shapes={"x": (None, 5, 3)}).graph.inputs[1].shape == ["b", 5, None]
    with pytest.raises(gw.GraphweldError, match="axis s is 5 in the input x but 6 in mask"):
        gw.load(proto, shapes={"x": (1, 5, 3), "mask": (1, 6, 3)})


def test_importing_formats_does_not_import_onnx():
    code = "import sys, graphweld.formats; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
