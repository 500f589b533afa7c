"""Writes MXNet's two files by hand, for the forms that MXNet 1.9.1 reads but no longer writes."""

import json
import struct

import numpy as np

from graphweld.formats.mxnet.attributes import DTYPES

MAGIC = {1: 0xF993FAC8, 2: 0xF993FAC9, 3: 0xF993FACA}


def array_bytes(array, version=2, shape=None):
    shape = array.shape if shape is None else shape
    if version == 0:
        head = struct.pack(f"<I{len(shape)}I", len(shape), *shape)
    else:
        head = struct.pack("<I", MAGIC[version]) + bytes(4 * (version > 1))
        head += struct.pack(f"<i{len(shape)}q", len(shape), *shape)
    return head + struct.pack("<3i", 1, 0, DTYPES.index(array.dtype)) + array.tobytes()


def container(records, names):
    listing = b"".join(struct.pack("<Q", len(name.encode())) + name.encode() for name in names)
    return struct.pack("<3Q", 0x112, 0, len(records)) + b"".join(records) + struct.pack("<Q", len(names)) + listing


def params_bytes(arrays, version=2):
    return container([array_bytes(array, version) for array in arrays.values()], list(arrays))


def graph(*steps, heads=None, version=10901, key="attrs"):
    """A step is (name, operator, input names, attributes). Names that no step makes are variables."""
    nodes, places = [], {}
    for name, op, inputs, attributes in steps:
        for variable in inputs.split():
            if variable not in places:
                places[variable] = len(nodes)
                nodes.append({"op": "null", "name": variable, "inputs": []})
        nodes.append(
            {"op": op, "name": name, "inputs": [[places[each], 0] for each in inputs.split()], key: attributes}
        )
        places[name] = len(nodes) - 1
    document = {"nodes": nodes, "heads": [[places[name], 0] for name in heads or [steps[-1][0]]]}
    return document | ({"attrs": {"mxnet_version": ["int", version]}} if version else {})


def write(folder, document, weights=None):
    if weights is not None:
        (folder / "m-0000.params").write_bytes(params_bytes(weights))
    (folder / "m-symbol.json").write_text(json.dumps(document))
    return folder / "m-symbol.json"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


DENSE = graph(("fc", "FullyConnected", "data fc_weight fc_bias", {"num_hidden": "2"}))
DENSE_WEIGHTS = {"arg:fc_weight": normal(2, 12), "arg:fc_bias": normal(2)}
