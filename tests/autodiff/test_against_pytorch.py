import io

import numpy as np
import pytest

import graphweld as gw
from tests.autodiff.checking import run_in_onnxruntime

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def perceptron():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 3), nn.Tanh()), (5, 6)


def convolutional_net():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.ReLU6(), nn.Conv2d(8, 4, 1), nn.SiLU(), nn.AvgPool2d(2, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    ), (2, 3, 12, 14)


def transformer_layer():
    return nn.Sequential(nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)), (2, 5, 16)


def encoder_of_tokens():
    return nn.Sequential(nn.Embedding(7, 16), nn.LayerNorm(16), transformer_layer()[0], nn.Linear(16, 2)), None


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(4, 3, bidirectional=True), nn.GRU(6, 4, 2), nn.RNN(4, 2)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x


class Iterated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        state = x[0]
        for index in range(x.size(0)):
            state = torch.tanh(self.layer(state) + x[index])
        return state


def recurrent_layers():
    return Recurrent(), (5, 2, 4)


def scripted_loop():
    return torch.jit.script(Iterated()), (5, 2, 4)


@pytest.mark.parametrize(
    "make", [perceptron, convolutional_net, transformer_layer, encoder_of_tokens, recurrent_layers, scripted_loop]
)
@pytest.mark.parametrize("opset", [14, 20])
def test_gradients_agree_partitioned_and_not(make, opset):
    torch.manual_seed(0)
    network, shape = make()
    for parameter in network.eval().parameters():
        nn.init.normal_(parameter, std=0.4)
    x = torch.randn(shape, requires_grad=True) if shape else torch.randint(7, (2, 9))
    file = io.BytesIO()
    settings = {"opset_version": opset, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(network, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, **settings)
    network(x).sum().backward()
    expected = {name: leaf.grad.numpy() for name, leaf in [("x", x), *network.named_parameters()] if leaf.requires_grad}
    model, feeds = gw.load(file.getvalue()), {"x": x.detach().numpy()}
    parted = gw.partition(model, "cpu", training=True)
    assert parted.functions
    for derived in (gw.grad(model, list(expected)), gw.grad(parted, list(expected))):
        for results in (gw.compile(derived).run(feeds), run_in_onnxruntime(derived, feeds)):
            for name, gradient in expected.items():
                np.testing.assert_allclose(results[f"{name}_grad"], gradient, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.filterwarnings("error::graphweld.GraphweldWarning")
@pytest.mark.parametrize("free", [{}, {0: "batch"}])
def test_a_step_of_training_is_native(free):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 32, 5, 2, 2), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
        *(
            nn.Conv2d(32, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.Tanh(),
            nn.Conv2d(32, 8, 1, 2),
            nn.Tanh(),
        ),
    )
    x, file, parameters = torch.randn(4, 3, 62, 64), io.BytesIO(), dict(network.named_parameters())
    settings = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(network, (x,), file, input_names=["x"], dynamic_axes={"x": free}, **settings)
    model = gw.load(file.getvalue())
    for name in parameters:
        weight = model.graph.initializers.pop(name)
        weight.const_value = None
        model.graph.inputs.append(weight)
    session = gw.compile(gw.grad(model, list(parameters)))
    assert {step.kernel for step in session.placement() if step.tier == "host"} <= {"shape arithmetic"}
    results = session.run({name: tensor.detach().numpy() for name, tensor in {"x": x, **parameters}.items()})
    network.double()(x.double()).sum().backward()
    largest = max(parameter.grad.abs().max().item() for parameter in parameters.values())
    for name, parameter in parameters.items():
        np.testing.assert_allclose(
            results[f"{name}_grad"], parameter.grad, rtol=1e-4, atol=1e-5 * largest, err_msg=name
        )
