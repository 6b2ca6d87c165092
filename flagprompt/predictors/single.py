"""A torch model behind one collate strategy: a cloze with its calibration, a classification head, or an encoder."""

from dataclasses import dataclass, replace

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.launch import current_launch
from flagprompt.models import Hardware, Model
from flagprompt.models.batching import Budget
from flagprompt.models.scoring import read_states, score_labels
from flagprompt.options import ScoringOptions
from flagprompt.parallel.scoring import score_on_ranks
from flagprompt.predictors.base import Advance
from flagprompt.predictors.part import Part, Reading


@dataclass(kw_only=True)
class ModelPredictor(Part):
    model: Model

    def read(self, records: Batch, options: ScoringOptions, advance: Advance, states: bool = False) -> list[Reading]:
        if options.precision == "auto" and self.strategy.scores_what_follows:
            # Such a score is a sum over a whole passage, in which bf16's errors add up.
            options = replace(options, precision="fp32")
        hardware = Hardware.choose(options)
        if current_launch() is not None:
            if states:
                raise FlagpromptError("auto runs in one process; start it without a launcher, or use --method finetune")
            return [Reading(row, {}) for row in score_on_ranks(self.model, records, options, advance)]
        self.model.materialize(hardware)
        budget = Budget.for_hardware(hardware, options.batch_size)
        if states:
            return [Reading(*row) for row in read_states(self.model, records, budget, advance)]
        return [Reading(row, {}) for row in score_labels(self.model, records, budget, advance)]
