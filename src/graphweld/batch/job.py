"""A batch job: read, run on a pool of actors with a session each, write, count.

Ray restarts an actor that dies and gives its blocks out again. Actors write nothing, so that cannot repeat a row.
"""

import importlib
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphweld.batch.cluster import connect
from graphweld.batch.folders import Folder
from graphweld.batch.tables import check_columns, run_table
from graphweld.errors import GraphweldError
from graphweld.runtime.compiler import compile
from graphweld.runtime.session import Session
from graphweld.runtime.threads import default_thread_count

# A block that kills every actor that it is given to must end the job.
_RETRIES = 4
# Reading and writing claim a core too, so a pool of actors that held them all would wait for ever.
_SPARE_CORES = 1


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


def run_job(job: Job, open_session: Callable[[], Session]) -> int:
    """Return the number of rows written. All that can be checked is checked before Ray starts."""
    source, target = Folder.at(job.input), Folder.at(job.output)
    files = source.parquet_files()
    if not files:
        raise GraphweldError(f"{job.input} holds no Parquet files")
    target.check_empty()
    rows = sum(footer.num_rows for footer in files.values())
    with tempfile.TemporaryDirectory(prefix="graphweld-") as scratch, target.staged() as staging:
        compiled = Path(scratch, "model.gweld")
        with open_session() as session:
            for path, footer in files.items():
                try:
                    check_columns(session, footer.schema.to_arrow_schema().names, job.keep)
                except GraphweldError as error:
                    raise GraphweldError(f"{path}: {error}") from None
            session.save(compiled)
        if rows:
            cores = max(default_thread_count(), (job.actors or 1) * job.threads)
            with connect(job.address, cores + _SPARE_CORES):
                paths = [path for path, footer in files.items() if footer.num_rows]
                _run_pipeline(job, compiled, source, paths, rows, staging)
        written = sum(footer.num_rows for footer in staging.parquet_files().values())
        if written != rows:
            raise GraphweldError(
                f"{job.input} has {rows} rows, but {written} reached {job.output}, so nothing was kept. "
                "On a cluster, every node must see the same folders"
            )
    return rows


def _run_pipeline(job: Job, compiled: Path, source: Folder, paths: list[str], rows: int, staging: Folder) -> None:
    import ray
    import ray.data

    _settle_http_import()
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    cores = int(ray.cluster_resources().get("CPU", 0)) - _SPARE_CORES
    actors = job.actors or max(1, min(cores // job.threads, -(-rows // job.batch_size)))
    # Local actors map one file, and so share its weights. Other machines get it through the object store.
    model = str(compiled) if job.address is None else ray.put(np.memmap(compiled, np.uint8, "r").view(np.ndarray))
    try:
        data = ray.data.read_parquet(paths, filesystem=source.system, partitioning=None, file_extensions=None)
        data = data.map_batches(
            _Actor,
            fn_constructor_args=([model], job.threads, job.keep),
            compute=ray.data.ActorPoolStrategy(size=actors),
            batch_size=job.batch_size,
            batch_format="pyarrow",
            num_cpus=job.threads if actors * job.threads <= cores else 0,
            max_task_retries=_RETRIES,
        )
        data.write_parquet(staging.path, filesystem=staging.system)
    except (ray.exceptions.RayError, pa.ArrowException) as error:
        raise GraphweldError(f"{job.input}: {_root_cause(error)}") from error


def _settle_http_import() -> None:
    """Ray Data tries this import on many threads at once. Without aiohttp, one of them meets half a module."""
    name = "fsspec.implementations.http"
    try:
        importlib.import_module(name)
    except ImportError:
        sys.modules[name] = None  # type: ignore[assignment]


def _root_cause(error: BaseException) -> str:
    """Ray wraps an actor's error in layers of tracebacks. The last line that names ours is the message."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    ours = [line.partition("GraphweldError: ")[2] for line in lines if "GraphweldError: " in line]
    return ours[-1] if ours else f"the job failed: {' '.join(lines[-3:])}"


class _Actor:
    def __init__(self, model: list[Any], threads: int, keep: Sequence[str] | None) -> None:
        self._model, self._threads, self._keep = model[0], threads, keep
        self._session: Session | None = None

    def __call__(self, table: pa.Table) -> pa.Table:
        if self._session is None:  # opened here, because Ray would restart an actor whose constructor fails
            self._session = self._open()
        return run_table(self._session, table, self._keep)

    def _open(self) -> Session:
        if isinstance(self._model, str):
            return compile(self._model, threads=self._threads)

        import ray

        # The mapping outlives the name, so an actor that is killed later leaves no file behind.
        with tempfile.TemporaryDirectory(prefix="graphweld-", ignore_cleanup_errors=True) as scratch:
            path = Path(scratch, "model.gweld")
            ray.get(self._model).tofile(path)
            return compile(path, threads=self._threads)
