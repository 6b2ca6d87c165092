"""Training and scoring with demonstrations."""

import re

import pytest
from fitting import EXACT, ROWS, train

from flagprompt import Example, FlagpromptError, LabelLoss, load_run, zero_shot
from flagprompt.tasks.pvp import Demonstration
from published import change
from samples import SINGLE, probabilities, reviews, sentiment


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("roberta", "<s>okay It was| .</s>bad It was terrible.</s>"),
        ("gpt2", "bad It was terrible\n\nokay It was| "),
        ("flan", "bad It was terrible okay It was OPTIONS: - terrible - great</s>| "),
    ],
)
def test_a_demonstration_is_the_pattern_with_its_blank_filled(tiny, name, expected):
    predictor = train(
        tiny(name),
        "zero-shot",
        sentiment(),
        [Example({"text": "bad"}, "negative")],
        demonstrations=1,
        steps=None,
        lr=None,
    )
    [record], tokenizer = predictor.strategy.encode([Example({"text": "okay"})]), predictor.model.tokenizer
    assert f"{tokenizer.decode(record.before)}| {tokenizer.decode(record.after)}" == expected


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "chat", "glm"])
def test_demonstrations_are_trained_with_and_saved(tiny, tmp_path, name):
    predictor = train(tiny(name), "finetune", demonstrations=1, max_length=400, save_dir=tmp_path)
    assert sorted(each.answer for each in predictor.strategy.pvp.demonstrations) == sorted(SINGLE.values())
    assert probabilities(load_run(tmp_path, EXACT), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-6)
    [long] = predictor.strategy.encode([Example({"text": "very " * 999})])
    assert 390 < len(long.before) + len(long.after) <= 400


def shown_with(record, tokenizer):
    """The texts and the answers of a record's demonstrations, wherever they stand."""
    found = re.findall(r"(the [a-z ]+) It was (terrible|great)", tokenizer.decode(record.before + record.after))
    return tuple(zip(*found, strict=True))


@pytest.mark.parametrize("name", ["roberta", "gpt2"])
def test_each_step_draws_other_rows_in_the_stored_order_of_labels(tiny, name):
    strategy = train(tiny(name), "zero-shot", demonstrations=5, pattern=0, steps=None, lr=None).strategy
    records, order = strategy.for_training(ROWS), tuple(each.answer for each in strategy.pvp.demonstrations)
    steps = [records.for_step(range(len(ROWS)), seed) for seed in (1, 2)]
    for row, *drawn in zip(ROWS, *(step.records for step in steps), strict=True):
        (first, first_order), (second, second_order) = (shown_with(record, strategy.tokenizer) for record in drawn)
        assert first != second
        assert first_order == second_order == order
        assert len({row.fields["text"], *first}) == len({row.fields["text"], *second}) == 11
    assert records.for_step([7, 3], 2).records == (steps[1].records[7], steps[1].records[3])


def test_training_sees_new_demonstrations_and_resumes_with_the_same(tiny, tmp_path, monkeypatch):
    settings = {"demonstrations": 1, "steps": 4, "batch_size": len(ROWS), "save_interval": 2}
    seen, forward = {}, LabelLoss.forward

    def watched(objective, model, batch):
        if batch.seed not in seen and len(seen) == 3:
            raise KeyboardInterrupt
        seen.setdefault(batch.seed, set()).update(tuple(record.after) for record in batch.records)
        return forward(objective, model, batch)

    with monkeypatch.context() as patch:
        patch.setattr(LabelLoss, "forward", watched)
        with pytest.raises(KeyboardInterrupt):
            train(tiny("bert"), "finetune", save_dir=tmp_path, **settings)
    assert len({frozenset(step) for step in seen.values()}) == 3
    resumed = train(tiny("bert"), "finetune", save_dir=tmp_path, resume=True, **settings)
    unbroken = train(tiny("bert"), "finetune", save_dir=tmp_path / "unbroken", **settings)
    assert probabilities(resumed, ROWS) == pytest.approx(probabilities(unbroken, ROWS), abs=1e-6)


def test_a_demonstration_that_cannot_fit_is_found_before_any_step(tiny, no_weights):
    shown = [Demonstration({"text": "bad"}, "terrible")]
    task, rows = sentiment("{text|keep} It was {mask}.", demonstrations=shown), reviews(36)
    rows.append(Example({"text": "bad " * 30}, "negative"))
    with pytest.raises(FlagpromptError, match="1 demonstration within max_length 60"):
        train(tiny("bert"), "finetune", task, rows, max_length=60)


def test_a_run_of_format_1_keeps_its_demonstrations_in_front(tiny, tmp_path):
    task = sentiment(demonstrations=[Demonstration({"text": "bad"}, "terrible")])
    zero_shot(task, tiny("roberta")).save(tmp_path)
    change(tmp_path / "flagprompt.json", format=1)
    strategy = load_run(tmp_path).strategy
    [record] = strategy.encode([Example({"text": "okay"})])
    assert strategy.tokenizer.decode(record.before + record.after) == "<s>bad It was terrible.</s></s>okay It was.</s>"
