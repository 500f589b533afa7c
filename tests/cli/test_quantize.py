import re

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.cli import main
from graphweld.quantization.data_files import DataFiles
from tests.small_models import dense_answer, normal, parse


def test_from_one_file_with_a_progress_bar(capsys):
    x = normal(6, 8)
    np.savez("data.npz", x=x)
    assert main(["quantize", "m.onnx", "--data", "data.npz", "-o", "q.onnx"]) == 0
    printed = capsys.readouterr()
    assert "1 of 1 layers in int8, with auto ranges from 6 samples" in printed.out
    assert re.search("measuring channels: 100%.* 6/6", printed.err)
    onnx.checker.check_model("q.onnx", full_check=True)
    np.testing.assert_allclose(gw.compile("q.onnx").run({"x": x})["y"], dense_answer(x), atol=0.1)


def test_from_a_folder_then_from_its_table_then_explained(graphweld, folder):
    (folder / "data").mkdir()
    np.savez("data/a.npz", x=normal(2, 8))
    np.save("data/b.npy", normal(5, 8))
    assert "from 2 samples" in graphweld("quantize m.onnx --data data -o q.onnx --save-calibration t.json --method mse")
    assert "mse ranges from 2 samples" in graphweld("quantize m.onnx --calibration t.json -o again.onnx")
    assert onnx.load("again.onnx").graph == onnx.load("q.onnx").graph
    explanation = graphweld("explain q.onnx")
    assert "quantization error" in explanation and "quantized_dense" in explanation


def test_without_data_and_with_a_bound(graphweld):
    assert "ranges taken at run time" in graphweld("quantize m.onnx -o q.onnx")
    np.savez("data.npz", x=normal(6, 8))
    printed = graphweld("quantize m.onnx --data data.npz --max-error 1e-12 -o q.onnx")
    assert "product_node" in printed and "kept for max_error" in printed


def test_failures_name_the_file_and_write_nothing(graphweld, folder):
    (folder / "empty").mkdir()
    (folder / "cut.npz").write_bytes(b"PK\x03\x04")
    np.savez("misnamed.npz", image=normal(2, 8))
    np.savez("nan.npz", x=np.array([[0] * 8, [np.nan] * 8], np.float32))
    np.savez("none.npz", x=normal(0, 8))
    for data, message in [
        ("empty", "empty is empty"),
        ("none.npz", "none.npz is empty"),
        ("missing.npz", "missing.npz: No such file"),
        ("cut.npz", "cut.npz: cannot read"),
        ("misnamed.npz", "'image'"),
        ("nan.npz", "nan.npz, sample 1: input 'x' holds NaN"),
    ]:
        assert message in graphweld(f"quantize m.onnx --data {data} -o q.onnx", status=1)
    assert "needs --data" in graphweld("quantize m.onnx --max-error 0.1 -o q.onnx", status=2)
    assert not (folder / "q.onnx").exists()


@pytest.mark.parametrize(
    ("declared", "stored", "sample", "count"),
    [
        ("n, 8", (6, 8), (1, 8), 6),
        ("2, 8", (6, 8), (2, 8), 3),
        ("n, 8", (6, 3, 8), (3, 8), 6),
        ("n, n", (6, 6), (6, 6), 1),
        ("n", (6,), (6,), 1),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_how_one_file_divides_into_samples(declared, stored, sample, count, order):
    model = gw.load(parse(f"g (float[{declared}] x) => (float[{declared}] y) {{ y = Neg(x) }}"))
    np.savez_compressed("data.npz", x=np.asarray(normal(*stored), order=order))
    arrays = [feeds["x"] for feeds in DataFiles("data.npz", model)]
    assert [array.shape for array in arrays] == [sample] * count
    np.testing.assert_array_equal(np.ravel(arrays), normal(*stored).ravel())


def test_samples_of_any_letter_case_are_read_and_other_files_are_named(tmp_path):
    (tmp_path / "data" / "more").mkdir(parents=True)
    with open("data/a.NPY", "wb") as first, open("data/b.Npz", "wb") as second:
        np.save(first, np.ones((1, 8), "f4"))
        np.savez(second, x=np.zeros((1, 8), "f4"))
    with pytest.warns(gw.GraphweldWarning, match="skipping more"):
        files = DataFiles("data", gw.load("m.onnx"))
    assert [sample["x"].sum() for sample in files] == [8, 0]
