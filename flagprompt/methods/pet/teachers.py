"""PET's teachers: a fine-tuned model for each PVP. Only one is in memory at a time, and only its scores are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from flagprompt.cloze import CollateStrategy, collate_strategy
from flagprompt.methods.job import Job
from flagprompt.methods.pet.losses import WithLanguageModelling
from flagprompt.models import ClozeModel
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Array, Predictor
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import PVP, Example
from flagprompt.training import LabelLoss, Objective, Trainer
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import atomic, discard

_ABSENT = -1e9  # the score of an outcome that a row doesn't have


@dataclass(frozen=True)
class TeacherScores:
    """One teacher's label scores for the unlabeled rows, and its weight in the ensemble."""

    scores: Array  # [unlabeled rows, outcomes]
    weight: float


def ensemble_scores(teachers: Sequence[TeacherScores]) -> Array:
    """The weighted mean of the teachers' scores, [unlabeled rows, outcomes]. If all weights are 0, the plain mean."""
    weights = [teacher.weight for teacher in teachers]
    return np.average([teacher.scores for teacher in teachers], axis=0, weights=weights if any(weights) else None)


@dataclass
class Teachers:
    """Trains generations of teachers. With a `folder`, a stopped job goes on from the first unfinished one."""

    job: Job
    labelled: list[Example]
    unlabeled: list[Example]
    pvps: list[PVP]  # one for each model of a generation
    folder: Path | None  # where finished models' scores wait, in case the job is stopped

    def generation(
        self, number: int, extra_rows: Sequence[Sequence[Example]] = (), before: Sequence[TeacherScores] = ()
    ) -> list[TeacherScores]:
        """Train a teacher for each PVP, and give each one's scores.

        In iPET's later generations, each also learns from its own `extra_rows`, and keeps its weight from `before`.
        """
        results: list[TeacherScores] = []
        weights = {index: each.weight for index, each in enumerate(before)}
        for index, pvp in enumerate(self.pvps):
            # The weight is the untrained pattern's, so it is measured only for a PVP's first model.
            first, extra = self.pvps.index(pvp), extra_rows[index] if before else []
            results.append(self._load_or_train(f"generation-{number}-model-{index}", index, extra, weights.get(first)))
            weights[first] = results[-1].weight
        return results

    def _load_or_train(self, name: str, index: int, extra: Sequence[Example], weight: float | None) -> TeacherScores:
        ranks, file = Ranks.join(self.job.options), self.folder and self.folder / f"{name}.safetensors"
        if file is None or not ranks.on_main(file.exists):
            log.info("%s, with the pattern %r", name.replace("-", " "), self.pvps[index].pattern)
            result = self._train(name, index, extra, weight)
            release()
            if file is None:
                return result
            ranks.on_main(lambda: _store(result, file))
        stored = ranks.on_main(lambda: load_file(file))
        return TeacherScores(stored["scores"], float(stored["weight"]))

    def _train(self, name: str, index: int, extra: Sequence[Example], weight: float | None) -> TeacherScores:
        job, pvp, model = self.job, self.pvps[index], self.job.cloze_model()
        strategy = collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length)
        weight = self._weight(model, strategy) if weight is None else weight
        if job.options.adapter is not None:
            model.adapt(job.options.adapter)
            strategy = strategy.with_tokenizer(model.tokenizer)
        rows = [*self.labelled, *extra]
        trainer = Trainer(self._options(name, index), objective=self._objective(strategy, rows))
        return TeacherScores(self._scores(trainer.train(model, rows, collate_fn=strategy)), weight)

    def _options(self, name: str, index: int) -> TrainingOptions:
        options = self.job.options
        return replace(
            options,
            seed=_seed_of(self.pvps[:index].count(self.pvps[index]), options.seed),
            save_dir=self.folder and self.folder / name,
            resume=self.folder is not None,
            overwrite=self.folder is not None,  # a checkpoint there with other settings is of no use
            eval_interval=None,
            best_metric=None,
            tensorboard=options.tensorboard and Path(options.tensorboard) / name,
        )

    def _weight(self, model: ClozeModel, strategy: CollateStrategy) -> float:
        """The pattern's accuracy on the labelled rows, before any training."""
        job = self.job
        if job.settings.weighting == "uniform" or job.task.is_regression:
            return 1.0
        frozen = TorchScorer(task=job.task, options=job.options.for_scoring(), model=model, strategy=strategy)
        accuracy = float(np.mean([guess.label in row.right_labels for row, guess in frozen.stream(self.labelled)]))
        model.hold(None, model.hardware, is_whole=True)  # scoring may have rounded or sharded the weights
        release()
        return accuracy

    def _objective(self, strategy: CollateStrategy, rows: Sequence[Example]) -> Objective | None:
        if not (alpha := self.job.settings.alpha):
            return None
        return WithLanguageModelling(
            LabelLoss.usual(strategy(rows), self.job.options.balance), strategy.encode(self.unlabeled), alpha
        )

    def _scores(self, predictor: Predictor) -> Array:
        rows = self.unlabeled
        scores = np.full((len(rows), max(len(predictor.task.outcomes_of(row)) for row in rows)), _ABSENT)
        for row, (_, scored) in enumerate(predictor.raw_scores(rows)):
            scores[row, : len(scored.scores)] = np.maximum(scored.scores, _ABSENT)
        return scores


def _seed_of(repetition: int, seed: int) -> int:
    """The first repetition has the job's seed. The others' are hashed, since `seed + 1` is often another job's."""
    return int(np.random.SeedSequence(seed, spawn_key=[repetition]).generate_state(1)[0]) if repetition else seed


def _store(result: TeacherScores, file: Path) -> None:
    with atomic(file) as partial:
        save_file({"scores": result.scores, "weight": np.array(result.weight)}, partial)
    discard(file.with_suffix(""))  # the teacher's own run folder
