"""Which layers get an adapter, its files in peft's layout, and merging it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from large_models import (
    EXACT,
    ROWS,
    own_logits,
    plain_logits,
    plain_network,
    saved_in_nf4,
    scores,
    slow,
    stored_in,
    tuned,
)
from safetensors.torch import load_file, save_file

from flagprompt import ClozeModel, FlagpromptError, load_run, merge_adapter
from flagprompt.models.adapter_files import adapted_layers, read_adapter
from flagprompt.models.adapters import trained_parameters
from flagprompt.models.quantization import peft
from flagprompt.options import Adapter

LLAMA = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def model_folder(run):
    [folder] = run.glob("model-*")
    return folder


def layers(folder, adapter):
    model = ClozeModel.from_pretrained(folder)
    model.adapt(adapter)
    return adapted_layers(trained_parameters(model.network))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3-vision", {}),
        ("phi3", {"peft": "ia3"}),
        *(slow(name, {}) for name in ("roberta", "gpt2", "t5", "mistral3")),
        *(slow(name, {"peft": "ia3"}) for name in ("bert", "gpt2")),
        slow("llama", {"quantization": "nf4"}),
        slow("roberta", {"quantization": "nf4"}),
        ("llama", {"lora_targets": ("q_proj", "mlp.up_proj"), "lora_dropout": 0.1, "lora_rank": 2, "lora_alpha": 3}),
    ],
)
def test_peft_opens_an_adapter_and_scores_the_same(tiny, tmp_path, name, options):
    model, base = (
        tuned(tiny(name), save_dir=tmp_path, **options).model,
        plain_network(tiny(name), "quantization" in options, llm_int8_skip_modules=["lm_head"]),
    )
    assert {path.name for path in model_folder(tmp_path).iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    untrained = plain_logits(base, model)
    opened = peft().PeftModel.from_pretrained(base, model_folder(tmp_path))
    torch.testing.assert_close(plain_logits(opened, model), own_logits(model))
    assert not untrained.allclose(own_logits(model), atol=1e-2)
    assert opened.peft_config["default"].base_model_name_or_path == str(tiny(name))


@pytest.mark.parametrize("name", ["bert", *map(slow, ("roberta", "distilbert", "llama"))])
def test_peft_opens_an_adapter_with_its_head(tiny, tmp_path, name):
    predictor = tuned(tiny(name), method="supervised", save_dir=tmp_path)
    base = plain_network(tiny(name), network_class=transformers.AutoModelForSequenceClassification)
    batch = predictor.strategy(ROWS[:1])
    ids = torch.tensor([batch.records[0].before + batch.records[0].after])
    logits = peft().PeftModel.from_pretrained(base, model_folder(tmp_path))(input_ids=ids).logits
    torch.testing.assert_close(logits, predictor.model(batch).scores)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma3-vision", "mistral3", "phi3"])
def test_adapters_go_on_the_language_models_layers(tiny, name):
    lora, ia3 = LLAMA, {"k_proj", "v_proj", "down_proj"}
    if name == "phi3":
        lora, ia3 = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}, {"qkv_proj", "down_proj"}
    for adapter, expected in ((Adapter("lora", 2, 4), lora), (Adapter("ia3"), ia3)):
        found = layers(tiny(name), adapter)
        assert sorted(path.rpartition(".")[2] for path in found) == sorted(2 * [*expected])
        assert not any("vision" in path for path in found)


def test_loras_targets_are_checked_and_its_dropout_is_used(tiny):
    expected = {f"bert.encoder.layer.{number}.attention.output.dense" for number in (0, 1)}
    assert layers(tiny("bert"), Adapter("lora", 2, 4, targets=("attention.output.dense",))) == expected
    with pytest.raises(FlagpromptError, match=r"unknown LoRA target 'query'.*self_attn\.q_proj"):
        tuned(tiny("llama"), lora_targets=("v_proj", "query"))
    assert scores(tuned(tiny("llama"), lora_dropout=0.5)).tolist() != scores(tuned(tiny("llama"))).tolist()


def test_an_adapter_of_format_2_opens_on_the_layers_that_it_has(tiny, tmp_path):
    """Its tensors had their names in the network, and IA3 missed Phi-3's attention."""
    tuned(tiny("phi3"), peft="ia3", save_dir=tmp_path)
    folder, manifest = model_folder(tmp_path), json.loads((tmp_path / "flagprompt.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    unchanged = {name: each.fill_(1) if "qkv" in name else each for name, each in tensors.items()}
    save_file(unchanged, tmp_path / "unchanged")
    (tmp_path / "unchanged").replace(folder / "adapter_model.safetensors")
    expected, tensors = scores(load_run(tmp_path, EXACT)), read_adapter(folder)
    for path in list(folder.iterdir()):
        path.unlink()
    save_file({name: each for name, each in tensors.items() if "qkv" not in name}, folder / "adapter.safetensors")
    manifest["models"][0]["adapter"] = old = {"kind": "ia3", "rank": 0, "alpha": 0, "soft_tokens": 0}
    assert manifest["training"]["settings"]["adapter"] == old  # so that its checkpoints resume
    (tmp_path / "flagprompt.json").write_text(json.dumps(manifest | {"format": 2}))
    assert scores(load_run(tmp_path, EXACT)) == pytest.approx(expected, abs=1e-6)
    (folder / "adapter.safetensors").unlink()
    with pytest.raises(FlagpromptError, match="missing or damaged"):
        scores(load_run(tmp_path, EXACT))


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_stored_adapter_predicts_and_its_checkpoint_resumes(cli, tmp_path, monkeypatch, stored):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / stored, tmp_path / stored))
    words = "train --task task.toml --train rows.csv --dev rows.csv --model model --method finetune --steps 6"
    words += " --lr 0.02 --precision fp32 --peft lora --lora-rank 2 --resume --out"
    shutil.copytree("stopped-lora", "fewer")
    assert "resuming after step 4" in cli(*words.split(), "stopped-lora").err
    expected = Path("lora/predictions.jsonl").read_text().splitlines()
    for run in ("lora", "stopped-lora"):
        found = cli("predict", "--run", run, "--data", "rows.csv", "--precision", "fp32").out.splitlines()
        for now, then in zip(map(json.loads, found), map(json.loads, expected), strict=True):
            assert now["probabilities"] == pytest.approx(then["probabilities"], abs=1e-5)
    assert "holds this run, finished" in cli(*words.split(), "lora").err

    [path] = Path("fewer").rglob("*.safetensors")
    save_file({name: each.clone() for name, each in load_file(path).items() if "query" not in name}, path)
    assert "query.lora_A.default.weight; start again" in cli(*words.split(), "fewer", fails=True).err


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"quantization": "nf4"}),
        ("gpt2", {"peft": "ia3"}),
        slow("llama", {}),
        slow("t5", {"peft": "ia3", "quantization": "nf4"}),
        slow("roberta", {"method": "supervised"}),
        slow("roberta", {"method": "soft-verbalizer"}),
    ],
)
def test_a_merged_run_scores_as_its_adapter_did(tiny, tmp_path, name, options):
    predictor = tuned(tiny(name), **options)
    expected, merged = scores(predictor), merge_adapter(predictor, tmp_path)
    for each in (merged, load_run(tmp_path, EXACT)):
        assert scores(each) == pytest.approx(expected, abs=1e-5) and each.model.adapter is None
    assert scores(predictor).tolist() == expected.tolist() and predictor.model.adapter


def test_a_merged_run_needs_no_base_and_keeps_its_dtype(tiny, tmp_path, cli):
    half = stored_in(torch.bfloat16, tiny("llama"), tmp_path / "half")
    for base, tolerance in ((saved_in_nf4(tiny("llama"), tmp_path / "nf4"), 1e-5), (half, 0.02)):
        run, out = base.with_suffix(".run"), base.with_suffix(".merged")
        expected = scores(tuned(base, save_dir=run))
        cli("export", "--run", run, "--out", out, "--merge")
        base.rename(base.with_suffix(".gone"))
        merged = load_run(out, EXACT)
        assert scores(merged) == pytest.approx(expected, abs=tolerance)
        torch.testing.assert_close(
            plain_logits(plain_network(model_folder(out)), merged.model), own_logits(merged.model)
        )
    assert {each.dtype for each in load_file(model_folder(out) / "model.safetensors").values()} == {torch.bfloat16}


def test_merging_is_refused_where_it_would_mean_nothing_or_lose_a_run(tiny, tmp_path):
    for kind, message in ((None, "no adapter to merge"), ("p-tuning", "can't be merged")):
        with pytest.raises(FlagpromptError, match=message):
            merge_adapter(tuned(tiny("llama"), peft=kind, steps=1), tmp_path)
    predictor = tuned(tiny("llama"), steps=1, save_dir=tmp_path / "run")
    with pytest.raises(FlagpromptError, match="never replaces"):
        merge_adapter(predictor, tmp_path / "run", overwrite=True)
    with pytest.raises(FlagpromptError, match="overwrite"):
        merge_adapter(predictor, tmp_path)
    [base] = merge_adapter(predictor, tmp_path / "merged").parts
    with pytest.raises(FlagpromptError, match="the model that this adapter stands on"):
        merge_adapter(tuned(base.model.source.folder, steps=1), tmp_path / "merged", overwrite=True)
    with pytest.raises(FlagpromptError, match="holds a peft adapter"):
        ClozeModel.from_pretrained(model_folder(tmp_path / "run"))
