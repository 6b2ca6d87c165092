"""Graceful shutdown: notices SIGTERM and Ctrl-C, so that training can save a checkpoint before it stops."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flagprompt.utils.launch import current_launch

STOPPED_STATUS = 75  # EX_TEMPFAIL: run it again


class Stopped(SystemExit):
    """Training saved a checkpoint and stopped. Left uncaught, it ends the process with STOPPED_STATUS."""

    def __init__(self) -> None:
        super().__init__(STOPPED_STATUS)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C has come, or SIGTERM to this process or to its launcher.

    Ctrl-C is raised again at the block's end. A second one is raised at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    received, is_orphaned = set(), _launcher_watch()

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    has_usual_interrupt = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    previous = {each: signal.signal(each, note) for each in [signal.SIGTERM, *[signal.SIGINT] * has_usual_interrupt]}
    try:
        yield lambda: bool(received) or is_orphaned()
    except Stopped:
        if signal.SIGINT not in received:
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if signal.SIGINT in received:
        raise KeyboardInterrupt


def _launcher_watch() -> Callable[[], bool]:
    """A function that says whether the `deepspeed` launcher has died. It doesn't pass SIGTERM on to its ranks."""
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
