"""One model behind one collate strategy: a cloze with its calibration, or a classification head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from flagprompt.cloze import CollateStrategy
from flagprompt.launch import current_launch
from flagprompt.models import Hardware, Model
from flagprompt.models.batching import Budget
from flagprompt.models.scoring import score_labels
from flagprompt.options import ScoringOptions
from flagprompt.parallel.scoring import score_on_ranks
from flagprompt.predictors.base import Predictor, Scored
from flagprompt.tasks import Example


@dataclass(kw_only=True)
class ModelPredictor(Predictor):
    model: Model
    strategy: CollateStrategy
    calibration: list[float] | None = None  # added to each label's score

    @property
    def parts(self) -> list["ModelPredictor"]:
        return [self]

    def score(
        self, examples: Sequence[Example], options: ScoringOptions, advance: Callable[[int], None]
    ) -> list[Scored]:
        if options.precision == "auto" and self.strategy.scores_what_follows:
            # Such a score is a sum over a whole passage, in which bf16's errors add up.
            options = replace(options, precision="fp32")
        hardware = Hardware.choose(options)
        records = self.strategy(examples)
        if current_launch() is None:
            self.model.materialize(hardware)
            scores = score_labels(self.model, records, Budget.for_hardware(hardware, options.batch_size), advance)
        else:
            scores = score_on_ranks(self.model, records, options, advance)
        return [
            Scored(row + (self.calibration or 0), bool(record.cut))
            for row, record in zip(scores, records.records, strict=True)
        ]
