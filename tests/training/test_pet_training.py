"""PET's ways of training on answers of several tokens: shared masks, the hinge loss, swapped fields and spare masks."""

from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from flagprompt import PVP, ClozeModel, Example, FlagpromptError, LabelLoss, Task, collate_strategy, fit
from reference import Reference
from samples import MULTI, choice_rows, choice_task, referent_rows, referent_task, reviews, sentiment
from tiny import MASKED


@pytest.fixture(scope="module")
def model(tiny):
    return ClozeModel.from_pretrained(tiny("bert", False))


@torch.no_grad()
def from_masks(reference, left, answers, count):
    """Each answer's mean log-probability, read from the first of so many masks."""
    encoded = reference.tokenizer(f"{left} {'[MASK]' * count}.", return_tensors="pt")
    table = reference.network(**encoded).logits[0, -count - 2 : -2].log_softmax(-1)
    return [float(table[range(len(ids)), ids].mean()) for ids in answers]


def test_the_hinge_loss_reads_every_choice_from_one_input(model):
    task, rows = choice_task(loss="hinge", shared_masks=True, score="sum", decoding="stepwise"), choice_rows()
    reference, expected = Reference(model.source.folder, MASKED), 0.0
    for row in rows:
        answers = reference.tokenizer([choice.text for choice in row.choices], add_special_tokens=False).input_ids
        scores = from_masks(reference, f"{row.fields['text']} because", answers, max(map(len, answers)))
        right, wrong = (
            [
                score
                for score, choice in zip(scores, row.choices, strict=True)
                if (choice.label in row.right_labels) == on
            ]
            for on in (True, False)
        )
        expected += sum(max(0, 1 - good + bad) for good in right for bad in wrong) / len(right)
    batch = collate_strategy(task, model.tokenizer).for_training(rows)
    loss, count = LabelLoss()(model, batch)
    assert (loss.item(), count) == (pytest.approx(expected, abs=1e-4), 3)
    assert len(model.family.lay_out(batch, model.tokenizer).inputs["input_ids"]) == 3
    assert [model.shape(batch, record).rows for record in batch.records] == [1, 1, 1]


def test_the_hinge_loss_stops_at_its_margin_and_takes_label_weights(model):
    batch = collate_strategy(sentiment(loss="hinge"), model.tokenizer).for_training(reviews(3))
    scores = torch.tensor([[2.0, 0.5], [0.0, 0.75], [0.0, 3.0]], requires_grad=True)  # the labels are 0, 1 and 0
    loss = LabelLoss([1.0, 2.0]).of_scores(scores, batch)
    loss.backward()
    assert loss.item() == 0 + 2 * 0.25 + 4
    assert scores.grad.tolist() == [[0, 0], [2, -2], [-1, 1]]


def test_prediction_gives_each_answer_its_own_masks(model):
    shared, own = (collate_strategy(choice_task(shared_masks=on), model.tokenizer) for on in (True, False))
    assert shared.encode(choice_rows()) == own.encode(choice_rows())


@pytest.mark.parametrize("name", ["roberta", "gpt2", "t5"])
def test_a_model_learns_its_choices_as_pet_trains_it(tiny, name):
    task = choice_task(loss="hinge", shared_masks=True)
    predictor = fit(task, choice_rows(), method="finetune", model=tiny(name, False), steps=12, lr=3e-3, log_interval=1)
    losses = [step["loss"] for step in predictor.training["history"]]
    assert losses[0] > 0
    assert losses[-1] == 0


def test_swapped_fields_are_drawn_at_each_step_and_keep_the_label(model):
    task = sentiment("{a} or {b} {mask}", fields=("a", "b"), swap=("a", "b"))
    strategy, row = collate_strategy(task, model.tokenizer), Example({"a": "cat", "b": "dog"}, "positive")
    records = strategy.for_training([row])
    drawn = [records.for_step([0], seed).records[0] for seed in range(100)]
    counts = Counter((model.tokenizer.decode(record.before[1:]), record.target) for record in drawn)
    assert counts.keys() == {("cat or dog", (0, 1)), ("dog or cat", (0, 1))}
    assert min(counts.values()) > 35
    assert model.tokenizer.decode(strategy.encode([row])[0].before[1:]) == "cat or dog"


def test_free_decoding_trains_on_true_rows_with_spare_masks(model, caplog):
    caplog.set_level("INFO")
    records = collate_strategy(referent_task(), model.tokenizer).for_training(referent_rows())
    assert len(records) == 3
    assert "left out 3 rows" in caplog.text
    steps = {batch.records[0].answers[0]: batch for batch in (records.for_step([0], seed) for seed in range(40))}
    assert steps.keys() == {tuple(model.tokenizer.encode(["the cat" + "." * spare])[0]) for spare in range(4)}
    reference = Reference(model.source.folder, MASKED)
    for answer, batch in steps.items():
        [expected] = from_masks(reference, "the cat was wet It was", [list(answer)], len(answer))
        assert LabelLoss()(model, batch)[0].item() == pytest.approx(-expected, abs=1e-4)


def test_free_decoding_needs_a_true_row(tiny, no_weights):
    with pytest.raises(FlagpromptError, match="in which that is right, and there are none"):
        fit(referent_task(), referent_rows()[1::2], method="finetune", model=tiny("bert"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: choice_task(decoding="free"), "is for a choice task with two labels"),
        (lambda: sentiment(verbalizer=MULTI, decoding="free"), "is for a choice task with two labels"),
        (lambda: referent_task(loss="hinge"), "takes no loss or shared_masks"),
        (lambda: referent_task(shared_masks=True), "takes no loss or shared_masks"),
        (lambda: replace(sentiment(loss="hinge"), kind="multi-label"), "not for a multi-label task"),
        (
            lambda: sentiment("{a} {mask}", fields=("a", "b"), swap=("a", "b")),
            "two of the fields that the pattern uses",
        ),
        (lambda: sentiment(swap=("text", "text")), "two of the fields that the pattern uses: text"),
        (lambda: sentiment(loss="margin"), "expected one of: cross-entropy, hinge"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(make, message):
    with pytest.raises(FlagpromptError, match=message):
        make()


def test_a_pvp_from_outside_the_task_is_checked_too(model):
    task = Task(name="why", kind="choice", fields=("text",), choices=("options",))
    with pytest.raises(FlagpromptError, match="is for a choice task with two labels"):
        collate_strategy(task, model.tokenizer, PVP("{text} {mask}", decoding="free"))
