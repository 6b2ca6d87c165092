"""Narrow weights, nf4 and device maps on a GPU. These tests are skipped where there is none."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from large_models import EXACT, frozen, room_for, saved_in_nf4, scores, stored_in, tuned

from flagprompt import load_run, merge_adapter
from flagprompt.models.activations import layers_of
from flagprompt.models.quantization import is_quantized
from tiny import build

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
ON_GPU = replace(EXACT, device="cuda")


@pytest.fixture
def half(tmp_path):
    """Its matrices' rows are whole blocks of nf4, as a real model's are."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "initializer_range": 0.05}
    return stored_in(torch.bfloat16, build("llama", tmp_path, **sizes), tmp_path / "half")


def learns(predictor):
    losses = [entry["loss"] for entry in predictor.training["history"]]
    return losses[-1] < losses[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lora_trains_over_frozen_weights_in_16_bits(half, tmp_path, monkeypatch, precision):
    monkeypatch.setattr("flagprompt.models.widened_product._WIDENED_AT_ONCE", 128 * 50)
    options = {"steps": 12, "lr": 2e-3, "log_interval": 1, "save_dir": tmp_path / "run"}
    predictor = tuned(half, device="cuda", precision=precision, method="t-few", **options)
    assert learns(predictor)
    for name, each in predictor.model.network.named_parameters():
        assert each.is_cuda and each.itemsize == (4 if "lora" in name or "norm" in name else 2), name
    assert scores(predictor) == pytest.approx(scores(load_run(tmp_path / "run", EXACT)), abs=0.03)


@needs_bitsandbytes
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 0.03)])
def test_nf4_scores_as_on_a_cpu(half, tmp_path, precision, tolerance):
    expected = scores(frozen(half, quantization="nf4"))
    for folder, options in ((half, {"quantization": "nf4"}), (saved_in_nf4(half, tmp_path / "nf4"), {})):
        predictor = frozen(folder, device="cuda", precision=precision, **options)
        assert scores(predictor) == pytest.approx(expected, abs=tolerance)
        parameters = list(predictor.model.network.parameters())
        assert all(each.is_cuda for each in parameters) and sum(map(is_quantized, parameters)) == 4 * 7


@needs_bitsandbytes
def test_lora_learns_in_nf4_and_merges(half, tmp_path):
    options = {"steps": 12, "lr": 2e-3, "log_interval": 1, "save_dir": tmp_path / "run"}
    predictor = tuned(half, device="cuda", precision="bf16", quantization="nf4", **options)
    assert learns(predictor)
    expected = scores(predictor)
    for other in (load_run(tmp_path / "run", ON_GPU), merge_adapter(predictor, tmp_path / "merged")):
        assert scores(other) == pytest.approx(expected, abs=0.03)
    assert scores(predictor) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("host", [(), ("cpu=1GB",)], ids=["disk", "host"])
def test_a_device_map_scores_as_one_gpu_does(half, precision, host):
    whole = frozen(half, device="cuda", precision=precision)
    expected, on_gpu = scores(whole), room_for(1, whole.model)["max_memory"].replace("cpu", "0")
    spread = frozen(half, device="cuda", precision=precision, device_map="auto", max_memory=(on_gpu, *host))
    assert scores(spread) == pytest.approx(expected, abs=1e-3)
    network = spread.model.network
    assert [next(block.parameters()).is_cuda for block in layers_of(network)] == [True, False, False, False]
    assert network.hf_device_map["model.layers.3"] == ("cpu" if host else "disk")


def test_a_device_map_keeps_a_model_that_fits_on_the_gpus(half):
    spread = frozen(half, device="auto", device_map="auto")
    assert scores(spread) == pytest.approx(scores(frozen(half)), abs=1e-3)
    assert all(each.is_cuda for each in spread.model.network.parameters())
