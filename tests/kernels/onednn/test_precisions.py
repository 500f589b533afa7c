"""int8 and bf16. Where the CPU lacks their instructions, the tests keep to values on which older ones are exact."""

import ml_dtypes
import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.machine import Machine, current_machine
from graphweld.kernels.onednn import kernel, layers, primitives, self_check
from graphweld.kernels.onednn.conversions import Rounding, round_to_bfloat16
from graphweld.kernels.onednn.library import Refused
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from tests.kernels.onednn.test_openmp import CHECK_ONEDNN
from tests.kernels.support import assert_close, build, kernels_of
from tests.peer import run_peer
from tests.runtime.test_serving import run_script

pytestmark = pytest.mark.filterwarnings("error::graphweld.GraphweldWarning")
# Without VNNI two products must fit 16 bits, and oneDNN halves the weights of a signed input.
SAFE_WEIGHTS = np.arange(-64, 64, 2)
CONVOLUTION = "Conv<pads=[1,1,1,1]>(xf, wf, b)", (2, 32, 6, 5), (24, 32, 3, 3), 0
DENSE = "Gemm(xf, wf, b)", (9, 40), (40, 24), 1
QUANTIZE = "y = QuantizeLinear(r, s, z)"


@pytest.fixture(autouse=True)
def unchecked(onednn):
    self_check._verdict.cache_clear()
    yield
    self_check._verdict.cache_clear()


@pytest.fixture
def as_if_exact(monkeypatch):
    monkeypatch.setattr(primitives, "may_saturate", lambda code: False)
    monkeypatch.setattr(self_check, "_WEIGHT_LEVELS", SAFE_WEIGHTS)
    monkeypatch.setattr(kernel.OneDNN, "_substitute", property(lambda self: pytest.fail("oneDNN did not run it")))


@pytest.fixture
def passes(monkeypatch):
    """For each layer, whether its epilogue needed a generated pass."""
    found, read = [], kernel.as_post_ops
    monkeypatch.setattr(kernel, "as_post_ops", lambda *given: found.append(not read(*given)) or read(*given))
    return found


def quantized(layer, tail="y = Relu(c)", dtype=np.uint8, zero=7, levels=SAFE_WEIGHTS, computed=(), **changes):
    """Scales are powers of two, so that every engine gets the same ties."""
    (call, data, weights, axis), random, limits = layer, np.random.default_rng(0), np.iinfo(dtype)
    filters = weights[axis]
    constants = {
        "w": random.choice(levels, weights).astype(np.int8),
        "ws": 2 ** random.integers(-11, -8, filters).astype(np.float32),
        "wz": np.zeros(filters, np.int8),
        "b": random.integers(-9, 9, filters).astype(np.float32),
        "s": np.float32(0.25),
        "z": dtype(zero),
        "low": np.float32(-1),
        "high": np.float32(6),
    } | changes
    feeds = {"x": random.integers(limits.min, limits.max + 1, data).astype(dtype)}
    feeds |= {name: np.asarray(constants.pop(name)) for name in computed}
    result = (data[0], filters, *data[2:])
    if "(o," in tail:
        feeds["o"] = random.integers(limits.min, limits.max + 1, result).astype(dtype)
    if "f)" in tail:
        feeds["f"] = random.integers(-9, 9, result).astype(np.float32)
    body = f"xf = DequantizeLinear(x, s, z)  wf = DequantizeLinear<axis={axis}>(w, ws, wz)  c = {call}  {tail}"
    return build(body, feeds, constants), feeds


def run(model, feeds, tier="onednn", tolerance=1e-5, **settings):
    session = gw.compile(model, threads=2, **settings)
    assert ("onednn" in [step.tier for step in session.placement()]) == (tier == "onednn"), session.placement()
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0], tolerance)
    return session


@pytest.mark.usefixtures("preferred", "as_if_exact")
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 7), (np.int8, 0), (np.int8, -3)])
@pytest.mark.parametrize(
    "layer",
    [
        CONVOLUTION,
        DENSE,
        ("Gemm<transB=1>(xf, wf, b)", (9, 40), (24, 40), 0),
        ("Conv<strides=[2,2]>(xf, wf)", (1, 20, 7, 6), (17, 20, 1, 1), 0),
        ("Conv<group=2>(xf, wf, b)", (1, 32, 9), (32, 16, 3), 0),
    ],
    ids=["3x3", "dense", "transposed weights", "1x1", "groups"],
)
def test_int8_layers(layer, dtype, zero):
    session = run(*quantized(layer, f"r = Relu(c)  {QUANTIZE}", dtype, zero))
    assert "int8, oneDNN" in kernels_of(session)[0]


@pytest.mark.usefixtures("preferred", "as_if_exact")
@pytest.mark.parametrize("layer", [CONVOLUTION, DENSE], ids=["convolution", "dense"])
@pytest.mark.parametrize(
    ("tail", "is_fused"),
    [
        (f"d = DequantizeLinear(o, s, z)  a = Add(c, d)  r = Relu(a)  {QUANTIZE}", True),
        (f"r = Clip(c, low, high)  {QUANTIZE}", True),
        ("y = Gelu(c)", True),
        ('y = Gelu<approximate="tanh">(c)', True),
        ("a = Add(c, f)  y = Relu(a)", True),
        (f"r = Add(c, f)  {QUANTIZE}", False),  # a float may be a NaN
        ("d = DequantizeLinear(o, s, z)  y = Sub(d, c)", False),
        ("y = Sigmoid(c)", False),
    ],
)
def test_int8_epilogues(layer, tail, is_fused, passes):
    run(*quantized(layer, tail))
    assert passes == [not is_fused]


@pytest.mark.usefixtures("preferred", "as_if_exact")
def test_a_bias_after_a_product_is_fused(passes):
    run(*quantized(("MatMul(xf, wf)", *DENSE[1:]), f"r = Add(b, c)  {QUANTIZE}"))
    assert passes == [False]


@pytest.mark.usefixtures("preferred", "as_if_exact")
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 200), (np.int8, -5)])
def test_a_scale_and_a_zero_point_that_come_with_the_run(dtype, zero):
    run(*quantized(DENSE, dtype=dtype, zero=zero, computed=("s", "z")))


@pytest.mark.usefixtures("preferred", "as_if_exact")
@pytest.mark.parametrize(("zero", "tier"), [(128, "onednn"), (0, "generated")])
def test_unsigned_weights_are_taken_if_they_fit(zero, tier):
    weights = (np.random.default_rng(1).choice(SAFE_WEIGHTS, DENSE[2]) + 128).astype(np.uint8)
    run(*quantized(DENSE, w=weights, wz=np.full(24, zero, np.uint8)), tier)


@pytest.mark.usefixtures("preferred", "as_if_exact")
def test_other_shapes_and_a_compiled_file(tmp_path):
    model, feeds = quantized(CONVOLUTION, f"r = Relu(c)  {QUANTIZE}")
    run(model, feeds).save(tmp_path / "m.gweld")
    session = gw.compile(tmp_path / "m.gweld")
    for part in (feeds["x"], feeds["x"][:1, :, :2, :3].copy()):
        assert_close(session.run({"x": part})["y"], run_peer(model, {"x": part})[0])


def saturates(library, operation):
    try:
        primitives.Description(library, self_check._sample_problem(operation)._replace(source_type="uint8"))
    except Refused:
        return True
    return False


@pytest.mark.usefixtures("preferred")
@pytest.mark.parametrize("layer", [CONVOLUTION, DENSE], ids=["convolution", "dense"])
def test_the_largest_weights_never_saturate(onednn, layer):
    is_refused = saturates(onednn, "matmul" if layer is DENSE else "convolution")
    run(*quantized(layer, levels=[-128, 127]), "generated" if is_refused else "onednn")


@pytest.mark.usefixtures("preferred")
def test_code_that_differs_from_numpy_steps_aside_with_one_warning(onednn, monkeypatch):
    if not saturates(onednn, "convolution"):
        monkeypatch.setattr(self_check, "execute", lambda *arguments: None)
    monkeypatch.setattr(primitives, "may_saturate", lambda code: False)
    with pytest.warns(gw.GraphweldWarning, match="oneDNN's uint8 convolution differs from NumPy"):
        run(*quantized(CONVOLUTION, levels=[-128, 127]), "generated")
    run(*quantized(CONVOLUTION, levels=[-128, 127]), "generated")


@pytest.mark.usefixtures("as_if_exact")
@pytest.mark.parametrize(
    ("data", "has_amx", "is_permitted", "tier"),
    [
        ((256, 256), True, True, "onednn"),
        ((256, 256), True, False, "generated"),
        ((256, 256), False, False, "generated"),
        ((128, 256), True, True, "generated"),  # little work
        ((8, 8192), True, True, "generated"),  # few rows
    ],
)
def test_amx_makes_it_the_default_for_large_products(monkeypatch, data, has_amx, is_permitted, tier):
    has, describe = Machine.has, primitives.Description.__init__

    def renamed(self, *arguments):
        describe(self, *arguments)
        self.code = "brg:avx512_core_amx" if is_permitted else "brg:avx512_core_vnni"

    monkeypatch.setattr(Machine, "has", lambda self, name: has_amx if "amx" in name else has(self, name))
    monkeypatch.setattr(primitives.Description, "__init__", renamed)
    run(*quantized((DENSE[0], data, (data[1], 256), 1)), tier, shapes={"x": data})


def test_int8_runs_in_forked_children():
    script = """
def check_int8():
    from graphweld.kernels.onednn import primitives, self_check
    from tests.kernels.onednn import test_precisions as here
    primitives.may_saturate, self_check._WEIGHT_LEVELS = lambda code: False, here.SAFE_WEIGHTS
    self_check._verdict.cache_clear()
    here.run(*here.quantized((here.CONVOLUTION[0], (2, 32, 30, 30), *here.CONVOLUTION[2:])))

use_openmp(); in_child(check_int8, lambda: in_child(check_int8))
"""
    run_script(CHECK_ONEDNN + script, preamble="")


def test_rounding_to_bfloat16():
    halves = np.arange(1 << 16, dtype=np.uint32) << 16
    values = (halves[:, None] | np.array([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32).ravel()[:-1]
    got = np.zeros(values.size, np.uint16)
    job = Rounding(source=Tensor.of_constant(values), target=Tensor.of_constant(got), values=values.size)
    words = [word.buffer.offset if isinstance(word, Tensor) else word for word in job.words(values.size)]
    Store(1).run(round_to_bfloat16, (), np.array(words), 0, 0)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(got.view(ml_dtypes.bfloat16).astype(np.float32), expected)


def copy_unrounded(code):
    job, _, _ = code.task(Rounding)
    for at in code.range(*job.values):
        job.target.of(job.source.element)[at] = job.source[at]


@pytest.mark.usefixtures("preferred")
@pytest.mark.parametrize("layer", [CONVOLUTION, DENSE], ids=["convolution", "dense"])
def test_bf16_layers(monkeypatch, layer):
    """Without the instructions oneDNN has no bfloat16 code at all, so float32 takes its place in every buffer."""
    has_bfloat16 = current_machine().has("avx512bf16")
    if not has_bfloat16:
        monkeypatch.setattr(layers.WeightedLayer, "source_type", lambda self, store: "bfloat16")
        monkeypatch.setitem(primitives._TYPES, "bfloat16", primitives._TYPES["float32"])
        monkeypatch.setattr(kernel, "_BFLOAT16", np.dtype(np.float32))
        monkeypatch.setattr(kernel, "round_to_bfloat16", copy_unrounded)
        monkeypatch.setattr(self_check, "_as_bfloat16", lambda whole: whole.astype(np.float32))
    (call, data, weights, _), random = layer, np.random.default_rng(0)
    x, w, b = (random.integers(-99, 99, shape).astype(np.float32) for shape in (data, weights, 24))
    model = build(f"c = {call}  y = Relu(c)", {"xf": x}, {"wf": w, "b": b})
    session = run(model, {"xf": x}, precision="bf16" if has_bfloat16 else "f32")
    assert "bf16, oneDNN" in kernels_of(session)[0]
