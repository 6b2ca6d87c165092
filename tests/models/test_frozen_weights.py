"""Frozen weights keep the precision that is asked for, from loading on."""

import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from large_models import EXACT, ROWS, frozen, scores, stored_in, tuned
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from flagprompt import ClozeModel, ScoringOptions, fit, load_run
from flagprompt.models.mapped_pages import MappedPages
from flagprompt.models.widened_product import widened_linear
from samples import MULTI, sentiment
from tiny import build


class Widened(TorchDispatchMode):
    """Notes the shape of each 16-bit tensor that is copied to fp32."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        aten = torch.ops.aten
        source = {aten._to_copy.default: 0, aten.to.dtype: 0, aten.copy_.default: 1}.get(function)
        if source is not None and (arguments[source].dtype, result.dtype) == (torch.bfloat16, torch.float32):
            self.shapes.add(tuple(result.shape))
        return result


@pytest.fixture
def half(tiny, tmp_path):
    return stored_in(torch.bfloat16, tiny("llama"), tmp_path / "half", but=["model.norm"])


def test_no_matrix_is_widened_in_loading_training_or_scoring(half, tmp_path, monkeypatch):
    monkeypatch.setattr("flagprompt.models.widened_product._WIDENED_AT_ONCE", 32 * 50)
    matrices = {tuple(each.shape) for each in load_file(half / "model.safetensors").values() if each.dim() == 2}
    task = sentiment("{text} It was {mask} and dry.", MULTI)  # text after the blank
    options = {"peft": "lora", "lora_rank": 3, "steps": 2, "save_dir": tmp_path / "run", "device": "cpu"}
    monkeypatch.setattr("flagprompt.models.hardware.has_bf16", lambda _: True)
    with Widened() as widened:
        predictor = fit(task, ROWS[:3], dev=ROWS[3:6], method="finetune", model=half, **options)
        reloaded = load_run(tmp_path / "run", ScoringOptions(device="cpu"))
        assert scores(reloaded).tolist() == scores(predictor).tolist()
    assert (50, 32) in widened.shapes and not widened.shapes & matrices
    for name, each in reloaded.model.network.named_parameters():
        assert each.dtype == (torch.float32 if "lora" in name or "norm" in name else torch.bfloat16), name


@pytest.mark.parametrize("name", ["llama", "roberta", "t5"])
def test_holding_weights_in_bf16_changes_no_score(tiny, tmp_path, name):
    folder = stored_in(torch.bfloat16, tiny(name), tmp_path / "half")
    widened = ClozeModel.from_pretrained(folder)
    assert {each.dtype for each in widened.network.parameters()} == {torch.float32}
    narrow = frozen(folder, precision="bf16")
    assert scores(narrow) == pytest.approx(scores(frozen(widened, precision="bf16")), abs=1e-6)
    assert narrow.model.network.get_input_embeddings().weight.dtype == torch.bfloat16


def test_a_mixture_of_experts_is_held_in_bf16(tiny, tmp_path):
    build("llama", tmp_path)
    sizes = transformers.AutoConfig.from_pretrained(tmp_path).to_diff_dict() | {"model_type": "mixtral"}
    config = transformers.AutoConfig.for_model(**sizes | {"num_local_experts": 2, "architectures": None})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    predictor = frozen(tmp_path, precision="bf16")
    assert scores(predictor) == pytest.approx(scores(frozen(tmp_path)), abs=0.03)
    assert {each.dtype for each in predictor.model.network.parameters() if each.dim() == 3} == {torch.bfloat16}


def test_the_few_fp32_tensors_of_a_checkpoint_are_not_rounded(tiny, tmp_path):
    folder = stored_in(torch.bfloat16, tiny("bert"), tmp_path / "mixed", but=["position_embeddings"])
    name, tensors = "bert.embeddings.position_embeddings.weight", load_file(folder / "model.safetensors")
    network = ClozeModel.from_pretrained(folder).read_network()
    assert network.get_parameter(name).equal(tensors[name])
    assert network.get_input_embeddings().weight.dtype == torch.bfloat16
    # One that transformers renames can't be put back, so then all are read in fp32.
    renamed, scale = {name: each.clone() for name, each in tensors.items()}, torch.rand(32)
    del renamed["bert.embeddings.LayerNorm.weight"], tensors, network
    save_file(renamed | {"bert.embeddings.LayerNorm.gamma": scale}, folder / "model.safetensors", {"format": "pt"})
    assert ClozeModel.from_pretrained(folder).read_network().bert.embeddings.LayerNorm.weight.equal(scale)


def test_an_unsaved_adapter_outlives_the_weights_under_it(half, tmp_path):
    predictor = tuned(half, precision="bf16")
    in_bf16 = scores(predictor)
    assert scores(pickle.loads(pickle.dumps(predictor))).tolist() == in_bf16.tolist()
    predictor.options = EXACT
    in_fp32 = scores(predictor)
    predictor.save(tmp_path / "run")
    assert scores(load_run(tmp_path / "run", EXACT)).tolist() == in_fp32.tolist() != in_bf16.tolist()
    predictor.options = replace(EXACT, precision="bf16")
    assert scores(predictor).tolist() == in_bf16.tolist()


def test_the_widened_product_has_the_plain_ones_values_and_gradient(monkeypatch):
    monkeypatch.setattr("flagprompt.models.widened_product._WIDENED_AT_ONCE", 24)
    states, weight, bias = torch.randn(2, 3, 8, requires_grad=True), torch.randn(10, 8).bfloat16(), torch.randn(10)
    found, expected = widened_linear(states, weight, bias), states @ weight.float().T + bias
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), states) for each in (found, expected)))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_a_files_pages_are_released(tmp_path):
    def resident_kb():
        return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    own = torch.ones(2**22)
    save_file({"weight": own}, tmp_path / "weights")
    mapped = load_file(tmp_path / "weights")["weight"]
    assert mapped.equal(own)
    before, pages = resident_kb(), MappedPages()
    pages.release(mapped)
    pages.release(own)
    assert before - resident_kb() > 12_000
    assert mapped.sum() == own.sum() == 2**22
