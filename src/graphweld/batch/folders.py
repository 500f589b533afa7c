"""The input and output folders of a job. Each is a path or a URI that Arrow knows."""

import contextlib
import os
import posixpath
import re
import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from graphweld.errors import GraphweldError, GraphweldWarning

# A file with such a name, or with no ending, must be Parquet.
_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.|$)|^[^.]*$", re.IGNORECASE)


@dataclass(frozen=True)
class ParquetFile:
    """`partition` has the columns that the file's folders give, as in year=2024/."""

    footer: pq.FileMetaData
    partition: dict[str, pa.Scalar]

    @property
    def columns(self) -> list[str]:
        return [*self.footer.schema.to_arrow_schema().names, *self.partition]


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str

    @classmethod
    def at(cls, location: str) -> "Folder":
        if "://" not in location:
            return cls(fs.LocalFileSystem(), os.path.realpath(location))
        try:
            system, path = fs.FileSystem.from_uri(location)
        except (pa.ArrowException, OSError) as error:
            raise GraphweldError(f"{location}: {error}") from error
        return cls(system, path.rstrip("/"))

    def parquet_files(self) -> dict[str, ParquetFile]:
        """Return each file that Arrow's dataset reader finds, by path. "." or "_" in front hides a name."""
        dataset, files = self._dataset(), {}
        for fragment in sorted(dataset.get_fragments(), key=lambda fragment: fragment.path):
            try:
                footer = pq.read_metadata(fragment.path, filesystem=self.system)
            except (pa.ArrowException, OSError) as error:
                if self._may_be_parquet(fragment.path):
                    raise GraphweldError(f"{fragment.path}: not a Parquet file, or a damaged one: {error}") from error
                warnings.warn(f"skipping {fragment.path}, which is not a Parquet file", GraphweldWarning, stacklevel=2)
                continue
            keys, stored = ds.get_partition_keys(fragment.partition_expression), footer.schema.to_arrow_schema().names
            fields = [field for field in dataset.schema if field.name not in stored]
            partition = {field.name: pa.scalar(keys.get(field.name), field.type) for field in fields}
            files[fragment.path] = ParquetFile(footer, partition)
        return files

    def _dataset(self) -> ds.FileSystemDataset:
        """Its schema has only the partition columns, as the files' own may differ."""
        kind = self.system.get_file_info(self.path).type
        if kind == fs.FileType.NotFound:
            raise GraphweldError(f"{self.path}: no such folder")
        is_folder = kind == fs.FileType.Directory
        found = fs.FileSelector(self.path, recursive=True) if is_folder else [self.path]
        options = ds.FileSystemFactoryOptions(self.path, ds.HivePartitioning.discover() if is_folder else None)
        try:
            factory = ds.FileSystemDatasetFactory(self.system, found, ds.ParquetFileFormat(), options)
            return factory.finish(factory.inspect(fragments=0))
        except (pa.ArrowException, OSError) as error:
            raise GraphweldError(f"{self.path}: {error}") from error

    def _may_be_parquet(self, path: str) -> bool:
        if _PARQUET_NAME.search(posixpath.basename(path)):
            return True
        with self.system.open_input_file(path) as file:
            return file.read(3) == b"PAR"

    def names(self) -> list[str]:
        return [entry.base_name for entry in self.system.get_file_info(fs.FileSelector(self.path))]

    def check_empty(self) -> None:
        kind = self.system.get_file_info(self.path).type
        if kind == fs.FileType.File:
            raise GraphweldError(f"{self.path}: a file, not a folder")
        if kind == fs.FileType.Directory and self.names():
            raise GraphweldError(f"{self.path} is not empty, and adding to it could repeat rows. Name a new folder")

    @contextlib.contextmanager
    def staged(self) -> Iterator["Folder"]:
        """Yield a hidden folder whose files move into this one only if the block finishes."""
        existed = self.system.get_file_info(self.path).type == fs.FileType.Directory
        # Inside an existing folder, which may be a mount point. Otherwise beside it, so that one rename publishes all.
        beside = not existed and isinstance(self.system, fs.LocalFileSystem)
        parent = posixpath.dirname(self.path) if beside else self.path
        staging = Folder(self.system, f"{parent}/.graphweld-{secrets.token_hex(4)}.partial")
        try:
            self.system.create_dir(staging.path)
            yield staging
            for name in staging.names():
                if name.startswith("."):  # left by a worker that died
                    self.system.delete_file(f"{staging.path}/{name}")
            if beside:
                self.system.move(staging.path, self.path)
            else:
                for name in staging.names():
                    self.system.move(f"{staging.path}/{name}", f"{self.path}/{name}")
        except OSError as error:
            raise GraphweldError(f"cannot write {self.path}: {error}") from error
        finally:
            with contextlib.suppress(OSError):
                self.system.delete_dir(staging.path)
