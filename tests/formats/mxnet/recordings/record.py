"""Records what real MXNet computes for small graphs, so that the tests need no MXNet.

    python3.11 -m venv mx && mx/bin/pip install mxnet==1.9.1 numpy==1.23.5
    mx/bin/python record.py [--out FOLDER] [FAMILY ...]

The family `mxnet2` needs mxnet==2.0.0b1 instead. `int8` needs a CPU with VNNI. `zoo` holds whole networks; it is
large, and is not committed. Each FAMILY.zip has a folder for each case: m-symbol.json, m-0000.params, in/NAME.npy,
out/NUMBER.npy and, for `int8`, layers/NAME.npy.
"""

import argparse
import importlib
import io
import os
import zipfile
from pathlib import Path

os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"
os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"

import numpy as np


def write(path, cases):
    with zipfile.ZipFile(path, "w") as archive:
        for name, (text, params, feeds, outputs, *layers) in cases:
            members = {"m-symbol.json": text, **({"m-0000.params": params} if params else {})}
            arrays = {f"in/{key}": array for key, array in feeds.items()}
            arrays |= {f"out/{number}": array for number, array in enumerate(outputs)}
            arrays |= {f"layers/{key}": array for key, array in dict(*layers).items()}
            for key, array in arrays.items():
                stream = io.BytesIO()
                np.save(stream, array)
                members[f"{key}.npy"] = stream.getvalue()
            for member, contents in members.items():
                archive.writestr(zipfile.ZipInfo(f"{name}/{member}"), contents, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "families", nargs="*", default=["tensors", "layers", "numpy", "gluon", "storage", "models", "interface"]
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    for family in arguments.families:
        importlib.import_module("running").rng.bit_generator.state = np.random.PCG64(0).state
        write(arguments.out / f"{family}.zip", importlib.import_module(f"cases_{family}").cases())
