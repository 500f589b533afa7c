import pytest

from tests.backends.cpu.cases import fuse

IMAGE = "float[B,8,3,5] x"


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = ReduceMean(x, #[-1,-2])", 20),
        ("y = ReduceMean<axes=[2,3], keepdims=0>(x)", 11),
        ("y = ReduceMean<keepdims=0>(x, #[1,2])", 20),
        ("r = ReduceMean<keepdims=0>(x, #[2])  y = ReduceMean<keepdims=0>(r, #[2])", 20),
        ("r = ReduceMean<keepdims=0>(x, #[3])  y = ReduceMean(r, #[2])", 20),
        ("r = ReduceSum(x, #[2,3])  y = Div(r, #15)", 20),
        ("y = AveragePool<kernel_shape=[3,5]>(x)", 20),
    ],
)
def test_recognizes_each_spelling(body, opset):
    assert fuse(IMAGE, body, opset=opset).steps == ["GlobalAveragePool"]


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean(x, #[1,2,3])",
        "r = ReduceSum(x, #[2,3])  y = Div(r, #16)",
        "y = AveragePool<kernel_shape=[3,5], pads=[1,0,0,0]>(x)",
        "y = AveragePool<kernel_shape=[3,4]>(x)",
    ],
)
def test_refuses_lookalikes(body):
    assert not fuse(IMAGE, body).nodes("GlobalAveragePool")
