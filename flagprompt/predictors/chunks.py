"""Encodes rows a chunk at a time, each while the one before it is being scored."""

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
    # The rows are drawn in the caller's thread, which their source may insist on. One chunk starts no other.
    with ThreadPoolExecutor(1) as helper:
        for following in chunks:
            ahead = helper.submit(encode, following)
            yield current, encoded
            current, encoded = following, ahead.result()
    yield current, encoded
