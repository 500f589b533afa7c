import json
import os
import shutil
import struct

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.formats.arrays import write_arrays
from tests.small_models import dense, normal

SAVES = {
    "compiled": lambda path: gw.compile("m.onnx").save(path),
    "model": lambda path: gw.save(dense(), path),
    "arrays": lambda path: write_arrays(path, {"x": normal(1, 8)}),
    "table": lambda path: gw.quantize(dense(), [{"x": normal(2, 8)}], save_calibration=path),
}
OTHERS = {
    "symbol": json.dumps({"nodes": [], "arg_nodes": [], "heads": []}).encode(),
    "params": struct.pack("<QQQ", 0x112, 0, 0),
    "weights": normal(64).tobytes(),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", SAVES)
def test_a_save_replaces_its_own_kind_and_no_other(folder, kind):
    for name, save in SAVES.items():
        save(name)
    for name, data in OTHERS.items():
        (folder / name).write_bytes(data)
    os.symlink("m.onnx", "link.gweld")
    before = contents(folder)
    for name in before.keys() - {kind} - ({"m.onnx"} if kind == "model" else set()):
        with pytest.raises(gw.GraphweldError, match=name):
            SAVES[kind](name)
    assert contents(folder) == before
    replaced = os.stat(kind).st_ino
    SAVES[kind](kind)
    assert os.stat(kind).st_ino != replaced


def test_a_compiled_file_cannot_take_the_name_of_a_model():
    with pytest.raises(gw.GraphweldError, match=r"should end in \.gweld"):
        gw.compile("m.onnx").save("new.ONNX")


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --output m.onnx",
        "run m.onnx --input in.npz --output ./in.npz",
        "run external.onnx --output weights",
        "optimize m.onnx -o m.onnx",
        "convert m.onnx -o link.onnx",
        "quantize m.onnx -o m.onnx",
        "quantize m.onnx --data in.npz -o new --save-calibration new",
        "explain m.onnx --html=external.onnx",
        "verify m.onnx --json=m.onnx",
        "compile model -o copy.gweld",
    ],
)
def test_a_command_destroys_nothing(graphweld, folder, line):
    np.savez("in.npz", x=normal(2, 8))
    onnx.save(dense(), "external.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    os.symlink("m.onnx", "link.onnx")
    shutil.copy(shutil.copy("m.onnx", "model"), "copy.gweld")
    before = contents(folder)
    assert "name" in graphweld(line, 1)
    assert contents(folder) == before
