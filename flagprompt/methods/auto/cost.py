"""How long a model takes to read rows."""

from collections.abc import Sequence

from flagprompt.predictors.base import Scorer
from flagprompt.predictors.stacked import FeatureExtractor
from flagprompt.predictors.windows import encode_windows
from flagprompt.tasks import Example

_ROWS_TO_COUNT_TOKENS = 200


def cost(extractor: FeatureExtractor, rows: Sequence[Example], in_windows: bool) -> float:
    """The time that a model takes for such a row, in arbitrary units.

    It is reckoned from sizes and not timed, so that the same rows always give the same run.
    """
    batches = encode_windows(extractor, rows[:_ROWS_TO_COUNT_TOKENS], in_windows)
    tokens = sum(len(record.before) + len(record.after) for batch in batches for record in batch.records)
    return cost_of_a_token(extractor[0]) * max(tokens, 1) / len(batches[0].rows)


def cost_of_a_token(scorer: Scorer) -> float:
    """A layer's products grow with the square of its width, and all else that it does with the width."""
    config = scorer.model.family.config.get_text_config()
    layers, width = getattr(config, "num_hidden_layers", 12), getattr(config, "hidden_size", 768)
    return layers * width * (width + 384)
