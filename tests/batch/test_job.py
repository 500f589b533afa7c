import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest

from graphweld import cli
from tests.runtime.models import assert_close, floats, parse

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = 600
WEIGHTS, DATA = floats(8, 4), floats(ROWS, 8, seed=1)

# Every Python process of the job loads this. It stops and records any attempt to leave the machine.
LOOPBACK_ONLY = """
import os, socket, sys

def watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "outside"), "a") as file:
            print(host, sys.argv[0], file=file)
        raise OSError(f"{host} is not loopback")

sys.addaudithook(watch)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    onnx.save(parse("g (float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=WEIGHTS), tmp_path / "m.onnx")
    (tmp_path / "in put").mkdir()
    for part, ids in enumerate(np.split(np.arange(ROWS), [100, 100, 250, 500])):
        table = pa.table({"id": ids, "x": pa.array(DATA[ids].tolist(), pa.list_(pa.float32()))})
        pq.write_table(table, tmp_path / "in put" / f"{part}.parquet")
    (tmp_path / "in put" / "_SUCCESS").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_with_ray(folder, script):
    pytest.importorskip("ray")
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(LOOPBACK_ONLY)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert not (folder / "site" / "outside").exists(), (folder / "site" / "outside").read_text()
    return result


def assert_every_row_once(path):
    table = pq.read_table(path).sort_by("id")
    assert table["id"].to_pylist() == list(range(ROWS))
    assert_close(np.float32(table["y"].to_pylist()), DATA @ WEIGHTS)


def test_a_worker_that_dies_loses_and_repeats_no_row(folder):
    result = run_with_ray(
        folder,
        """
        import os, sys
        from graphweld import cli
        from graphweld.batch import job

        marker = os.path.abspath("died")

        class Dying(job._Actor):
            # It dies once, when a shard's file is written but Ray has not been told.
            def __call__(self, table):
                report = super().__call__(table)
                if table["shard"][0].as_py() == 7 and not os.path.exists(marker):
                    open(marker, "w").close()
                    os._exit(1)
                return report

        job._Actor = Dying
        sys.exit(cli.main(["batch", "m.onnx", "--input", "in put", "--output", "out", "--actors", "1"]))
        """,
    )
    assert (folder / "died").exists()
    assert f"| {ROWS}/{ROWS} [" in result.stderr
    assert f"Wrote {ROWS} rows" in result.stdout
    assert_every_row_once(folder / "out")


@pytest.mark.skipif(not os.environ.get("GRAPHWELD_SLOW_TESTS"), reason="half a minute; set GRAPHWELD_SLOW_TESTS=1")
def test_joining_a_cluster_and_failing_on_it(folder):
    (folder / "bad").mkdir()
    (folder / "out").mkdir()
    pq.write_table(pa.table({"x": [[1.0, 2.0]]}), folder / "bad" / "0.parquet")
    result = run_with_ray(
        folder,
        """
        import subprocess, sys
        from graphweld.batch.cluster import connect

        with connect(None, 1):
            import ray
            command = [sys.executable, "-m", "graphweld", "batch", "m.onnx"]
            command += ["--address", ray.get_runtime_context().gcs_address]
            assert subprocess.call([*command, "-i", "in put", "-o", "out", "--keep", "id"]) == 0
            assert subprocess.call([*command, "-i", "bad", "-o", "never"]) == 1
        """,
    )
    assert_every_row_once(folder / "out")
    assert pq.read_table(folder / "out").column_names == ["id", "y"]
    assert "bad/0.parquet: input 'x' has the shape (1, 2)" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (folder / "never").exists()
    assert not list(folder.glob("**/.graphweld*"))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("absent", "out", "absent: no such folder"),
        ("empty", "out", "no Parquet files"),
        ("cut", "out", "0.parquet: not a Parquet file"),
        ("other", "out", "no column for the input 'x'"),
        ("in put", "cut", "is not empty"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(folder, capsys, monkeypatch, source, target, message):
    pytest.importorskip("ray")
    monkeypatch.setattr("graphweld.batch.job.connect", None)
    for name in ("empty", "cut", "other"):
        (folder / name).mkdir()
    (folder / "cut" / "0.parquet").write_bytes((folder / "in put" / "0.parquet").read_bytes()[:-20])
    pq.write_table(pa.table({"z": [1]}), folder / "other" / "0.parquet")
    assert cli.main(["batch", "m.onnx", "--input", source, "--output", target]) == 1
    assert message in capsys.readouterr().err
    assert not (folder / "out").exists()
