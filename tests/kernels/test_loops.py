"""Loop and Scan in native code, against ONNX Runtime and against the same loop in Python."""

import os
import signal
import threading

import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from graphweld.runtime.regions import loops
from graphweld.runtime.regions.segment import Segment
from tests.kernels.support import assert_close
from tests.peer import run_peer

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)
CONSTANTS = {"w": X[:4] / 2, "one": np.int64(1), "half": np.float32(0.5), "most": np.float32(40), "first": [0]}


def parse(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in CONSTANTS.items())
    return model


def loop(body, operands="n, , x", state="float[a,b] s", results="float[c,d] t", outputs="float[e,f] y"):
    names = ", ".join(item.split()[-1] for item in outputs.split(", "))
    return parse(f"""(int64 n, bool go, float[r,4] x) => ({outputs}) {{
        {names} = Loop({operands}) <body = body (int64 i, bool going, {state}) => (bool more, {results}) {{ {body} }}>
    }}""")


@pytest.fixture
def check(monkeypatch):
    """Gives how often Python ran the part of the body that reads the state."""
    runs, run = [], Segment.run
    monkeypatch.setattr(Segment, "run", lambda self, arrays: runs.extend(self.inputs) or run(self, arrays))

    def check(model, **feeds):
        feeds = {"n": np.array(5), "go": np.array(True), "x": X.copy(), **feeds}
        feeds = {port.name: feeds[port.name] for port in model.graph.input}
        slow = list(gw.compile(model, disable=["native_loops"]).run(feeds).values())
        session, before = gw.compile(model, threads=2), feeds["x"].copy()
        runs.clear()
        for got, *answers in zip(session.run(feeds).values(), slow, run_peer(model, feeds), strict=True):
            for right in answers:
                assert_close(got, right)
        np.testing.assert_array_equal(feeds["x"], before)
        return sum(value.name == "s" for value in runs)

    return check


RECURRENCE = "more = Identity(going) p = MatMul(s, w) row = Gather(x, i) q = Add(p, row) t = Tanh(q)"
STACKING = {"results": "float[c,d] t, float[g,h] u, int64 j", "outputs": "float[e,f] y, float[k,l,m] z, int64[k] v"}


@pytest.mark.parametrize("piece_bytes", [200, 1 << 20])
@pytest.mark.parametrize("trips", [1, 5])
def test_a_counted_loop(check, monkeypatch, trips, piece_bytes):
    monkeypatch.setattr(loops, "_PIECE_BYTES", piece_bytes)
    assert check(loop(f"{RECURRENCE} u = Transpose(s) j = Add(i, one)", **STACKING), n=np.array(trips)) == 0


@pytest.mark.parametrize(("operands", "limit"), [("n, go, x", 3), ("n, go, x", 2**63 - 1), ('"", go, x', 0)])
def test_a_loop_that_ends_itself(check, operands, limit):
    body = "t = Add(s, s) m = ReduceMax<keepdims=0>(t) more = Less(m, most) u = Neg(s) j = Identity(i)"
    assert check(loop(body, operands, **STACKING), n=np.array(limit)) == 0


def test_no_trips(check):
    check(loop(RECURRENCE, "n, go, x"), go=np.array(False))
    check(loop(RECURRENCE), n=np.array(0))


def test_state_that_changes_places(check):
    ports = {"state": "float[a,b] s, float[a,b] o", "results": "float[a,b] o, float[a,b] t, float[a,b] s"}
    outputs = "float[e,f] y, float[e,f] z, float[k,e,f] v"
    assert check(loop("more = Identity(going) t = Add(s, o)", "n, , x, x", outputs=outputs, **ports)) == 0


def test_a_first_trip_that_gives_the_state_its_shape(check):
    model = loop("more = Identity(going) t = Add(s, x)", "n, , start")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[:1], "start"))
    assert check(model) == 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Concat<axis=0>(s, x)",
        "e = Unsqueeze(i, first) p = Slice(x, first, e) m = ReduceSum(p) t = Add(s, m)",
        "p = Hardmax(s) t = Add(s, p)",
    ],
    ids=["growing state", "a shape from the counter", "a step in NumPy"],
)
def test_other_loops_stay_in_python(check, body):
    assert check(loop(f"more = Identity(going) {body}")) >= 5


@pytest.mark.parametrize(
    "options",
    ["", ", scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1]"],
)
def test_scan(check, options):
    model = parse(f"""(float[r,c] x) => (float[4] y, float[k,l] z) <float[4] start = {{1, 2, 3, 4}}> {{
        y, z = Scan(start, x) <num_scan_inputs=1 {options}, body = body (float[4] s, float[4] row) => (float[4] t,
            float[4] u) {{ p = Mul(s, half) t = Add(p, row) u = Relu(t) }}>
    }}""")
    assert check(model, x=X.T.copy() if options else X) == 0


def test_a_failure_names_its_node():
    with pytest.raises(gw.GraphweldError, match=r"Gather.*out of range"):
        gw.compile(loop(RECURRENCE)).run({"n": np.array(6), "go": np.array(True), "x": X})


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.delenv("GRAPHWELD_GUARD")
    session = gw.InferenceSession(loop("more = Identity(going) t = Tanh(s)").SerializeToString())
    session.run(None, {"n": np.array(1), "go": np.array(True), "x": X})
    return lambda options=None: session.run(None, {"n": np.array(2**62), "go": np.array(True), "x": X}, options)


def test_cancelling_stops_it(endless):
    options = gw.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(gw.GraphweldError, match=r"cancelled|terminate"):
        endless(options)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_stops_it(endless):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            endless()
    finally:
        signal.signal(signal.SIGINT, before)
