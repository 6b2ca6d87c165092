"""A dry run foretells what torch allocates on a GPU. These tests are skipped where there is none."""

import gc
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import pytest
import torch

import tiny as tiny_models
from flagprompt import estimate_memory, fit
from samples import MULTI, SINGLE, reviews, sentiment

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

_SHARED = {"num_attention_heads": 16, "vocab_size": 32000, "initializer_range": 0.02}
SIZES = {
    "llama": _SHARED | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "dtype": "bfloat16"},
    "roberta": _SHARED | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12},
}
LORA, RECOMPUTED = {"peft": "lora"}, {"checkpoint_activations": True}
# name: the model, the words added to each row, the verbalizer and the options
CASES = {
    "full": ("llama", 0, SINGLE, {}),
    "full, long rows": ("llama", 400, MULTI, {}),
    "full, encoder": ("roberta", 200, SINGLE, {}),
    "lora": ("llama", 0, SINGLE, LORA),
    "lora, long rows": ("llama", 400, MULTI, LORA),
    "lora, recomputed": ("llama", 400, SINGLE, LORA | RECOMPUTED),
    "lora, encoder": ("roberta", 200, SINGLE, LORA),
    "lora, nf4": ("llama", 40, SINGLE, LORA | {"quantization": "nf4"}),
}


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    return cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name), **SIZES[name]))


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_within_a_fifth_of_the_peak(sized, capsys, name):
    model, words, verbalizer, options = CASES[name]
    if "quantization" in options and not find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    rows = [replace(row, fields={"text": "one " * words + row.fields["text"]}) for row in reviews(16)]
    job = {"method": "finetune", "model": sized(model), "device": "cuda", "steps": 5, **options}
    estimate = estimate_memory(sentiment(verbalizer=verbalizer), rows, **job)

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fit(sentiment(verbalizer=verbalizer), rows, **job)
    peak = torch.cuda.max_memory_allocated() - before

    parts = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in estimate.parts.items())
    with capsys.disabled():
        print(f"\n{name}: allocated {peak / 1e9:.2f} GB, estimated {estimate.total / 1e9:.2f} GB ({parts})")
    assert estimate.total == pytest.approx(peak, rel=0.2)
