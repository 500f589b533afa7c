import os
import stat

import pytest

import graphweld as gw
from graphweld.system import cache


def name(number):
    return f"routine_{number:024x}.o"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_the_user_can_read_it(folder):
    cache.write_entry(name(1), b"code")
    assert cache.read_entry(name(1)) == b"code"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_SIZE", "3k")
    for number in range(3):
        cache.write_entry(name(number), bytes(1000))
        os.utime(folder / name(number), (number, number))
    (folder / "notes.o").write_bytes(bytes(5000))
    os.utime(folder / "notes.o", (0, 0))
    assert cache.read_entry(name(0))
    with open(folder / name(1), "rb") as reader:
        cache.write_entry(name(3), bytes(1000))
        assert reader.read() == bytes(1000)
    cache.write_entry(name(4), bytes(4000))
    assert {path.name for path in folder.iterdir()} == {name(0), name(2), name(3), "notes.o"}


def test_the_number_of_files_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 10)
    for number in range(35):
        cache.write_entry(name(number), b"code")
        assert len(list(folder.iterdir())) <= 10


def test_a_size_of_zero_switches_it_off(folder, monkeypatch):
    cache.write_entry(name(1), b"code")
    monkeypatch.setenv("GRAPHWELD_CACHE_SIZE", "0")
    cache.write_entry(name(2), b"code")
    assert cache.read_entry(name(1)) is None
    assert os.listdir(folder) == [name(1)]
    monkeypatch.setenv("GRAPHWELD_CACHE_SIZE", "plenty")
    with pytest.raises(gw.GraphweldError, match="GRAPHWELD_CACHE_SIZE is 'plenty'"):
        cache.read_entry(name(1))


def test_what_others_could_have_written_is_a_miss(folder, monkeypatch):
    cache.write_entry(name(1), b"code")
    (folder / name(2)).symlink_to(name(1))
    os.mkfifo(folder / name(3), 0o600)
    cache.write_entry(name(4), b"code")
    (folder / name(4)).chmod(0o660)
    assert [cache.read_entry(name(number)) for number in (1, 2, 3, 4)] == [b"code", None, None, None]
    cache.write_entry(name(2), b"other")
    assert cache.read_entry(name(1)) == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.read_entry(name(1)) is None


def test_a_write_that_fails_or_was_killed_leaves_nothing(folder):
    folder.mkdir()
    (killed := folder / ".graphweld-killed.partial").touch()
    os.utime(killed, (0, 0))
    with pytest.raises(OSError, match="full"), cache.new_entry(name(1), 4) as file:
        file.write(b"co")
        raise OSError("the disk is full")
    assert not list(folder.iterdir())
