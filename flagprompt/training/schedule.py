"""What each step does. Its rows, rate and dropout all follow from its number, so resuming is exact."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from flagprompt.errors import FlagpromptError
from flagprompt.options import TrainingOptions

_FEWEST_STEPS = 60
_USUAL_EPOCHS = 3
_LARGE_SET = 2000


@dataclass(frozen=True)
class Schedule:
    rows: int
    batch_size: int
    steps_per_epoch: int
    steps: int
    warmup_steps: int
    lr: float
    weight_decay: float
    adam_betas: tuple[float, float]
    adam_epsilon: float
    max_grad_norm: float
    seed: int

    @classmethod
    def plan(cls, options: TrainingOptions, rows: int, usual_lr: float) -> Self:
        batch_size = options.batch_size or (8 if rows < _LARGE_SET else 32)
        per_epoch = rows // batch_size if options.drop_last else math.ceil(rows / batch_size)
        if per_epoch == 0:
            raise FlagpromptError(
                f"drop_last leaves nothing to train on: {rows} rows, and a batch size of {batch_size}"
            )
        if options.epochs is not None:
            steps = math.ceil(options.epochs * per_epoch)
        else:
            steps = options.steps or max(_FEWEST_STEPS, _USUAL_EPOCHS * per_epoch)
        return cls(
            rows=rows,
            batch_size=batch_size,
            steps_per_epoch=per_epoch,
            steps=steps,
            warmup_steps=round(options.warmup * steps),
            lr=options.lr or usual_lr,
            weight_decay=0.01 if options.weight_decay is None else options.weight_decay,
            adam_betas=options.adam_betas or (0.9, 0.999),
            adam_epsilon=options.adam_epsilon or 1e-8,
            max_grad_norm=1.0 if options.max_grad_norm is None else options.max_grad_norm,
            seed=options.seed,
        )

    def indices(self, step: int) -> list[int]:
        """The rows of a step. Steps count from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        return _shuffled(self.rows, self.seed, epoch)[position * self.batch_size :][: self.batch_size].tolist()

    def learning_rate(self, step: int) -> float:
        """A straight line up and another down, with no step wasted at a rate of zero."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        return self.lr * (self.steps - step + 1) / (self.steps - self.warmup_steps)

    def step_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0])


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)
