"""What is particular to Gemma, Phi-3 and Mistral 3: windows, caps, LongRoPE and vision towers."""

import numpy as np
import pytest
import torch
import transformers

import tiny as tiny_models
from flagprompt import (
    ClozeModel,
    FlagpromptError,
    HeadModel,
    PromptOptions,
    ScoringOptions,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from reference import Reference, softmax
from samples import MULTI, SINGLE, TEXTS, probabilities, reviews, sentiment

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")


def shapes_fed(model):
    seen = []
    model.network.register_forward_pre_hook(lambda _, __, fed: seen.append(fed["input_ids"].shape), with_kwargs=True)
    return seen


def plain_probabilities(reference, records):
    """From each answer behind its record's tokens, alone in a pass."""
    found = []
    for record in records:
        scores = []
        for answer in record.answers:
            with torch.no_grad():
                logits = reference.network(torch.tensor([[*record.before, *answer[:-1]]])).logits[0, -len(answer) :]
            scores.append(logits.log_softmax(-1)[range(len(answer)), answer].mean())
        found.append(softmax(scores))
    return np.concatenate(found)


def check_with_demonstrations(folder, auto_class, verbalizer, texts):
    """The shapes of the passes, and the batch."""
    task, settings = sentiment(verbalizer=verbalizer), {"demonstrations": 1, "precision": "fp32", "calibrate": False}
    predictor = fit(task, reviews(), method="zero-shot", model=folder, **settings)
    passes, batch = shapes_fed(predictor.model), predictor.strategy(task.examples(texts, with_labels=False))
    expected = plain_probabilities(Reference(folder, auto_class), batch.records)
    np.testing.assert_allclose(probabilities(predictor, texts), expected, atol=1e-4)
    return passes, batch


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI], ids=["one", "many"])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3", "gemma3-vision", "phi3", "mistral3"])
def test_a_prefix_is_cached_and_answers_are_packed_past_any_window(tiny, name, verbalizer):
    passes, batch = check_with_demonstrations(tiny(name), tiny_models.SPECS[name][0], verbalizer, TEXTS)
    assert batch.shared > 12
    assert passes[0] == (1, batch.shared)
    assert sum(rows for rows, _ in passes[1:]) == len(TEXTS)


@pytest.mark.parametrize("name", ["gemma2", "gemma3-vision", "phi3", "mistral3"])
def test_only_the_answers_logits_are_computed(tiny, name):
    model, seen = ClozeModel.from_pretrained(tiny(name)), []
    model.network.lm_head.register_forward_hook(lambda *call: seen.append(call[-1].shape))
    model(collate_strategy(sentiment(), model.tokenizer)(reviews(3)))
    assert seen == [(1, 3, 2)]


def test_gemma_2_caps_its_attention(tiny, tmp_path):
    uncapped = tiny_models.build("gemma2", tmp_path, attn_logit_softcapping=None)
    with_cap, without = (
        probabilities(zero_shot(sentiment(), at, RAW, FP32), TEXTS) for at in (tiny("gemma2"), uncapped)
    )
    assert abs(with_cap - without).max() > 1e-3


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI], ids=["one", "many"])
def test_a_long_row_changes_no_neighbours_rotation(tiny, verbalizer):
    texts = ["good food " * 100 + "it is", "bad film " * 130, "okay film " * 104]
    task, folder = sentiment(verbalizer=verbalizer), tiny("phi3")
    model = ClozeModel.from_pretrained(folder)
    batch = collate_strategy(task, model.tokenizer)(task.examples(texts, with_labels=False))
    assert [len(record.before) > 256 for record in batch.records] == [False, True, False]
    with torch.no_grad():
        found = model(batch).scores.softmax(-1).flatten()
    np.testing.assert_allclose(
        found, plain_probabilities(Reference(folder, tiny_models.CAUSAL), batch.records), atol=1e-4
    )
    check_with_demonstrations(folder, tiny_models.CAUSAL, verbalizer, texts)


@pytest.mark.parametrize("name", ["gemma3-vision", "mistral3"])
def test_fine_tuning_saves_the_vision_tower_as_it_was(tiny, tmp_path, name):
    predictor = fit(
        sentiment(), reviews(), method="finetune", model=tiny(name), steps=2, save_dir=tmp_path, precision="fp32"
    )
    assert probabilities(load_run(tmp_path, FP32), TEXTS) == pytest.approx(probabilities(predictor, TEXTS), abs=1e-6)
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
        for folder in (tiny(name), *tmp_path.glob("model-*"))
    )
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed == {key for key in before if "language_model" in key or "lm_head" in key}


def test_a_classification_head_on_a_multimodal_model(tiny):
    predictor = fit(sentiment(), reviews(), method="supervised", model=tiny("gemma3-vision"), steps=2, precision="fp32")
    alone = np.concatenate([probabilities(predictor, [text]) for text in TEXTS])
    assert probabilities(predictor, TEXTS) == pytest.approx(alone, abs=1e-5)
    assert not any(each.requires_grad for each in predictor.model.network.model.vision_tower.parameters())
    with pytest.raises(FlagpromptError, match="mistral3 models take no classification head"):
        HeadModel.from_pretrained(tiny("mistral3"), sentiment())
