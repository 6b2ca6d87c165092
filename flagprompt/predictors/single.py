"""A torch model behind one collate strategy: a cloze with its calibration, a classification head, or an encoder."""

from dataclasses import dataclass, replace

from flagprompt.cloze import Batch
from flagprompt.models import Hardware, Model
from flagprompt.models.batching import TokenBudget
from flagprompt.models.scoring import read_states, score_labels
from flagprompt.options import ScoringOptions
from flagprompt.parallel.scoring import score_on_ranks
from flagprompt.parallel.states import read_states_on_ranks
from flagprompt.predictors.base import Advance, Scorer, ScorerOutput
from flagprompt.utils.launch import alone_unless_asked, current_launch


@dataclass(kw_only=True)
class TorchScorer(Scorer):
    """A scorer that runs a torch model, in this process or across a launcher's ranks."""

    model: Model

    def read(
        self, records: Batch, options: ScoringOptions, advance: Advance, states: bool = False
    ) -> list[ScorerOutput]:
        # Under an adapter or in nf4, another precision would mean another copy of the frozen weights.
        may_widen = self.model.adapter is None and not self.model.is_in_nf4(options.quantization)
        if options.precision == "auto" and self.strategy.scores_what_follows and may_widen:
            # Such a score is a sum over a whole passage, in which bf16's errors add up.
            options = replace(options, precision="fp32")
        with alone_unless_asked(options):
            hardware = Hardware.choose(options)
            if current_launch() is not None:
                if states:
                    return [ScorerOutput(*row) for row in read_states_on_ranks(self.model, records, options, advance)]
                return [ScorerOutput(row, {}) for row in score_on_ranks(self.model, records, options, advance)]
            self.model.materialize(hardware)
            budget = TokenBudget.for_hardware(hardware, options.batch_size, len(records))
            if states:
                return [ScorerOutput(*row) for row in read_states(self.model, records, budget, advance)]
            return [ScorerOutput(row, {}) for row in score_labels(self.model, records, budget, advance)]
