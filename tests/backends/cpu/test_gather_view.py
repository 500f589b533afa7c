import pytest

from tests.backends.cpu.cases import fuse

INDICES = """size = Shape(x)  b = Gather(size, #i0)  s = Gather(size, #i1)  whole = Shape(wide)
    first = Range(#i0, b, #i1)  column = Unsqueeze(first, #[1,2])  i = Expand(column, whole)
    second = {}  j = Expand(second, whole)
    u = Unsqueeze(i, #[-1])  v = Unsqueeze(j, #[-1])  pairs = Concat<axis=-1>({})  y = GatherND(x, pairs)"""
FORWARDS = "Range(#i0, s, #i1)"


@pytest.mark.parametrize(("batch", "length"), [("B", "S"), (1, "S"), (2, "S"), (2, 5)])
def test_picking_everything_in_order_is_a_view(batch, length):
    inputs = f"float[{batch},{length}] x, float[{batch},1,{length}] wide"
    assert fuse(inputs, INDICES.format(FORWARDS, "u, v")).steps == []


@pytest.mark.parametrize("size", ["S", 5])
def test_keeps_any_other_order(size):
    inputs = f"float[{size},{size}] x, float[{size},1,{size}] wide"
    assert fuse(inputs, INDICES.format(FORWARDS, "v, u")).steps == ["GatherND"]
    assert fuse(inputs, INDICES.format("Range(#i1, #i2, #i1)", "u, v")).steps == ["GatherND"]
