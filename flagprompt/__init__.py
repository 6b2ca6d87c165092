"""Few-shot text classification with cloze prompts.

Start with `ClozeClassifier`, a scikit-learn estimator, or with `fit`, which trains any method on a `Task`.
`load_run` opens a run that either of them saved.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    "predictors.evaluation": ["Evaluation"],
    "predictors.explaining.explanation": ["Explanation"],
    "predictors.onnx.export": ["export_onnx"],
    "predictors.runs.load": ["load_run"],
    "predictors.runs.merge": ["merge_adapter"],
    "predictors.runs.save": ["save_run"],
    "predictors.sharing.upload": ["push_to_hub"],
    "predictors.suggesting": ["rows_to_label"],
    "predictors.zero_shot": ["zero_shot"],
    "training": ["Callback", "LabelLoss", "Objective", "Trainer", "TrainingState"],
    "methods": ["Job", "fit"],
    "methods.dry_run": ["estimate_memory"],
    "training.memory_estimate": ["MemoryEstimate"],
    "methods.label_words": ["search_label_words"],
    "methods.patterns": ["search_patterns"],
    "experiments.running": ["run_experiment"],
    "methods.auto.untrained": ["from_labels"],
    "classifier": ["ClozeClassifier"],
    "serving": ["create_app", "serve"],
}
_HOME = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}


if TYPE_CHECKING:  # the same names, for editors and type checkers
    from flagprompt.classifier import ClozeClassifier as ClozeClassifier
    from flagprompt.cloze import TokenizerAdapter as TokenizerAdapter, collate_strategy as collate_strategy
    from flagprompt.errors import FlagpromptError as FlagpromptError
    from flagprompt.experiments.running import run_experiment as run_experiment
    from flagprompt.methods import Job as Job, fit as fit
    from flagprompt.methods.auto.untrained import from_labels as from_labels
    from flagprompt.methods.dry_run import estimate_memory as estimate_memory
    from flagprompt.methods.label_words import search_label_words as search_label_words
    from flagprompt.methods.patterns import search_patterns as search_patterns
    from flagprompt.models import ClozeModel as ClozeModel, HeadModel as HeadModel
    from flagprompt.options import (
        AutoOptions as AutoOptions,
        DoubtOptions as DoubtOptions,
        FileOptions as FileOptions,
        MethodOptions as MethodOptions,
        PromptOptions as PromptOptions,
        ScoringOptions as ScoringOptions,
        TaskOptions as TaskOptions,
        TrainingOptions as TrainingOptions,
    )
    from flagprompt.predictors.base import Predictor as Predictor
    from flagprompt.predictors.evaluation import Evaluation as Evaluation
    from flagprompt.predictors.explaining.explanation import Explanation as Explanation
    from flagprompt.predictors.onnx.export import export_onnx as export_onnx
    from flagprompt.predictors.runs.load import load_run as load_run
    from flagprompt.predictors.runs.merge import merge_adapter as merge_adapter
    from flagprompt.predictors.runs.save import save_run as save_run
    from flagprompt.predictors.sharing.upload import push_to_hub as push_to_hub
    from flagprompt.predictors.suggesting import rows_to_label as rows_to_label
    from flagprompt.predictors.zero_shot import zero_shot as zero_shot
    from flagprompt.serving import create_app as create_app, serve as serve
    from flagprompt.tasks import (
        PVP as PVP,
        Choice as Choice,
        Example as Example,
        Prediction as Prediction,
        Task as Task,
        builtin_tasks as builtin_tasks,
        load_task as load_task,
        read_labelled as read_labelled,
        sample_shots as sample_shots,
    )
    from flagprompt.training import (
        Callback as Callback,
        LabelLoss as LabelLoss,
        Objective as Objective,
        Trainer as Trainer,
        TrainingState as TrainingState,
    )
    from flagprompt.training.memory_estimate import MemoryEstimate as MemoryEstimate
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]

    __all__ = list(_HOME)
