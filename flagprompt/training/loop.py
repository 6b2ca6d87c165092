"""The training loop, which every method and every engine shares."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models import Model
from flagprompt.options import TrainingOptions
from flagprompt.predictors.base import Evaluation
from flagprompt.training.callbacks import Callback, TrainingState, can_stop
from flagprompt.training.checkpoints import Checkpoints, Progress
from flagprompt.training.dev_set import DevSet, ScoredRows
from flagprompt.training.engine import Engine, StepResult
from flagprompt.training.schedule import Schedule
from flagprompt.training.stopping import Stopped, stop_requests
from flagprompt.utils.reporting import counted, log, progress

# The loss scale halves with each skip, so after this many it is far below 1 and overflow is not the cause.
_MOST_SKIPS_IN_A_ROW = 24
_DEFAULT_EVALUATIONS = 5


@dataclass
class Loop:
    """Takes the schedule's steps, and between them logs, evaluates on dev, saves checkpoints and stops if told to."""

    engine: Engine
    schedule: Schedule
    options: TrainingOptions
    state: Progress
    checkpoints: Checkpoints | None
    dev: DevSet | None
    model: Model
    callbacks: Sequence[Callback]
    # The dev rows' scores at the step whose weights are kept. None if that step came before a resumption.
    kept_scores: ScoredRows | None = field(default=None, init=False)

    def run(self, records: Batch) -> Evaluation | None:
        """Take the remaining steps. The model is left with the best weights on dev, whose evaluation is returned."""
        state, schedule, ranks = self.state, self.schedule, self.engine.ranks
        self._restore()
        stopping = nullcontext(lambda: False) if self.checkpoints is None else stop_requests()
        with progress("training", schedule.steps, state.step) as advance, stopping as is_told_to_stop:
            self._call("on_train_begin")
            for step in range(state.step + 1, schedule.steps + 1):
                seed, lr = schedule.step_seed(step), schedule.learning_rate(step, state.skipped_steps)
                result = self.engine.step(records.for_step(schedule.indices(step), seed), lr, seed)
                state.step, is_last = step, step == schedule.steps
                self._record_step(result, is_last)
                self._call("on_step_end", result.loss)
                self._report(lr, is_last)
                if not is_last and (reason := self._reason_to_end()):
                    log.info("the training ends after step %d, as %s", step, reason)
                    self._report(lr, is_last=True)
                    break
                must_stop = ranks.any(is_told_to_stop())
                if self.checkpoints is not None and (must_stop or step % self.options.save_interval == 0):
                    self.checkpoints.save(self.engine, state)
                if must_stop:
                    log.info("stopped after step %d; --resume goes on from there", step)
                    raise Stopped
                if self.checkpoints is not None and ranks.is_main:
                    self.checkpoints.show_life()
                advance(1)
        evaluation = self._keep_best()
        self._call("on_train_end")
        return evaluation

    def _reason_to_end(self) -> str | None:
        if self.state.fitted_in_a_row >= self.schedule.fitted_steps:
            return "the model has fitted its rows"
        is_asked = any(map(can_stop, self.callbacks)) and self.engine.ranks.any(any(self._call("should_stop")))
        return "a callback asks" if is_asked else None

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Call this method of each callback."""
        state, is_main = self.state, self.engine.ranks.is_main
        seen = TrainingState(state.step, self.schedule.steps, state.best_step, state.history, self.model, is_main)
        return [getattr(callback, method)(seen, *arguments) for callback in self.callbacks]

    def _report(self, lr: float, is_last: bool) -> None:
        """Log and evaluate where the step is due for it, and hasn't had it."""
        state, options = self.state, self.options
        if state.recent_losses and (state.step % options.log_interval == 0 or is_last):
            self._log(lr)
        eval_interval = options.eval_interval or math.ceil(self.schedule.steps / _DEFAULT_EVALUATIONS)
        is_due = state.step % eval_interval == 0 or is_last
        if self.dev is not None and is_due and self._evaluation_at(state.step) is None:
            with self.engine.evaluating():
                scores = self.dev.score()
                self._record_evaluation(*self.dev.evaluate(scores))
            if state.best_step in (None, state.step):
                self.kept_scores = scores

    def _restore(self) -> None:
        if self.checkpoints is None:
            return
        if self.state.step == 0:
            self.engine.ranks.on_main(self.checkpoints.clear)
        else:
            self.checkpoints.restore(self.engine, self.state)
            log.info("resuming after step %d", self.state.step)

    def _record_step(self, result: StepResult, is_last: bool) -> None:
        state = self.state
        if not math.isfinite(result.loss):
            raise FlagpromptError(
                f"the loss or its gradient is not finite at step {state.step}; try a lower learning rate or a higher "
                "precision. Any earlier checkpoint stays"
            )
        state.recent_losses.append(result.loss)
        is_fitted = self.schedule.fitted_loss is not None and result.loss < self.schedule.fitted_loss
        state.fitted_in_a_row = state.fitted_in_a_row + 1 if is_fitted else 0
        state.skipped_steps += result.skipped
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if result.skipped else 0
        if state.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW or (is_last and state.skipped_steps == state.step):
            raise FlagpromptError(
                f"fp16 overflowed in the last {counted(state.skipped_in_a_row, 'step')}; use bf16 or fp32"
            )

    def _log(self, lr: float) -> None:
        state = self.state
        loss = fmean(state.recent_losses)
        state.recent_losses = []
        state.history.append({"step": state.step, "loss": loss, "lr": lr})
        self._call("on_log", {"train/loss": loss, "train/learning_rate": lr})
        skips = f", {counted(state.skipped_steps, 'step')} skipped for overflow" if state.skipped_steps else ""
        log.info("step %d/%d: loss %.4f, learning rate %.2e%s", state.step, self.schedule.steps, loss, lr, skips)

    def _record_evaluation(self, evaluation: Evaluation, held_out: Evaluation) -> None:
        state = self.state
        state.history.append({"step": state.step, "dev": asdict(evaluation)})
        shown = {**evaluation.metrics, "loss": evaluation.loss}
        log.info("step %d on dev: %s", state.step, ", ".join(f"{name} {value:.4f}" for name, value in shown.items()))
        # Format 1 ranked its earlier steps on all the rows.
        self._remember_if_best(evaluation if state.format == 1 else held_out)
        self._call("on_log", {f"dev/{name}": value for name, value in shown.items()})
        self._call("on_evaluate", evaluation)

    def _remember_if_best(self, judged: Evaluation) -> None:
        state, name = self.state, self.options.best_metric or next(iter(judged.metrics))
        if name == "last":
            return
        # Small dev sets tie often, and then the loss decides.
        rank = (-judged.loss if name == "loss" else judged.metrics[name], -judged.loss)
        if not math.isnan(rank[0]) and (state.best_rank is None or rank > state.best_rank):
            state.best_step, state.best_rank = state.step, rank
            self.engine.remember_best()

    def _keep_best(self) -> Evaluation | None:
        state = self.state
        if state.best_step not in (None, state.step):
            self.engine.return_to_best()
            log.info("keeping the weights of step %d, the best on dev", state.best_step)
        return self._evaluation_at(state.best_step or state.step)

    def _evaluation_at(self, step: int) -> Evaluation | None:
        found = (entry["dev"] for entry in self.state.history if entry["step"] == step and "dev" in entry)
        return next((Evaluation(**figures) for figures in found), None)
