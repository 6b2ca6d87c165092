"""Batching and precision."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from flagprompt import ClozeModel, Example, FlagpromptError, PromptOptions, ScoringOptions, zero_shot
from flagprompt.models.batching import TokenBudget
from flagprompt.models.families.layout import Shape
from samples import MULTI, TEXTS, choice_rows, choice_task, probabilities, reviews, sentiment

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")


@pytest.mark.parametrize("name", ["roberta", "gpt2", "mistral", "t5", "glm"])
def test_scores_depend_on_neither_order_nor_batch_size(tiny, name):
    model = ClozeModel.from_pretrained(tiny(name))
    for task, rows in [
        (sentiment(), reviews()),
        (sentiment(verbalizer=MULTI), reviews()),
        (choice_task(), choice_rows()),
    ]:
        together = zero_shot(task, model, RAW, FP32).predict(rows)
        alone = zero_shot(task, model, RAW, ScoringOptions(precision="fp32", batch_size=1)).predict(rows[::-1])[::-1]
        for first, second in zip(together, alone, strict=True):
            assert first.probabilities == pytest.approx(second.probabilities, abs=1e-4)


def test_a_thousand_answers_are_scored_in_bounded_batches(tiny):
    verbalizer = {str(number): f"one {number}" for number in range(1000)}
    model, sizes = ClozeModel.from_pretrained(tiny("gpt2")), []
    model.network.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    pattern = "It was {mask} so {text}"
    many = probabilities(zero_shot(sentiment(pattern, verbalizer), model, RAW, FP32), TEXTS[:1])
    two = probabilities(zero_shot(sentiment(pattern, {"a": "one 3", "b": "one 998"}), model, RAW, FP32), TEXTS[:1])
    assert max(sizes) <= 2048
    assert many[[3, 998]] / many[[3, 998]].sum() == pytest.approx(two, abs=1e-4)


def test_very_many_rows_are_drawn_and_scored_a_few_at_a_time(tiny):
    predictor, sizes, rows = zero_shot(sentiment(), tiny("bert"), RAW, FP32), [], iter(TEXTS[:1] * 10_000)
    predictor.model.network.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    next(predictor.stream(rows))
    assert max(sizes) <= 2048 < sum(sizes)
    assert len(list(rows)) > 7000


def test_a_left_to_right_model_reads_the_context_once(tiny):
    model, shapes = ClozeModel.from_pretrained(tiny("llama")), []
    model.network.register_forward_pre_hook(
        lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True
    )
    zero_shot(choice_task(), model).predict(choice_rows()[2:])
    assert [rows for rows, _ in shapes] == [1]


def test_single_token_scoring_computes_only_the_answers_logits(tiny):
    model, shapes = ClozeModel.from_pretrained(tiny("roberta")), []
    model.network.get_output_embeddings().register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
    last = model.network.roberta.encoder.layer[-1].intermediate
    last.register_forward_hook(lambda _, __, states: shapes.append(states.shape))
    zero_shot(sentiment(), model, RAW).predict(TEXTS)
    assert shapes == [(1, len(TEXTS), 64), (1, len(TEXTS), 2)]
    assert model.network(torch.tensor([[0, 5, 2]])).logits.shape == (1, 3, len(model.tokenizer))


def test_a_batch_that_does_not_fit_is_split(tiny):
    predictor = zero_shot(sentiment(), tiny("bert"), RAW, FP32)
    expected, room = probabilities(predictor, reviews()), [3]

    def limit(_, __, inputs):
        if len(inputs["input_ids"]) > room[0]:
            raise torch.OutOfMemoryError

    predictor.model.network.register_forward_pre_hook(limit, with_kwargs=True)
    assert probabilities(predictor, reviews()) == pytest.approx(expected, abs=1e-4)
    room[0] = 0
    with pytest.raises(FlagpromptError, match="a single row doesn't fit"):
        predictor.predict(TEXTS)


def test_a_rank_does_not_split_a_batch_that_the_others_are_waiting_for(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(FlagpromptError, match="batch_size when only scoring"):
        TokenBudget(tokens=100, padding=10).shrink([Shape(1, 50), Shape(1, 50)])


def test_threads_can_share_a_predictor(tiny):
    predictor = zero_shot(sentiment(), tiny("bert"), RAW, FP32)
    expected = [probabilities(predictor, [text]) for text in TEXTS] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: probabilities(predictor, [text]), TEXTS * 10))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_cut_rows_are_counted(tiny, caplog):
    rows = [Example({"text": "good " * 600}, "positive"), Example({"text": "bad"}, "negative")]
    assert zero_shot(sentiment(), tiny("roberta")).evaluate(rows).cut == 1
    assert "1 of 2 rows had to be cut" in caplog.text


def test_auto_is_bf16_unless_a_passage_is_summed(tiny, monkeypatch):
    monkeypatch.setattr("flagprompt.models.hardware.has_bf16", lambda device: True)
    models = [
        zero_shot(sentiment(pattern), tiny("gpt2")).model for pattern in ("{text} It was {mask}.", "{mask}: {text}")
    ]
    assert [model.hardware.precision for model in models] == ["bf16", "fp32"]


def test_changing_precision_does_not_keep_rounded_weights(tiny):
    model = ClozeModel.from_pretrained(tiny("bert"))
    rounded = probabilities(zero_shot(sentiment(), model, RAW, ScoringOptions(precision="bf16")), TEXTS)
    exact = probabilities(zero_shot(sentiment(), model, RAW, FP32), TEXTS)
    assert exact.tolist() == probabilities(zero_shot(sentiment(), tiny("bert"), RAW, FP32), TEXTS).tolist()
    assert exact.tolist() != rounded.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "fp16", "device": "cpu"}, "fp16 needs a GPU"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"device": "abacus"}, "unknown device"),
    ],
)
def test_hardware_that_is_not_there(tiny, no_weights, settings, message):
    with pytest.raises(FlagpromptError, match=message):
        zero_shot(sentiment(), tiny("bert"), options=ScoringOptions(**settings))
