"""A partial model is an error, and a cached one loads with no network."""

import json
import shutil
import socket

import pytest
import transformers
from safetensors.torch import load_file, save_file

from flagprompt import ClozeModel, FlagpromptError, zero_shot
from samples import sentiment


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("bert"), tmp_path / "model")


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_checkpoint_without_a_language_model_head_is_refused(copy, auto_class):
    getattr(transformers, auto_class).from_config(transformers.AutoConfig.from_pretrained(copy)).save_pretrained(copy)
    with pytest.raises(FlagpromptError, match="no language-model head"):
        zero_shot(sentiment(), copy)


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["bert.encoder.layer.1.output.dense.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def widen_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 128}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_tensor, "weights are partial"),
        (widen_the_config, "weights are partial"),
        (lambda folder: (folder / "model.safetensors").unlink(), "weights are missing"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "weights can't be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json can't be loaded"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_partial_model_is_an_error(copy, damage, message):
    damage(copy)
    with pytest.raises(FlagpromptError, match=message):
        zero_shot(sentiment(), copy)


def test_with_no_network_cached_models_load_and_others_fail(monkeypatch):
    ClozeModel.from_pretrained("distilbert/distilgpt2")
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", refuse)
    assert zero_shot(sentiment(), "distilbert/distilgpt2").predict(["A wonderful film!"])[0].label == "positive"
    assert attempts == []
    with pytest.raises(FlagpromptError, match="not in the cache, and can't be had from the hub"):
        ClozeModel.from_pretrained("nobody/nothing")
    assert len(attempts) == 1
