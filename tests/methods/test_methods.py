"""PET, iPET, ADAPET, demonstrations, adapters and the search for label words."""

import gc
import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from flagprompt import (
    ClozeModel,
    Example,
    FlagpromptError,
    MethodOptions,
    PromptOptions,
    ScoringOptions,
    TrainingOptions,
    collate_strategy,
    fit,
    load_run,
    load_task,
)
from flagprompt.methods import label_words
from flagprompt.methods.pet import ipet, pet, teachers
from flagprompt.predictors.base import log_softmax
from flagprompt.training.local_engine import LocalEngine
from samples import (
    MULTI,
    OFFICIAL,
    SINGLE,
    as_csv,
    choice_rows,
    choice_task,
    probabilities,
    reviews,
    sentiment,
    two_patterns,
)

ROWS, TEXTS = reviews(12), [Example(row.fields) for row in reviews(36)[12:]]
EXACT = ScoringOptions(precision="fp32")


def train(model, method, task=None, rows=ROWS, unlabeled=(), dev=None, **given):
    given = {"steps": 2, "lr": 3e-3, "precision": "fp32"} | given
    groups = {"prompt": PromptOptions, "settings": MethodOptions, "options": TrainingOptions}
    options = {name: group.picked(given) for name, group in groups.items()}
    return fit(task or two_patterns(), rows, method=method, model=model, unlabeled=unlabeled, dev=dev, **options)


def accuracy(predictor, rows=ROWS):
    return predictor.evaluate(rows).metrics["accuracy"]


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


@pytest.mark.parametrize("verbalizer", [SINGLE, MULTI])
def test_adapet_learns(tiny, verbalizer):
    assert accuracy(train(tiny("bert", False), "adapet", sentiment(verbalizer=verbalizer), steps=120)) > 0.9


@pytest.mark.parametrize("name", ["copa", "wsc", "record"])
def test_adapet_takes_choice_tasks(tiny, write, name):
    rows = load_task(name).read(write("rows.jsonl", OFFICIAL[name][1]))
    assert train(tiny("roberta"), "adapet", load_task(name), rows).training["history"][0]["loss"] > 0


@pytest.mark.parametrize(
    ("name", "method", "given", "message"),
    [
        ("gpt2", "adapet", {}, "adapet needs a masked model"),
        ("t5", "pet", {"alpha": 1e-4, "unlabeled": TEXTS}, "language-model loss needs a masked model"),
        ("glm", "pet", {"student": "head", "unlabeled": TEXTS}, "no classification head"),
        ("bert", "pet", {}, "give --unlabeled"),
        ("bert", "ipet", {"pattern": 0, "unlabeled": TEXTS}, "two patterns"),
        ("bert", "finetune", {"temperature": 3}, "no use for --temperature; try --method pet"),
        ("bert", "supervised", {"demonstrations": 1}, "no use for --demonstrations"),
        ("bert", "finetune", {"demonstrations": 6, "max_length": 20}, "12 demonstrations within max_length 20"),
        ("bert", "finetune", {"lora_rank": 4}, "goes with peft lora"),
        ("bert", "adapet", {"task": load_task("stsb")}, "not for a regression task"),
    ],
)
def test_a_wrong_pairing_is_refused_before_any_weights_load(tiny, no_weights, name, method, given, message):
    with pytest.raises(FlagpromptError, match=message):
        train(tiny(name), method, **given)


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


@pytest.mark.parametrize("peft", ["lora", "ia3", "p-tuning"])
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "finetune") for name in ("roberta", "albert", "gpt2", "t5", "glm")), ("bert", "supervised")],
)
def test_an_adapter_learns_and_is_all_that_is_saved(tiny, tmp_path, name, method, peft):
    folder = tiny(name, False)
    predictor = train(folder, method, steps=16, batch_size=12, log_interval=1, peft=peft, lr=1e-2, save_dir=tmp_path)
    losses = [entry["loss"] for entry in predictor.training["history"]]
    assert losses[-1] < losses[0]
    [file] = tmp_path.glob("model-*/*")
    frozen = dict(ClozeModel.from_pretrained(folder).network.base_model.named_parameters())
    for key, weight in predictor.model.network.base_model.named_parameters():
        assert weight.requires_grad or weight.equal(frozen[key.replace(".base_layer", "")])
    assert all(
        any(mark in key for mark in ("lora", "ia3", "soft_prompt", "classifier", "pooler")) for key in load_file(file)
    )
    assert probabilities(load_run(tmp_path, EXACT), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-6)


def test_an_adapter_resumes_and_knows_its_model(tiny, tmp_path):
    base = shutil.copytree(tiny("bert"), tmp_path / "base")
    whole = train(base, "finetune", steps=6, peft="lora", save_interval=4, save_dir=tmp_path / "run")
    (tmp_path / "run/flagprompt.json").unlink()
    resumed = train(base, "finetune", steps=6, peft="lora", save_interval=4, save_dir=tmp_path / "run", resume=True)
    assert probabilities(resumed, ROWS).tolist() == probabilities(whole, ROWS).tolist()
    shutil.copy(tiny("bert", False) / "config.json", base)
    with pytest.raises(FlagpromptError, match="trained on other weights"):
        load_run(tmp_path / "run")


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
