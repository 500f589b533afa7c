"""A private copy of a file, so that nobody can change the weights under a mapping."""

import os
import shutil
import sys
import tempfile
from typing import BinaryIO

# Past the largest model that fits one file, copying would cost seconds.
_LARGEST = 2**31
_MOST_OF_FREE_SPACE = 0.25


def snapshot(file: BinaryIO, size: int) -> BinaryIO | None:
    """Return an open copy that has no name, or None if there is no room for one."""
    if sys.platform != "linux" or size > _LARGEST or os.environ.get("GRAPHWELD_SNAPSHOT") == "0":
        return None
    folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often held in memory
    copy = None
    try:
        if size <= shutil.disk_usage(folder).free * _MOST_OF_FREE_SPACE:
            copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the caller closes it)
            copied = 0
            while copied < size and (count := os.sendfile(copy.fileno(), file.fileno(), copied, size - copied)):
                copied += count
        return copy
    except OSError:
        if copy is not None:
            copy.close()
        return None
