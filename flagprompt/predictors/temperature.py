"""Temperature scaling (Guo et al., 2017), which softens a fine-tuned model's probabilities and changes no label."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray


class Temperature(msgspec.Struct, frozen=True):
    """A temperature that is higher where a decision is closer than those on the training rows.

    A model fitted to few rows separates them all by about the same margin. On new rows it reaches that margin only
    where it has generalised, so a smaller one is worth less than in proportion.
    """

    value: Annotated[float, msgspec.Meta(ge=1)]  # divides a lead of `margin` or more. At 1, nothing is changed
    margin: Annotated[float, msgspec.Meta(gt=0)]  # the best score's mean lead over the next, on the training rows

    def shrink(self, leads: NDArray[Any]) -> NDArray[Any]:
        """Scale differences between scores. Each keeps its sign, and their order stays."""
        return leads / self.value * np.minimum(1, np.abs(leads) / self.margin) ** (1 - 1 / self.value)

    def soften(self, scores: NDArray[Any], is_multi_label: bool) -> NDArray[Any]:
        """Scale one row's [labels] scores. In a multi-label task, each is already the lead of yes over no."""
        return self.shrink(scores if is_multi_label else scores - scores.max())
