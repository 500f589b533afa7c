"""Reads the recordings of real MXNet that recordings/record.py makes."""

import functools
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from tests.peer import run_peer

FOLDER = Path(__file__).parent / "recordings"


@dataclass
class Recording:
    symbol: Path
    feeds: dict
    outputs: list
    layers: dict

    @property
    def params(self):
        return self.symbol.with_name("m-0000.params")

    @property
    def shapes(self):
        return {name: feed.shape for name, feed in self.feeds.items()}

    @property
    def ranks(self):
        return {name: [None] * feed.ndim for name, feed in self.feeds.items()}


@functools.cache
def _members(family):
    with zipfile.ZipFile(FOLDER / f"{family}.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def cases(*families):
    return [
        f"{family}/{name.split('/')[0]}" for family in families for name in _members(family) if name.endswith(".json")
    ]


def unpack(case, folder):
    """Write the model of `case`, such as "layers/dense", into `folder`."""
    family, name = case.split("/")
    arrays = {"in": {}, "out": {}, "layers": {}}
    for member, contents in _members(family).items():
        match member.split("/"):
            case [owner, file] if owner == name:
                (folder / file).write_bytes(contents)
            case [owner, side, file] if owner == name:
                arrays[side][file.removesuffix(".npy")] = np.load(io.BytesIO(contents))
    return Recording(folder / "m-symbol.json", arrays["in"], list(arrays["out"].values()), arrays["layers"])


def run_in_onnxruntime(model, feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return run_peer(proto, feeds)


def assert_agree(model, outputs, expected, tolerance=2e-5):
    faults = []
    for value, output, wanted in zip(model.graph.outputs, outputs, expected, strict=True):
        sizes = np.abs(wanted.astype(float))
        scale = sizes[sizes < 1e30].max(initial=1e-3)
        if (output.dtype, output.shape) != (wanted.dtype, wanted.shape):
            faults.append(f"{value.name}: {output.dtype} {output.shape}, not {wanted.dtype} {wanted.shape}")
        elif not np.allclose(output, wanted, rtol=0, atol=tolerance * scale, equal_nan=True):
            faults.append(f"{value.name}: {output.ravel()[:12].tolist()}, not {wanted.ravel()[:12].tolist()}")
    assert not faults, "\n".join(faults)
