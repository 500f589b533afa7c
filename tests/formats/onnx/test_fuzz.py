"""Damaged files give results or a `GraphweldError`, under a cap on memory and time.

For a longer run: `python -m tests.formats.onnx.test_fuzz FIRST_SEED LAST_SEED`.
"""

import random
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from graphweld.formats.onnx import reader, storage, wire
from tests.small_models import normal, parse

AWKWARD = [-(2**40), -7, -1, 0, 1, 2, 3, 5, 9, 2**20, 2**31, 2**62]
OPERATORS = ["Add", "Concat", "Conv", "Expand", "Gather", "Gemm", "If", "Pad", "Reshape", "Slice", "Tile", "Nonsense"]


def healthy():
    return parse(
        """g (float[batch, 2, 4, 4] x) => (float[batch, 4] y) {
            a = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (x, filters)
            b = Relu(a)
            c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
            d = Reshape(c, shape)
            e = Gemm <transB = 1> (d, w)
            f = Gather <axis = 1> (e, picks)
            y = If (flag) <then_branch = t () => (float[batch, 4] p) { p = Softmax <axis = 1> (f) },
                           else_branch = e () => (float[batch, 4] q) { q = Neg(f) }>
        }""",
        filters=normal(2, 2, 3, 3),
        w=normal(5, 8),
        shape=np.array([-1, 8]),
        picks=np.array([0, 4, 2, 1]),
        flag=np.array(True),
    )


def damage_bytes(model, chance):
    data = bytearray(model.SerializeToString())
    at = chance.randrange(len(data))
    stop = chance.choice([at, at + 1, at + 1, at + 1, at + 1, at + 4, len(data)])
    data[at:stop] = chance.randbytes(chance.choice([0, 1, 1, 1, 1, 4]))
    return bytes(data)


def damage_fields(model, chance):
    graph, number = model.graph, chance.choice(AWKWARD)
    node, tensor = chance.choice(graph.node), chance.choice(graph.initializer)
    match chance.randrange(9):
        case 0:
            node.op_type = chance.choice(OPERATORS)
        case 1:
            names = ["", tensor.name, chance.choice(graph.node).output[0]]
            node.input[chance.randrange(len(node.input))] = chance.choice(names)
        case 2:
            del chance.choice([node.input, node.output, graph.output])[-1]
        case 3:
            tensor.dims[:] = chance.choice([[number], [*tensor.dims, 1], tensor.dims[::-1]])
        case 4:
            tensor.data_type = chance.randrange(30)
        case 5:
            tensor.raw_data = np.int64(number).tobytes() + tensor.raw_data[8:]
        case 6:
            model.opset_import[0].version = number
        case _:
            attribute = chance.choice([attribute for node in graph.node[:-1] for attribute in node.attribute])
            if attribute.ints:
                attribute.ints[chance.randrange(len(attribute.ints))] = number
            else:
                attribute.i = number
    return model.SerializeToString()


def fuzz(seeds):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (6 * 2**30, resource.getrlimit(resource.RLIMIT_AS)[1]))
    warnings.simplefilter("ignore")
    wire._WORTH_MAPPING = 64
    outcomes, bugs = set(), {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            chance, path = random.Random(seed), Path(folder, f"{seed}.onnx")
            storage.SMALLEST_MAPPED_FILE = reader.SMALLEST_MAPPED_FILE = chance.choice([1, 2**20])
            path.write_bytes(chance.choice([damage_bytes, damage_fields])(healthy(), chance))
            print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # in case it is the last
            try:
                gw.compile(path, threads=1).run({"x": normal(1, 2, 4, 4)})
                outcomes.add("ran")
            except gw.GraphweldError:
                outcomes.add("refused")
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                bugs.setdefault(str(place), f"seed {seed}: {place.filename}:{place.lineno}: {error!r}")
    print(*sorted(outcomes), *bugs.values(), sep="\n")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_damaged_files(pytestconfig):
    command = [sys.executable, "-m", "tests.formats.onnx.test_fuzz", "0", "120"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.splitlines() == ["ran", "refused"]


if __name__ == "__main__":
    fuzz(range(int(sys.argv[1]), int(sys.argv[2])))
