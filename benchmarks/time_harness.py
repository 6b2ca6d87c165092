"""Runs in lm-evaluation-harness's own environment. Prints the seconds for each list of requests in a JSON file."""

import json
import sys
import time
from pathlib import Path

from lm_eval.models.huggingface import HFLM

harness = HFLM(sys.argv[1], device="cpu", use_kernels=False)
timings = []
for size, pairs in json.loads(Path(sys.argv[2]).read_text()):
    harness.batch_size_per_gpu = size
    requests = [(None, context, answer) for context, answer in pairs]
    harness._loglikelihood_tokens(requests[:1], disable_tqdm=True)
    start = time.perf_counter()
    harness._loglikelihood_tokens(requests, disable_tqdm=True)
    timings.append(time.perf_counter() - start)
print(json.dumps(timings))
