"""Reads a list of JSON objects, or objects one after another, a piece at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.io.text_files import check_nesting
from flagprompt.utils import limits

_GAP = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_WORD = 16  # of JSON's own, such as -Infinity


def json_rows(blocks: Iterator[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object with its place."""
    text, items = _Text(blocks), 0
    while text.peek():
        if not text.take("["):
            yield _checked(f"line {text.line}", text.value())
            continue
        while not text.take("]"):
            items += 1
            yield _checked(f"item {items}", text.value())
            if not text.take(",") and text.peek() != "]":
                raise FlagpromptError(f"line {text.line}: the JSON list needs a comma or a closing bracket here")


def _checked(place: str, row: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(row, dict):
        raise FlagpromptError(f"{place} is not a JSON object")
    check_nesting(row, place)
    return place, row


class _Text:
    """The part of a file that has been read and not yet decoded."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.buffer, self.position, self.line = blocks, "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the file's end."""
        while True:
            self._move_to(_GAP.match(self.buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self.position += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                is_unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _LONGEST_WORD
                if is_unfinished:
                    limits.ROW.check(len(self.buffer) - self.position, f"the object on line {self.line}")
                if not (is_unfinished and self._read_more()):
                    raise FlagpromptError(f"line {self.line} starts JSON that is not valid: {error.msg}") from None
            except RecursionError:
                raise limits.NESTING.passed_by(f"line {self.line}") from None
            except ValueError:
                raise FlagpromptError(f"line {self.line} has a number of thousands of digits") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """At least double what is held, so that a long value is decoded only a few times."""
        pieces = [self.buffer[self.position :]]
        wanted = min(len(pieces[0]), limits.ROW.most - len(pieces[0]))
        for block in self.blocks:
            pieces.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        self.buffer, self.position = "".join(pieces), 0
        return len(pieces) > 1
