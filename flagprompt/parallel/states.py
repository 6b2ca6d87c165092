"""Data-parallel feature extraction for auto: each rank holds the whole frozen model, and reads its own records."""

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError, listing
from flagprompt.models import Hardware, Model
from flagprompt.models.batching import TokenBudget
from flagprompt.models.scoring import Arrays, Scores, read_states
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.parallel.scoring import Advance, in_order, read_share
from flagprompt.parallel.watchdog import watching_ranks


def check_unsharded(options: ScoringOptions) -> None:
    given = {
        "--model-parallel-size": (options.model_parallel_size or 1) > 1,
        "--deepspeed-config": options.deepspeed_config is not None,
    }
    if flags := [flag for flag, is_given in given.items() if is_given]:
        raise FlagpromptError(
            f"auto's models aren't sharded, as each rank reads its own rows; leave out {listing(flags)}"
        )


def read_states_on_ranks(
    model: Model, records: Batch, options: ScoringOptions, advance: Advance
) -> list[tuple[Scores, Arrays]]:
    """As `read_states`. Every rank must call this with the same records, and gets all the results in order."""
    check_unsharded(options)
    ranks, hardware = Ranks.join(options), Hardware.choose(options)

    def read(share: Batch, advance: Advance) -> list[tuple[Scores, Arrays]]:
        model.materialize(hardware)
        return read_states(model, share, TokenBudget.for_hardware(hardware, options.batch_size), advance)

    with watching_ranks():
        return in_order(ranks.everywhere(lambda: read_share(model, records, ranks, 1, read, advance)))
