"""The search for label words."""

import itertools
import json

import numpy as np
import pytest
from fitting import ROWS, TEXTS, accuracy, train

from flagprompt import (
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    TrainingOptions,
    load_task,
)
from flagprompt.methods import label_words
from flagprompt.predictors.base import log_softmax
from samples import (
    as_csv,
    sentiment,
)


def test_petal_follows_the_likelihood_ratio():
    truth, logs = np.array([0, 0, 0, 1, 1]), log_softmax(np.random.default_rng(0).normal(size=(5, 40)) * 2)

    def ratio(label, word):
        odds = [np.exp(row[word]) / (1 - np.exp(row[word])) for row in logs]
        weights = [np.sum(truth != label) / np.sum(truth == label) if each == label else -1 for each in truth]
        return np.dot(weights, np.log(odds))

    assert label_words.petal(logs, truth, 3) == [
        sorted(range(40), key=lambda w: -ratio(label, w))[:3] for label in (0, 1)
    ]


def test_lm_bff_finds_the_most_accurate_words():
    truth, logs = np.arange(12) % 3, log_softmax(np.random.default_rng(0).normal(size=(12, 8)))

    def right(words):
        return np.sum(logs[:, list(words)].argmax(axis=1) == truth)

    found = [right(word for [word] in way) for way in label_words.lm_bff(logs, truth, 5)]
    assert found == sorted(map(right, itertools.permutations(range(8), 3)), reverse=True)[:5]


@pytest.mark.parametrize(("method", "pvps"), [("petal", 1), ("lm-bff", 2)])
def test_the_search_writes_a_task_file(tiny, cli, write, tmp_path, method, pvps):
    trained = train(tiny("roberta", False), "finetune", sentiment(), steps=60, save_dir=tmp_path / "run")
    rows, out, model = write("rows.csv", as_csv(ROWS)), tmp_path / "found.toml", next(tmp_path.glob("run/model-*"))
    command = ["search", "--train", rows, "--model", model, "--method", method, "--count", 2, "--out", out]
    cli(*command)
    assert len(load_task(out).pvps) == pvps
    result = json.loads(
        cli("evaluate", "--task", out, "--model", model, "--data", rows, "--no-calibrate", "--json").out
    )
    assert (
        result["metrics"]["accuracy"] >= min(accuracy(trained), 0.9) if method == "lm-bff" else result["examples"] == 12
    )
    assert "--overwrite" in cli(*command, fails=True).err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": PromptOptions(calibrate=True)}, "no use for --calibrate"),
        ({"prompt": PromptOptions(calibrate=False)}, "no use for --calibrate"),
        ({"options": ScoringOptions(rank_timeout=5)}, "no use for --rank-timeout"),
        ({"options": TrainingOptions(steps=5)}, "no use for --steps"),
        ({"method": "lmbff"}, "did you mean 'lm-bff'"),
        ({"count": 0}, "at least 1"),
    ],
)
def test_the_search_refuses_what_it_has_no_use_for(tiny, no_weights, given, message):
    with pytest.raises(FlagpromptError, match=message):
        label_words.search_label_words(sentiment(), ROWS, model=tiny("bert"), **given)


def test_a_blank_label_does_not_narrow_the_search(tiny):
    clean, with_blank = (
        label_words.search_label_words(sentiment(), rows, model=tiny("bert")) for rows in (ROWS, [*ROWS, TEXTS[0]])
    )
    assert clean == with_blank
