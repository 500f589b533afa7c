"""Whether other work is keeping this thread from its core."""

import threading

_STATISTICS = "/proc/thread-self/schedstat"
# In nanoseconds. One time slice that goes to another process is no sign of a busy host.
_SHORTEST_SAMPLE = 25_000_000
_MOST_WAITING = 0.2


class Contention(threading.local):
    _ran = _waited = 0

    def measure(self) -> bool | None:
        """Since this thread's last answer. None if it has done too little since, or the system does not tell."""
        try:
            with open(_STATISTICS, "rb", 0) as file:
                ran, waited, *_ = map(int, file.read(100).split())
        except (OSError, ValueError):
            return None
        total, lost = ran + waited - self._ran - self._waited, waited - self._waited
        if 0 <= total < _SHORTEST_SAMPLE:  # a forked child counts from zero again
            return None
        self._ran, self._waited = ran, waited
        return lost > total * _MOST_WAITING > 0
