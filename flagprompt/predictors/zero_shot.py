"""Classification with no training."""

from collections.abc import Sequence
from pathlib import Path

from flagprompt.cloze import collate_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.models import ClozeModel, Hardware
from flagprompt.options import DEFAULT_MODEL, PromptOptions, ScoringOptions
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.calibration import calibrate
from flagprompt.predictors.ensemble import Ensemble
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import Example, Task, load_task
from flagprompt.utils.hub import fetch


def zero_shot(
    task: Task | str | Path,
    model: ClozeModel | str | Path = DEFAULT_MODEL,
    prompt: PromptOptions | None = None,
    options: ScoringOptions | None = None,
    unlabeled: Sequence[Example] = (),
) -> Predictor:
    """Build a classifier from a task's PVPs and a frozen language model, with no training.

    Each PVP scores its label words at the blank, and the PVPs' log-probabilities are averaged. In a single-label task,
    contextual calibration (Zhao et al., 2021) then removes the model's preference among those words. For a task with
    no PVPs, use `from_labels`.

    Args:
        task: A task, a built-in task's name, or a task file.
        model: A hub name, a folder, or a loaded `ClozeModel`.
        prompt: The patterns (default: all), calibration, the length limit and the input form.
        options: The device, precision and batch size.
        unlabeled: Rows to calibrate on. Without them, content-free inputs such as "N/A" are used, which is less steady.

    Returns:
        A predictor for the task.

    Raises:
        FlagpromptError: If the task has no such PVP, the model can't score its label words, or `unlabeled` rows are
            given while calibration is off.

    Examples:
        >>> from flagprompt import zero_shot
        >>> [prediction] = zero_shot("examples/tickets/task.toml").predict(["The parcel never came."])
        >>> round(sum(prediction.probabilities.values()), 4)
        1.0
    """
    task, prompt, options = load_task(task), prompt or PromptOptions(), options or ScoringOptions()
    Hardware.choose(options)  # fails before anything is downloaded
    calibrates = prompt.calibrate or (prompt.calibrate is None and task.is_single_label)
    if unlabeled and not calibrates:
        raise FlagpromptError(
            "unlabeled rows serve only to calibrate, which is off; add --calibrate, or leave them out"
        )
    pvps = [task.pvp(index) for index in prompt.pattern or range(len(task.pvps) or 1)]
    if not isinstance(model, ClozeModel):
        model = ClozeModel.from_pretrained(model, revision=prompt.revision, input_form=prompt.input_form)
    elif prompt.revision and fetch(model.source.name, prompt.revision, False).folder != model.source.folder:
        raise FlagpromptError("the model was loaded at another revision; pass that option to from_pretrained")
    elif prompt.input_form not in ("auto", "instruction" if model.tokenizer.form.instruction else "cloze"):
        raise FlagpromptError(
            f"the model was loaded for another input form; pass input_form={prompt.input_form!r} to from_pretrained"
        )
    members = [
        TorchScorer(
            task=task,
            options=options,
            model=model,
            strategy=collate_strategy(task, model.tokenizer, pvp, prompt.max_length),
        )
        for pvp in pvps
    ]
    predictor = members[0] if len(members) == 1 else Ensemble(task=task, options=options, members=members)
    if calibrates:
        calibrate(predictor, unlabeled)
    return predictor
