"""Whether this call is a dry run, in which models are fetched and built without their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ranks: ContextVar[int] = ContextVar("ranks", default=0)


@contextmanager
def dry_run(ranks: int) -> Iterator[None]:
    """Calls inside plan a job for this many processes."""
    token = _ranks.set(ranks)
    try:
        yield
    finally:
        _ranks.reset(token)


def planned_ranks() -> int:
    """The number of processes that a dry run plans for. It is 0 outside one."""
    return _ranks.get()


def is_dry_run() -> bool:
    return planned_ranks() > 0
