"""Each loss against its paper's formula, worked out with a plain transformers model."""

import math
from dataclasses import replace

import pytest
import torch
import transformers

from flagprompt import ClozeModel, LabelLoss, collate_strategy
from flagprompt.methods.adapet import AdapetLoss
from flagprompt.methods.distillation import Distillation
from flagprompt.methods.pet.losses import WithLanguageModelling
from flagprompt.tasks.data.infer_task import new_task
from samples import MULTI, SINGLE, reviews, sentiment


@pytest.fixture
def model(tiny):
    return ClozeModel.from_pretrained(tiny("roberta"))


@pytest.fixture
def q(tiny):
    """`q(ids)[position][token]`: the model's probability of a token at a position."""
    network = transformers.AutoModelForMaskedLM.from_pretrained(tiny("roberta"))
    return lambda ids: network(torch.tensor([ids])).logits[0].double().softmax(-1).tolist()


def answer_probabilities(q, model, record, answer):
    masks = [model.tokenizer.get_command("MASK").id] * len(answer)
    table = q([*record.before, *masks, *record.after])
    return [table[len(record.before) + offset][token] for offset, token in enumerate(answer)]


def label_shares(q, model, record, temperature=1):
    own = [answer_probabilities(q, model, record, answer)[0] ** (1 / temperature) for answer in record.answers]
    return [each / sum(own) for each in own]


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def value(objective, model, batch):
    with torch.no_grad():
        loss, count = objective(model, batch)
    assert count == len(batch)
    return pytest.approx(float(loss), rel=1e-4)


def test_cross_entropy_over_the_labels(model, q):
    batch = collate_strategy(sentiment(), model.tokenizer)(reviews(4))
    expected = -sum(math.log(label_shares(q, model, row)[row.target.index(1)]) for row in batch.records)
    assert value(LabelLoss(), model, batch) == expected


def test_multi_label_cross_entropy(model, q):
    task = new_task(list(SINGLE), is_multi=True)
    rows = [replace(row, label=labels) for row, labels in zip(reviews(), [("negative",), tuple(SINGLE)], strict=False)]
    batch = collate_strategy(task, model.tokenizer, sentiment().pvps[0])(rows)
    expected = 0
    for record in batch.records:
        for share, is_right in zip(label_shares(q, model, record), record.target, strict=True):
            odds = (3 * share) ** 2
            expected -= math.log((odds if is_right else 1) / (1 + odds))
    assert value(LabelLoss(), model, batch) == expected


def test_distillation(model, q):
    soft = [(0.2, 0.8), (1.0, 0.0)]
    rows = [replace(row, soft_label=label) for row, label in zip(reviews(), soft, strict=False)]
    batch = collate_strategy(sentiment(), model.tokenizer)(rows)
    expected = sum(
        4 * teacher * math.log(teacher / student)
        for record, label in zip(batch.records, soft, strict=True)
        for teacher, student in zip(label, label_shares(q, model, record, temperature=2), strict=True)
        if teacher
    )
    assert value(Distillation(2), model, batch) == expected


def test_pets_language_model_loss(model, q):
    strategy, mask = collate_strategy(sentiment(), model.tokenizer), model.tokenizer.get_command("MASK").id
    batch, unlabeled = strategy(reviews(2)), strategy.encode(reviews()[10:11])
    objective = WithLanguageModelling(LabelLoss(), unlabeled, alpha=0.3)
    copies, source = objective.corrupt(model.tokenizer, batch), [*unlabeled[0].before, mask, *unlabeled[0].after]
    for ids, originals in copies:
        assert [originals.get(position, token) for position, token in enumerate(ids)] == source
        assert mask not in originals.values()
        assert len(originals) == pytest.approx(0.15 * (len(ids) - 3), abs=1)
    language = mean(mean(-math.log(q(ids)[at][token]) for at, token in originals.items()) for ids, originals in copies)
    labels = mean(-math.log(label_shares(q, model, row)[row.target.index(1)]) for row in batch.records)
    assert (len(copies), value(objective, model, batch)) == (6, 2 * (0.7 * labels + 0.3 * language))


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
def test_adapets_decoupled_label_loss(model, q, verbalizer):
    batch = collate_strategy(sentiment(verbalizer=verbalizer), model.tokenizer)(reviews(4))
    expected = 0
    for record in batch.records:
        right, wrong = record.answers if record.target[0] else record.answers[::-1]
        terms = [-math.log(each) for each in answer_probabilities(q, model, record, right)]
        # Both of the longer answers start with "very".
        terms += [-math.log(1 - each) for each in answer_probabilities(q, model, record, wrong)[verbalizer is MULTI :]]
        expected += mean(terms)
    assert value(AdapetLoss(mask_ratio=0), model, batch) == expected


def test_adapets_label_conditioning_weighs_a_sixteenth(model, q):
    batch, objective = collate_strategy(sentiment(), model.tokenizer)(reviews()), AdapetLoss(mask_ratio=0.5)
    decoupled, conditioning, verdicts = float(AdapetLoss(0)(model, batch)[0].detach()), 0, set()
    for record in batch.records:
        (ids, originals), _ = objective.condition(model.tokenizer, batch, record)
        is_right = bool(record.target[record.answers.index((ids[len(record.before)],))])
        assert 1 <= len(originals) <= len(ids) / 2
        verdicts.add(is_right)
        restored = [q(ids)[position][token] for position, token in originals.items()]
        conditioning += mean(-math.log(each if is_right else 1 - each) for each in restored)
    expected = decoupled + conditioning / 16
    assert (verdicts, value(objective, model, batch)) == ({True, False}, expected)
    assert value(objective, model, batch) == sum(
        float(objective(model, batch.of([row]))[0].detach()) for row in batch.records
    )
    assert value(objective, model, replace(batch, seed=1)) != expected
