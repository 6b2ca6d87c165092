"""nf4 through bitsandbytes, on a CPU."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from large_models import (
    EXACT,
    ROWS,
    frozen,
    own_logits,
    plain_logits,
    plain_network,
    saved_in_nf4,
    scores,
    slow,
    tuned,
)

from flagprompt import FlagpromptError, ScoringOptions, export_onnx, fit, load_run, load_task, merge_adapter
from flagprompt.models.quantization import is_quantized
from launching import ROOT, run_cases, torchrun
from published import change
from samples import sentiment


def quantized(model):
    return {name for name, each in model.network.named_parameters() if is_quantized(each)}


@pytest.mark.parametrize("name", ["llama", slow("gpt2"), slow("t5")])
def test_nf4_scores_as_transformers_own_does(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr("flagprompt.models.quantization._PART", 768)
    predictor, reference = frozen(tiny(name), quantization="nf4"), plain_network(tiny(name), in_nf4=True)
    found = scores(predictor)
    assert quantized(predictor.model) == {name for name, each in reference.named_parameters() if is_quantized(each)}
    torch.testing.assert_close(own_logits(predictor.model), plain_logits(reference, predictor.model))
    assert found != pytest.approx(scores(frozen(tiny(name))), abs=1e-4)
    assert found == pytest.approx(scores(frozen(tiny(name), quantization="nf4", precision="bf16")), abs=0.03)

    saved = frozen(saved_in_nf4(tiny(name), tmp_path / "nf4"))
    saved.save(tmp_path / "run")
    for each in (saved, load_run(tmp_path / "run", EXACT)):
        assert scores(each) == pytest.approx(found, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "method", "peft"),
    [("llama", "finetune", "lora"), slow("t5", "t-few", "ia3"), slow("roberta", "supervised", "lora")],
)
def test_an_adapter_learns_in_nf4_and_the_run_remembers(tiny, tmp_path, name, method, peft):
    options = {"method": method, "peft": peft, "steps": 10, "log_interval": 1, "quantization": "nf4"}
    predictor = tuned(tiny(name, False), dev=ROWS, eval_interval=4, save_dir=tmp_path, **options)
    losses = [entry["loss"] for entry in predictor.training["history"] if "loss" in entry]
    assert losses[-1] < losses[0] and quantized(predictor.model)
    assert scores(load_run(tmp_path, EXACT)).tolist() == scores(predictor).tolist()
    whole = load_run(tmp_path, replace(EXACT, quantization="none"))
    assert scores(whole).tolist() != scores(predictor).tolist() and not quantized(whole.model)


@pytest.mark.slow
def test_training_resumes_only_in_the_same_quantization(tiny, tmp_path):
    options = {
        "steps": 4,
        "save_interval": 3,
        "save_dir": tmp_path,
        "precision": "bf16",
    }
    whole = scores(tuned(tiny("llama"), quantization="nf4", **options))
    assert scores(tuned(tiny("llama"), quantization="nf4", resume=True, **options)).tolist() == whole.tolist()
    (tmp_path / "flagprompt.json").unlink()
    with pytest.raises(FlagpromptError, match="quantization"):
        tuned(tiny("llama"), resume=True, **options)
    assert scores(tuned(tiny("llama"), quantization="nf4", resume=True, **options)).tolist() == whole.tolist()


@pytest.mark.parametrize("method", [slow("finetune"), "supervised"])
def test_a_checkpoint_in_nf4_trains_as_one_quantized_on_loading(tiny, tmp_path, method):
    saved = tuned(saved_in_nf4(tiny("llama"), tmp_path / "nf4"), method=method)
    assert scores(saved) == pytest.approx(scores(tuned(tiny("llama"), method=method, quantization="nf4")), abs=1e-4)


@pytest.mark.parametrize(("name", "trained"), [("roberta", "classifier.dense"), ("bert", "bert.pooler.dense")])
def test_a_head_on_a_checkpoint_in_nf4_is_of_plain_layers(tiny, tmp_path, name, trained):
    whole = shutil.copytree(tiny(name), tmp_path / "whole")
    transformers.AutoModelForPreTraining.from_config(transformers.AutoConfig.from_pretrained(whole)).save_pretrained(
        whole
    )
    saved = saved_in_nf4(whole, tmp_path / "nf4", network_class=transformers.AutoModelForPreTraining)
    predictor = tuned(saved, method="supervised", save_dir=tmp_path / "run")
    assert predictor.model.network.get_submodule(trained).weight.requires_grad and quantized(predictor.model)
    assert scores(load_run(tmp_path / "run", EXACT)).tolist() == scores(predictor).tolist()


@pytest.mark.parametrize(("asked", "passes"), [(None, 2), (False, 1)])
def test_nf4_recomputes_activations_unless_told_not_to(tiny, asked, passes):
    calls = []

    def count(module, _):
        calls.append(type(module).__name__ == "LlamaMLP" and module.training)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        tuned(tiny("llama"), quantization="nf4", steps=1, checkpoint_activations=asked)
    assert sum(calls) == 2 * passes


def test_auto_fits_in_nf4_and_remembers(tiny, tmp_path):
    models = {"model": tiny("llama"), "embedding_model": str(tiny("bert"))}
    predictor = fit(sentiment(), ROWS, quantization="nf4", precision="fp32", save_dir=tmp_path / "run", **models)
    reloaded = load_run(tmp_path / "run", ScoringOptions(precision="fp32"))
    assert scores(reloaded) == pytest.approx(scores(predictor), abs=1e-6)
    assert {part.model.kind for part in reloaded.parts if quantized(part.model)} == {"cloze", "encoder"}
    with pytest.raises(FlagpromptError, match="can't hold nf4"):
        export_onnx(reloaded, tmp_path / "exported")


def test_weights_that_no_file_holds_are_quantized_in_a_copy(tiny, tmp_path):
    """As auto's student is, between its training and the saving of the run."""
    predictor, in_nf4 = tuned(tiny("llama"), peft=None), replace(EXACT, quantization="nf4")
    before, predictor.options = scores(predictor), in_nf4
    found = scores(predictor)
    assert quantized(predictor.model) and found.tolist() != before.tolist()
    copy = pickle.loads(pickle.dumps(predictor))
    predictor.save(tmp_path)
    assert scores(load_run(tmp_path, EXACT)).tolist() == scores(copy).tolist() == found.tolist()
    for each in (predictor, copy):
        each.options = EXACT
        assert scores(each).tolist() == before.tolist()


def test_a_layer_whose_input_takes_its_weights_dtype_is_spared(tiny):
    predictor = frozen(tiny("switch"), quantization="nf4")
    assert scores(predictor) == pytest.approx(scores(frozen(tiny("switch"))), abs=0.1)
    assert {name.split(".")[-2] for name in quantized(predictor.model)} == {"q", "k", "v", "o", "wi"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}),
        slow("roberta", {}),  # transformers quantizes its head's dense layer too, and a vision tower
        slow("gemma3-vision", {}),
    ],
)
def test_a_checkpoint_in_nf4_keeps_its_own_choice_of_layers(tiny, tmp_path, name, settings):
    saved, reference = (
        saved_in_nf4(tiny(name), tmp_path / "nf4", **settings),
        plain_network(tiny(name), True, **settings),
    )
    model = frozen(saved).model
    torch.testing.assert_close(own_logits(model), plain_logits(reference, model))
    assert quantized(model) == {name for name, each in reference.named_parameters() if is_quantized(each)}
    predictor = tuned(saved)
    assert scores(merge_adapter(predictor, tmp_path / "merged")) == pytest.approx(scores(predictor), abs=1e-5)


def test_what_nf4_cannot_do_is_refused_before_loading(tiny, tmp_path, no_weights, monkeypatch):
    saved = saved_in_nf4(tiny("llama"), tmp_path / "nf4")
    for folder, options in ((tiny("llama"), {"quantization": "nf4"}), (saved, {})):
        with pytest.raises(FlagpromptError, match="can't be trained; add an adapter"):
            tuned(folder, peft=None, **options)
    with pytest.raises(FlagpromptError, match="is saved in nf4"):
        scores(frozen(saved, quantization="none"))
    with pytest.raises(FlagpromptError, match="int8"):
        frozen(tiny("llama"), quantization="nf4", precision="int8")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(FlagpromptError, match=r"pip install 'flagprompt\[quantization\]'"):
        frozen(saved)
    change(saved / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    with pytest.raises(FlagpromptError, match="not in bitsandbytes' nf4"):
        frozen(saved)


@pytest.mark.slow
def test_bitsandbytes_fetches_no_kernel():
    """It would as peft imports it on a processor with bf16, and at its first product on a Mac. This poses as both."""
    script = """
import ctypes, kernels, sys
from unittest import mock
from flagprompt.models.quantization import peft
asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
with mock.patch.multiple(ctypes.CDLL, has_avx512bf16_cpu=lambda _: True, create=True), mock.patch(
    "torch.backends.mps.is_available", return_value=True
), mock.patch("platform.mac_ver", return_value=("26.0", "", "")):
    peft()
ops = sys.modules["bitsandbytes.backends.cpu.ops"], sys.modules["bitsandbytes.backends.mps.ops"]
assert ops[0].gemm_4bit_forward_kernel is ops[1]._get_kernel() is None
assert sys.modules["kernels"] is kernels and not asked, asked
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_data_parallel_ranks_match_one_process(tiny, tmp_path):
    import rank_cases

    usual = {"folder": str(tiny("llama", False)), "peft": "lora", "quantization": "nf4", "steps": 4, "dev": True}
    zero = {stage: {"deepspeed_config": {"zero_optimization": {"stage": stage}}} for stage in (0, 2, 3)}
    settings = {"plain": zero[0], "zero-2": zero[2], "bf16": {"precision": "bf16"}}
    settings |= {"saved": {"folder": str(saved_in_nf4(tiny("llama", False), tmp_path / "nf4")), "quantization": None}}
    refused = {"zero-3": zero[3], "tensor": {"model_parallel_size": 2}}
    cases = {
        name: usual | own | {"kind": "train", "out": tmp_path / name} for name, own in (settings | refused).items()
    }
    results, _ = run_cases(torchrun(2), cases, tmp_path)
    alone = rank_cases.train(out=None, **usual)["probabilities"]
    for name in settings:
        for result in results[name]:
            assert result["probabilities"] == pytest.approx(alone, abs=0.03 if name == "bf16" else 1e-4), name
    for name in refused:
        assert all("nf4 weights can't be sharded" in result["error"] for result in results[name])


@pytest.mark.slow
def test_smollm2_learns_the_tickets_in_nf4():
    task = load_task(ROOT / "examples/tickets/task.toml")
    train, test = (task.read(ROOT / f"examples/tickets/{split}.csv") for split in ("train", "test"))
    options = {"method": "finetune", "peft": "lora", "quantization": "nf4"}
    predictor = fit(task, train, model="HuggingFaceTB/SmolLM2-135M-Instruct", **options)
    assert predictor.evaluate(test).metrics["accuracy"] >= 0.75
