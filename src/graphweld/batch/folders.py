"""The input and output folders of a job. Each is a path or a URI that Arrow knows."""

import contextlib
import os
import posixpath
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from graphweld.errors import GraphweldError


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

    def parquet_files(self) -> dict[str, pq.FileMetaData]:
        """Return the footer of each file at any depth. As in Spark and Arrow, "." or "_" in front hides a name."""
        kind = self.system.get_file_info(self.path).type
        if kind == fs.FileType.NotFound:
            raise GraphweldError(f"{self.path}: no such folder")
        paths = [self.path]
        if kind == fs.FileType.Directory:
            paths = sorted(
                entry.path
                for entry in self.system.get_file_info(fs.FileSelector(self.path, recursive=True))
                if entry.is_file
                and entry.extension.lower() in ("parquet", "parq", "pq", "")
                and not any(part.startswith((".", "_")) for part in entry.path[len(self.path) :].split("/"))
            )
        footers = {}
        for path in paths:
            try:
                footers[path] = pq.read_metadata(path, filesystem=self.system)
            except (pa.ArrowException, OSError) as error:
                raise GraphweldError(f"{path}: not a Parquet file, or a damaged one: {error}") from error
        return footers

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
