import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphweld as gw
from tests.peer import run_peer

EXPERTS = 5
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
ORDER = {
    "MoE": "x logits w1 b1 w2 b2 w3 b3",
    "QMoE": "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 shares",
}


def weights(op_type, attributes, width=64, inner=96, zeros=False, biases=True):
    random, arrays = np.random.default_rng(0), {}
    fused = 2 if attributes.get("swiglu_fusion") else 1
    for number, columns, depth in (1, fused * inner, width), (2, width, inner):
        if biases:
            arrays[f"b{number}"] = random.standard_normal((EXPERTS, columns), np.float32)
        if op_type == "MoE":
            arrays[f"w{number}"] = random.standard_normal((EXPERTS, columns, depth), np.float32) / 8
            continue
        bits = attributes.get(f"fc{number}_expert_weight_bits", attributes.get("expert_weight_bits", 4))
        layout = (EXPERTS, columns, *([depth // attributes["block_size"]] if "block_size" in attributes else []))
        arrays[f"w{number}"] = random.integers(256, size=(EXPERTS, columns, depth * bits // 8), dtype=np.uint8)
        arrays[f"s{number}"] = (0.5 + random.random(layout, np.float32)) / 2 ** (bits + 2)
        if zeros:
            arrays[f"z{number}"] = random.integers(256, size=(*layout[:-1], -(-layout[-1] * bits // 8)), dtype=np.uint8)
    return arrays


def model_of(op_type, attributes, constants, feeds):
    names = [name if name in constants | feeds else "" for name in ORDER[op_type].split()]
    node = helper.make_node(op_type, names, ["y"], domain="com.microsoft", **{"k": 2} | attributes)
    kind = helper.np_dtype_to_tensor_dtype(feeds["x"].dtype)
    ports = [helper.make_tensor_value_info(name, kind, [None] * array.ndim) for name, array in feeds.items()]
    result = helper.make_tensor_value_info("y", kind, [None] * feeds["x"].ndim)
    graph = helper.make_graph(
        [node], "g", ports, [result], [numpy_helper.from_array(v, k) for k, v in constants.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feeds_of(tokens, width=64, shares=False):
    random = np.random.default_rng(tokens)
    feeds = {"x": random.standard_normal((1, tokens, width), np.float32)}
    feeds["logits"] = random.standard_normal((tokens, EXPERTS), np.float32)
    feeds["logits"][:, 3] += 1  # so that runs differ in length
    return feeds | ({"shares": random.random((tokens, EXPERTS), np.float32)} if shares else {})


def check(op_type, attributes, constants, shares=False, tolerance=1e-5, judge=None):
    """The kernel and the host's version both agree with ONNX Runtime, which runs `judge` if that is given."""
    width = constants["w2"].shape[1]
    model = model_of(op_type, attributes, constants, feeds_of(1, width, shares))
    judged = model if judge is None else model_of(*judge, feeds_of(1, width, shares))
    session = gw.compile(model, threads=3)
    assert [step.tier for step in session.placement()] == ["generated"]
    host = gw.compile(with_free_weights(model))
    assert [step.tier for step in host.placement()] == ["host"]
    for tokens in 1, 7, 170:
        feeds = feeds_of(tokens, width, shares)
        (wanted,) = run_peer(judged, feeds)
        for got in session.run(feeds)["y"], host.run(feeds | {"w1": constants["w1"]})["y"]:
            np.testing.assert_allclose(got, wanted, atol=tolerance * abs(wanted).max())
    return session.placement()[0].kernel


def with_free_weights(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    first = next(tensor for tensor in model.graph.initializer if tensor.name == "w1")
    model.graph.input.append(helper.make_tensor_value_info("w1", first.data_type, first.dims))
    model.graph.initializer.remove(first)
    return model


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu", "k": 1},
        {"activation_type": "silu", "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": EXPERTS},
        SWIGLU | {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8},
    ],
)
def test_float_experts(attributes):
    check("MoE", attributes, weights("MoE", attributes, width=21, inner=37, biases=bool(attributes)))


def test_large_float_experts_are_stored_in_16_bits_if_that_is_exact():
    constants = {name: array.astype("f2").astype("f4") for name, array in weights("MoE", SWIGLU, 101, 601).items()}
    assert check("MoE", SWIGLU, constants).endswith("f16")


@pytest.mark.parametrize(
    ("attributes", "options", "tolerance"),
    [
        ({}, {}, 1e-5),
        ({}, {"zeros": True}, 1e-5),
        ({"expert_weight_bits": 8}, {"width": 20, "inner": 36}, 1e-5),
        ({"block_size": 32}, {"zeros": True}, 1e-5),
        ({"block_size": 16, "expert_weight_bits": 2}, {"biases": False}, 1e-5),
        ({"block_size": 32, "accuracy_level": 4}, {"width": 160, "inner": 608}, 3e-2),
        ({}, {"width": 202, "inner": 610}, 1e-5),
        ({"block_size": 32, "expert_weight_bits": 8}, {}, 3e-2),  # ONNX Runtime rounds the activations
    ],
)
def test_quantized_experts(attributes, options, tolerance):
    check("QMoE", SWIGLU | attributes, weights("QMoE", SWIGLU | attributes, **options), tolerance=tolerance)


def test_a_projection_with_bits_of_its_own():
    constants = weights("QMoE", SWIGLU)
    codes = np.stack([constants["w2"] & 15, constants["w2"] >> 4], -1).reshape(EXPERTS, 64, -1) + 120
    wider = SWIGLU | {"fc2_expert_weight_bits": 8}
    check("QMoE", wider, constants | {"w2": codes}, judge=("QMoE", SWIGLU, constants))


@pytest.mark.parametrize("normalizes", [0, 1])
def test_shares_apart_from_the_choice(normalizes):
    check("QMoE", SWIGLU | {"normalize_routing_weights": normalizes}, weights("QMoE", SWIGLU), shares=True)


@pytest.mark.parametrize("layout", ["concatenated", "apart", "silu"])
def test_layouts_that_the_peer_lacks_equal_the_interleaved_one(layout):
    constants = weights("MoE", SWIGLU, width=21, inner=37)
    halves = {name: (constants[f"{name}1"][:, ::2], constants[f"{name}1"][:, 1::2]) for name in "wb"}
    if layout == "concatenated":
        attributes = SWIGLU | {"swiglu_fusion": 2}
        moved = {f"{name}1": np.concatenate(pair, 1) for name, pair in halves.items()}
    else:
        attributes = {"activation_type": "swiglu" if layout == "apart" else "silu"}
        moved = {f"{name}{number}": pair[number // 2] for name, pair in halves.items() for number in (1, 3)}
    check("MoE", attributes, constants | moved, judge=("MoE", SWIGLU, constants))


@pytest.mark.parametrize("op_type", ["MoE", "QMoE"])
def test_ties_nan_and_experts_that_are_not_chosen(op_type):
    constants, feeds = weights(op_type, SWIGLU), feeds_of(3)
    constants["w1" if op_type == "MoE" else "s1"][0] = np.nan
    feeds["logits"][:] = [[0, 1, 1, 1, 1], [-np.inf, 2, 2, 2, -np.inf], [np.nan] * EXPERTS]
    model = model_of(op_type, SWIGLU, constants, feeds)
    got = gw.compile(model).run(feeds)["y"][0]
    (wanted,) = run_peer(model, {"x": feeds["x"][:, :2], "logits": feeds["logits"][:2]})
    np.testing.assert_allclose(got[:2], wanted[0], atol=1e-4, equal_nan=False)
    assert np.isnan(got[2]).all()


def test_float16_and_a_compiled_file(tmp_path):
    constants = {name: v.astype("f2") if v.dtype == "f4" else v for name, v in weights("QMoE", SWIGLU).items()}
    feeds = {name: array.astype("f2") for name, array in feeds_of(4).items()}
    model = model_of("QMoE", SWIGLU, constants, feeds)
    gw.compile(model).save(tmp_path / "m.gweld")
    session = gw.compile(tmp_path / "m.gweld")
    assert any(step.kernel.startswith("experts") for step in session.placement())
    np.testing.assert_allclose(session.run(feeds)["y"], run_peer(model, feeds)[0], atol=2e-2)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"use_sparse_mixer": 1}, "use_sparse_mixer=1 is not supported"),
        ({"quant_type": "fp4"}, "quant_type='fp4' is not supported"),
        ({"weights_prepacked": 1}, "weights_prepacked=1 is not supported"),
        ({"k": 6}, "there are 5 experts"),
        ({"swiglu_fusion": 0}, "swiglu needs either"),
        ({"expert_weight_bits": 8}, "fc1_experts_weights has shape"),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.compile(model_of("QMoE", SWIGLU | attributes, weights("QMoE", SWIGLU), feeds_of(1))).run(feeds_of(1))


def test_a_router_that_does_not_fit_is_an_error():
    session = gw.compile(model_of("MoE", {}, weights("MoE", {}), feeds_of(1)))
    with pytest.raises(gw.GraphweldError, match=r"must have shape \[3, 5\]"):
        session.run(feeds_of(3) | {"logits": feeds_of(2)["logits"]})
