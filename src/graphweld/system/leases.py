"""Linux's read leases. While a process holds one, whoever would write into the file, or cut it, waits."""

import errno
import os
import signal
import struct
import sys
import threading
from collections.abc import Callable

if sys.platform == "linux":
    import fcntl

# From <fcntl.h>. Python names them only from 3.13.
_F_SETOWN_EX, _F_OWNER_TID = 15, 0


class Lease:
    """A lease on the file behind `descriptor`, which lasts until `release` or until this object is freed.

    Raises `BlockingIOError` if the file is open for writing, and another `OSError` if no lease is to be had:
    on another user's file, on some network file systems, and on other systems than Linux.
    """

    _descriptor = -1

    def __init__(self, descriptor: int, listener: "Listener") -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "only Linux has leases")
        # A lease belongs to an open file, and a mapping of that would keep it alive. So the file is opened afresh.
        self._descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        self.report_to(listener)
        fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def report_to(self, listener: "Listener") -> None:
        # The usual signal, SIGIO, ends a process that does not expect it. This one is ignored.
        fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(self._descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, listener.thread_id()))

    def holds(self) -> bool:
        """False from the moment that a writer begins to wait."""
        return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK

    def release(self) -> bool:
        """Let the writer in. Return whether it was still waiting: the system gives up on a holder after 45 s."""
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError:
            return False
        return True

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        if self._descriptor >= 0:
            close(self._descriptor)


class Listener:
    """A thread that sleeps until a writer waits for a lease, and then calls `respond`. It starts on first use."""

    def __init__(self, respond: Callable[[], None]) -> None:
        self._respond = respond
        self._thread: threading.Thread | None = None

    def thread_id(self) -> int:
        if self._thread is None or not self._thread.is_alive():  # the latter in a forked child
            ready = threading.Event()
            self._thread = threading.Thread(target=self._listen, args=[ready], name="graphweld leases", daemon=True)
            try:
                self._thread.start()
            except RuntimeError as error:
                raise OSError(errno.ENOMEM, str(error)) from error
            ready.wait()
        return self._thread.native_id or 0

    def _listen(self, ready: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ready.set()
        while True:
            signal.sigwait([signal.SIGURG])
            self._respond()
