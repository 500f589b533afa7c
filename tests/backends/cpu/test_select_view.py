import pytest

from tests.backends.cpu.cases import fuse


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("index", ["#i0", "#i-1"])
def test_one_fixed_position_is_a_view(index, opset):
    body = f"t = Transpose<perm=[1,0,2]>(x)  a = Gather(t, {index})  b = Gather(t, #i1)  y = Add(a, b)"
    assert fuse("float[B,3,S] x", body, opset=opset).steps == ["Add"]


@pytest.mark.parametrize("gather", ["Gather<axis=1>(t, #i1)", "Gather(t, #[2,0])"])
def test_refuses_an_axis_of_unknown_size_and_many_positions(gather):
    assert fuse("float[B,3,S] x", f"t = Transpose<perm=[1,0,2]>(x)  y = {gather}").steps == ["Gather"]
