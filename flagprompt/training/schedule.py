"""The plan of a training. A step's rows, learning rate and seed follow from its number, so resuming is exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flagprompt.errors import FlagpromptError
from flagprompt.options import TrainingOptions
from flagprompt.parallel.config_keys import SCHEDULERS

# The default length is ten epochs, within these steps, or three epochs if that is more.
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _FEWEST_EPOCHS = 10, 60, 300, 3
# Once an epoch's steps all have a loss below this, more steps change few labels.
_FITTED_LOSS, _FEWEST_FITTED_STEPS = 0.02, 8
_LARGE_SET = 2000  # rows, from which the default batch is larger


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters with every default filled in. Checkpoints store these fields under their names."""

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
    # A DeepSpeed scheduler's type and params, if one replaces the linear schedule.
    scheduler: dict[str, Any] | None = None
    fitted_loss: float | None = None  # if set, training ends once the loss stays below it

    @classmethod
    def plan(
        cls, options: TrainingOptions, rows: int, usual_lr: float, scheduler: dict[str, Any] | None = None
    ) -> Self:
        """Fill in what the options leave open. `usual_lr` is the default rate for this kind of model."""
        batch_size = options.batch_size or (8 if rows < _LARGE_SET else 32)
        per_epoch = rows // batch_size if options.drop_last else math.ceil(rows / batch_size)
        if per_epoch == 0:
            raise FlagpromptError(
                f"drop_last leaves nothing to train on: {rows} rows, and a batch size of {batch_size}"
            )
        if options.epochs is not None:
            steps = math.ceil(options.epochs * per_epoch)
        else:
            steps = options.steps or max(
                _FEWEST_STEPS, min(_EPOCHS * per_epoch, _MOST_STEPS), _FEWEST_EPOCHS * per_epoch
            )
        lr, warmup_steps = options.lr or usual_lr, round((0.1 if options.warmup is None else options.warmup) * steps)
        return cls(
            rows=rows,
            batch_size=batch_size,
            steps_per_epoch=per_epoch,
            steps=steps,
            warmup_steps=warmup_steps,
            lr=lr,
            weight_decay=0.01 if options.weight_decay is None else options.weight_decay,
            adam_betas=options.adam_betas or (0.9, 0.999),
            adam_epsilon=options.adam_epsilon or 1e-8,
            max_grad_norm=1.0 if options.max_grad_norm is None else options.max_grad_norm,
            seed=options.seed,
            scheduler=scheduler and _filled_in(scheduler, lr, steps, warmup_steps),
            fitted_loss=_FITTED_LOSS if options.steps is None and options.epochs is None else None,
        )

    @property
    def fitted_steps(self) -> int:
        """For how many steps in a row the loss must be below `fitted_loss`."""
        return max(_FEWEST_FITTED_STEPS, self.steps_per_epoch)

    def indices(self, step: int) -> list[int]:
        """The indices of a step's rows, which are shuffled anew in each epoch. Steps count from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        return _shuffled(self.rows, self.seed, epoch)[position * self.batch_size :][: self.batch_size].tolist()

    def learning_rate(self, step: int, skipped_steps: int = 0) -> float:
        """Linear warm-up and linear decay, with no step at a rate of 0, unless a DeepSpeed scheduler is set."""
        if self.scheduler is not None:
            return self._scheduled_rate(step - skipped_steps)  # DeepSpeed's schedulers stand still in a skipped step
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        return self.lr * (self.steps - step + 1) / (self.steps - self.warmup_steps)

    @cached_property
    def _scheduled_rate(self) -> Callable[[int], float]:
        from flagprompt.parallel.backend import learning_rates

        params = dict(self.scheduler or {})
        return learning_rates(params.pop("type"), params, self.lr)

    def check_learns(self) -> None:
        """Refuse a schedule whose learning rate is 0 in every step."""
        if not any(self.learning_rate(step) for step in range(1, self.steps + 1)):
            raise FlagpromptError(
                "the config's scheduler starts with two steps at a learning rate of 0, and this training has "
                f"only {self.steps}; give more steps, or the option warmup"
            )

    def step_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0])


def _filled_in(scheduler: dict[str, Any], lr: float, steps: int, warmup_steps: int) -> dict[str, Any]:
    """A DeepSpeed scheduler's params, with `lr` as the peak and this training's steps in place of "auto"."""
    params = {name: value for name, value in scheduler.items() if value != "auto"}
    if scheduler.get("warmup_num_steps") == "auto":
        params["warmup_num_steps"] = max(1, warmup_steps)
    own = {"total_num_steps": params.get("total_num_steps", steps), "warmup_max_lr": lr}
    return params | {name: value for name, value in own.items() if name in SCHEDULERS[scheduler["type"]]}


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)
