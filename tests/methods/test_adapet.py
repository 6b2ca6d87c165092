"""ADAPET learns. Its loss is checked against the formula in test_losses.py."""

import pytest
from fitting import accuracy, train

from flagprompt import (
    load_task,
)
from samples import (
    MULTI,
    OFFICIAL,
    SINGLE,
    sentiment,
)


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
def test_adapet_learns(tiny, verbalizer):
    assert accuracy(train(tiny("bert", False), "adapet", sentiment(verbalizer=verbalizer), steps=120)) > 0.9


@pytest.mark.parametrize("name", ["copa", "wsc", "record"])
def test_adapet_takes_choice_tasks(tiny, write, name):
    rows = load_task(name).read(write("rows.jsonl", OFFICIAL[name][1]))
    assert train(tiny("roberta"), "adapet", load_task(name), rows).training["history"][0]["loss"] > 0
