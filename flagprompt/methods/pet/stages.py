"""The report of a PET job: how each teacher, their ensemble and the student did."""

from collections.abc import Sequence
from dataclasses import dataclass

from flagprompt.methods.distillation import Student, fidelity, raw_scores
from flagprompt.methods.pet.teachers import TeacherScores, ensemble_of
from flagprompt.predictors.base import Array, Predictor, Scored, decide, withholding
from flagprompt.predictors.training_record import Stage
from flagprompt.tasks import PVP, Example, Task, compute_metrics
from flagprompt.tasks.metrics import judged_labels
from flagprompt.training.settings import rows_digest
from flagprompt.utils.reporting import aligned, log, printable


@dataclass(frozen=True)
class Report:
    """Measures the stages from their scores, so that no teacher need be in memory."""

    task: Task
    temperature: float
    dev: Sequence[Example]
    reported: Sequence[Example]  # these decide nothing

    @property
    def row_sets(self) -> list[Sequence[Example]]:
        return [rows for rows in (self.dev, self.reported) if rows]

    def best(self, teachers: Sequence[TeacherScores]) -> int:
        """The index of the teacher that is best on the dev rows, or else has the most weight, or else comes first."""

        def merit(index: int) -> tuple[float, float]:
            on_dev = self._metrics(self.dev, teachers[index]) or {}
            return next(iter(on_dev.values()), 0), teachers[index].weight

        return max(range(len(teachers)), key=merit)

    def stages(self, teachers: Sequence[TeacherScores], pvps: Sequence[PVP], student: Student) -> list[Stage]:
        """Each teacher, then the ensemble, then the student."""
        ensemble, [part] = ensemble_of(teachers), student.predictor.parts
        measured = {rows_digest(rows): raw_scores(student.predictor, rows) for rows in self.row_sets}

        def stage(name: str, pattern: str | None, scores: TeacherScores, checked: Array) -> Stage:
            return Stage(
                name=name,
                pattern=pattern,
                fidelity=fidelity(checked, ensemble.scores[student.checked], self.temperature),
                dev=self._metrics(self.dev, scores),
                reported=self._metrics(self.reported, scores),
            )

        named = [(teacher_name(index), pvps[index].pattern, teacher) for index, teacher in enumerate(teachers)]
        stages = [stage(*each, each[2].scores[student.checked]) for each in [*named, ("ensemble", None, ensemble)]]
        pattern = part.strategy.pvp.pattern if part.model.kind == "cloze" else None
        return [*stages, stage("student", pattern, TeacherScores(student.scores, 0, measured), student.scores)]

    def without_stale_figures(self, finished: Predictor) -> Predictor:
        """Drop a finished run's reported figures if they are of other rows. Its teachers are gone, so none are new."""
        training = finished.training or {}
        if self.reported and training.get("reported_rows") != rows_digest(self.reported):
            log.warning("its stages were not measured on these rows of report_on; train it again with overwrite")
            for stage in training.get("stages", []):
                stage["reported"] = None
        return finished

    def _metrics(self, rows: Sequence[Example], stage: TeacherScores) -> dict[str, float] | None:
        """None if there are no rows, or the stage has no scores for them, having finished before they were given."""
        if (scores := stage.measured.get(rows_digest(rows))) is None:
            return None
        task, pairs = self.task, zip(rows, scores, strict=True)
        predictions = [decide(task, row, Scored(own[: len(task.outcomes_of(row))], cut=False)) for row, own in pairs]
        return compute_metrics(task, judged_labels(task, map(withholding, rows, predictions, strict=True)), rows)


def teacher_name(index: int) -> str:
    return f"teacher {index + 1}"


def log_stages(stages: Sequence[Stage]) -> None:
    figures = [
        {"fidelity": stage["fidelity"]}
        | {f"dev {name}": value for name, value in (stage["dev"] or {}).items()}
        | {f"reported {name}": value for name, value in (stage["reported"] or {}).items()}
        for stage in stages
    ]
    columns = list(figures[-1])  # the student has them all
    lines = [
        (
            stage["name"],
            printable(stage["pattern"] or ""),
            *(f"{own[key]:.3f}" if key in own else "-" for key in columns),
        )
        for stage, own in zip(stages, figures, strict=True)
    ]
    log.info("%s", aligned([("stage", "pattern", *columns), *lines], right_from=2))
