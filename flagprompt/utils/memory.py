"""Control of the garbage collector and the allocator, for large files and for jobs that load several models."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector while many long-lived objects are made, as it would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release() -> None:
    """Give a dropped model's memory back to the system. Its hooks form cycles."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what is freed between blocks that are still in use, unless it is told to give that back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
