"""PET and iPET."""

import gc
from collections import Counter

import numpy as np
import pytest
import transformers
from fitting import ROWS, TEXTS, accuracy, train

from flagprompt import (
    Example,
    FlagpromptError,
    load_run,
)
from flagprompt.methods.pet import ipet, pet, teachers
from flagprompt.training.local_engine import LocalEngine
from samples import (
    MULTI,
    SINGLE,
    choice_rows,
    choice_task,
    probabilities,
    reviews,
    sentiment,
    two_patterns,
)


@pytest.mark.parametrize(("method", "extra"), [("pet", {"alpha": 0.01}), ("ipet", {"generations": 2, "growth": 2})])
def test_the_student_learns_what_only_its_teachers_saw(tiny, tmp_path, method, extra):
    task = two_patterns(MULTI if method == "pet" else SINGLE)
    unlabeled = [Example(row.fields) for row in ROWS]
    given = {"steps": 60, "student_steps": 60, "save_dir": tmp_path, **extra}
    predictor = train(tiny("bert", False), method, task, unlabeled=unlabeled + TEXTS[:2], **given)
    assert (predictor.model.kind, accuracy(load_run(tmp_path))) == ("head", 1)
    assert predictor.evaluate(reviews(14)).trained_on == len(ROWS)
    assert [path.name for path in tmp_path.rglob("model.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("method", ["pet", "ipet"])
@pytest.mark.parametrize("name", ["gpt2", "t5", "glm"])
def test_pet_takes_choice_tasks_and_every_family(tiny, name, method):
    rows = choice_rows()
    extra = {"generations": 2} if method == "ipet" else {}
    predictor = train(tiny(name), method, choice_task(), rows, rows * 2, repetitions=2, student_steps=2, **extra)
    assert (predictor.model.kind, len(predictor.training["teacher_weights"])) == ("cloze", 2)
    assert predictor.training["history"][0]["loss"] > 0


def test_soft_labels_are_the_weighted_mean_of_the_scores_at_a_temperature(tiny):
    scores = [
        teachers.TeacherScores(np.array([[4.0, 0.0]]), 0.75),
        teachers.TeacherScores(np.array([[0.0, 4.0]]), 0.25),
    ]
    [row] = pet.with_soft_labels(sentiment(), TEXTS[:1], teachers.ensemble_scores(scores), temperature=2)
    assert row.soft_label == pytest.approx((np.e / (1 + np.e), 1 / (1 + np.e)))
    before = [
        accuracy(train(tiny("bert"), "zero-shot", pattern=n, calibrate=False, steps=None, lr=None), ROWS[:7])
        for n in (0, 1)
    ]
    assert (
        train(tiny("bert"), "pet", rows=ROWS[:7], unlabeled=TEXTS, student_steps=1).training["teacher_weights"]
        == before
    )


def test_ipets_sets_grow_with_their_labels_shares_kept():
    labelled = [*ROWS[:2], ROWS[2]]  # two negative, one positive
    scores = np.array([[3.0, 0.0]] * 20 + [[0.0, 3.0]] * 3 + [[0.01, 0.0]])
    rows = ipet.pseudo_labelled(sentiment(), labelled, TEXTS, scores, 5, np.random.default_rng(0))
    assert Counter(row.label for row in rows) == {"negative": 8, "positive": 4}
    assert {row.digest() for row in rows if row.label == "positive"} == {row.digest() for row in TEXTS[20:23]}
    assert len({row.digest() for row in rows if row.label == "negative"}) == 8


def test_pet_holds_one_model_at_a_time_and_resumes(tiny, tmp_path, monkeypatch):
    step, alive, stop_at = LocalEngine.step, [], [5]
    gc.collect()
    others = sum(type(each) is transformers.BertModel for each in gc.get_objects())

    def watched(*arguments):
        alive.append(sum(type(each) is transformers.BertModel for each in gc.get_objects()) - others)
        if len(alive) in stop_at:
            raise KeyboardInterrupt
        return step(*arguments)

    def run(folder, **extra):
        return train(
            tiny("bert"), "pet", unlabeled=TEXTS, steps=3, student_steps=2, save_dir=tmp_path / folder, **extra
        )

    monkeypatch.setattr(LocalEngine, "step", watched)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    assert set(alive) == {1}
    resumed = probabilities(run("broken", resume=True), ROWS)
    assert len(alive) == 5 + 3 + 2  # the first teacher was not trained again
    assert probabilities(run("whole"), ROWS) == pytest.approx(resumed, abs=1e-6)
    steps = len(alive)
    run("whole", resume=True)
    with pytest.raises(FlagpromptError, match=r"other settings \(temperature"):
        run("whole", temperature=3)
    assert len(alive) == steps


@pytest.mark.parametrize(("method", "extra"), [("pet", {}), ("ipet", {"generations": 2})])
def test_jobs_with_other_seeds_share_no_teacher(tiny, monkeypatch, method, extra):
    def seeds_at(seed):
        seen = []
        monkeypatch.setattr(LocalEngine, "step", lambda self, *more: seen.append(more[-1]) or step(self, *more))
        given = {"steps": 1, "student_steps": 1, "repetitions": 3, "seed": seed, **extra}
        train(tiny("bert"), method, sentiment(), unlabeled=TEXTS[:4], **given)
        return set(seen)

    step = LocalEngine.step
    first, second = seeds_at(0), seeds_at(1)
    assert (len(first), len(second), first & second) == (3, 3, set())


def test_ipet_keeps_the_share_of_a_label_that_is_never_predicted():
    scores = np.array([[3.0, index / 10] for index in range(24)])
    rows = ipet.pseudo_labelled(sentiment(), ROWS[:3], TEXTS, scores, 5, np.random.default_rng(0))
    assert Counter(row.label for row in rows) == {"negative": 8, "positive": 4}
    assert {TEXTS.index(Example(row.fields)) for row in rows if row.label == "positive"} == {20, 21, 22, 23}
    assert len({row.digest() for row in rows}) == 12
    for count in (1, 2, 3):  # too few rows to go round, and a probability that rounds to 0
        rows = ipet.pseudo_labelled(
            sentiment(), ROWS[:3], TEXTS[:count], np.array([[0, -1e9]] * count), 5, np.random.default_rng(0)
        )
        assert Counter(row.label for row in rows) == {"negative": 8, "positive": 4}


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("ipet", {"teacher_share": 0.5}, "teacher_share has no effect"),
        ("ipet", {"growth": 1.01}, "adds no row"),
        ("pet", {"eval_interval": 1}, "eval_interval needs dev rows"),
        ("pet", {"best_metric": "loss"}, "best_metric needs dev rows"),
        ("pet", {"best_metric": "lost", "dev": ROWS}, "unknown best_metric"),
        ("pet", {"drop_last": True}, "drop_last leaves nothing"),
    ],
)
def test_pet_refuses_a_useless_option_before_any_teacher(tiny, no_weights, method, given, message):
    with pytest.raises(FlagpromptError, match=message):
        train(tiny("bert"), method, unlabeled=TEXTS[:4], **given)


def test_a_stopped_jobs_teachers_are_deleted_only_on_overwrite(tiny, tmp_path, monkeypatch):
    def run(**extra):
        return train(tiny("bert"), "pet", sentiment(), unlabeled=TEXTS, student_steps=1, save_dir=tmp_path, **extra)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pet, "with_soft_labels", lambda *_: 1 / 0)
        run()
    for extra, message in [({}, "go on with --resume"), ({"resume": True, "seed": 1}, "other settings")]:
        with pytest.raises(FlagpromptError, match=message):
            run(**extra)
    assert len(list(tmp_path.rglob("generation-*.safetensors"))) == 1
    assert run(overwrite=True).training["kept_step"] == 1
