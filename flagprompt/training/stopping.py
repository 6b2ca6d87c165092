"""Notices that a job has been told to stop, so that it can save first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flagprompt.launch import current_launch

STOPPED_STATUS = 75  # EX_TEMPFAIL: run it again


class Stopped(SystemExit):
    """Training saved a checkpoint and stopped. Left uncaught, it ends the process with STOPPED_STATUS."""

    def __init__(self) -> None:
        super().__init__(STOPPED_STATUS)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether SIGTERM has come, to this process or to its launcher."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    received, is_orphaned = threading.Event(), _launcher_watch()
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield lambda: received.is_set() or is_orphaned()
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _launcher_watch() -> Callable[[], bool]:
    """The `deepspeed` command dies of SIGTERM without passing it on, and its ranks would train on unseen."""
    if current_launch() is None:
        return lambda: False

    import psutil

    watched = []
    for ancestor in psutil.Process().parents()[:2]:
        try:
            if not any(Path(word).name.startswith("deepspeed") for word in ancestor.cmdline()[:4]):
                break
        except psutil.Error:
            break
        watched.append(ancestor.pid)
    # An orphan gets a new parent at once, even while the dead one is still listed.
    return lambda: [ancestor.pid for ancestor in psutil.Process().parents()[: len(watched)]] != watched
