"""FLAGPROMPT_FAST_PATHS=0 leaves transformers' modules as they are, and changes no result."""

import numpy as np
import pytest
import torch
import transformers

from flagprompt import (
    ClozeModel,
    FlagpromptError,
    HeadModel,
    PromptOptions,
    ScoringOptions,
    collate_strategy,
    fit,
    zero_shot,
)
from flagprompt.models import EncoderModel, Hardware
from samples import MULTI, TEXTS, probabilities, reviews, sentiment

SWITCH = "FLAGPROMPT_FAST_PATHS"
RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")


def patches(network):
    """The methods that a module overwrites, and the modules of another class than transformers gives them."""
    with torch.device("meta"):
        original = dict(type(network)(network.config).named_modules())
    modules = dict(network.named_modules())
    methods = {key for each in modules.values() for key in vars(each) if callable(getattr(type(each), key, None))}
    return methods | {type(each).__name__ for name, each in modules.items() if type(each) is not type(original[name])}


def head_model(folder):
    return HeadModel.from_pretrained(folder, sentiment())


@pytest.mark.parametrize(
    ("name", "load", "expected"),
    [
        ("roberta", ClozeModel.from_pretrained, {"forward", "feed_forward_chunk"}),
        ("gpt2", ClozeModel.from_pretrained, {"forward", "GELU"}),
        ("flan", ClozeModel.from_pretrained, {"forward", "compute_bias", "GELU"}),
        ("glm", ClozeModel.from_pretrained, {"forward"}),
        ("albert", head_model, {"forward", "GELU"}),
        ("bert", EncoderModel.from_pretrained, {"forward"}),
    ],
)
def test_with_the_switch_off_no_module_is_patched(tiny, monkeypatch, name, load, expected):
    monkeypatch.delenv(SWITCH, raising=False)
    assert patches(load(tiny(name)).network) == expected
    monkeypatch.setenv(SWITCH, "0")
    assert patches(load(tiny(name)).network) == set()


@pytest.mark.parametrize("name", ["roberta", "gpt2", "flan", "glm"])
def test_scores_and_states_are_the_same_both_ways(tiny, monkeypatch, name):
    outputs = []
    for value in "10":
        monkeypatch.setenv(SWITCH, value)
        model = ClozeModel.from_pretrained(tiny(name))
        with torch.no_grad():
            output = model(collate_strategy(sentiment(verbalizer=MULTI), model.tokenizer)(reviews(4)), states=True)
        outputs.append((output.scores, output.states, output.context))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_training_with_demonstrations_is_the_same_both_ways(tiny, monkeypatch):
    found, folder = [], tiny("gpt2")
    for value in "10":
        monkeypatch.setenv(SWITCH, value)
        settings = {"steps": 2, "lr": 1e-3, "precision": "fp32", "demonstrations": 2}
        predictor = fit(sentiment(), reviews(), method="finetune", model=folder, **settings)
        assert predictor.model.family.can_share_prefix == (value == "1")
        found.append(probabilities(predictor, TEXTS))
    np.testing.assert_allclose(*found, atol=1e-4)


def test_the_output_layer_stays_in_fp32(tiny, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    model = ClozeModel.from_pretrained(tiny("gpt2"))
    model.materialize(Hardware(torch.device("cpu"), "bf16"))
    with torch.no_grad():
        output = model(collate_strategy(sentiment(), model.tokenizer)(reviews(1)), states=True, logits_at=[(0, 0)])
        torch.testing.assert_close(output.logits, model.network.lm_head(output.states))


def test_a_model_keeps_the_setting_that_it_was_created_with(tiny, tmp_path, monkeypatch):
    """T5's packed rows would be scored wrongly by a network with no patches."""
    monkeypatch.setenv(SWITCH, "0")
    predictor = zero_shot(sentiment(verbalizer=MULTI), tiny("t5"), RAW, FP32)
    expected = probabilities(predictor, TEXTS)
    monkeypatch.setenv(SWITCH, "1")
    predictor.model.save(tmp_path)
    predictor.model.move_to(tmp_path)
    assert probabilities(predictor, TEXTS).tolist() == expected.tolist()


def test_int8_and_an_unknown_value_are_refused(tiny, monkeypatch):
    folder = tiny("bert")
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    monkeypatch.setenv(SWITCH, "0")
    with pytest.raises(FlagpromptError, match="int8"):
        zero_shot(sentiment(), folder, options=ScoringOptions(precision="int8", device="cpu"))
    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(FlagpromptError, match="must be 0 or 1, not 'off'"):
        ClozeModel.from_pretrained(folder)
