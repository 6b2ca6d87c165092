"""Makes the whole job end when one rank dies or stalls."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import distributed as dist

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.utils.launch import current_launch

_GAVE_UP = "flagprompt/gave-up"
_SECONDS_BETWEEN_LOOKS = 5


@contextmanager
def watching_ranks() -> Iterator[None]:
    """Turn a failed collective call into a one-line error, and end this process if it is the one that stalled.

    A rank that times out sets a key in the job's store. A thread on each rank polls for that key.
    """
    if current_launch() is None:  # any process group is then a host program's
        yield
        return
    store = dist.group.WORLD.get_group_store() if dist.is_initialized() else None  # type: ignore[union-attr]
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(store, done), daemon=True)
    if store is not None:
        watcher.start()
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        if store is not None:
            with suppress(RuntimeError):
                store.set(_GAVE_UP, "")
        raise FlagpromptError(
            f"another rank has died, or didn't answer within rank_timeout ({first_line(error)[-160:]})"
        ) from None
    finally:
        done.set()
        if store is not None:
            # A thread that is still inside torch when Python exits aborts the process.
            watcher.join(_SECONDS_BETWEEN_LOOKS)


def _watch(store: dist.Store, done: threading.Event) -> None:
    with suppress(RuntimeError):  # the store is gone with rank 0
        while not done.wait(_SECONDS_BETWEEN_LOOKS) and not store.check([_GAVE_UP]):
            pass
    # A rank that is merely in mid-step meets the error itself, and says so.
    if not done.wait(2 * _SECONDS_BETWEEN_LOOKS):
        print(
            f"error on rank {os.environ.get('RANK')}: the other ranks have given up on this one",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
