"""Fits SetFit at its defaults and predicts. The time to fit includes loading the model."""

import json
import sys
import tempfile
import time

import numpy as np
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

request = json.load(sys.stdin)
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    model = SetFitModel.from_pretrained(request["model"], multi_target_strategy=request["multi_target_strategy"])
    arguments = TrainingArguments(
        output_dir=folder, save_strategy="no", report_to="none", max_steps=request["max_steps"]
    )
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict(request["train"])).train()
    fitted = time.perf_counter()
    predictions = np.asarray(model.predict(request["texts"])).tolist()
    print(json.dumps({"fit": fitted - start, "predict": time.perf_counter() - fitted, "predictions": predictions}))
