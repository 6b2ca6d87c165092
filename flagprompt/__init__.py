"""Few-shot text classification with cloze prompts."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that the command line answers without waiting for torch.
_PUBLIC_NAMES = {
    "errors": ["FlagpromptError"],
    "options": [
        "AutoOptions",
        "DoubtOptions",
        "FileOptions",
        "MethodOptions",
        "PromptOptions",
        "ScoringOptions",
        "TaskOptions",
        "TrainingOptions",
    ],
    "tasks": [
        "PVP",
        "Choice",
        "Example",
        "Prediction",
        "Task",
        "builtin_tasks",
        "load_task",
        "read_labelled",
        "sample_shots",
    ],
    "cloze": ["TokenizerAdapter", "collate_strategy"],
    "models": ["ClozeModel", "HeadModel"],
    "predictors.base": ["Predictor"],
    "predictors.onnx.export": ["export_onnx"],
    "predictors.runs.load": ["load_run"],
    "predictors.runs.save": ["save_run"],
    "predictors.suggesting": ["rows_to_label"],
    "predictors.zero_shot": ["zero_shot"],
    "training": ["LabelLoss", "Objective", "Trainer"],
    "methods": ["Job", "fit"],
    "methods.label_words": ["search_label_words"],
    "experiments.running": ["run_experiment"],
    "methods.auto.untrained": ["from_labels"],
    "classifier": ["ClozeClassifier"],
}
_HOME = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = list(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
