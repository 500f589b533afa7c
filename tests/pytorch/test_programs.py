import numpy as np
import pytest

import graphweld as gw

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


def test_exported_programs_run_with_weights_of_their_own(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()).eval(), torch.randn(5, 8)
    program = torch.export.export(model, (torch.randn(2, 8),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    converted = torch.onnx.export(program, verbose=False)
    nodes, expected = len(converted.model.graph), model(x).detach().numpy()
    sessions = [gw.compile(program), gw.compile(converted), gw.compile(gw.load(converted, shapes={"input": (5, 8)}))]
    gw.save(converted, tmp_path / "model.onnx")
    for parameter in model.parameters():
        parameter.data.zero_()
    for session in *sessions, gw.compile(tmp_path / "model.onnx"):
        (found,) = session.run({"input": x}).values()
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert len(converted.model.graph) == nodes


def test_what_onnx_cannot_say_is_refused():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(gw.GraphweldError, match="writes into 'count'"):
        gw.load(torch.export.export(Counter(), (torch.ones(2),)))
    with pytest.raises(gw.GraphweldError, match=r"not Counter\. Pass torch\.export\.export"):
        gw.compile(Counter())
