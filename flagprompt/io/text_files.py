"""Turns a file's bytes into text, and reads files of settings."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.utils import limits

_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY}\.){{{limits.NESTING.most}}}", re.MULTILINE)


class TextFile:
    """It can be gone through any number of times. Every kind of line break is read as a line feed."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, (self.encoding, self.is_guess) = path, (encoding, False) if encoding else _detect(path.read_bytes())

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise FlagpromptError(f"this is not text in {self.encoding}; name its encoding with --encoding") from None

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, limits.ROW.most + 1), ""), 1):
                if len(line) > limits.ROW.most:
                    raise limits.ROW.passed_by(f"line {number}")
                yield line


def _detect(content: bytes) -> tuple[str, bool]:
    """The encoding, and whether it is a guess at a code page."""
    from chardet import EncodingEra, detect

    # The regional era has UTF-7, which plain English can pass for. ASCII with colour codes gets no answer.
    found = detect(content, max_bytes=len(content) + 1, encoding_era=~EncodingEra.LEGACY_REGIONAL, prefer_superset=True)
    encoding = found["encoding"] or "utf-8"
    return encoding, not (encoding.lower().startswith("utf") or (content.isascii() and b"\x1b" not in content))


def read_text(path: Path) -> str:
    """A file of settings."""
    try:
        with TextFile(path).open() as file:
            text = file.read(limits.SETTINGS_FILE.most + 1)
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
