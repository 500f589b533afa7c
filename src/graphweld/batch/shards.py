"""Cuts Parquet files into shards, and turns one shard into one output file.

A shard's file has a fixed name and appears by a rename, so running a shard again cannot repeat a row.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from graphweld.batch.folders import Folder, ParquetFile
from graphweld.batch.tables import run_table
from graphweld.errors import GraphweldError
from graphweld.runtime.session import Session

# Enough that no actor waits long for the last one and that progress moves, and few enough that files stay large.
_SHARDS_PER_ACTOR = 16
_ROW_GROUP_BYTES = 64 << 20
# A shard that kills every actor that it is given to must end the job.
_MOST_ATTEMPTS = 4


@dataclass(frozen=True)
class Shard:
    """`count` rows of a file's row `groups`, after the first `skip`."""

    number: int
    path: str
    groups: tuple[int, ...]
    skip: int
    count: int
    partition: Mapping[str, pa.Scalar]


def plan_shards(files: Mapping[str, ParquetFile], actors: int, batch_size: int) -> list[Shard]:
    rows = sum(file.footer.num_rows for file in files.values())
    size = batch_size * max(1, -(-rows // (actors * _SHARDS_PER_ACTOR * batch_size)))
    shards: list[Shard] = []
    for path, file in files.items():
        footer, ends = file.footer, [0]
        for group in range(footer.num_row_groups):
            ends.append(ends[-1] + footer.row_group(group).num_rows)
        for start in range(0, footer.num_rows, size):
            stop = min(start + size, footer.num_rows)
            groups = tuple(group for group in range(len(ends) - 1) if ends[group] < stop and ends[group + 1] > start)
            shards.append(Shard(len(shards), path, groups, start - ends[groups[0]], stop - start, file.partition))
    return shards


def run_shard(
    session: Session, shard: Shard, source: Folder, target: Folder, batch_size: int, keep: Sequence[str] | None
) -> None:
    name = f"part-{shard.number:06}.parquet"
    # Each attempt starts by leaving a hidden file, which stays if its process dies.
    if sum(entry.startswith(f".{name}.") for entry in target.names()) >= _MOST_ATTEMPTS:
        raise GraphweldError(f"{_MOST_ATTEMPTS} workers died on these rows; they may have run out of memory")
    partial = f"{target.path}/.{name}.{secrets.token_hex(4)}"
    target.system.open_output_stream(partial).close()

    columns = None if keep is None else {*keep, *(port.name for port in session.inputs)}
    tables = _gather(run_table(session, table, keep) for table in _read(shard, source, batch_size, columns))
    first = next(tables)
    with pq.ParquetWriter(partial, first.schema, filesystem=target.system) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    target.system.move(partial, f"{target.path}/{name}")


def _read(shard: Shard, source: Folder, batch_size: int, columns: set[str] | None) -> Iterator[pa.Table]:
    with pq.ParquetFile(shard.path, filesystem=source.system) as file:
        names = None if columns is None else [name for name in file.schema_arrow.names if name in columns]
        start = 0
        for batch in file.iter_batches(batch_size, list(shard.groups), names, use_threads=False):
            low, high = max(shard.skip - start, 0), min(shard.skip + shard.count - start, batch.num_rows)
            if low < high:
                table = pa.Table.from_batches([batch.slice(low, high - low)])
                for name, value in shard.partition.items():
                    table = table.append_column(name, pa.repeat(value, high - low))
                yield table
            start += batch.num_rows
            if start >= shard.skip + shard.count:
                return


def _gather(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join small tables, since each one written becomes a row group."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)
