"""The kinds of task. Their names are spelt out only here; other code asks a task what it is."""

from typing import Literal

Kind = Literal["single-label", "multi-label", "regression", "choice"]
SINGLE_LABEL: Kind = "single-label"
MULTI_LABEL: Kind = "multi-label"
REGRESSION: Kind = "regression"
CHOICE: Kind = "choice"


class OfAKind:
    """A mixin for a task, and for whatever carries its `kind`."""

    __slots__ = ()
    kind: Kind

    @property
    def is_single_label(self) -> bool:
        """Whether each row has one of a fixed set of labels."""
        return self.kind == SINGLE_LABEL

    @property
    def is_multi_label(self) -> bool:
        """Whether each of a fixed set of labels is a yes or a no."""
        return self.kind == MULTI_LABEL

    @property
    def is_regression(self) -> bool:
        """Whether each row has a number in a range."""
        return self.kind == REGRESSION

    @property
    def is_choice(self) -> bool:
        """Whether each row brings its own answers."""
        return self.kind == CHOICE

    @property
    def has_classes(self) -> bool:
        """Whether the task is single-label or multi-label."""
        return self.is_single_label or self.is_multi_label
