"""PET's teachers, which are trained one at a time. What stays of each is its scores and its weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from flagprompt.cloze import CollateStrategy, collate_strategy
from flagprompt.methods.distillation import raw_scores
from flagprompt.methods.job import Job
from flagprompt.methods.pet.losses import WithLanguageModelling
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Array, Predictor
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import PVP, Example
from flagprompt.training import LabelLoss, Objective, Trainer
from flagprompt.training.settings import rows_digest
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import atomic, discard


@dataclass(frozen=True)
class TeacherScores:
    """One teacher's label scores, and its weight in the ensemble."""

    scores: Array  # [unlabeled rows, outcomes]
    weight: float
    measured: Mapping[str, Array] = field(default_factory=dict)  # for each set of rows, by its `rows_digest`


def ensemble_of(teachers: Sequence[TeacherScores]) -> TeacherScores:
    """The weighted mean of the teachers' scores. If all weights are 0, the plain mean."""
    weights = [teacher.weight for teacher in teachers]

    def mean(scores: list[Array]) -> Array:
        return np.average(scores, axis=0, weights=weights if any(weights) else None)

    shared = [key for key in teachers[0].measured if all(key in teacher.measured for teacher in teachers)]
    measured = {key: mean([teacher.measured[key] for teacher in teachers]) for key in shared}
    return TeacherScores(mean([teacher.scores for teacher in teachers]), sum(weights), measured)


@dataclass
class Teachers:
    """Trains generations of teachers. With a `folder`, a stopped job goes on from the first unfinished one."""

    job: Job
    labelled: list[Example]
    unlabeled: list[Example]
    measured_on: Sequence[Sequence[Example]]  # sets of rows that the last generation scores too, for the report
    pvps: list[PVP]  # one for each model of a generation
    folder: Path | None  # where finished models' scores wait, in case the job is stopped
    _number: int = field(default=0, init=False)  # of the latest generation
    _extra_rows: Sequence[Sequence[Example]] = field(default=(), init=False)  # its pseudo-labelled rows

    @cached_property
    def weights(self) -> list[float]:
        """Each model's weight in the ensemble, which is the same in every generation."""
        measure, stored = cache(self._weight), (self._load(_name(0, index)) for index in range(len(self.pvps)))
        pairs = zip(stored, self.pvps, strict=True)
        return [measure(self.pvps.index(pvp)) if known is None else known.weight for known, pvp in pairs]

    def generation(
        self, number: int, extra_rows: Sequence[Sequence[Example]] = (), is_last: bool = True
    ) -> list[TeacherScores]:
        """Train a teacher for each PVP, and give each one's scores. In iPET, each has `extra_rows` of its own."""
        self._number, self._extra_rows = number, extra_rows
        # Untrained models with one PVP are all the same.
        same_as = [index if self._rows(index) else self.pvps.index(pvp) for index, pvp in enumerate(self.pvps)]
        results = {
            index: self._load(_name(number, index)) or self._score(index, is_last) for index in sorted({*same_as})
        }
        return [results[index] for index in same_as]

    def train(self, index: int) -> Predictor:
        """Train a teacher of the latest generation. It is the same each time. With no rows, it stays untrained."""
        generation = f" of generation {self._number + 1}" if self._number or not self.labelled else ""
        log.info("teacher %d%s, with the pattern %r", index + 1, generation, self.pvps[index].pattern)
        frozen, rows = self._frozen(index), self._rows(index)
        if not rows:
            return frozen
        model, strategy = frozen.model, frozen.strategy
        if (adapter := self.job.options.adapter) is not None:
            model.adapt(adapter)
            strategy = strategy.with_tokenizer(model.tokenizer)
        trainer = Trainer(self._options(index), objective=self._objective(strategy, rows))
        return trainer.train(model, rows, collate_fn=strategy)

    def _score(self, index: int, is_measured: bool) -> TeacherScores:
        weight, predictor = self.weights[index], self.train(index)
        measured = {rows_digest(rows): raw_scores(predictor, rows) for rows in self.measured_on if is_measured}
        result = TeacherScores(raw_scores(predictor, self.unlabeled), weight, measured)
        if self.folder is not None:
            run = self.folder / _name(self._number, index)
            Ranks.join(self.job.options).on_main(lambda: _store(result, run))
        return result

    def _load(self, name: str) -> TeacherScores | None:
        ranks, file = Ranks.join(self.job.options), self.folder and self.folder / f"{name}.safetensors"
        if file is None or not ranks.on_main(file.exists):
            return None
        stored = ranks.on_main(lambda: load_file(file))
        return TeacherScores(stored.pop("scores"), float(stored.pop("weight")), stored)

    def _rows(self, index: int) -> list[Example]:
        return [*self.labelled, *(self._extra_rows[index] if self._extra_rows else ())]

    def _frozen(self, index: int) -> TorchScorer:
        release()  # the model before this one
        job, model = self.job, self.job.cloze_model()
        strategy = collate_strategy(job.task, model.tokenizer, self.pvps[index], job.prompt.max_length)
        return TorchScorer(task=job.task, options=job.options.for_scoring(), model=model, strategy=strategy)

    def _options(self, index: int) -> TrainingOptions:
        options, name = self.job.options, _name(self._number, index)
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

    def _weight(self, index: int) -> float:
        """The pattern's accuracy on the labelled rows, before any training."""
        if self.job.settings.weighting == "uniform" or self.job.task.is_regression or not self.labelled:
            return 1.0
        guesses = self._frozen(index).stream(self.labelled)
        return float(np.mean([guess.label in row.right_labels for row, guess in guesses]))

    def _objective(self, strategy: CollateStrategy, rows: Sequence[Example]) -> Objective | None:
        if not (alpha := self.job.settings.alpha):
            return None
        return WithLanguageModelling(
            LabelLoss.usual(strategy(rows), self.job.options.balance), strategy.encode(self.unlabeled), alpha
        )


def _name(generation: int, index: int) -> str:
    return f"generation-{generation}-model-{index}"


def _seed_of(repetition: int, seed: int) -> int:
    """The first repetition has the job's seed. The others' are hashed, since `seed + 1` is often another job's."""
    return int(np.random.SeedSequence(seed, spawn_key=[repetition]).generate_state(1)[0]) if repetition else seed


def _store(result: TeacherScores, run: Path) -> None:
    """Write a teacher's scores in place of its own run folder."""
    with atomic(run.with_suffix(".safetensors")) as partial:
        save_file({"scores": result.scores, "weight": np.array(result.weight), **result.measured}, partial)
    discard(run)
