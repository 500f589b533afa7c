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
