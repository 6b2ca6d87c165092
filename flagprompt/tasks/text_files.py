"""Opens a text file in the encoding that it was saved in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from flagprompt.errors import FlagpromptError

# Left to choose among all encodings, a detector takes short Western files for other code pages.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949"
_BLOCK_BYTES = 2**16
_SAMPLE_BLOCKS = 16
_NOT_TEXT = "this is not text in a known encoding; save it as UTF-8"


def text_lines(path: Path) -> Callable[[], Iterator[str]]:
    """A function that goes through the file's lines, as often as it is called."""
    import chardet

    with path.open("rb") as file:
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        # Blocks of ASCII say nothing about the encoding, so a sample of a large file leaves them out.
        sample = next(blocks, b"") + b"".join(islice((each for each in blocks if not each.isascii()), _SAMPLE_BLOCKS))
    encoding = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS.split())["encoding"]

    def lines() -> Iterator[str]:
        with _opened(path, str(encoding)) as text:
            yield from text

    return lines


def read_text(path: Path) -> str:
    try:
        return "".join(text_lines(path)())
    except OSError as error:
        raise FlagpromptError(error.strerror) from None


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except (LookupError, UnicodeError):
        raise FlagpromptError(_NOT_TEXT) from None
