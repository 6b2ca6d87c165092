"""Opens a text file in the encoding that it was saved in."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.utils import limits

# Left to choose among all encodings, a detector takes short Western files for other code pages.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949"
_BLOCK = 2**16
_SAMPLE_BLOCKS = 16
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY}\.){{{limits.NESTING.most}}}", re.MULTILINE)
_NOT_TEXT = "this is not text in a known encoding; save it as UTF-8"


class TextFile:
    """It can be gone through any number of times."""

    def __init__(self, path: Path) -> None:
        import chardet

        with path.open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK), b"")
            # Blocks of ASCII say nothing about the encoding, so a sample of a large file leaves them out.
            sample = next(blocks, b"") + b"".join(islice((one for one in blocks if not one.isascii()), _SAMPLE_BLOCKS))
        found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS.split())
        self._path, self._encoding = path, str(found["encoding"])

    def lines(self) -> Iterator[str]:
        with self._opened() as file:
            for number, line in enumerate(iter(partial(file.readline, limits.ROW.most + 1), ""), 1):
                if len(line) > limits.ROW.most:
                    raise limits.ROW.passed_by(f"line {number}")
                yield line

    def blocks(self) -> Iterator[str]:
        with self._opened() as file:
            yield from iter(partial(file.read, _BLOCK), "")

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        try:
            with self._path.open(encoding=self._encoding) as file:
                yield file
        except (LookupError, UnicodeError):
            raise FlagpromptError(_NOT_TEXT) from None


def read_text(path: Path) -> str:
    """A file of settings."""
    try:
        text = "".join(islice(TextFile(path).blocks(), limits.SETTINGS_FILE.most // _BLOCK + 1))
    except OSError as error:
        raise FlagpromptError(error.strerror) from None
    limits.SETTINGS_FILE.check(len(text), "the file")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    # tomllib takes time and memory in the square of a dotted key's length.
    if _DEEP_KEY.search(text):
        raise limits.NESTING.passed_by("the file")
    try:
        content = tomllib.loads(text)
    except RecursionError:
        raise limits.NESTING.passed_by("the file") from None
    except ValueError as error:
        raise FlagpromptError(first_line(error)) from None
    check_nesting(content, "the file")
    return content


def check_nesting(value: Any, owner: str) -> None:
    level = [value]
    for _ in range(limits.NESTING.most):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise limits.NESTING.passed_by(owner)
