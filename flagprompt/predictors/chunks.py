"""Prefetching: a thread encodes the next chunk of rows while the current one is scored."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, repeat

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.tasks import Example

# Enough rows to find batches of like length, and few enough to keep memory flat.
_ROWS_AT_ONCE = 1024
_EAGER_SIZES = (1, 16, 128)


def encoded_chunks(
    examples: Iterator[Example], strategies: Sequence[CollateStrategy], eager: bool = False
) -> Iterator[tuple[list[Example], list[Batch]]]:
    """Each chunk, with every strategy's records of it. If `eager`, the first chunks are small."""

    def encode(chunk: list[Example]) -> list[Batch]:
        return [strategy(chunk) for strategy in strategies]

    sizes = chain(_EAGER_SIZES if eager else (), repeat(_ROWS_AT_ONCE))
    chunks = iter(lambda: list(islice(examples, next(sizes))), [])
    if (current := next(chunks, None)) is None:
        return
    encoded = encode(current)
    # Rows are drawn in the caller's thread, which a database cursor may insist on. A single chunk starts no thread.
    with ThreadPoolExecutor(1) as pool:
        for following in chunks:
            ahead = pool.submit(encode, following)
            yield current, encoded
            current, encoded = following, ahead.result()
    yield current, encoded
