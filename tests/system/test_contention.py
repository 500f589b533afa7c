from graphweld.kernels.threads import pool
from graphweld.kernels.threads.records import Roster
from graphweld.kernels.threads.waiting import BUSY_SPINNING, QUIET_SPINNING
from graphweld.system import contention
from tests.kernels.threads.test_pool import run_stages


def statistics(tmp_path, monkeypatch):
    """Gives a function that sets the milliseconds which the thread has run and waited."""
    monkeypatch.setattr(contention, "_STATISTICS", tmp_path / "schedstat")
    return lambda ran, waited: (tmp_path / "schedstat").write_text(f"{ran * 10**6} {waited * 10**6} 7\n")


def test_each_answer_is_about_the_time_since_the_last(tmp_path, monkeypatch):
    write, watch = statistics(tmp_path, monkeypatch), contention.Contention()
    assert watch.measure() is None
    steps = [(100, 1, False), (104, 5, None), (120, 21, True), (160, 25, False), (1, 1, False), (20, 20, True)]
    for ran, waited, expected in steps:
        write(ran, waited)
        assert watch.measure() is expected


def test_workers_spin_less_while_the_host_is_busy(tmp_path, monkeypatch):
    write = statistics(tmp_path, monkeypatch)
    monkeypatch.setattr(pool, "_contention", contention.Contention())
    for ran, waited, expected in (50, 50, BUSY_SPINNING), (150, 51, QUIET_SPINNING):
        write(ran, waited)
        monkeypatch.setattr(pool, "_next_look", 0)
        tasks = []
        run_stages(lambda stage, task, scratch, tasks=tasks: tasks.append(task), [8] * 5, 3)
        assert (pool._roster[Roster.SPINNING], len(tasks)) == (expected, 40)
