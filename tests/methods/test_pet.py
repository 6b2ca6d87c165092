"""PET and iPET."""

import gc
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import transformers
from fitting import EXACT, ROWS, TEXTS, accuracy, train

from flagprompt import Example, FlagpromptError, Task, TrainingOptions, fit, load_run, load_task
from flagprompt.methods import distillation
from flagprompt.methods.pet import ipet, no_labels, pet, teachers
from flagprompt.training import Trainer
from flagprompt.training.local_engine import LocalEngine
from samples import (
    MULTI,
    SINGLE,
    TASK,
    as_csv,
    choice_rows,
    choice_task,
    probabilities,
    reviews,
    sentiment,
    two_patterns,
)

FLIPPED = [replace(row, label=other.label) for row, other in zip(ROWS, ROWS[::-1], strict=True)]


@pytest.fixture(autouse=True, scope="module")
def quick_collection():
    """PET collects garbage after each model, which is slow among all that other tests have loaded."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def trainings(monkeypatch):
    """Each training's pattern and rows, in order."""
    seen, real = [], Trainer.train

    def watched(self, model, rows, *more, collate_fn, **named):
        seen.append((collate_fn.pvp.pattern, rows))
        return real(self, model, rows, *more, collate_fn=collate_fn, **named)

    monkeypatch.setattr(Trainer, "train", watched)
    return seen


def grown(labelled, unlabeled, scores):
    quotas = ipet.quotas_of(sentiment(), labelled, growth=5, generation=1)
    return ipet.pseudo_labelled(sentiment(), unlabeled, scores, quotas, ipet.predicted_rows, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("method", "kind", "extra"),
    [("pet", "cloze", {"alpha": 0.01}), ("ipet", "head", {"generations": 2, "growth": 2, "student_steps": 60})],
)
def test_the_student_learns_and_is_all_that_stays(tiny, tmp_path, method, kind, extra):
    task = two_patterns(MULTI if method == "pet" else SINGLE)
    unlabeled = [Example(row.fields) for row in ROWS]
    given = {"steps": 60, "save_dir": tmp_path, "student": "head" if kind == "head" else None, **extra}
    predictor = train(tiny("bert", False), method, task, unlabeled=unlabeled + TEXTS[:2], **given)
    assert (predictor.model.kind, accuracy(load_run(tmp_path))) == (kind, 1)
    assert (predictor.training["kept_stage"], predictor.training["kept_step"]) == (
        "student",
        80 if kind == "cloze" else 60,
    )
    assert predictor.training["stages"][-1]["fidelity"] > 0.9
    assert load_run(tmp_path).temperature.value > 1
    assert predictor.evaluate(reviews(14)).trained_on == len(ROWS)
    assert [path.name for path in tmp_path.rglob("model.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("peft", [None, "p-tuning"])
def test_the_student_has_the_heaviest_teachers_pattern_and_all_the_rows(tiny, tmp_path, monkeypatch, trainings, peft):
    monkeypatch.setattr(teachers.Teachers, "_weight", lambda self, index: [0.4, 0.6][index])
    student = train(tiny("bert"), "pet", unlabeled=TEXTS[:4], student_steps=1, peft=peft, save_dir=tmp_path)
    assert [(pattern.split()[1], len(rows)) for pattern, rows in trainings] == [
        ("It", 12),
        ("Overall", 12),
        ("Overall", 16),
    ]
    assert probabilities(load_run(tmp_path, EXACT), ROWS) == pytest.approx(probabilities(student, ROWS), abs=1e-6)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_student_that_has_not_learned_gives_way_to_the_teacher_that_is_best_on_dev(
    tiny, tmp_path, monkeypatch, caplog, is_saved
):
    """The second pattern is taught the wrong labels, and has all the weight. The student is then taught nothing."""
    rows_of = teachers.Teachers._rows
    monkeypatch.setattr(teachers.Teachers, "_rows", lambda self, index: FLIPPED if index else rows_of(self, index))
    monkeypatch.setattr(teachers.Teachers, "_weight", lambda self, index: float(index))
    monkeypatch.setattr(distillation, "with_default_schedule", lambda options, *_: replace(options, steps=1))
    given = {"steps": 60, "dev": ROWS[:4], "save_dir": tmp_path if is_saved else None}
    predictor = train(tiny("bert", False), "pet", unlabeled=TEXTS[:8], **given)
    assert "hasn't learned its soft labels" in caplog.text
    assert "the run is teacher 1 instead" in caplog.text
    for each in [predictor, *([load_run(tmp_path)] if is_saved else [])]:
        assert (each.training["kept_stage"], each.training["settings"]["method"]) == ("teacher 1", "pet")
        assert each.training["dev"]["metrics"] == each.training["stages"][0]["dev"]
        assert accuracy(each) == 1


def test_a_student_that_the_user_set_is_kept_with_a_warning(tiny, caplog):
    predictor = train(tiny("bert", False), "pet", unlabeled=TEXTS[:8], student="head", student_steps=1)
    assert (predictor.training["kept_stage"], predictor.training["kept_step"]) == ("student", 1)
    assert "it is kept, as its options were given" in caplog.text


def test_each_stage_is_measured_on_rows_that_decide_nothing(tiny, tmp_path, monkeypatch, caplog):
    def run(**more):
        options = TrainingOptions(steps=30, lr=3e-3, precision="fp32")
        given = {"unlabeled": TEXTS[:6], "student_steps": 2, "options": options}
        return fit(two_patterns(), ROWS, method="pet", model=tiny("bert", False), **given, **more)

    rows = [*ROWS[:5], *FLIPPED[5:7], Example({"text": " "}, "positive"), Example({"text": " "}, "negative")]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pet, "distil", lambda *_, **__: 1 / 0)
        run(report_on=rows, save_dir=tmp_path)
    predictor = run(report_on=rows, save_dir=tmp_path, resume=True)
    stages = {stage["name"]: stage for stage in load_run(tmp_path).training["stages"]}
    assert list(stages) == ["teacher 1", "teacher 2", "ensemble", "student"]
    assert stages["student"]["reported"] == predictor.evaluate(rows).metrics
    teacher = train(tiny("bert", False), "finetune", pattern=1, steps=30)
    assert stages["teacher 2"]["reported"] == teacher.evaluate(rows).metrics
    assert (stages["ensemble"]["fidelity"], stages["ensemble"]["dev"]) == (pytest.approx(1), None)
    assert "reported accuracy" in caplog.text
    assert probabilities(run(), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-6)
    assert run(report_on=rows, save_dir=tmp_path, resume=True).training["stages"] == list(stages.values())
    assert run(report_on=ROWS, save_dir=tmp_path, resume=True).training["stages"][0]["reported"] is None
    with pytest.raises(FlagpromptError, match="no stages to measure"):
        fit(two_patterns(), ROWS, method="finetune", model=tiny("bert"), report_on=rows)


def test_a_student_that_was_stopped_in_format_1_goes_on_as_a_head(tiny, tmp_path, monkeypatch):
    def run(**more):
        given = {"student_steps": 3, "save_interval": 1, "save_dir": tmp_path}
        return train(tiny("bert"), "pet", sentiment(), unlabeled=TEXTS[:4], **given, **more)

    def as_then(teachers, scores, report, earlier):
        return pet._resume_student_of_format_1(teachers, scores, earlier)

    with monkeypatch.context() as patch:
        patch.setattr(pet, "_student_or_teacher", as_then)
        expected = distillation.raw_scores(run(), ROWS)
    (tmp_path / "flagprompt.json").unlink()
    progress = tmp_path / "checkpoints/step-00000003/progress.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"format": 1}))
    resumed = run(resume=True)
    assert (resumed.model.kind, resumed.temperature) == ("head", None)
    assert distillation.raw_scores(resumed, ROWS) == pytest.approx(expected, abs=1e-6)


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
    [row] = distillation.with_soft_labels(sentiment(), TEXTS[:1], teachers.ensemble_of(scores).scores, temperature=2)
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
    rows = grown(labelled, TEXTS, scores)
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
    rows = grown(ROWS[:3], TEXTS, scores)
    assert Counter(row.label for row in rows) == {"negative": 8, "positive": 4}
    assert {TEXTS.index(Example(row.fields)) for row in rows if row.label == "positive"} == {20, 21, 22, 23}
    assert len({row.digest() for row in rows}) == 12
    for count in (1, 2, 3):  # too few rows to go round, and a probability that rounds to 0
        rows = grown(ROWS[:3], TEXTS[:count], np.array([[0, -1e9]] * count))
        assert Counter(row.label for row in rows) == {"negative": 8, "positive": 4}


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("ipet", {"teacher_share": 0.5}, "teacher_share has no effect"),
        ("ipet", {"growth": 1.01}, "adds no row"),
        ("pet", {"eval_interval": 1}, "eval_interval needs dev rows"),
        ("pet", {"best_metric": "loss"}, "best_metric needs dev rows"),
        ("pet", {"best_metric": "lost", "dev": ROWS}, "unknown best_metric"),
        ("pet", {"drop_last": True, "batch_size": 13}, "drop_last leaves nothing"),
        ("ipet", {"rows": [], "drop_last": True, "batch_size": 11}, "drop_last leaves nothing"),
        ("ipet", {"rows": [], "generations": 2, "growth": 3}, "growth has no effect"),
        ("ipet", {"rows": [], "growth": 1.01}, "adds no row"),
        ("ipet", {"rows": [], "task": choice_task()}, "needs labelled rows for a choice task"),
        ("ipet", {"rows": TEXTS}, "has no labelled rows"),
        ("pet", {"rows": []}, "has no labelled rows"),
    ],
)
def test_pet_refuses_a_useless_option_before_any_teacher(tiny, no_weights, method, given, message):
    with pytest.raises(FlagpromptError, match=message):
        train(tiny("bert"), method, unlabeled=TEXTS[:4], **given)


def test_a_stopped_jobs_teachers_are_deleted_only_on_overwrite(tiny, tmp_path, monkeypatch):
    def run(**extra):
        return train(tiny("bert"), "pet", sentiment(), unlabeled=TEXTS, student_steps=1, save_dir=tmp_path, **extra)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pet, "distil", lambda *_, **__: 1 / 0)
        run()
    for extra, message in [({}, "go on with --resume"), ({"resume": True, "seed": 1}, "other settings")]:
        with pytest.raises(FlagpromptError, match=message):
            run(**extra)
    assert len(list(tmp_path.rglob("generation-*.safetensors"))) == 1
    assert run(overwrite=True).training["kept_step"] == 1


def test_with_no_labels_the_first_rows_come_from_each_labels_hundred_likeliest():
    task = Task(name="three", fields=("text",), labels=("a", "b", "c"))
    texts = [Example({"text": str(index)}) for index in range(1200)]
    # Every row is predicted to be an a. Later rows are likelier to be a b, and earlier ones a c.
    scores = np.array([[9, index / 600, -index / 600] for index in range(1200)])
    quotas = [ipet.quotas_of(task, [], growth=5, generation=number) for number in (1, 2, 3)]
    assert [list(each.values()) for each in quotas] == [[4, 3, 3], [17, 17, 16], [84, 83, 83]]
    drawn = {"a": set(), "b": set(), "c": set()}
    generator = np.random.default_rng(0)
    for _ in range(400):
        rows = ipet.pseudo_labelled(task, texts, scores, quotas[0], no_labels.likeliest_rows, generator)
        assert Counter(row.label for row in rows) == quotas[0]
        for row in rows:
            drawn[row.label].add(int(row.fields["text"]))
    assert (drawn["b"], drawn["c"]) == (set(range(1100, 1200)), set(range(100)))
    assert no_labels.likeliest_rows(scores[:120], {0: 4, 1: 3, 2: 3})[1] == list(range(119, 109, -1))
    many = Task(name="many", fields=("text",), labels=tuple(range(12)))
    assert set(no_labels.even_quotas(many, 1).values()) == {1}


def test_ipet_trains_with_no_labels_from_the_command_line(cli, tiny, write, tmp_path, trainings):
    words = ["train", "--task", write("task.toml", TASK), "--unlabeled", write("texts.csv", as_csv(reviews(24)))]
    words += ["--model", tiny("bert"), "--steps", 1, "--out", tmp_path / "run"]
    assert "give --train" in cli(*words, "--method", "finetune", fails=True).err
    words += ["--method", "ipet", "--repetitions", 2, "--student-steps", 1]
    assert "--shots" in cli(*words, "--shots", 2, fails=True).err
    cli(*words)
    assert [len(rows) for _, rows in trainings] == [10, 10, 50, 50, 24]
    assert Counter(row.label for row in trainings[2][1]) == {"negative": 25, "positive": 25}
    run = load_run(tmp_path / "run")
    assert (run.training["teacher_weights"], run.trained_rows) == ([1, 1], frozenset())


@pytest.mark.slow
def test_a_real_student_is_as_accurate_as_its_ensemble(data, all_threads):
    task, folder = load_task("trec"), data / "fewshot/trec"
    unlabeled, pool = task.read(folder / "unlabeled.csv", with_labels=False)[:200], task.read(folder / "pool.csv")[:500]
    given = {"model": "distilbert/distilroberta-base", "steps": 30, "unlabeled": unlabeled, "report_on": pool}
    training = fit(task, task.read(folder / "train-2.csv"), method="pet", **given).training
    ensemble, student = (stage["reported"]["accuracy"] for stage in training["stages"][-2:])
    assert training["kept_stage"] == "student"
    assert student > max(0.6, ensemble - 0.03)
