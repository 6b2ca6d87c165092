"""What `Predictor.explain` gives for a row."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from flagprompt.io.cells import as_text
from flagprompt.tasks import Example, Label, Prediction


class Word(NamedTuple):
    """A word that speaks for the prediction. `example.fields[field][start:end]` is its text."""

    text: str
    field: str
    start: int
    end: int
    effect: float  # how far deleting it lowers the label's log-odds, or in a regression, the value
    label: Label | None  # the label that it speaks for, if there is one


class Opinion(NamedTuple):
    """What one of a run's models says of a row by itself."""

    model: str
    pattern: str | None  # None for a sentence encoder or a classification head
    label: Label | tuple[Label, ...] | None
    probability: float | None
    note: str | None = None  # in a run of two stages, whether this model's was the one that answered


class Neighbour(NamedTuple):
    """A training row that is like the explained one."""

    place: str  # its file and line
    label: Label | tuple[Label, ...]
    similarity: float  # a cosine, from -1 to 1


class Evidence(NamedTuple):
    """What only the predictor itself can tell of a row."""

    opinions: list[Opinion]
    neighbours: list[Neighbour]


@dataclass(frozen=True)
class Explanation:
    """Why a row got its prediction. A row that got no label has only `example` and `prediction`.

    Attributes:
        example: The row.
        prediction: What `predict` gives for it.
        runner_up: The likeliest label that it didn't get. A regression has none.
        words: The words that speak for the prediction, the strongest first. Each has its `text`, its `field`, `start`
            and `end`, the `label` that it speaks for, and its `effect`: how far deleting it lowers that label's
            log-odds. In a regression, the effect is on the value, and may be negative.
        opinions: What each of the run's models says by itself. Each has a `model`, `pattern`, `label`,
            `probability` and `note`.
        neighbours: For an auto run, the nearest training rows. Each has a `place`, a `label` and a `similarity`.

    Examples:
        >>> from flagprompt import zero_shot
        >>> [explanation] = zero_shot("examples/tickets/task.toml").explain(["I was charged twice."])
        >>> explanation.runner_up != explanation.prediction.label, len(explanation.opinions)
        (True, 2)
    """

    example: Example
    prediction: Prediction
    runner_up: Label | None = None
    words: tuple[Word, ...] = ()
    opinions: tuple[Opinion, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()

    @property
    def runner_up_probability(self) -> float | None:
        return None if self.runner_up is None else self.prediction.probabilities[self.runner_up]

    def name_of(self, opinion: Opinion) -> str:
        """Return the model's name, with the pattern if the run asks that model in several ways, and any note."""
        is_repeated = sum(each.model == opinion.model for each in self.opinions) > 1
        pattern = f" with {opinion.pattern!r}" if is_repeated and opinion.pattern else ""
        return opinion.model + pattern + (f" ({opinion.note})" if opinion.note else "")

    def as_json(self) -> dict[str, Any]:
        """Return the object that `flagprompt explain --json` prints."""
        prediction = self.prediction
        return {
            "place": self.example.place,
            "label": prediction.label,
            "probability": prediction.confidence,
            "doubt": prediction.doubt,
            "cut": prediction.cut,
            "runner_up": self.runner_up,
            "runner_up_probability": self.runner_up_probability,
            **{name: [each._asdict() for each in getattr(self, name)] for name in ("words", "opinions", "neighbours")},
        }


def label_text(label: object, probability: float | None) -> str:
    """A predicted label with its probability, such as `billing (0.93)`."""
    if label is None:
        return "no label"
    name = f"{label:.4g}" if isinstance(label, float) else as_text(label) or "none of the labels"
    return name + ("" if probability is None else f" ({probability:.2f})")


def runner_up(prediction: Prediction) -> Label | None:
    others = {label: share for label, share in prediction.probabilities.items() if label not in prediction.labels}
    return max(others, key=others.__getitem__, default=None)
