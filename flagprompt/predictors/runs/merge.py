"""Writes a run again with its adapter folded into plain weights."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.predictors.runs.save import save_run
from flagprompt.utils.storage import Output


def merge_adapter(predictor: Predictor, folder: str | Path, overwrite: bool = False) -> Predictor:
    """Fold a predictor's LoRA or IA3 into its model's weights, and write the result as a run of its own.

    That run needs neither the base model nor peft, and plain transformers loads its `model-*` folder. The weights are
    rounded to the dtype of the base model's checkpoint. An adapter that was trained in nf4 is added to the values that
    the four bits stand for, so the merged run scores as it did, with no quantization.

    Args:
        predictor: One that was trained with `peft="lora"` or `peft="ia3"`. It is not changed.
        folder: Where to write.
        overwrite: Write into a folder that is not empty. That replaces a run there, unless it has an adapter or
            is the base of this one.

    Returns:
        The merged predictor. `load_run(folder)` gives the same.

    Raises:
        FlagpromptError: If the predictor has no such adapter, or the folder holds something that can't be replaced.

    Examples:
        >>> from flagprompt import fit, load_task, merge_adapter
        >>> task = load_task("examples/tickets/task.toml")
        >>> tuned = fit(task, task.read("examples/tickets/train.csv"), method="finetune", peft="lora", steps=2)
        >>> merge_adapter(tuned, "merged").predict(["The parcel never came."])[0].label in task.labels
        True
    """
    folder = Path(folder)
    adapters = [None if part.is_exported else part.model.adapter for part in predictor.parts]
    if not all(adapters):
        raise FlagpromptError("this run has no adapter to merge")
    if any(adapter and adapter.kind == "p-tuning" for adapter in adapters):
        raise FlagpromptError("p-tuning adds a prompt and changes no weights, so it can't be merged")
    if (folder / MANIFEST).exists() and any(stored.adapter for stored in read_manifest(folder).models):
        raise FlagpromptError(f"{folder} holds an adapter, which a merged run never replaces; use another folder")
    bases = [part.model.source.folder for part in predictor.parts]
    if (folder / MANIFEST).exists() and folder.resolve() in [base.parent for base in bases]:
        raise FlagpromptError(f"{folder} holds the model that this adapter stands on; use another folder")
    Output(folder, overwrite, bases, is_folder=True)
    merged = deepcopy(predictor)  # it leaves the frozen weights in their files
    for model in {id(part.model): part.model for part in merged.parts}.values():
        model.merge_adapter(predictor.options.quantization)
    merged.options = replace(merged.options, quantization=None)
    save_run(merged, folder, overwrite)
    return merged
