"""What format 1 stored must open in every later version. The files in stored/ are never made again."""

import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from flagprompt import (
    AutoOptions,
    ClozeModel,
    Example,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    Trainer,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.predictors.onnx.export import export_onnx
from flagprompt.predictors.runs.manifest import FORMAT
from published import Hub, change, sentence_encoder
from samples import MULTI, TEXTS, probabilities, reviews, sentiment

STORED = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def as_format_1(run, **values):
    """Takes out of a manifest what format 2 added."""
    manifest = json.loads((run / "flagprompt.json").read_text())
    kept = ("kind", "name", "revision", "folder", "input_form", "adapter", "fingerprint")
    models = [{key: model[key] for key in kept} | values for model in manifest["models"]]
    change(run / "flagprompt.json", format=1, models=models)
    return run


def check_lasts(run, expected, tmp_path):
    """Also once it is saved again, in today's format."""
    load_run(run).save(tmp_path / "again")
    assert json.loads((tmp_path / "again/flagprompt.json").read_text())["format"] == FORMAT
    for folder in (run, tmp_path / "again"):
        assert probabilities(load_run(folder), TEXTS) == pytest.approx(expected, abs=1e-5)


def test_a_later_format_is_refused():
    change(Path("auto/flagprompt.json"), format=FORMAT + 1)
    with pytest.raises(FlagpromptError, match=f"it has format {FORMAT + 1}, .* reads formats 1 to {FORMAT}"):
        load_run("auto")


def test_a_model_keeps_the_identity_that_settings_hold():
    stored = json.loads(Path("auto/flagprompt.json").read_text())["training"]["settings"]["model"]
    assert [ClozeModel.from_pretrained("model").identity] == stored


def test_an_adapter_opens_on_the_model_that_it_knows_by_samples(tmp_path):
    model, trainer = ClozeModel.from_pretrained("model"), Trainer(steps=1, peft="lora", save_dir=tmp_path / "run")
    trained = trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))
    run = as_format_1(tmp_path / "run", fingerprint=ClozeModel.from_pretrained("model").identity)
    check_lasts(run, probabilities(trained, TEXTS), tmp_path)
    change(Path("model/config.json"), layer_norm_eps=0.1)
    with pytest.raises(FlagpromptError, match="trained on other weights"):
        load_run(run)


@pytest.mark.parametrize("labels", [("negative", "positive"), (0, 1)])
@pytest.mark.parametrize("had_pooling", [False, True])
def test_a_head_keeps_its_embeddings_when_the_cache_gains_modules(tiny, tmp_path, monkeypatch, labels, had_pooling):
    """Format 1 knew only a cached pooling file, and no Dense module or prompt."""
    then = sentence_encoder(tiny("bert"), tmp_path / "then", "cls_token") if had_pooling else tiny("bert")
    hub = Hub(then, tmp_path / "cache", monkeypatch)
    task = replace(sentiment(), labels=labels, pvps=())
    rows = [Example(row.fields, labels[row.label == "positive"]) for row in reviews()]
    predictor = fit(task, rows, auto=AutoOptions(embedding_model=("someone/encoder",)))
    predictor.save(tmp_path / "run")
    run = as_format_1(tmp_path / "run")
    for path in [*hub.cache.rglob("*"), run / "flagprompt.json"]:
        os.utime(path, (1e9, 1e9))
    hub.folder = sentence_encoder(tiny("bert"), tmp_path / "now", "cls_token", dense=True, prompt="so: ")
    hub.download("someone/encoder", hub.files)
    check_lasts(run, probabilities(predictor, TEXTS), tmp_path)


def test_an_encoder_and_its_export_still_get_no_closing_token(tiny, tmp_path):
    folder = sentence_encoder(tiny("qwen3-embedding"), tmp_path / "encoder", "lasttoken")
    tokenizer = (folder / "tokenizer.json").read_text()
    change(folder / "tokenizer.json", post_processor=None)
    predictor = fit(replace(sentiment(), pvps=()), reviews(), model=folder)
    predictor.save(tmp_path / "run")
    next((tmp_path / "run").glob("model-*/tokenizer.json")).write_text(tokenizer)
    check_lasts(as_format_1(tmp_path / "run"), probabilities(predictor, TEXTS), tmp_path)
    predictor.options = ScoringOptions(precision="fp32")
    expected = probabilities(predictor, TEXTS)
    export_onnx(load_run(tmp_path / "run"), tmp_path / "export")
    assert probabilities(load_run(as_format_1(tmp_path / "export")), TEXTS) == pytest.approx(expected, abs=1e-3)


def test_a_run_keeps_the_open_reasoning_block_that_it_was_fitted_on(tiny, tmp_path):
    folder = shutil.copytree(tiny("chat"), tmp_path / "chat")
    (folder / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}<|assistant|><think>")
    zero_shot(sentiment(), folder, PromptOptions(calibrate=False)).save(tmp_path / "run")
    assert ClozeModel.from_pretrained(folder).identity.endswith("reframed")
    old = load_run(as_format_1(tmp_path / "run"))
    assert old.model.tokenizer.decode(old.strategy.encode(reviews(1))[0].before).endswith("<|assistant|><think>")
    check_lasts(tmp_path / "run", probabilities(old, TEXTS), tmp_path)


def test_a_run_keeps_the_decoders_start_that_it_was_fitted_on(tiny, tmp_path):
    zero_shot(sentiment(verbalizer=MULTI), tiny("t5gemma"), PromptOptions(calibrate=False)).save(tmp_path / "run")
    old = load_run(as_format_1(tmp_path / "run"))
    tokenizer = old.model.tokenizer
    inputs = old.model.family.lay_out(old.strategy(reviews(1)), tokenizer).inputs
    assert tokenizer.tokens([inputs["decoder_input_ids"][0, 0].item(), inputs["input_ids"][0, -1].item()]) == [
        "<pad>",
        "<eos>",
    ]
    check_lasts(tmp_path / "run", probabilities(old, TEXTS), tmp_path)
