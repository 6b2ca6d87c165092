"""Batching, calibration, ensembles and the loading of models."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from flagprompt import PVP, ClozeModel, Example, FlagpromptError, PromptOptions, ScoringOptions, Task, zero_shot
from flagprompt.models.batching import TokenBudget
from flagprompt.models.families.layout import Shape
from reference import softmax
from samples import MULTI, SINGLE, TEXTS, choice_rows, choice_task, probabilities, reviews, sentiment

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


def test_a_label_gets_the_mean_of_its_phrases(tiny):
    words = ["bad", "terrible", "great"]
    each = np.log(
        probabilities(zero_shot(sentiment(verbalizer={w: w for w in words}), tiny("bert"), RAW, FP32), ["okay"])
    )
    merged = zero_shot(sentiment(verbalizer={"no": words[:2], "yes": "great"}), tiny("bert"), RAW, FP32)
    assert probabilities(merged, ["okay"]) == pytest.approx(softmax([each[:2].mean(), each[2]]), abs=1e-5)


def test_neither_label_wins_by_length_alone(tiny):
    """To a model that finds all tokens equally likely, a long answer is as good as a short one."""
    model = ClozeModel.from_pretrained(tiny("llama"))
    model.network.get_output_embeddings().weight.data.zero_()
    assert probabilities(zero_shot(sentiment(verbalizer=MULTI), model, RAW), ["okay"]) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("unlabeled", [(), reviews()])
def test_calibration_removes_a_liking_for_one_word(tiny, unlabeled):
    fair = probabilities(zero_shot(sentiment(), tiny("bert"), options=FP32, unlabeled=unlabeled), TEXTS)
    model = ClozeModel.from_pretrained(tiny("bert"))
    model.network.get_output_embeddings().bias.data[model.tokenizer.vocabulary.find("great")] += 20
    assert {each.label for each in zero_shot(sentiment(), model, RAW).predict(TEXTS)} == {"positive"}
    calibrated = zero_shot(sentiment(), model, options=FP32, unlabeled=unlabeled)
    assert probabilities(calibrated, TEXTS) == pytest.approx(fair, abs=1e-4)


def test_calibration_evens_out_the_rows_that_it_is_given(tiny):
    predictor = zero_shot(sentiment(), tiny("bert"), options=FP32, unlabeled=reviews())
    negative, positive = np.log(probabilities(predictor, reviews())).reshape(-1, 2).mean(0)
    assert negative == pytest.approx(positive, abs=1e-4)


def test_choice_tasks_have_no_calibration(tiny):
    assert zero_shot(choice_task(), tiny("bert")).calibration is None
    with pytest.raises(FlagpromptError, match="no label prior"):
        zero_shot(choice_task(), tiny("bert"), PromptOptions(calibrate=True))


def test_an_ensemble_averages_log_probabilities(tiny):
    task = replace(sentiment(), pvps=(PVP("{text} It was {mask}.", SINGLE), PVP("{mask}: {text}", MULTI)))
    each = [probabilities(zero_shot(task, tiny("bert"), PromptOptions(pattern=(i,)), FP32), ["okay"]) for i in (0, 1)]
    both = probabilities(zero_shot(task, tiny("bert"), options=FP32), ["okay"])
    assert both == pytest.approx(softmax(np.log(each).mean(0)), abs=1e-5)


def test_regression_lies_between_two_words(tiny):
    pvp = PVP("{text} It was {mask}.", {"low": "terrible", "high": "great"})
    stars = Task(name="stars", kind="regression", fields=("text",), range=(1, 5), pvps=(pvp,))
    high = probabilities(zero_shot(sentiment(), tiny("bert"), RAW, FP32), ["okay"])[1]
    assert zero_shot(stars, tiny("bert"), options=FP32).predict(["okay"])[0].label == pytest.approx(1 + 4 * high)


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
