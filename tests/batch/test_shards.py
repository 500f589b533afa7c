import numpy as np
import pytest

import graphweld as gw
from tests.runtime.models import parse

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
from graphweld.batch.folders import Folder  # noqa: E402
from graphweld.batch.shards import plan_shards, run_shard  # noqa: E402


@pytest.fixture(scope="module")
def session():
    return gw.compile(parse("g (int64[n] x) => (int64[n] y) { y = Neg(x) }"))


def folders(tmp_path, row_group_size):
    (tmp_path / "in").mkdir()
    for name, x in zip("abc", np.split(np.arange(300), [0, 170]), strict=True):
        pq.write_table(pa.table({"x": x}), tmp_path / "in" / f"{name}.parquet", row_group_size=row_group_size)
    return Folder.at(str(tmp_path / "in")), Folder.at(str(tmp_path / "out"))


@pytest.mark.parametrize("row_group_size", [7, 50, 1000])
def test_shards_that_run_twice_give_each_row_once_and_in_order(tmp_path, session, row_group_size):
    source, target = folders(tmp_path, row_group_size)
    shards = plan_shards(source.parquet_files(), actors=1, batch_size=8)
    with target.staged() as staging:
        for shard in [*reversed(shards), *shards[::3]]:
            run_shard(session, shard, source, staging, 8, None)
        assert not (tmp_path / "out").exists()
    assert pq.read_table(tmp_path / "out").to_pydict() == {"x": list(range(300)), "y": list(range(0, -300, -1))}


def test_a_shard_that_keeps_killing_workers_ends_the_job(tmp_path, session, monkeypatch):
    source, target = folders(tmp_path, 1000)
    shard = plan_shards(source.parquet_files(), actors=1, batch_size=8)[0]

    def die(*arguments):
        raise SystemExit

    monkeypatch.setattr("graphweld.batch.shards.run_table", die)
    with pytest.raises(gw.GraphweldError, match="4 workers died"), target.staged() as staging:
        for _ in range(5):
            with pytest.raises(SystemExit):
                run_shard(session, shard, source, staging, 8, None)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_files_of_any_name_and_partition_columns(tmp_path, session):
    names = ["day=1/place=a%2Fb/0.parquet.gzip", "day=2/place=c/0.PARQUET", "day=2/place=d/0.bin"]
    for number, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"x": [number]}), tmp_path / "in" / name)
    (tmp_path / "in" / "_SUCCESS").touch()
    (tmp_path / "in" / "README.md").write_text("notes")
    source, target = Folder.at(str(tmp_path / "in")), Folder.at(str(tmp_path / "out"))
    with pytest.warns(gw.GraphweldWarning, match="skipping .*README.md"):
        shards = plan_shards(source.parquet_files(), actors=1, batch_size=8)
    with target.staged() as staging:
        for shard in shards:
            run_shard(session, shard, source, staging, 8, None)
    expected = {"x": [0, 1, 2], "day": [1, 2, 2], "place": ["a/b", "c", "d"], "y": [0, -1, -2]}
    assert pq.read_table(tmp_path / "out").to_pydict() == expected


def test_a_partition_column_may_be_an_input_and_yields_to_a_stored_one(tmp_path, session):
    (tmp_path / "in/x=7/id=01").mkdir(parents=True)
    pq.write_table(pa.table({"id": ["01", "01"]}), tmp_path / "in/x=7/id=01/0.parquet")
    source, target = Folder.at(str(tmp_path / "in")), Folder.at(str(tmp_path / "out"))
    (shard,) = plan_shards(source.parquet_files(), actors=1, batch_size=8)
    with target.staged() as staging:
        run_shard(session, shard, source, staging, 8, ["id"])
    assert pq.read_table(tmp_path / "out").to_pydict() == {"id": ["01", "01"], "y": [-7, -7]}
