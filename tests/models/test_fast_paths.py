"""Each shortcut does less work, and gives what the long way gives."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flagprompt import (
    ClozeModel,
    FlagpromptError,
    MethodOptions,
    PromptOptions,
    ScoringOptions,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.cloze import CollateStrategy
from flagprompt.models.fastpaths.onednn import has_onednn
from flagprompt.training.local_engine import LocalEngine
from samples import MULTI, SINGLE, TEXTS, probabilities, reviews, sentiment

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")
INT8 = ScoringOptions(precision="int8", device="cpu")
on_x86 = pytest.mark.skipif(not has_onednn(torch.device("cpu")), reason="oneDNN is used on x86")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.counts[operation.__name__.partition(".")[0]] += 1
        return operation(*arguments, **(named or {}))


def inputs_of(module, name="input_ids"):
    seen = []
    module.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs[name]), with_kwargs=True)
    return seen


@on_x86
@pytest.mark.parametrize("name", ["roberta", "llama", "t5"])
def test_onednn_gives_torchs_products(tiny, monkeypatch, name):
    predictor = zero_shot(sentiment(verbalizer=MULTI), tiny(name), RAW, replace(FP32, device="cpu"))
    expected = probabilities(predictor, TEXTS)
    monkeypatch.setattr("flagprompt.models.fastpaths.onednn._FEWEST_WEIGHTS", 0)
    with Operations() as seen:
        assert probabilities(predictor, TEXTS) == pytest.approx(expected, abs=1e-5)
    assert seen.counts["_linear_pointwise"] > 8


@on_x86
@pytest.mark.parametrize("name", ["roberta", "albert", "gpt2", "llama", "flan", "glm"])
def test_int8_stays_near_fp32_whatever_a_rows_neighbours(tiny, name):
    model = ClozeModel.from_pretrained(tiny(name))
    exact, rounded = (zero_shot(sentiment(), model, RAW, options) for options in (FP32, INT8))
    together = probabilities(rounded, TEXTS)
    assert 1e-5 < abs(together - probabilities(exact, TEXTS)).max() < 0.05
    assert probabilities(rounded, TEXTS[:1]) == pytest.approx(together[:2], abs=2e-3)


@on_x86
@pytest.mark.parametrize("peft", [None, "lora"])
def test_int8_follows_training_and_saves_every_digit(tiny, tmp_path, peft):
    model = ClozeModel.from_pretrained(tiny("bert"))
    before = probabilities(zero_shot(sentiment(), model, RAW, INT8), reviews())
    trainer = Trainer(steps=40, lr=1e-2 if peft else 3e-3, precision="fp32", peft=peft)
    predictor = trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))
    exact = probabilities(predictor, reviews())
    predictor.options = INT8
    assert abs(probabilities(predictor, reviews()) - exact).max() < 0.05 < abs(before - exact).max()
    predictor.save(tmp_path)
    assert probabilities(load_run(tmp_path, FP32), reviews()) == pytest.approx(exact, abs=1e-6)


def test_int8_trains_nothing(tiny, no_weights):
    with pytest.raises(FlagpromptError, match="int8 is for scoring"):
        fit(sentiment(), reviews(), method="finetune", model=tiny("bert"), options=TrainingOptions(precision="int8"))


def shown(folder, task, method="zero-shot", **options):
    settings, options = MethodOptions(demonstrations=2), TrainingOptions(precision="fp32", **options)
    return fit(task, reviews(), method=method, model=folder, prompt=RAW, settings=settings, options=options)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "chat"])
@pytest.mark.parametrize(
    "task", [sentiment(), sentiment(verbalizer=MULTI), sentiment("{mask} so {text}")], ids=["one", "many", "after"]
)
def test_demonstrations_are_read_once_for_a_whole_file(tiny, monkeypatch, name, task):
    monkeypatch.setattr("flagprompt.predictors.chunks._ROWS_AT_ONCE", 2)
    predictor = shown(tiny(name), task)
    passes = inputs_of(predictor.model.network)
    found = probabilities(predictor, TEXTS)
    lead = predictor.strategy(reviews()).shared
    assert lead > 30
    assert [ids.shape == (1, lead) for ids in passes] == [True] + [False] * (len(passes) - 1)
    shared = sum(ids.numel() for ids in passes)

    passes.clear()
    monkeypatch.setattr("flagprompt.models.cloze_model._SHORTEST_PREFIX", 10**6)
    assert found == pytest.approx(probabilities(predictor, TEXTS), abs=1e-5)
    assert sum(ids.numel() for ids in passes) >= shared + (len(TEXTS) - 1) * lead


@pytest.mark.parametrize("peft", [None, "p-tuning"])
def test_a_prefix_is_read_again_when_the_weights_change(tiny, monkeypatch, peft):
    predictor = shown(tiny("gpt2"), sentiment(), "finetune", steps=2, peft=peft)
    before = probabilities(predictor, TEXTS)
    with torch.no_grad():
        predictor.model.network.transformer.h[0].attn.c_attn.weight.mul_(2)
    after = probabilities(predictor, TEXTS)
    monkeypatch.setattr("flagprompt.models.cloze_model._SHORTEST_PREFIX", 10**6)
    assert after == pytest.approx(probabilities(predictor, TEXTS), abs=1e-5)
    assert after != pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("name", ["t5", "flan"])
def test_t5_reads_many_answers_in_one_row(tiny, name):
    task = sentiment(verbalizer={str(number): f"{number} one {'two ' * (number % 3)}" for number in range(30)})
    model = ClozeModel.from_pretrained(tiny(name))
    batch = collate_strategy(task, model.tokenizer)([replace(row, label=None) for row in reviews(3)])
    passes = inputs_of(model.network, "decoder_input_ids")
    apart = model(batch).scores
    with torch.no_grad():
        torch.testing.assert_close(model(batch).scores, apart, atol=1e-4, rtol=0)
    assert [len(ids) for ids in passes] == [90, 3]


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
def test_no_pass_waits_for_a_value_from_the_device(tiny, monkeypatch, verbalizer):
    """`_local_scalar_dense` is behind `item`, `bool` and `float`, each of which would leave a GPU idle."""
    model, seen, step = ClozeModel.from_pretrained(tiny("roberta")), Operations(), LocalEngine.step

    def watched(*arguments):
        with seen:
            return step(*arguments)

    monkeypatch.setattr(LocalEngine, "step", watched)
    strategy = collate_strategy(sentiment(verbalizer=verbalizer), model.tokenizer)
    predictor = Trainer(steps=2, micro_batch_size=2, precision="fp32").train(model, reviews(), collate_fn=strategy)
    with seen:
        predictor.predict(TEXTS)
    assert seen.counts["addmm"] > 100
    assert seen.counts["_local_scalar_dense"] == 0


def test_the_next_rows_are_encoded_while_these_are_scored(tiny, monkeypatch):
    monkeypatch.setattr("flagprompt.predictors.chunks._ROWS_AT_ONCE", 3)
    predictor, encode, is_ahead = zero_shot(sentiment(), tiny("bert"), RAW), CollateStrategy.encode, threading.Event()

    def noting(strategy, examples):
        if examples[0].fields["text"] == TEXTS[3]:
            is_ahead.set()
        return encode(strategy, examples)

    monkeypatch.setattr(CollateStrategy, "encode", noting)
    overlaps = []
    predictor.model.network.register_forward_pre_hook(lambda *_: overlaps.append(is_ahead.wait(20)))
    assert len(predictor.predict(TEXTS)) == 5
    assert overlaps == [True, True]


def test_an_eager_stream_gives_its_first_row_after_one_short_pass(tiny):
    predictor = zero_shot(sentiment(), tiny("bert"), RAW, FP32)
    passes, results = inputs_of(predictor.model.network), predictor.stream(TEXTS * 50, eager=True)
    first = next(results)
    assert [len(ids) for ids in passes] == [1]
    found = [share for _, prediction in (first, *results) for share in prediction.probabilities.values()]
    assert found == pytest.approx(probabilities(predictor, TEXTS * 50), abs=1e-5)


def test_a_large_set_is_encoded_as_its_rows_are_alone(tiny, monkeypatch):
    monkeypatch.setattr("flagprompt.cloze.collate._ROWS_AT_ONCE", 7)
    strategy, rows = collate_strategy(sentiment(), ClozeModel.from_pretrained(tiny("roberta")).tokenizer), reviews(60)
    assert strategy.encode(rows) == [strategy.encode([row])[0] for row in rows]
