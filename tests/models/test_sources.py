"""Where a model comes from, how it is told from others, and which of its settings are refused."""

import shutil

import pytest
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

from flagprompt import ClozeModel, FlagpromptError, PromptOptions, Trainer, collate_strategy, load_run, zero_shot
from flagprompt.models import EncoderModel
from flagprompt.models.checksums import fingerprint
from published import Hub, change, sentence_encoder
from samples import TEXTS, probabilities, reviews, sentiment


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("bert"), tmp_path / "model")


def refusal(kind):
    error = kind.__new__(kind)  # its constructor wants an HTTP client's response
    error.args = ("401 Client Error.",)
    return error


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_gated_model_says_to_log_in_and_accept_the_terms(folder, tmp_path, monkeypatch, is_wrapped):
    def download(*_, **__):
        if is_wrapped:
            raise LocalEntryNotFoundError("no snapshot") from refusal(GatedRepoError)
        raise refusal(GatedRepoError)

    Hub(folder, tmp_path / "cache", monkeypatch)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(FlagpromptError, match=r"gated: accept its terms at \S+/someone/gated, then log in"):
        ClozeModel.from_pretrained("someone/gated")


def test_an_unknown_model_may_be_a_private_one(folder, tmp_path, monkeypatch):
    Hub(folder, tmp_path / "cache", monkeypatch).error = refusal(RepositoryNotFoundError)
    with pytest.raises(FlagpromptError, match="check the name, or if it is private, log in"):
        ClozeModel.from_pretrained("someone/hidden")


def test_settings_that_would_have_no_effect_are_refused(tiny, tmp_path, folder, no_weights):
    with pytest.raises(FlagpromptError, match="a folder, which has no revision v2"):
        ClozeModel.from_pretrained(folder, revision="v2")
    with pytest.raises(FlagpromptError, match="unknown input form 'instructions'"):
        ClozeModel.from_pretrained(folder, input_form="instructions")
    with pytest.raises(FlagpromptError, match="loaded for another input form"):
        zero_shot(sentiment(), ClozeModel.from_pretrained(tiny("gpt2")), PromptOptions(input_form="instruction"))
    with pytest.raises(FlagpromptError, match="serve only to calibrate"):
        zero_shot(sentiment(), folder, PromptOptions(calibrate=False), unlabeled=reviews())
    change(shutil.copytree(tiny("llama"), tmp_path / "both-ways") / "config.json", is_causal=False)
    with pytest.raises(FlagpromptError, match="bidirectional attention"):
        ClozeModel.from_pretrained(tmp_path / "both-ways")


def test_a_fingerprint_sees_every_change_that_matters_and_no_other(tiny, tmp_path):
    folder = sentence_encoder(tiny("bert"), tmp_path / "encoder", "mean_tokens", dense=True, prompt="so: ")
    weights = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(weights).items()}
    tensors["large"] = next(iter(tensors.values())).new_zeros(2**20)
    save_file(tensors, weights)
    seen = [fingerprint(folder), EncoderModel.from_pretrained(folder).checksum]
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        content = bytearray(path.read_bytes())
        if path.suffix == ".json":
            content += b" "
        else:
            content[-2] ^= 1
        path.write_bytes(content)
        seen += [fingerprint(folder), EncoderModel.from_pretrained(folder).checksum]
    assert len(set(seen)) == len(seen) > 18
    (folder / "results.json").write_text("{}")
    assert fingerprint(shutil.copytree(folder, tmp_path / "copy")) == seen[-2]


def adapted(model, run):
    trainer = Trainer(steps=1, peft="lora", save_dir=run, precision="fp32", overwrite=True)
    return trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))


def test_an_adapter_notices_that_its_models_tokenizer_changed(folder, tmp_path):
    adapted(ClozeModel.from_pretrained(folder), tmp_path / "run")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"lowercase": true', '"lowercase": false'))
    with pytest.raises(FlagpromptError, match="another config or tokenizer"):
        load_run(tmp_path / "run")


def test_an_adapter_keeps_the_tokenizer_that_it_was_trained_with(tiny, tmp_path):
    trained = adapted(ClozeModel.from_pretrained(tiny("bert"), tokenizer=tiny("albert")), tmp_path / "run")
    reloaded = load_run(tmp_path / "run", trained.options)
    assert probabilities(reloaded, TEXTS) == pytest.approx(probabilities(trained, TEXTS), abs=1e-5)


def test_an_adapter_keeps_the_weights_of_the_run_that_it_replaces(folder, tmp_path):
    zero_shot(sentiment(), folder).save(tmp_path / "run")
    trained = adapted(ClozeModel.from_pretrained(*(tmp_path / "run").glob("model-*")), tmp_path / "run")
    reloaded = load_run(tmp_path / "run", trained.options)
    assert probabilities(reloaded, TEXTS) == pytest.approx(probabilities(trained, TEXTS), abs=1e-5)
