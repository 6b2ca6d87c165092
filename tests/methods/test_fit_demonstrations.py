"""Training and scoring with demonstrations."""

import pytest
from fitting import EXACT, ROWS, train

from flagprompt import (
    ClozeModel,
    Example,
    collate_strategy,
    load_run,
)
from samples import (
    SINGLE,
    probabilities,
    sentiment,
    two_patterns,
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("roberta", "<s>bad It was terrible.</s></s>okay It was| .</s>"),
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


def test_a_training_row_is_never_its_own_demonstration(tiny):
    model = ClozeModel.from_pretrained(tiny("gpt2"))
    pvp = train(tiny("gpt2"), "zero-shot", demonstrations=5, pattern=0, steps=None, lr=None).strategy.pvp
    records = collate_strategy(two_patterns(), model.tokenizer, pvp).for_training(ROWS).records
    for row, record in zip(ROWS, records, strict=True):
        texts = [part.partition(" It was")[0] for part in model.tokenizer.decode(record.before).split("\n\n")]
        assert (len(texts), texts.index(row.fields["text"])) == (11, 10)
