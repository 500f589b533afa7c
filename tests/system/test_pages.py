import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

from graphweld.system.pages import release

SIZE = 2**23


def mapped(tmp_path, access):
    (tmp_path / "data").write_bytes(b"\1" * SIZE)
    with open(tmp_path / "data", "r+b") as file:
        return np.frombuffer(memoryview(mmap.mmap(file.fileno(), 0, access=access))[3:], np.uint8)


def resident_bytes(path):
    after = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return int(after.partition("Rss:")[2].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_of_a_file_are_dropped_and_come_back(tmp_path):
    array = mapped(tmp_path, mmap.ACCESS_READ)
    assert array.all()
    assert resident_bytes(tmp_path / "data") == SIZE
    release(array[::-1])
    assert resident_bytes(tmp_path / "data") < SIZE / 4
    assert array.all()


def test_memory_that_holds_the_only_copy_is_kept(tmp_path):
    for array in (mapped(tmp_path, mmap.ACCESS_COPY), np.empty(SIZE, np.uint8)):
        array[:] = 7
        array.flags.writeable = False
        release(array)
        assert (array == 7).all()
