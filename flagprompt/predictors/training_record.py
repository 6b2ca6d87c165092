"""What a run says of its own training. It is stored in the manifest, so its values have JSON's types."""

from typing import Any, TypedDict


class Estimate(TypedDict):
    """A cross-validated metric, with its 95% interval."""

    metric: str
    value: float
    low: float
    high: float
    rows: int


class ChosenModel(TypedDict):
    """A model that auto kept, and the share of the scores that each of its base learners has."""

    model: str
    pattern: str | None
    shares: dict[str, float]


class FirstStage(TypedDict):
    """The small model that answers first in an auto run, and how it did on held-out rows."""

    model: str
    taught_on: int  # the rows that it was fine-tuned on; 0 if it is frozen
    checked_on: int
    passed_on: float | None  # the share of the rows that go on to the other models; None if it answers alone
    speedup: float  # over those models alone, reckoned from their sizes
    loss: float  # the accuracy, or micro-F1, that it is expected to give up


class Suspect(TypedDict):
    """A training row that may be mislabelled, with what cross-validation predicted for it."""

    place: str
    label: Any
    predicted: Any
    probability: float | None


class LearningCurve(TypedDict):
    """How much `measure` improved from half of the labelled rows to all `rows`, with a 90% interval."""

    rows: int
    measure: str
    gain: float
    low: float
    high: float
    is_rising: bool | None  # None if the rows are too few to tell


class Stage(TypedDict):
    """One of PET's teachers, their ensemble or the student, with the task's metrics on the rows that were given."""

    name: str
    pattern: str | None
    fidelity: float  # how much of the ensemble's soft labels it explains, on the rows of the student's check
    dev: dict[str, float] | None
    reported: dict[str, float] | None  # on the rows of `report_on`


class TrainingRecord(TypedDict, total=False):
    """How a predictor was trained. Which keys it has depends on the method."""

    format: int
    """The format of `settings`."""
    settings: dict[str, Any]
    """All that decided the result. Resuming compares it."""
    hardware: str
    """The ranks, the device and the precision, such as `2 x cuda, bf16`."""
    dev: dict[str, Any] | None
    """The evaluation on the dev rows, if there were any."""
    history: list[dict[str, Any]]
    """Each logged step's `loss` and `lr`, and each evaluated step's `dev`."""
    kept_step: int
    """The step whose weights the run has."""
    skipped_steps: int
    """How many steps an overflow in fp16 cost."""
    teacher_weights: list[float]
    """pet and ipet: each teacher's weight in the soft labels."""
    stages: list[Stage]
    """pet and ipet: each teacher, then the ensemble, then the student."""
    kept_stage: str
    """pet and ipet: the name of the stage that the run is. That is the student, unless it failed its check."""
    reported_rows: str
    """pet and ipet: a hash of the rows on which the stages' `reported` figures were measured."""
    chose: list[ChosenModel]
    """auto: the models that it kept."""
    left_out: list[str]
    """auto: the models that added nothing."""
    first_stage: FirstStage
    """auto: the student, or the encoder with an early exit, if the run has one."""
    could_have_student: bool
    """auto: set if a student might make it faster, but lacked the rows, or was turned off."""
    estimate: Estimate | None
    """auto: how well it is likely to do. None if most labels have only one row."""
    mislabelled: list[Suspect]
    """auto: the training rows that the others contradict most, by their places."""
    learning_curve: LearningCurve | None
    """auto: whether more labelled rows still help. None if half of the rows are too few to cross-validate on."""
    estimator: dict[str, Any]
    """The parameters and classes of the `ClozeClassifier` that made the run."""
