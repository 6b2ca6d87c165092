"""The most that any input may hold. Each is far above real use, and keeps a faulty file from taking the machine."""

from typing import NamedTuple

from flagprompt.errors import FlagpromptError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, owner: str) -> None:
        if count > self.most:
            raise self.passed_by(owner)

    def passed_by(self, owner: str) -> FlagpromptError:
        return FlagpromptError(f"{owner} has more than {self.most:,} {self.unit}, which is the limit")


ROW = Limit(32_000_000, "characters")
COLUMNS = Limit(20_000, "columns")
NESTING = Limit(100, "levels of nesting")
SHEET = Limit(100_000_000, "cells from A1 to its last row and column")  # calamine's own
EMPTY_CELLS = Limit(10_000_000, "empty cells before its last row and column")
WORKBOOK = Limit(2_000_000_000, "bytes once unpacked")
LABELS = Limit(10_000, "labels")
CHOICES = Limit(10_000, "choices")
ANSWER = Limit(10_000, "characters")  # a label, a phrase for one, or a choice
PATTERN = Limit(100_000, "characters")
SETTINGS_FILE = Limit(4_000_000, "characters")  # a task, an experiment or a DeepSpeed config
