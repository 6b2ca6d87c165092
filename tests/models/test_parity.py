"""Probabilities equal those of a plain transformers forward pass, with the fast paths on and off."""

from functools import partial

import numpy as np
import pytest
import torch

from flagprompt import ClozeModel, PromptOptions, ScoringOptions, collate_strategy, zero_shot
from reference import Reference, softmax
from samples import MULTI, SINGLE, TEXTS, choice_rows, choice_task, probabilities, reviews, sentiment
from tiny import CAUSAL, MASKED, SEQ2SEQ, SPECS

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")
CLOZE_MODELS = [name for name in SPECS if name not in ("chat", "flan") and not name.endswith(("bare", "tokenizer"))]


both_ways = pytest.mark.parametrize("fast_paths", ["1", "0"], indirect=True)
# Real models take longer, so only the slow suite runs them with the fast paths off.
real_both_ways = pytest.mark.parametrize("fast_paths", ["1", pytest.param("0", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture(autouse=True)
def fast_paths(request, monkeypatch):
    monkeypatch.setenv("FLAGPROMPT_FAST_PATHS", request.param)


def check_parity(folder, auto_class, rights=(".", " and so it is.")):
    reference, model = Reference(folder, auto_class), ClozeModel.from_pretrained(folder)
    for verbalizer in (SINGLE, MULTI):
        for right in rights:
            task = sentiment("{text} It was {mask}" + right, verbalizer)
            expected = [reference.probabilities(f"{text} It was", verbalizer.values(), right) for text in TEXTS]
            found = probabilities(zero_shot(task, model, RAW, FP32), TEXTS)
            np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)
    rows = choice_rows()
    for score, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        expected = [
            reference.probabilities(f"{row.fields['text']} because", [c.text for c in row.choices], ".", reduce)
            for row in rows
        ]
        found = probabilities(zero_shot(choice_task(score=score), model, RAW, FP32), rows)
        np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize("name", CLOZE_MODELS)
@both_ways
def test_tiny_models(tiny, name):
    check_parity(tiny(name), SPECS[name][0])


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("FacebookAI/roberta-base", MASKED),
        ("distilbert/distilgpt2", CAUSAL),
        *(
            pytest.param(name, auto_class, marks=pytest.mark.slow)
            for name, auto_class in [
                ("google-bert/bert-base-uncased", MASKED),
                ("albert/albert-base-v2", MASKED),
                ("distilbert/distilbert-base-uncased", MASKED),
                ("FacebookAI/xlm-roberta-base", MASKED),
                ("answerdotai/ModernBERT-base", MASKED),
                ("google-t5/t5-small", SEQ2SEQ),
                ("openai-community/gpt2", CAUSAL),
                ("HuggingFaceTB/SmolLM2-135M", CAUSAL),
            ]
        ),
    ],
)
@real_both_ways
def test_real_models(name, auto_class, all_threads):
    check_parity(ClozeModel.from_pretrained(name).source.folder, auto_class)


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
@pytest.mark.parametrize("name", ["flan", "google/flan-t5-small"])
@both_ways
def test_flan_gets_a_question_and_no_sentinel(tiny, name, verbalizer):
    predictor = zero_shot(sentiment(verbalizer=verbalizer), tiny(name) if name in SPECS else name, RAW, FP32)
    reference = Reference(predictor.model.source.folder, SEQ2SEQ)
    options = "".join(f"\n- {words}" for words in verbalizer.values())
    for text in TEXTS[:2]:
        ids = reference.tokenizer(f"{text} It was\nOPTIONS:{options}", return_tensors="pt").input_ids[0]
        answers = reference.tokenizer(list(verbalizer.values()), add_special_tokens=False).input_ids
        expected = softmax([reference.decoded(ids, torch.tensor(answer)).mean() for answer in answers])
        np.testing.assert_allclose(probabilities(predictor, [text]), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["chat", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)])
@both_ways
def test_a_chat_model_replies_inside_its_template(tiny, name):
    predictor = zero_shot(sentiment(), tiny(name) if name in SPECS else name, RAW, FP32)
    reference = Reference(predictor.model.source.folder, CAUSAL)
    message = (
        "Fill in the blank.\nokay It was ___\nOPTIONS:\n- terrible\n- great\n"
        "Reply with only the words that fill the blank."
    )
    prompt = reference.tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
    scores = []
    for answer in reference.tokenizer(list(SINGLE.values()), add_special_tokens=False).input_ids:
        with torch.no_grad():
            logits = reference.network(torch.tensor([prompt["input_ids"] + answer])).logits[0, -len(answer) - 1 : -1]
        scores.append(logits.log_softmax(-1)[range(len(answer)), answer].mean())
    np.testing.assert_allclose(probabilities(predictor, ["okay"]), softmax(scores), atol=1e-4)


@both_ways
def test_a_separator_starts_the_second_segment(tiny):
    reference = Reference(tiny("bert"), MASKED)
    encoded = reference.tokenizer("good food", "It was [MASK].", return_tensors="pt")
    with torch.no_grad():
        logits = reference.network(**encoded).logits[0, -3]
    expected = softmax(logits[reference.tokenizer.convert_tokens_to_ids(list(SINGLE.values()))].tolist())
    predictor = zero_shot(sentiment("{text}{sep}It was {mask}."), tiny("bert"), RAW, FP32)
    assert encoded["token_type_ids"].any()
    np.testing.assert_allclose(probabilities(predictor, ["good food"]), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "score"), [("roberta", "sum"), ("bert", "mean")])
@both_ways
def test_stepwise_decoding_fills_the_surest_token_first(tiny, name, score):
    reference, reduce = Reference(tiny(name), MASKED), getattr(torch, score)
    choices = [(f"{row.fields['text']} because", [choice.text for choice in row.choices]) for row in choice_rows()]
    for make_task, rows, clozes in [
        (partial(sentiment, verbalizer=MULTI), TEXTS, [(f"{text} It was", MULTI.values()) for text in TEXTS]),
        (choice_task, choice_rows(), choices),
    ]:
        expected = [
            softmax([reduce(reference.stepwise(left, each, ".")) for each in answers]) for left, answers in clozes
        ]
        stepwise, parallel = (
            probabilities(zero_shot(make_task(decoding=way, score=score), tiny(name), RAW, FP32), rows)
            for way in ("stepwise", "parallel")
        )
        np.testing.assert_allclose(stepwise, np.concatenate(expected), rtol=1e-4)
        assert np.abs(stepwise / parallel - 1).max() > 1e-2


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
@both_ways
def test_states_and_whole_vocabulary_logits_on_request(tiny, verbalizer):
    model, reference = ClozeModel.from_pretrained(tiny("gpt2")), Reference(tiny("gpt2"), CAUSAL)
    batch = collate_strategy(sentiment(verbalizer=verbalizer), model.tokenizer)(reviews(4))
    with torch.no_grad():
        output = model(batch, states=True, logits_at=[(1, 0), (1, -2)])
        plain = reference.network(torch.tensor([batch.records[1].before]), output_hidden_states=True)
        torch.testing.assert_close(output.scores, model(batch).scores)
    torch.testing.assert_close(output.logits, plain.logits[0, [-1, -3]], atol=1e-4, rtol=0)
    torch.testing.assert_close(output.states[1], plain.hidden_states[-1][0, -1], atol=1e-4, rtol=0)


@both_ways
def test_rows_with_fewer_answers_are_marked_invalid(tiny):
    model = ClozeModel.from_pretrained(tiny("bert"))
    output = model(collate_strategy(choice_task(), model.tokenizer)(choice_rows()))
    assert output.valid.sum(1).tolist() == [3, 2, 5]
    assert (output.scores.isfinite() == output.valid).all()


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "distilbert/distilgpt2", "google/flan-t5-small"])
@real_both_ways
def test_bf16_stays_within_three_points_of_fp32(name, all_threads):
    model = ClozeModel.from_pretrained(name)
    tasks = [sentiment(verbalizer=verbalizer) for verbalizer in (SINGLE, MULTI)]
    bf16, fp32 = (
        np.concatenate([probabilities(zero_shot(task, model, RAW, options), TEXTS) for task in tasks])
        for options in (ScoringOptions(precision="bf16"), FP32)
    )
    assert 0 < np.abs(bf16 - fp32).max() < 0.03
