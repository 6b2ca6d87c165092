"""`Predictor`, which turns label scores into predictions and metrics, and `Scorer`, of which predictors are made."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.cloze.records import yes_scores
from flagprompt.options import DoubtOptions, ScoringOptions
from flagprompt.predictors.chunks import encoded_chunks
from flagprompt.predictors.evaluation import Evaluation as Evaluation, Results, mean_loss
from flagprompt.predictors.explaining.explanation import Evidence, Explanation, Opinion, Word, runner_up
from flagprompt.predictors.explaining.occlusion import VersionScores, important_words
from flagprompt.predictors.inputs import Input, as_example, as_rows
from flagprompt.predictors.notices import length_limit, warn_of_cuts, warn_of_unread
from flagprompt.predictors.sharing.upload import Pushable
from flagprompt.predictors.temperature import Temperature
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks import Example, Metric, Prediction, Task, compute_metrics
from flagprompt.tasks.examples import FITS_NONE, NO_TEXT, NOT_SURE, OTHER_LANGUAGE, require_whole
from flagprompt.tasks.metrics import judged_labels, rows_to_evaluate
from flagprompt.utils.reporting import progress

Array = NDArray[Any]
Advance = Callable[[int], None]  # advances a progress bar by a number of rows

_EXPLAINED_AT_ONCE = 16  # each row is scored in a few dozen versions


class Scored(NamedTuple):
    """One row's label scores."""

    scores: Array  # [labels], before the softmax, or in a multi-label task the sigmoid
    cut: bool  # whether the row was truncated
    fit: float | None = None  # the p-value of being in distribution, if the predictor has one
    unread_language: str | None = None  # the row's language, if the predictor knows that it can't read it


@dataclass(kw_only=True)
class Predictor(Pushable, ABC):
    """A classifier that is ready to use. `fit`, `load_run`, `zero_shot` and `from_labels` each return one.

    A row's prediction depends only on the predictor and that row.

    Attributes:
        task: The task, with its fields and labels.
        options: The device, precision and batch size to score with.
        doubt: The thresholds below which a prediction is flagged "not sure" or "fits none".
        temperature: What softens a fine-tuned model's probabilities. Set it to None for the model's own.
        training: How it was trained, or None if it wasn't.
        trained_rows: Hashes of the training rows' texts, by which `evaluate` notices an overlap.

    Examples:
        >>> from flagprompt import zero_shot
        >>> predictor = zero_shot("examples/tickets/task.toml")
        >>> [prediction] = predictor.predict(["I was charged twice."])
        >>> list(prediction.probabilities)
        ['billing', 'delivery', 'bug', 'praise']
        >>> list(predictor.evaluate(predictor.task.read("examples/tickets/test.csv")).metrics)
        ['accuracy', 'macro_f1']
    """

    task: Task
    options: ScoringOptions = field(default_factory=ScoringOptions)
    doubt: DoubtOptions = field(default_factory=DoubtOptions)
    temperature: Temperature | None = None
    training: TrainingRecord | None = field(default=None, repr=False)
    trained_rows: frozenset[int] = field(default=frozenset(), repr=False)  # each one's `folded_digest`

    def encode(self, examples: Sequence[Example]) -> Sequence[Batch]:
        """One batch of these rows for each of the `parts`."""
        return [part.strategy(examples) for part in self.parts]

    @abstractmethod
    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        """Score the rows that `encode` has encoded."""

    @property
    @abstractmethod
    def parts(self) -> Sequence[Scorer]:
        """The scorers that it is made of. Each is one model behind one pattern."""

    def predict(self, inputs: Collection[Input]) -> list[Prediction]:
        """Classify the inputs.

        Args:
            inputs: Each is an `Example`, a mapping from the task's fields to texts, those texts in order, or for a task
                with one field, its text. A data frame's columns are found as a file's are.

        Returns:
            A prediction for each input, in order.
        """
        return [prediction for _, prediction in self.stream(inputs)]

    def stream(self, inputs: Iterable[Input], eager: bool = False) -> Iterator[tuple[Example, Prediction]]:
        """Classify any number of inputs, holding only a few thousand at a time.

        Args:
            inputs: As for `predict`, from any iterable, such as `task.stream(path)`.
            eager: Start with small batches, so that the first predictions come at once.

        Yields:
            Each input, as an `Example`, with its prediction, in order.
        """
        return self.from_raw_scores(self.raw_scores(inputs, eager))

    def from_raw_scores(self, results: Iterable[tuple[Example, Scored]]) -> Iterator[tuple[Example, Prediction]]:
        """As `stream`, for rows that `raw_scores` has scored already."""
        rows = cut = 0
        unread: Counter[str] = Counter()
        for example, scored in results:
            rows, cut = rows + 1, cut + scored.cut
            if scored.unread_language:
                unread[scored.unread_language] += 1
            yield example, self._flagged(example, self._softened(scored))
        warn_of_cuts(cut, rows, self._length_limits())
        warn_of_unread(unread, rows)

    def raw_scores(self, inputs: Iterable[Input], eager: bool = False) -> Iterator[tuple[Example, Scored]]:
        """As `stream`, but with each row's label scores, before the temperature and the softmax, as its result."""
        inputs = as_rows(self.task, inputs)
        require_whole(inputs)
        with progress("scoring", len(inputs) * len(self.parts) if isinstance(inputs, Sized) else 0) as advance:
            yield from self._scored(inputs, eager, advance)

    def evaluate(
        self,
        examples: Sequence[Example],
        metrics: Mapping[str, Metric] | None = None,
        *,
        predictions: Sequence[Prediction] | None = None,
    ) -> Evaluation:
        """Measure the predictor on the rows that have a label.

        Args:
            examples: The rows. Those with no label are counted and left out. Those with a label that the predictor
                doesn't have are misses.
            metrics: Metrics of your own, by name. Each is a function of the predictions and the labelled rows.
            predictions: The labelled rows' predictions, if you have them already.

        Returns:
            The task's `metrics` and your own, with an `interval`, the `macro_f1`, the `majority` baseline and more.

        Raises:
            FlagpromptError: If no row has a label, or most have one that the predictor doesn't.
        """
        task = self.task
        examples = task.examples(examples, keep_unseen=True)
        labelled = rows_to_evaluate(task, examples)
        if predictions is None:
            predictions = self.predict(labelled)
        values = compute_metrics(task, judged_labels(task, predictions), labelled)
        values |= {name: float(metric(predictions, labelled)) for name, metric in (metrics or {}).items()}
        return Evaluation(
            examples=len(labelled),
            metrics=values,
            loss=mean_loss(task, labelled, predictions),
            unlabeled=len(examples) - len(labelled),
            cut=sum(prediction.cut for prediction in predictions),
            trained_on=sum(map(self.was_trained_on, labelled)) if self.trained_rows else 0,
            results=Results(task, labelled, predictions),
        )

    def explain(self, inputs: Collection[Input]) -> list[Explanation]:
        """Say why each input gets its label. That takes a few dozen times as long as predicting it.

        Args:
            inputs: As for `predict`.

        Returns:
            An explanation for each input, in order.

        Examples:
            >>> from flagprompt import zero_shot
            >>> [explanation] = zero_shot("examples/tickets/task.toml").explain(["I was charged twice."])
            >>> {word.text for word in explanation.words} <= {"I", "was", "charged", "twice"}
            True
        """
        return list(self.stream_explanations(inputs))

    def stream_explanations(self, inputs: Iterable[Input]) -> Iterator[Explanation]:
        """As `explain`, for any number of inputs, from any iterable. Each comes as soon as it is ready."""
        inputs = as_rows(self.task, inputs)
        require_whole(inputs)
        predicted = self.from_raw_scores(self._scored(inputs, eager=True))
        with progress("explaining", len(inputs) if isinstance(inputs, Sized) else 0) as advance:
            while chunk := list(islice(predicted, _EXPLAINED_AT_ONCE)):
                yield from self._explained(chunk)
                advance(len(chunk))

    def evidence(self, examples: Sequence[Example]) -> list[Evidence]:
        """For each row, what each model says of it, and any training rows that are near. `explain` asks for it."""
        by_part = [starmap(part.opinion, part._scored(examples)) for part in self.parts]
        return [Evidence(list(opinions), []) for opinions in zip(*by_part, strict=True)]

    def was_trained_on(self, example: Example) -> bool:
        """Whether a training row had the same input, ignoring case and spacing."""
        # Runs of format 1 hold their rows' exact digests.
        return example.folded_digest() in self.trained_rows or example.digest() in self.trained_rows

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the predictor as a run folder, which `load_run` opens.

        Args:
            folder: Where to write. Any other files there are left alone.
            overwrite: Replace a run that the folder already holds.
        """
        from flagprompt.predictors.runs.save import save_run  # imports torch, which predicting may not need

        save_run(self, folder, overwrite)

    def stored_head(self) -> tuple[list[list[int]], dict[str, Array]] | None:
        """For a stacked predictor, each feature extractor's indices in `parts`, and the head's tensors. Else None."""
        return None

    def _explained(self, predicted: Sequence[tuple[Example, Prediction]]) -> Iterator[Explanation]:
        rows = [(row, prediction) for row, prediction in predicted if prediction.label is not None]
        evidence = self.evidence(self._encodable(row for row, _ in rows)) if rows else []
        reasons = zip(self._important_words(rows), evidence, strict=True)
        for row, prediction in predicted:
            if prediction.label is None:
                yield Explanation(row, prediction)
            else:
                words, (opinions, neighbours) = next(reasons)
                yield Explanation(row, prediction, runner_up(prediction), (*words,), (*opinions,), (*neighbours,))

    def _important_words(self, rows: Sequence[tuple[Example, Prediction]]) -> list[list[Word]]:
        def read(versions: list[Example]) -> list[VersionScores]:
            return [VersionScores(self._softened(each).scores, each.cut) for _, each in self._scored(versions)]

        return important_words(self.task, rows, read)

    def _length_limits(self) -> list[str]:
        return [length_limit(part.model.source.name, part.strategy.max_length) for part in self.parts]

    def _flagged(self, example: Example, scored: Scored) -> Prediction:
        prediction = withholding(example, decide(self.task, example, scored), scored.unread_language)
        if prediction.label is None:
            return prediction
        if prediction.fit is not None and prediction.fit < self.doubt.min_fit:
            return replace(prediction, doubt=FITS_NONE)
        is_unsure = prediction.confidence is not None and prediction.confidence < self.doubt.min_confidence
        return replace(prediction, doubt=NOT_SURE) if is_unsure else prediction

    def _softened(self, scored: Scored) -> Scored:
        if self.temperature is None:
            return scored
        return scored._replace(scores=self.temperature.soften(scored.scores, self.task.is_multi_label))

    def _scored(
        self, inputs: Iterable[Input], eager: bool = False, advance: Advance = lambda rows: None
    ) -> Iterator[tuple[Example, Scored]]:
        examples = (as_example(self.task, item) for item in inputs)
        for chunk, encoded in encoded_chunks(examples, lambda rows: self.encode(self._encodable(rows)), eager):
            yield from zip(chunk, self.score(encoded, self.options, advance), strict=True)

    def _encodable(self, rows: Iterable[Example]) -> list[Example]:
        """Encoding refuses a label that the task doesn't have, as training must. A prediction has no need of it."""
        return [replace(row, label=None) if self.task.unseen_labels(row) else row for row in rows]


class ScorerOutput(NamedTuple):
    """What a model gives for one row, before any calibration."""

    scores: Array  # [labels]
    states: dict[str, Array]  # hidden states by name, each [width]; see `extract_features`


@dataclass(kw_only=True)
class Scorer(Predictor):
    """The simplest predictor: one model, with the collate strategy that builds its input."""

    is_exported: ClassVar[bool] = False  # whether the model is an ONNX graph
    model: Any  # each subclass narrows this to its runtime's kind of model
    strategy: CollateStrategy
    calibration: list[float] | None = None  # added to each label's score

    @property
    def parts(self) -> Sequence[Scorer]:
        return [self]

    @abstractmethod
    def read(
        self, records: Batch, options: ScoringOptions, advance: Advance, states: bool = False
    ) -> list[ScorerOutput]:
        """Run the model on the records, and give one output for each, in order. `states` asks for hidden states."""

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        [records] = encoded
        rows = [output.scores + (self.calibration or 0) for output in self.read(records, options, advance)]
        if self.task.is_multi_label and self.strategy.pvp.verbalizer:
            rows = [yes_scores(log_softmax(row), len(row)) for row in rows]
        return [Scored(row, bool(record.cut)) for row, record in zip(rows, records.records, strict=True)]

    def opinion(self, example: Example, scored: Scored) -> Opinion:
        """What this model says of a row to which it gives these scores."""
        prediction = decide(self.task, example, self._softened(scored))
        pattern = self.strategy.pvp.pattern if self.model.kind == "cloze" else None
        return Opinion(self.model.source.name, pattern, prediction.label, prediction.confidence)


def decide(task: Task, example: Example, scored: Scored) -> Prediction:
    """Turn a row's scores into its prediction.

    That is the likeliest label, each label above one half in a multi-label task, or in regression the expected value
    over the two ends of the range.
    """
    shares = probabilities(task, scored.scores)
    if task.range is not None:
        return Prediction(float(shares @ task.range), {}, scored.cut)
    labels = task.outcomes_of(example)
    by_label, best = dict(zip(labels, shares.tolist(), strict=True)), labels[shares.argmax()]
    if not task.is_multi_label:
        return Prediction(best, by_label, scored.cut, fit=scored.fit)
    chosen = tuple(label for label in labels if by_label[label] > 0.5 or (label == best and not task.allow_empty))
    return Prediction(chosen, by_label, scored.cut, fit=scored.fit)


def withholding(example: Example, prediction: Prediction, unread_language: str | None = None) -> Prediction:
    """A row with no text, or in a language that the models can't read, gets no label."""
    if not (example.is_blank or unread_language):
        return prediction
    doubt = NO_TEXT if example.is_blank else OTHER_LANGUAGE
    return replace(prediction, label=None, doubt=doubt, withheld=prediction.label)


def probabilities(task: Task, scores: Array) -> Array:
    """The softmax of [..., labels] scores, or in a multi-label task, each one's sigmoid."""
    return np.exp(log_sigmoid(scores) if task.is_multi_label else log_softmax(scores))


def log_softmax(scores: Array) -> Array:
    """Over the last axis. It is written here so that predicting needn't import scipy."""
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def log_sigmoid(scores: Array) -> Array:
    return -np.logaddexp(0, -scores)
