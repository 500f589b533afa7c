import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.quantization.record import read_record
from tests.peer import as_proto, run_peer
from tests.quantization.models import (
    dequantized,
    error_of,
    mlp,
    node_named,
    residual_net,
    samples,
    transformer,
    weights,
)
from tests.small_models import normal, parse


@pytest.mark.parametrize("make", [mlp, residual_net, transformer])
@pytest.mark.parametrize("options", [{}, {"mode": "full", "activations": "int8", "weights": "per-tensor"}])
def test_the_result_is_close_and_runs_the_same_here_and_elsewhere(make, options):
    quantized, (feeds,) = gw.quantize(make(), samples(make), **options), samples(make, 1, seed=1)
    assert 0 < error_of(quantized, make(), feeds) < (0.5 if options and make is transformer else 0.03)
    session, (expected,) = gw.compile(quantized), run_peer(quantized, feeds)
    np.testing.assert_allclose(session.run(feeds)["y"], expected, atol=0.02 * np.abs(expected).max())
    assert any(step.property in ("quantized_conv", "quantized_dense") for step in session.placement())


@pytest.mark.parametrize("make", [mlp, residual_net])
def test_without_data_ranges_are_taken_at_run_time(make):
    quantized, (feeds,) = gw.quantize(make()), samples(make, 1)
    assert "QuantizeLinear" not in {node.op_type for node in quantized.graph}
    for loudness in (1, 1000):
        assert 0 < error_of(quantized, make(), {"x": feeds["x"] * np.float32(loudness)}) < 0.03
    (expected,) = run_peer(quantized, feeds)
    np.testing.assert_allclose(gw.compile(quantized).run(feeds)["y"], expected, atol=0.02 * np.abs(expected).max())


def test_the_given_model_is_untouched_and_the_result_repeats():
    model = gw.load(residual_net())
    before = as_proto(model).SerializeToString()
    first, second = (as_proto(gw.quantize(model, samples(residual_net, 2))) for _ in range(2))
    assert as_proto(model).SerializeToString() == before
    assert first == second
    assert (first.graph.input, first.graph.output) == (residual_net().graph.input, residual_net().graph.output)


@pytest.mark.parametrize("error", [TypeError, NotImplementedError])
def test_samples_whose_length_is_only_declared(error):
    class Stream:
        def __iter__(self):
            yield {"x": normal(4, 8)}

        def __len__(self):
            raise error

    model = parse("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    assert "QuantizeLinear" in [node.op_type for node in gw.quantize(model, Stream()).graph]


def test_signedness_is_chosen_for_each_tensor():
    def zero_points(**options):
        quantized = gw.quantize(mlp(), samples(mlp), **options)
        return [dequantized(quantized, name)[2] for name in ("first", "y")]

    assert [zero.dtype for zero in zero_points()] == [np.int8, np.uint8]
    assert [zero.dtype for zero in zero_points(activations="uint8")] == [np.uint8, np.uint8]
    assert [(zero.dtype, zero) for zero in zero_points(activations="int8")] == [(np.int8, 0), (np.int8, 0)]


@pytest.mark.parametrize(("granularity", "shapes"), [("per-channel", [(32,), (12,)]), ("per-tensor", [(), ()])])
def test_weights_have_a_scale_for_each_output_channel_or_one(granularity, shapes):
    quantized = gw.quantize(mlp(), samples(mlp), weights=granularity)
    stored = [dequantized(quantized, name, 1) for name in ("first", "y")]
    assert [scale.shape for _, scale, _ in stored] == shapes
    assert all(codes.dtype == np.int8 and np.abs(codes).max() == 127 for codes, _, _ in stored)


def test_smoothing_tames_loud_channels():
    (feeds,) = samples(transformer, 1, seed=1)
    errors = [
        error_of(gw.quantize(transformer(), samples(transformer), smoothing=smoothing), transformer(), feeds)
        for smoothing in (True, 0.5, False)
    ]
    assert max(errors[:2]) < errors[2] / 3


@pytest.mark.parametrize(
    ("layer", "stored", "shape"),
    [
        ("MatMul(x, w)", (16, 8), [64, 16]),
        ("Gemm<alpha = 2.0, beta = 0.5>(x, w, b)", (16, 8), [64, 16]),
        ("Gemm<transB = 1, beta = 0.0>(x, w)", (8, 16), [64, 16]),
        ("Conv<group = 2>(x, w, b)", (8, 4, 3), [64, 8, 3]),
    ],
)
def test_bias_correction_cancels_the_mean_error(layer, stored, shape):
    sizes = ", ".join(["?"] * len(shape))
    model = parse(f"g (float{shape} x) => (float[{sizes}] y) {{ y = {layer} }}", w=weights(*stored), b=normal(8))
    feeds = {"x": np.abs(normal(*shape)) + 3}
    (expected,) = run_peer(model, feeds)
    drifts = []
    for correct in (True, False):
        quantized = gw.quantize(model, [feeds], method="minmax", bias_correction=correct)
        drifts.append(np.abs((run_peer(quantized, feeds)[0] - expected).mean(axis=0)).mean())
    assert drifts[0] < drifts[1] / 3


@pytest.mark.parametrize(("data", "scale"), [(0, 1), (1, 0), (1e-6, 1), (1, 1e-6), (1e-30, 1e-30)])
def test_zero_and_tiny_tensors_get_sound_scales(data, scale):
    model = parse(
        "g (float[1, 4, 5, 5] x) => (float[1, 6, 3, 3] y) { y = Conv(x, w, b) }",
        w=weights(6, 4, 3, 3) * np.float32(scale),
        b=normal(6),
    )
    feeds = {"x": normal(1, 4, 5, 5) * np.float32(data)}
    quantized = gw.quantize(model, [feeds])
    assert error_of(quantized, model, feeds) < 1e-4
    step = dequantized(quantized, "y")[1] * dequantized(quantized, "y", 1)[1]
    assert (np.abs(normal(6)) / step < 2**31).all()  # so that a runtime may turn the bias into int32
    np.testing.assert_allclose(gw.compile(quantized).run(feeds)["y"], run_peer(model, feeds)[0], atol=1e-4)


def test_old_models_with_their_weights_among_the_inputs():
    for ir_version in (3, 6):
        model = mlp()
        model.ir_version, model.opset_import[0].version = ir_version, 9
        del model.opset_import[1]
        for tensor in model.graph.initializer:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        quantized = gw.quantize(model, samples(mlp))
        assert [value.name for value in quantized.graph.inputs] == ["x"]
        assert 0 < error_of(quantized, model, samples(mlp)[0]) < 0.03


def test_an_optional_input_stays_optional():
    model = parse(
        "g (float[n, 16] x, float gain) => (float[n, 8] y) { p = MatMul(x, w)  y = Mul(p, gain) }",
        w=weights(16, 8),
        gain=np.array(2, np.float32),
    )
    quantized, (feeds,) = gw.quantize(model, samples(mlp)), samples(mlp, 1)
    assert 0 < error_of(quantized, model, feeds) < 0.03
    assert 0 < error_of(quantized, model, feeds | {"gain": np.array(-1, np.float32)}) < 0.03


def test_a_partitioned_model_is_opened():
    quantized = gw.quantize(gw.partition(mlp(), "cpu"), samples(mlp))
    assert 0 < error_of(quantized, mlp(), samples(mlp)[0]) < 0.03


def test_layers_in_control_flow_are_quantized_only_without_data():
    model = parse(
        """g (float[4, 16] x, bool flag) => (float[4, 16] y) {
            start = MatMul(x, w)
            y = If(flag) <
                then_branch = yes () => (float[4, 16] a) { [inner_node] a = MatMul(x, w) },
                else_branch = no () => (float[4, 16] b) { b = MatMul(start, w) }>
        }""",
        w=weights(16, 16),
    )
    feeds = {"x": normal(4, 16), "flag": np.array(True)}
    dynamic = gw.quantize(model)
    assert dequantized(dynamic, "inner") and 0 < error_of(dynamic, model, feeds) < 0.03
    np.testing.assert_allclose(gw.compile(dynamic).run(feeds)["y"], run_peer(dynamic, feeds)[0], atol=1e-4)
    reasons = {layer.node: layer.reason for layer in read_record(gw.quantize(model, [feeds])).layers}
    assert "control flow" in reasons["inner_node"]


def test_embedding_tables_get_a_scale_for_each_row():
    table = normal(50, 16) * np.geomspace(1e-3, 1e3, 50, dtype=np.float32)[:, None]
    model = parse("g (int64[n] ids) => (float[n, 16] y) { y = Gather(table, ids) }", table=table)
    feeds = {"ids": np.array([0, 7, -1])}
    quantized = gw.quantize(model, [feeds], mode="full")
    assert max(value.const_value.nbytes for value in quantized.graph.initializers.values()) == table.size
    rows = table[feeds["ids"]]
    assert (np.abs(gw.compile(quantized).run(feeds)["y"] - rows) <= np.abs(rows).max(1, keepdims=True) / 250).all()


def test_the_record_has_each_layers_error_and_survives_a_save(tmp_path):
    single = parse("g (float[n, 16] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=weights(16, 32))
    (feeds,) = samples(mlp, 1)
    gw.save(gw.quantize(single, [feeds]), tmp_path / "q.onnx")
    quantized = gw.load(tmp_path / "q.onnx")
    (layer,) = read_record(quantized).layers
    assert (layer.node, layer.operator, layer.precision) == ("y_node", "MatMul", "int8")
    assert layer.error == pytest.approx(error_of(quantized, single, feeds), rel=0.02)
    quantized.metadata_props["graphweld.quantization"] = "[1]"
    assert read_record(quantized) is None and read_record(ir.from_proto(single)) is None


def test_a_model_with_nothing_to_quantize_gets_a_warning():
    model = parse("g (double[n, 16] x) => (double[n, 4] y) { y = MatMul(x, w) }", w=normal(16, 4).astype(np.float64))
    with pytest.warns(gw.GraphweldWarning, match="nothing was quantized"):
        quantized = gw.quantize(model, [{"x": np.ones((2, 16))}])
    assert node_named(quantized, "y").inputs[1].dtype == ir.DataType.DOUBLE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "kl"}, "method must be one of"),
        ({"mode": "all"}, "mode must be one of smart, full"),
        ({"weights": True}, "weights must be one of"),
        ({"activations": "int4"}, "activations must be one of"),
        ({"percentile": 0.99}, "percentile must be above 50"),
        ({"smoothing": 2}, "smoothing must be"),
        ({"max_error": float("nan")}, "max_error must be a number"),
        ({"metric": min}, "max_error, which is not given"),
        ({"calibration": {}}, "must be the path of a table"),
        ({"exclude": ["frist_node"]}, "Did you mean 'first_node'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.quantize(mlp(), samples(mlp, 2), **options)


def test_weights_that_are_not_finite_name_their_node():
    with pytest.raises(gw.GraphweldError, match=r"'y_node'.*NaN"):
        gw.quantize(mlp(w2=np.full((12, 32), np.nan, np.float32)), samples(mlp, 1))
