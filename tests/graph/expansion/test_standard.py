import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import graphweld
from tests.graph.support import assert_close, check_expanded, check_prepared, operators, parse, prepared
from tests.small_models import normal


def check(op_type, inputs, ranks, opset, **keywords):
    return check_expanded(op_type, inputs, ranks, opset, domain="", **keywords)


@pytest.mark.parametrize("mask", [None, normal(3, 5), np.tri(3, 5, 1, dtype=bool)])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"scale": 0.2, "softcap": 1.5}])
def test_attention_with_shared_heads_and_a_cache(mask, attributes):
    inputs = [normal(2, 4, 3, 8), *normal(2, 2, 2, 3, 8), mask, *normal(2, 2, 2, 2, 8)]
    check("Attention", inputs, [4, 4, 4], 23, **attributes)


def test_attention_on_merged_heads():
    check("Attention", [normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)], [3], 23, q_num_heads=2, kv_num_heads=2)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    inputs = [normal(2, 3, 12), *normal(2, 9, 2), np.array([[0, 1, 2], [8, 4, 4]])]
    check("RotaryEmbedding", inputs, [3], 23, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved)
    check("RotaryEmbedding", [normal(2, 2, 3, 4), *normal(2, 2, 3, 2)], [4], 23, interleaved=interleaved)


def test_group_and_instance_normalization():
    inputs = [normal(2, 6, 3, 4), *normal(2, 6)]
    check("GroupNormalization", inputs, [4], 21, constants=[1, 2], num_groups=2, epsilon=0.1)
    check("InstanceNormalization", inputs, [4], 7, constants=[1, 2])


@pytest.mark.parametrize("order", [1, 2])
def test_lp_normalization_keeps_a_row_of_zeros(order):
    check("LpNormalization", [normal(3, 5) * np.array([[1], [0], [1]], np.float32)], [2], 13, p=order)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("bqhd,bkhd->bhqk", (2, 4, 3, 5), (2, 6, 3, 5)),
        ("bsi,ihd->bshd", (2, 3, 4), (4, 5, 6)),
        ("bshd,hdo->bso", (2, 3, 4, 5), (4, 5, 6)),
        ("...ij,...jk", (2, 3, 4), (2, 4, 5)),
        ("...j, jk -> ...k", (2, 3, 4), (4, 5)),
        ("ij,j->i", (3, 4), (4,)),
        ("bi,bi->b", (3, 4), (3, 4)),
        ("kj,ji", (3, 4), (4, 5)),
    ],
)
def test_einsum_becomes_one_matmul(equation, left, right):
    rank = np.einsum(equation, normal(*left), normal(*right)).ndim
    constants = [1] if left[0] != right[0] else []
    model = check("Einsum", [normal(*left), normal(*right)], [rank], 13, constants=constants, equation=equation)
    assert operators(model)["MatMul"] == 1


@pytest.mark.parametrize("axes", ["b,m,k", "2,0,3"])
def test_an_expansion_holds_for_empty_tensors(axes):
    model = parse(f'(float[{axes}] a, float[{axes}] c) => (y) {{ y = Einsum<equation="bmk,cnk->mbnc">(a, c) }}')
    empty = np.zeros((2, 0, 3), np.float32)
    (result,) = graphweld.compile(model, backend=[]).run({"a": empty, "c": empty}).values()
    assert result.shape == (0, 2, 0, 2)


@pytest.mark.parametrize("equation", ["ii,ij->j", "ij,kl->ik", "ij,ij->ij"])
def test_other_einsums_stay(equation):
    model = parse(f'(float[3,3] a, float[3,3] b) => (y) {{ y = Einsum<equation="{equation}">(a, b) }}')
    assert operators(check_prepared(model, a=(3, 3), b=(3, 3))) == {"Einsum": 1}


@pytest.mark.parametrize(("opset", "row"), [(7, 48), (11, 48), (13, 16)])
def test_softmax_keeps_the_meaning_of_its_opset(opset, row):
    model = parse("(float[n,16,3] x) => (float[n,16,3] y) { y = Softmax<axis=1>(x) }", opset)
    (softmax,) = (node for node in check_prepared(model, x=(2, 16, 3)).graph if node.op_type == "Softmax")
    assert softmax.inputs[0].shape[-1] == row


def test_an_operator_without_a_kernel_is_expanded_by_its_definition():
    model = parse("(double[1,2,3,4] q) => (double[1,2,3,4] y) { y = Attention<is_causal=1>(q, q, q) }", 23)
    feeds = {"q": normal(1, 2, 3, 4).astype(np.float64)}
    result = prepared(model)
    assert "Attention" not in operators(result)
    assert_close(*(ReferenceEvaluator(ir.to_proto(item)).run(None, feeds) for item in (result, model)))
