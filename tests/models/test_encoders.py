"""A sentence encoder gives sentence-transformers' own embeddings, or is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from flagprompt import AutoOptions, Example, FlagpromptError, PromptOptions, ScoringOptions, Task, fit, load_run
from flagprompt.options import TrainingOptions
from flagprompt.predictors.onnx.export import export_onnx
from published import Hub, change, sentence_encoder
from samples import TEXTS, reviews

TASK = Task(name="sentiment", fields=("text",), labels=("negative", "positive"))
INPUTS = [*TEXTS, "Yes, It was GREAT", "the cat and the dog " * 30 + "."]
FP32 = ScoringOptions(precision="fp32")


def fitted(name, **prompt):
    auto, options = AutoOptions(embedding_model=(str(name),)), TrainingOptions(precision="fp32")
    return fit(TASK, reviews(), auto=auto, prompt=PromptOptions(**prompt), options=options)


def check(predictor, folder):
    [part] = predictor.parts
    outputs = part.read(part.strategy([Example({"text": text}) for text in INPUTS]), FP32, lambda _: None, states=True)
    expected = SentenceTransformer(str(folder), device="cpu").encode(INPUTS, normalize_embeddings=True)
    assert np.stack([output.states["states"] for output in outputs]) == pytest.approx(expected, abs=1e-4)


ALL_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
OLD_LAYOUTS = {
    "every mode": ("bert", ALL_MODES, {}),
    "dense": ("bert", ("cls_token",), {"dense": True}),
    "prompt": ("roberta", ("mean_tokens",), {"prompt": "Do you {mean}: "}),
    "prompt left out": ("bert", ALL_MODES, {"prompt": "do you mean: ", "include_prompt": False}),
    "lower case": ("roberta", ("mean_tokens",), {"do_lower_case": True}),
    "subfolder": ("bert", ("max_tokens",), {"network": "0_Transformer", "dense": True}),
    "closing EOS": ("qwen3-embedding", ("lasttoken",), {"prompt": "Answer:\n"}),
    "T5's encoder": ("t5", ("mean_tokens",), {"dense": True}),
}


@pytest.mark.parametrize("case", OLD_LAYOUTS)
def test_embeddings_are_sentence_transformers_own_also_in_a_saved_run(tiny, tmp_path, case):
    base, switches, settings = OLD_LAYOUTS[case]
    folder = sentence_encoder(tiny(base), tmp_path / "encoder", *switches, **settings)
    predictor = fitted(folder)
    check(predictor, folder)
    predictor.save(tmp_path / "run")
    moved = folder.rename(tmp_path / "moved")
    check(load_run(tmp_path / "run"), moved)
    check(predictor, *(tmp_path / "run").glob("model-*"))


def test_the_current_layout_is_followed_and_exported(tiny, tmp_path):
    torch.manual_seed(0)
    stack = [
        modules.Transformer(str(tiny("roberta")), max_seq_length=40),
        modules.Pooling(32, ("weightedmean", "max", "lasttoken"), include_prompt=False),
        modules.Dense(96, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Normalize(),
        modules.Dense(24, 16, activation_function=None),
    ]
    own = SentenceTransformer(modules=stack, prompts={"own": "Answer: "}, default_prompt_name="own", truncate_dim=10)
    own.save(str(tmp_path / "encoder"), create_model_card=False)
    predictor = fitted(tmp_path / "encoder")
    check(predictor, tmp_path / "encoder")
    export_onnx(predictor, tmp_path / "export")
    check(load_run(tmp_path / "export"), tmp_path / "encoder")


def test_max_seq_length_outranks_the_tokenizers_limit(tiny, tmp_path):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "mean_tokens")
    change(folder / "tokenizer_config.json", model_max_length=16)
    check(fitted(folder), folder)


def test_a_plain_causal_model_is_pooled_at_its_last_token(tiny):
    check(fitted(tiny("qwen3-embedding")), tiny("qwen3-embedding"))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "Dense module in 2_Dense can't be used"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, "activation_function, os.abort"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"out_features": 13}, "Dense module in 2_Dense can't be used"),
        ("sentence_bert_config.json", {"model_args": {"add_cross_attention": True}}, "model_args"),
        ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}, "modality_config"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"prompts": {"a": "[SEP]"}, "default_prompt_name": "a"}, "special token"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(tiny, tmp_path, no_weights, file, values, message):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "mean_tokens", dense=True)
    change(folder / file, **values)
    with pytest.raises(FlagpromptError, match=message):
        fitted(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"type": "sentence_transformers.models.CNN"}, "module CNN"),
        ({"type": "own_code.Dense"}, "module own_code.Dense"),
        ({"path": "../elsewhere"}, r"modules\.json can't be followed"),
    ],
)
def test_a_module_that_is_not_followed_is_named(tiny, tmp_path, no_weights, values, message):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "mean_tokens", dense=True)
    listed = json.loads((folder / "modules.json").read_text())
    listed[2] |= values
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(FlagpromptError, match=message):
        fitted(folder)


@pytest.mark.parametrize("network", ["", "0_BERT"])
def test_a_hub_encoder_comes_with_its_modules(tiny, tmp_path, monkeypatch, network):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "cls_token", dense=True, network=network)
    hub = Hub(folder, tmp_path / "cache", monkeypatch)
    fitted("someone/encoder").save(tmp_path / "run")
    shutil.rmtree(hub.cache)
    check(load_run(tmp_path / "run"), folder)
    assert hub.requests == 2


def test_a_cache_that_transformers_filled_is_completed_or_refused(tiny, tmp_path, monkeypatch):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "cls_token", dense=True)
    hub = Hub(folder, tmp_path / "cache", monkeypatch)
    hub.download_as_transformers_does("someone/encoder")
    hub.error = OSError("no network")
    with pytest.raises(FlagpromptError, match=r"the cache lacks its modules\.json"):
        fitted("someone/encoder")
    hub.error = None
    check(fit(TASK, reviews(), model="someone/encoder"), folder)


def test_the_hub_is_asked_only_once_whether_a_model_has_modules(tiny, tmp_path, monkeypatch):
    hub = Hub(tiny("bert"), tmp_path / "cache", monkeypatch)
    hub.download_as_transformers_does("someone/plain")
    hub.error = OSError("no network")
    assert fit(TASK, reviews(), model="someone/plain").parts[0].model.kind == "cloze"
    hub.error, hub.requests = None, 0
    for _ in range(2):
        check(fitted("someone/plain"), tiny("bert"))
    assert hub.requests == 1


def test_a_length_above_an_encoders_limit_is_an_error(tiny, tmp_path):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "mean_tokens")
    assert fitted(folder, max_length=20).parts[0].strategy.max_length == 20
    with pytest.raises(FlagpromptError, match="encoder: max_length 49 is above the model's limit of 48"):
        fitted(folder, max_length=49)


@pytest.mark.usefixtures("tiny_defaults", "no_weights")
def test_an_input_form_needs_a_language_model(tiny):
    with pytest.raises(FlagpromptError, match="--input-form"):
        fitted(tiny("bert"), input_form="instruction")
    with pytest.raises(FlagpromptError, match="--input-form"):
        fit(TASK, reviews(), auto=AutoOptions(fast=True), prompt=PromptOptions(input_form="cloze"))
