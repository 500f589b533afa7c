"""A batch job: Ray Data deals the shards out to a pool of actors, which have a session each.

Rows go from file to file inside an actor, never through the object store. Ray restarts an actor that dies,
and deals its shards again.
"""

import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphweld.batch.cluster import connect
from graphweld.batch.folders import Folder, ParquetFile
from graphweld.batch.shards import Shard, plan_shards, run_shard
from graphweld.batch.tables import check_columns
from graphweld.errors import GraphweldError
from graphweld.runtime.compiler import compile
from graphweld.runtime.resources import cpu_limit
from graphweld.runtime.session import Session
from graphweld.system.imports import import_modules


@dataclass(frozen=True)
class Job:
    """`actors` is by default as many as there are cores for, at `threads` each."""

    input: str
    output: str
    address: str | None = None
    actors: int | None = None
    threads: int = 1
    batch_size: int = 32
    keep: Sequence[str] | None = None
    imports: Sequence[str] = ()


def run_job(job: Job, open_session: Callable[[], Session], progress: Callable[[int, int], None]) -> int:
    """Return the number of rows. `progress` is told how many of them are done. Checks come before Ray starts."""
    source, target = Folder.at(job.input), Folder.at(job.output)
    files = source.parquet_files()
    if not files:
        raise GraphweldError(f"{job.input} holds no Parquet files")
    target.check_empty()
    rows = sum(file.footer.num_rows for file in files.values())
    with tempfile.TemporaryDirectory(prefix="graphweld-") as scratch, target.staged() as staging:
        compiled = Path(scratch, "model.gweld")
        with open_session() as session:
            for path, file in files.items():
                try:
                    check_columns(session, file.columns, job.keep)
                except GraphweldError as error:
                    raise GraphweldError(f"{path}: {error}") from None
            session.save(compiled)
        if rows:
            progress(done := 0, rows)
            most = job.actors or min(cpu_limit() // job.threads, -(-rows // job.batch_size))
            with connect(job.address, max(most, 1) * job.threads):
                for shard in _finished_shards(job, compiled, files, source, staging):
                    progress(done := done + shard.count, rows)
        written = sum(file.footer.num_rows for file in staging.parquet_files().values())
        if written != rows:
            raise GraphweldError(
                f"{job.input} has {rows} rows, but {written} reached {job.output}, so nothing was kept. "
                "On a cluster, every node must see the same folders"
            )
    return rows


def _finished_shards(
    job: Job, compiled: Path, files: dict[str, ParquetFile], source: Folder, staging: Folder
) -> Iterator[Shard]:
    import ray
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False  # they would count shards, not rows
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"ray\.")

    actors = job.actors or max(1, int(ray.cluster_resources().get("CPU", 0)) // job.threads)
    shards = plan_shards(files, actors, job.batch_size)
    # Local actors map one file, and so share its weights. Other machines get it through the object store.
    model = str(compiled) if job.address is None else ray.put(np.memmap(compiled, np.uint8, "r").view(np.ndarray))
    numbers = ray.data.from_items([{"shard": shard.number} for shard in shards], override_num_blocks=len(shards))
    reports = numbers.map_batches(
        _Actor,
        fn_constructor_args=(_Work(job, model, shards, source, staging),),
        # A pool that may start smaller does not wait for cores that other jobs hold.
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=(size := min(actors, len(shards))), initial_size=size),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=job.threads,
    )
    try:
        batches: Iterable[pa.Table] = reports.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        for batch in batches:
            for report in batch.to_pylist():
                shard = shards[report["shard"]]
                if report["error"]:
                    raise GraphweldError(f"{shard.path}: {report['error']}")
                yield shard
    except ray.exceptions.RayError as error:
        causes = re.findall(r"^[\w.]+(?:Error|Exception): .*", str(error), re.MULTILINE) or [str(error)]
        raise GraphweldError(f"Ray gave up on {job.input}: {causes[0]}") from error


@dataclass(frozen=True)
class _Work:
    """`model` is the path of a compiled file, or a reference to its bytes."""

    job: Job
    model: Any
    shards: Sequence[Shard]
    source: Folder
    staging: Folder


class _Actor:
    def __init__(self, work: _Work) -> None:
        self._work = work
        self._session: Session | None = None

    def __call__(self, table: pa.Table) -> pa.Table:
        """Errors travel as data, because Ray would bury them in tracebacks."""
        work, number, message = self._work, table["shard"][0].as_py(), ""
        try:
            self._session = self._session or self._open()
            run_shard(self._session, work.shards[number], work.source, work.staging, work.job.batch_size, work.job.keep)
        except (GraphweldError, OSError, pa.ArrowException) as error:
            message = str(error) or type(error).__name__
        return pa.table({"shard": [number], "error": [message]})

    def _open(self) -> Session:
        import ray

        import_modules(self._work.job.imports)
        model, threads = self._work.model, self._work.job.threads
        if isinstance(model, str):
            return compile(model, threads=threads)
        # The mapping outlives the name, so an actor that is killed later leaves no file behind.
        with tempfile.TemporaryDirectory(prefix="graphweld-", ignore_cleanup_errors=True) as scratch:
            path = Path(scratch, "model.gweld")
            ray.get(model).tofile(path)
            return compile(path, threads=threads)
