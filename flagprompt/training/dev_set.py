"""Evaluation on the dev rows during training."""

from collections.abc import Mapping, Sequence

from flagprompt.predictors.base import Evaluation, Predictor, Scored
from flagprompt.tasks import Example, Metric
from flagprompt.utils.reporting import counted, log

ScoredRows = list[tuple[Example, Scored]]


class DevSet:
    """The dev rows, and which of them are held out from training.

    Only those pick the best step, since rows that were trained on would favour the most overfitted one.
    """

    def __init__(self, predictor: Predictor, rows: Sequence[Example], metrics: Mapping[str, Metric]) -> None:
        self._predictor, self._rows, self._metrics = predictor, rows, metrics
        self._held_out = [index for index, row in enumerate(rows) if not predictor.was_trained_on(row)]

    @property
    def held_out(self) -> list[Example]:
        return [self._rows[index] for index in self._held_out]

    def report_overlap(self, picks_step: bool) -> None:
        """Warn if some dev rows are training rows too."""
        if not (shared := len(self._rows) - len(self._held_out)):
            return
        picking = f"; the other {len(self._held_out):,} pick the best step"
        if not self._held_out:
            picking = "; the best step is the one that fits them best, so give dev rows that are held out"
        log.warning(
            "the run is trained on %d of the %s, so its dev figures are too high%s",
            shared,
            counted(len(self._rows), "dev row"),
            picking if picks_step else "",
        )

    def score(self) -> ScoredRows:
        """Run the model on the rows. The scores come before the temperature, so they stay right when that changes."""
        return list(self._predictor.raw_scores(self._rows))

    def evaluate(self, scores: ScoredRows) -> tuple[Evaluation, Evaluation]:
        """Two evaluations: of all the rows, and of the held-out ones. If none is held out, both are of all the rows."""
        predictor = self._predictor
        predictions = [prediction for _, prediction in predictor.from_raw_scores(scores)]
        whole = predictor.evaluate(self._rows, self._metrics, predictions=predictions)
        if len(self._held_out) in (0, len(self._rows)):
            return whole, whole
        own = [predictions[index] for index in self._held_out]
        return whole, predictor.evaluate(self.held_out, self._metrics, predictions=own)
