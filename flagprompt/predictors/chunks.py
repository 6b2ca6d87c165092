"""Prefetching: a thread encodes the next chunk of rows while the current one is scored."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, repeat

from flagprompt.tasks import Example

# Enough rows to find batches of like length, and few enough to keep memory flat.
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 500_000
_EAGER_SIZES = (1, 16, 128)


def encoded_chunks[Encoded](
    examples: Iterator[Example], encode: Callable[[Sequence[Example]], Encoded], eager: bool = False
) -> Iterator[tuple[list[Example], Encoded]]:
    """Each chunk, with what `encode` makes of it. If `eager`, the first chunks are small."""
    sizes = chain(_EAGER_SIZES if eager else (), repeat(_ROWS_AT_ONCE))
    chunks = iter(lambda: _take(examples, next(sizes)), [])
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


def _take(examples: Iterator[Example], count: int) -> list[Example]:
    """The next rows. Long ones make a shorter chunk, since each may be read in many windows."""
    chunk, characters = [], 0
    for example in islice(examples, count):
        chunk.append(example)
        characters += sum(map(len, example.fields.values()))
        if characters >= _CHARACTERS_AT_ONCE:
            break
    return chunk
