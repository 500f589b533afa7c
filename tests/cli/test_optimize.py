import numpy as np
import onnx
import onnxruntime

import graphweld as gw
from tests.small_models import dense_answer, normal


def test_the_result_is_standard_onnx(graphweld):
    graphweld("optimize m.onnx -o out.onnx")
    onnx.checker.check_model("out.onnx", full_check=True)
    assert onnx.load("out.onnx").functions
    (y,) = onnxruntime.InferenceSession("out.onnx").run(None, {"x": normal(2, 8)})
    np.testing.assert_allclose(y, dense_answer(normal(2, 8)), atol=1e-5)


def test_backend_disable_and_options(graphweld):
    seen = []

    class Listener(gw.ByOpName):
        def pre_partition(self, model, options):
            seen.append(options)

    gw.register("mine", Listener(["Relu"], name="relus"), gw.ByOpName(["Add"], name="adds"))
    printed = graphweld("optimize m.onnx -o out.onnx --backend mine --disable adds --option size=3 --option word=hi")
    assert "relus" in printed
    assert seen == [{"size": 3, "word": "hi"}]
    assert [node.op_type for node in onnx.load("out.onnx").graph.node if not node.domain] == ["MatMul", "Add"]
