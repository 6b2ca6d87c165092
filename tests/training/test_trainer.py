"""Each family learns, and the loop follows its options."""

import pytest

from flagprompt import Example, FlagpromptError, TrainingOptions, fit, load_run
from flagprompt.training.engine import StepResult
from flagprompt.training.local_engine import LocalEngine
from samples import MULTI, choice_rows, choice_task, probabilities, reviews, sentiment


@pytest.mark.parametrize("name", ["roberta", "gpt2", "t5", "flan", "glm"])
@pytest.mark.parametrize(
    ("task", "rows"),
    [(sentiment(), reviews()), (sentiment(verbalizer=MULTI), reviews()), (choice_task(), choice_rows())],
    ids=["single", "multi", "choice"],
)
def test_each_family_learns_its_rows(train, name, task, rows):
    predictor = train(name, task, rows, dropout=False, steps=50, batch_size=12, lr=5e-3)
    assert predictor.evaluate(rows).metrics["accuracy"] == 1


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("task", "rows"), [(sentiment(), reviews()), (choice_task(), choice_rows())], ids=["labels", "choice"]
)
def test_supervised_learns_its_rows_and_reloads(tiny, tmp_path, name, task, rows):
    options = TrainingOptions(steps=50, batch_size=12, lr=5e-3, save_dir=tmp_path)
    predictor = fit(task, rows, method="supervised", model=tiny(name, dropout=False), options=options)
    assert predictor.evaluate(rows).metrics["accuracy"] == 1
    assert probabilities(load_run(tmp_path), rows) == pytest.approx(probabilities(predictor, rows), abs=1e-6)


def test_the_seed_decides_the_result(train, weights):
    first, other, again = (weights(train(seed=seed)) for seed in (1, 2, 1))
    assert first.equal(again)
    assert not first.equal(other)


def test_drop_last_leaves_evaluation_whole(train):
    assert train(drop_last=True, dev=reviews(7)).training["dev"]["examples"] == 7


def test_a_rare_label_is_not_swamped(train):
    """The texts say nothing, so all that can be learnt is the prior."""
    rows = [Example({"text": "okay"}, label) for label in ["positive"] * 20 + ["negative"] * 2]
    balanced, plain = (
        train(rows=rows, dropout=False, steps=60, batch_size=22, lr=5e-3, balance=b) for b in (True, False)
    )
    assert probabilities(balanced, ["okay"])[0] == pytest.approx(0.48, abs=0.04)
    assert probabilities(plain, ["okay"])[0] == pytest.approx(2 / 22, abs=0.04)


def test_one_class_is_an_error(train, no_weights):
    with pytest.raises(FlagpromptError, match="has the label 'negative'; training needs at least two"):
        train(rows=reviews()[::2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stesp": 3}, "did you mean 'steps'"),
        ({"epochs": 2}, "steps or epochs"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"lr": float("nan")}, "must be a number"),
        ({"precision": "fp8"}, "unknown precision"),
        ({"best_metric": "f2", "dev": reviews()}, "unknown best_metric"),
        ({"resume": True}, "needs a save_dir"),
    ],
)
def test_bad_options_fail_before_any_weights_load(train, no_weights, settings, message):
    with pytest.raises(FlagpromptError, match=message):
        train(**settings)


def test_intervals_and_the_users_metric_pick_the_best_step(train, tmp_path):
    seen = []

    def peak_at_second(predictions, examples):
        seen.append([each.probabilities["positive"] for each in predictions])
        return float(len(seen) == 2)

    predictor = train(
        steps=7,
        dev=reviews(4),
        metrics={"peak": peak_at_second},
        best_metric="peak",
        eval_interval=2,
        log_interval=3,
        save_interval=2,
        save_dir=tmp_path,
    )
    history = predictor.training["history"]
    assert [entry["step"] for entry in history if "dev" in entry] == [2, 4, 6, 7]
    assert [entry["step"] for entry in history if "loss" in entry] == [3, 6, 7]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000004", "step-00000006"]
    assert predictor.training["kept_step"] == 4
    assert probabilities(load_run(tmp_path, predictor.options), reviews(4))[1::2] == pytest.approx(seen[1], abs=1e-6)
    assert seen[1] != pytest.approx(seen[3], abs=1e-4)


def test_skipped_steps_are_counted_until_they_are_too_many(train, monkeypatch):
    skips = iter([True, False, True, False, False, False] + [True] * 100)
    monkeypatch.setattr(LocalEngine, "step", lambda *_: StepResult(1.0, next(skips)))
    assert train().training["skipped_steps"] == 2
    for steps in (3, 60):
        with pytest.raises(FlagpromptError, match="fp16 overflowed"):
            train(steps=steps)
