import io
import random
import zipfile

import numpy as np
import pytest

from graphweld import GraphweldError
from graphweld.formats.mxnet.attributes import DTYPES
from graphweld.formats.mxnet.params import read_params
from tests.formats.mxnet.recorded import unpack
from tests.formats.mxnet.writing import array_bytes, container, normal, params_bytes


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (tmp_path / "m.params").write_bytes(contents)
        return read_params(tmp_path / "m.params")

    return read


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


@pytest.mark.parametrize("version", range(4))
def test_every_version_and_type(read, version):
    arrays = {dtype.name: np.arange(6).reshape(3, 2).astype(dtype) for dtype in DTYPES}
    found = read(params_bytes(arrays, version))
    assert {name: (array.dtype, array.tolist()) for name, array in found.items()} == {
        name: (array.dtype, array.tolist()) for name, array in arrays.items()
    }


def test_prefixes_are_stripped(read):
    assert list(read(params_bytes(dict.fromkeys(["arg:a", "aux:b", "c"], normal(1))))) == ["a", "b", "c"]


def test_arrays_without_names_are_numbered(read):
    assert list(read(container([array_bytes(normal(3), 0)] * 2, []))) == ["#0", "#1"]


def test_rank_zero_is_a_scalar_in_version_3_and_null_before(read):
    scalar = np.array(2.5, np.float32)
    found = read(container([array_bytes(scalar, 2)[:12], bytes(4), array_bytes(scalar, 3)], ["a", "b", "c"]))
    assert found == {"c": scalar}


def test_sparse_arrays_in_the_zip_form(read):
    rows = {"format": b"row_sparse", "shape": [3, 2], "data": [[1.0, 2.0]], "indices": [1]}
    csr = {"format": b"csr", "shape": [2, 2], "data": [3.0], "indices": [1], "indptr": [0, 0, 1]}
    members = {f"arg:{name}/{key}": part for name, parts in (("r", rows), ("c", csr)) for key, part in parts.items()}
    found = read(npz(**members))
    assert {name: array.tolist() for name, array in found.items()} == {
        "r": [[0, 0], [1, 2], [0, 0]],
        "c": [[0, 0], [0, 3]],
    }


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not an MXNet params file"),
        (b"<html>" * 9, "not an MXNet params file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (container([], [])[:16] + (2**60).to_bytes(8, "little"), f"claims {2**60} arrays"),
        (container([array_bytes(normal(2), shape=(2**40, 2**40))], ["w"]), r"array 1 of 1.*\(1099511627776, "),
        (container([array_bytes(normal(2), shape=(-2, -2))], ["w"]), "negative size"),
        (container([array_bytes(normal(2))], ["a", "b"]), "2 names for 1 arrays"),
        (npz(w=normal(50))[:-30], "zip archive is cut short"),
        (npz(w=np.array([{}], object)), "array w"),
        (npz(**{"w/format": b"x", "w/shape": [2**30, 2**30], "w/data": [], "w/indices": []}), "array w.*too large"),
        (npz(**{"w/format": b"x", "w/shape": [2, 1], "w/data": [[1.0]], "w/indices": [2]}), "array w.*out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused_by_name(read, contents, message):
    with pytest.raises(GraphweldError, match=f"m.params: .*{message}"):
        read(contents)


def test_a_zip_member_cannot_claim_more_than_it_holds(read):
    member, archive = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("w.npy", member.getvalue())
    with pytest.raises(GraphweldError, match=r"array w: .*exceeds"):
        read(archive.getvalue())


def test_every_cut_is_refused(read, tmp_path):
    whole = unpack("storage/sparse", tmp_path).params.read_bytes()
    for length in range(len(whole)):
        with pytest.raises(GraphweldError, match=r"m\.params"):
            read(whole[:length])


@pytest.mark.parametrize("case", ["storage/sparse", "storage/types", "mxnet2/attention"])
def test_random_damage_is_read_or_refused(read, tmp_path, case):
    whole, choices, refused = unpack(case, tmp_path).params.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(choices.randint(1, 4)):
            damaged[choices.randrange(len(whole))] = choices.choice([0, 1, 2, 127, 255, choices.randrange(256)])
        try:
            read(damaged)
        except GraphweldError:
            refused += 1
    assert 0 < refused < 400
