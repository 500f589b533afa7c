import os
import signal
import subprocess
import sys

import pytest

from graphweld import GraphweldError
from graphweld.system.file_kinds import Kind
from graphweld.system.files import read_whole, write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(GraphweldError, match="absent"), write_atomically(tmp_path / "absent" / "m.onnx"):
        pass


KILLED = """
import os, signal, sys
from graphweld.system.file_kinds import Kind
from graphweld.system.files import write_atomically
if sys.argv[2] == "named" and hasattr(os, "O_TMPFILE"):
    del os.O_TMPFILE
with write_atomically(sys.argv[1], Kind.REPORT) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("partial", ["nameless", "named"])
def test_what_a_killed_save_leaves_goes_with_the_next(tmp_path, partial):
    assert subprocess.call([sys.executable, "-c", KILLED, tmp_path / "a.txt", partial]) == -signal.SIGKILL
    assert partial == "nameless" or len(list(tmp_path.iterdir())) == 1
    with write_atomically(tmp_path / "b.txt", Kind.REPORT):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["b.txt"]


def test_a_save_in_progress_is_not_taken_for_a_killed_one(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with write_atomically(tmp_path / "a.txt", Kind.REPORT) as file:
        file.write(b"first")
        file.flush()
        with write_atomically(tmp_path / "b.txt", Kind.REPORT):
            pass
    assert (tmp_path / "a.txt").read_bytes() == b"first"


@pytest.mark.parametrize(("kind", "expected"), [(Kind.REPORT, [False, True]), (None, [])])
def test_the_bytes_are_synced_before_the_rename_and_the_folder_after_it(tmp_path, monkeypatch, kind, expected):
    renamed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: renamed.append((tmp_path / "a.txt").exists()))
    with write_atomically(tmp_path / "a.txt", kind) as file:
        file.write(b"text")
    assert renamed == expected


def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path):
    (path := tmp_path / "data").write_bytes(b"old old")

    def read(file):
        start = file.read(3)
        if start == b"old":
            path.write_bytes(b"new newer")
        return start + file.read()

    with path.open("rb", buffering=0) as file:
        assert read_whole(file, read) == b"new newer"
