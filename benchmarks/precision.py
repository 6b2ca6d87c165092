"""How far the default precision moves probabilities from fp32's on a device with bf16. Other CPUs emulate it."""

from unittest.mock import patch

import numpy as np

from benchmarks.context import FLAN_SMALL, GPT2, ROBERTA, Context
from flagprompt import ClozeModel, Example, PromptOptions, ScoringOptions, Task, load_task, zero_shot

FILES = {"sst2": "glue/SST-2/train.tsv", "copa": "superglue/COPA/train.jsonl", "rte": "superglue/RTE/train.jsonl"}


def run(context: Context) -> None:
    for name in (ROBERTA, GPT2, FLAN_SMALL):
        model = ClozeModel.from_pretrained(context.model(name))
        for task_name, path in FILES.items():
            task = load_task(task_name)
            rows = context.read(task, path, 16)
            with patch("flagprompt.models.hardware.has_bf16", return_value=True):
                exact, rounded = (_probabilities(task, model, rows, precision) for precision in ("fp32", "auto"))
            title = f"{name} on {task_name}, in {model.hardware.precision}"
            context.compare(title, np.abs(exact - rounded).max(), "{:.3f}", most=0.03)


def _probabilities(task: Task, model: ClozeModel, rows: list[Example], precision: str) -> np.ndarray:
    predictor = zero_shot(task, model, PromptOptions(pattern=(0,)), ScoringOptions(precision=precision))
    return np.array([list(each.probabilities.values()) for each in predictor.predict(rows)])  # [rows, labels]
