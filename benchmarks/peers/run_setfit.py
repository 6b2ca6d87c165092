"""Fits SetFit at its defaults and predicts. Times are the processor's, and fitting includes loading the model."""

import json
import sys
import tempfile
import time

import numpy as np
import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def predicted(texts: list[str]) -> tuple[list[int], float]:
    model.predict(texts[:2])  # to warm up
    start = time.process_time()
    return np.asarray(model.predict(texts)).tolist(), time.process_time() - start


request = json.load(sys.stdin)
with tempfile.TemporaryDirectory() as folder:
    start = time.process_time()
    model = SetFitModel.from_pretrained(request["model"], device="cpu")
    arguments = TrainingArguments(
        output_dir=folder, save_strategy="no", report_to="none", max_steps=request["max_steps"], show_progress_bar=False
    )
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict(request["train"])).train()
    fitting, seconds = time.process_time() - start, {}
predictions, seconds["fp32"] = predicted(request["test"])
if any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
    model.model_body.to(torch.bfloat16)
    seconds["bf16"] = predicted(request["test"])[1]
print(json.dumps({"fit": fitting, "predict": seconds, "predictions": predictions}))
