import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import graphweld as gw

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error::graphweld.GraphweldWarning")
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("graphweld", PROJECT["entry-points"]["torch_dynamo_backends"]["graphweld"], "").load()


@pytest.fixture(autouse=True)
def sessions(monkeypatch):
    """Weak references to the sessions that were compiled."""
    made = []

    def compile(*arguments, **settings):
        made.append(weakref.ref(session := gw.compile(*arguments, **settings)))
        return session

    monkeypatch.setattr("graphweld.pytorch.weights.compile", compile)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def compiled(model, dynamic=None, fullgraph=False, **options):
    return torch.compile(model, backend=BACKEND, dynamic=dynamic, fullgraph=fullgraph, options=options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.project, self.norm = nn.Embedding(20, 16), nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, ids):
        x, (batch, length) = self.words(ids), ids.shape
        q, k, v = self.project(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, 16)
        return self.norm(x + mixed) / length


def test_one_session_serves_every_shape(sessions):
    model = Encoder().eval()
    run = compiled(model, dynamic=True)
    with torch.inference_mode():
        for shape in (2, 5), (3, 9), (4, 4):
            ids = torch.randint(20, shape)
            assert_close(run(ids), model(ids))
        with pytest.raises(IndexError):
            run(ids + 20)
    assert len(sessions) == 1


def test_queries_may_share_their_keys(sessions):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    operands = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    assert_close(compiled(attend)(*operands), attend(*operands))
    assert sessions


def test_sizes_that_the_exporter_assumes_are_checked():
    def pool(x, times):
        return functional.adaptive_avg_pool2d(x, 3) * times

    run = compiled(pool, dynamic=True)
    for side, times in (6, 2), (9, 3), (7, 4), (12, 1):
        x = torch.randn(2, 4, side, side)
        assert_close(run(x, times), pool(x, times))


def test_a_changed_weight_never_gives_a_stale_answer(sessions):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval(), torch.randn(1, 3, 8, 8)
    run, (conv, norm, _) = compiled(model), model
    for change in (
        lambda: None,
        lambda: conv.weight.data[5, 1, 2, 0].add_(1),
        lambda: conv.bias.detach().numpy().fill(1),
        lambda: setattr(norm.weight, "data", torch.randn(8)),
        lambda: setattr(norm, "bias", nn.Parameter(torch.randn(8))),
        lambda: norm.running_var.mul_(2),
    ):
        change()
        for _ in range(10):
            assert_close(run(x), model(x))
    gc.collect()
    assert [session() is not None for session in sessions] == [False] * 5 + [True]


def test_weights_that_keep_changing_become_inputs(sessions):
    model, ids = Encoder().eval(), torch.tensor([[1, 2, 3]])
    run = compiled(model)
    for _ in range(6):
        model.words.weight.data.normal_()
        model.project.weight.data.normal_(0, 0.2)
        assert_close(run(ids), model(ids))
    assert len(sessions) == 3


@pytest.mark.parametrize("freeze", [False, True])
def test_modules_of_one_class_keep_their_own_weights(sessions, freeze):
    layers, x = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)], torch.randn(2, 8)
    run = compiled(lambda layer, x: layer(x), freeze=freeze)
    for _ in range(2):
        assert_close([run(layer, x) for layer in layers], [layer(x) for layer in layers])
    assert len(sessions) == 4


def test_writes_into_inputs_and_buffers_happen(sessions):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            x[0].mul_(2)
            self.total += x.sum(0)
            return x + self.total, x[1]

    model, x = Running(), torch.randn(2, 3)
    twin, y, run = copy.deepcopy(model), x.clone(), compiled(model, freeze=True)
    for _ in range(3):
        results = run(x)
        assert_close((results, x, model.total), (twin(y), y, twin.total))
    assert results[1].data_ptr() == x[1].data_ptr()
    assert len(sessions) == 1


def test_results_lie_in_memory_as_in_eager_mode(sessions):
    def views(x, y):
        z = x * 2 + y
        return z, z[1], z.transpose(0, 1), x[:, 1:]

    run = compiled(views, dynamic=True)
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for y in x + 1, x:
        found, expected = run(x, y), views(x, y)
        assert_close(found, expected)
        assert [tensor.stride() for tensor in found] == [tensor.stride() for tensor in expected]
        assert found[1].data_ptr() == found[0][1].data_ptr()
    assert sessions


def test_what_cannot_be_exported_stays_in_pytorch(sessions):
    @torch.library.custom_op("graphweld_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)

    def mixed(x):
        y = twice(x.tanh().t()) + torch.rand(4)
        return torch.fft.rfft(y.exp()).abs() + 1, y.nonzero()

    x = torch.randn(4, 4)
    torch.manual_seed(1)
    with pytest.warns(gw.GraphweldWarning, match="stay in PyTorch: graphweld_tests.twice.*aten.rand.*nonzero"):
        found = compiled(mixed, fullgraph=True)(x)
    torch.manual_seed(1)
    assert_close(found, mixed(x))
    assert len(sessions) == 3


def test_a_mistranslation_stays_in_pytorch(monkeypatch):
    monkeypatch.setattr("graphweld.pytorch.piece.as_tensor", lambda array, order: torch.zeros(array.shape))
    x = torch.randn(8)
    with pytest.warns(gw.GraphweldWarning, match="does not give PyTorch's answer"):
        assert_close(compiled(lambda x: x.exp())(x), x.exp())


def test_a_call_that_needs_gradients_stays_in_pytorch(sessions):
    model, x = nn.Sequential(nn.Linear(4, 2), nn.Tanh()), torch.randn(3, 4)
    run = compiled(model)
    with torch.enable_grad():
        with pytest.warns(gw.GraphweldWarning, match="needs gradients"):
            found = torch.autograd.grad(run(x).sum(), model[0].weight)
        assert_close(found, torch.autograd.grad(model(x).sum(), model[0].weight))
    assert not sessions
    assert_close(run(x), model(x))
    assert sessions


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="there is no option 'frozen'"):
        compiled(lambda x: x + 1, frozen=True)(torch.ones(2))
