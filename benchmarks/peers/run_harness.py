"""Scores pairs of a context's and an answer's token ids with lm-evaluation-harness, at each of some batch sizes."""

import json
import sys
import time
from pathlib import Path

import torch
from lm_eval.models.huggingface import HFLM
from safetensors.torch import load_file

request = json.load(sys.stdin)
harness = HFLM(request["model"], device="cpu", dtype="float32", use_kernels=False)
# The harness ties the output matrix to the embeddings, which is wrong for FLAN-T5, so the checkpoint's is put back.
if (output_matrix := load_file(Path(request["model"]) / "model.safetensors").get("lm_head.weight")) is not None:
    harness.model.lm_head.weight = torch.nn.Parameter(output_matrix)

pairs, seconds = [(None, context, answer) for context, answer in request["pairs"]], []
for size in request["batch_sizes"]:
    harness.batch_size_per_gpu = size
    harness._loglikelihood_tokens(pairs[:1], disable_tqdm=True)
    start = time.perf_counter()
    results = harness._loglikelihood_tokens(pairs, disable_tqdm=True)
    seconds.append(time.perf_counter() - start)
print(json.dumps({"seconds": seconds, "scores": [score for score, _ in results]}))
