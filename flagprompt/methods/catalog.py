"""The table of methods: which options, kinds of task and unlabeled rows each one takes."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from flagprompt.errors import FlagpromptError, listing, unknown
from flagprompt.options import AutoOptions, PromptOptions, ScoringOptions, TrainingOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.kinds import CHOICE, MULTI_LABEL, REGRESSION, SINGLE_LABEL, Kind
from flagprompt.utils.reporting import as_flag


class Traits(NamedTuple):
    """What can be known of a method without importing it."""

    module: str  # in this package; it has the method's `fit(job)`
    options: frozenset[str]
    patterns: Literal["none", "one", "together"]  # of an experiment's list: none, one in each cell, or all at once
    kinds: tuple[Kind, ...] = (SINGLE_LABEL, MULTI_LABEL, REGRESSION, CHOICE)
    # What it does with unlabeled rows. "calibrates if told" means only with `calibrate=True`.
    unlabeled: Literal["calibrates if told", "calibrates", "may learn", "needs"] = "calibrates if told"
    weighs_rows: bool = False  # whether it takes `sample_weight`

    @property
    def trains_weights(self) -> bool:
        return "steps" in self.options

    @property
    def has_stages(self) -> bool:
        """Whether it trains teachers and then a student, and so takes rows to `report_on`."""
        return "student" in self.options


_RUN = frozenset({"seed", "save_dir", "overwrite"})
_FROZEN = _RUN | PromptOptions.names()
_AUTO = AutoOptions.names() | {"distil", "thorough"}
_SPREAD = {"device_map", "max_memory"}
_TRAINED = (TrainingOptions.names() - _SPREAD) | PromptOptions.names()
_PET = _TRAINED - {"calibrate"} | {"repetitions", "weighting", "alpha", "temperature", "student"}
_PET |= {"student_steps", "student_lr"}

METHODS = {
    "auto": Traits(
        "auto",
        _FROZEN | _AUTO | _SPREAD | {"precision", "device", "batch_size", "quantization"},
        "together",
        unlabeled="may learn",
        weighs_rows=True,
    ),
    "zero-shot": Traits(
        "zero_shot", _FROZEN | ScoringOptions.names() | {"demonstrations"}, "one", unlabeled="calibrates"
    ),
    "finetune": Traits("finetune", _TRAINED | {"demonstrations"}, "one", weighs_rows=True),
    "soft-verbalizer": Traits(
        "soft_verbalizer",
        _TRAINED | {"demonstrations"},
        "one",
        (SINGLE_LABEL, MULTI_LABEL, REGRESSION),
        weighs_rows=True,
    ),
    "t-few": Traits("t_few", _TRAINED, "one", (SINGLE_LABEL, CHOICE)),
    "supervised": Traits("supervised", _TRAINED - {"pattern", "input_form"}, "none", weighs_rows=True),
    "adapet": Traits("adapet", _TRAINED - {"balance"} | {"mask_ratio"}, "one", (SINGLE_LABEL, CHOICE)),
    "pet": Traits("pet.pet", _PET, "together", (SINGLE_LABEL, REGRESSION, CHOICE), "needs", weighs_rows=True),
    "ipet": Traits(
        "pet.ipet",
        _PET | {"generations", "growth", "teacher_share"},
        "together",
        (SINGLE_LABEL, CHOICE),
        "needs",
        weighs_rows=True,
    ),
}


def traits_of(method: str) -> Traits:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[method]


def check_options(method: str, task: Task, given: Iterable[str]) -> None:
    """Raise if the method doesn't take this kind of task, or has no use for one of the `given` options."""
    traits = traits_of(method)
    if task.kind not in traits.kinds:
        raise FlagpromptError(f"the method {method} is not for a {task.kind} task; use finetune or auto")
    if unused := [name for name in given if name not in traits.options]:
        flags = listing(map(as_flag, unused))
        other = next((name for name in ["finetune", *METHODS] if METHODS[name].options.issuperset(unused)), None)
        raise FlagpromptError(
            f"the method {method} has no use for {flags}" + (f"; try --method {other}" if other else "")
        )


def check_weights(method: str, task: Task, rows: Iterable[Example]) -> None:
    """Raise if the rows' weights would be ignored."""
    if all(row.weight == 1 for row in rows):
        return
    if not traits_of(method).weighs_rows:
        others = listing(name for name, traits in METHODS.items() if traits.weighs_rows)
        raise FlagpromptError(f"the method {method} has no use for sample_weight; try {others}")
    if method == "auto" and task.is_choice:
        raise FlagpromptError("auto learns nothing from a choice task's rows, so it has no use for sample_weight")
