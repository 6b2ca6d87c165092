"""The method auto. Tiny random models tell words apart, which is all that its logic needs."""

import csv
import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from flagprompt import (
    AutoOptions,
    DoubtOptions,
    Example,
    FlagpromptError,
    builtin_tasks,
    fit,
    from_labels,
    load_run,
    load_task,
    read_labelled,
    rows_to_label,
)
from flagprompt.cloze import InputForm
from flagprompt.cloze.default_patterns import written_pvps
from flagprompt.methods.auto import learning, ridge
from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors.head import Head
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks.data.infer_task import new_task, with_columns
from samples import OFFICIAL, TICKETS, TOPICS, as_csv, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK = new_task(list(TOPICS))


def accuracy(predictor, rows):
    return predictor.evaluate(rows).metrics["accuracy"]


def probabilities(predictor, rows):
    return np.array([list(each.probabilities.values()) for each in predictor.predict(rows)])


def models_of(predictor):
    return [part.model.source.name for part in predictor.parts]


@pytest.mark.parametrize("model", [None, "roberta", "gpt2", "chat", "t5", "glm", "deberta"])
def test_it_learns_and_comes_back_the_same(tiny, tmp_path, model):
    predictor, test = fit(TASK, topical(36), model=model and tiny(model)), topical(60, seed=1)
    assert accuracy(predictor, test) > (0.9 if model is None else 0.5)
    predictor.save(tmp_path / "run")
    assert load_run(tmp_path / "run").predict(test) == predictor.predict(test)


def test_the_rows_order_changes_nothing():
    rows, test = topical(24), topical(9, seed=1)
    assert probabilities(fit(TASK, rows), test) == pytest.approx(probabilities(fit(TASK, rows[::-1]), test), abs=1e-6)


def test_labels_that_follow_nothing_get_an_estimate_at_chance_even_if_rows_repeat():
    labels = random.Random(0).choices(list(TOPICS), k=90)
    rows = [Example(row.fields, label) for row, label in zip(topical(90), labels, strict=True)]
    predictor = fit(TASK, rows * 3)
    estimate = predictor.training["estimate"]
    assert estimate["low"] < 1 / 3 < estimate["high"] < 0.55
    assert probabilities(predictor, topical(60, seed=1)).max(axis=1).mean() < 0.5


def test_the_estimate_and_the_probabilities_hold_on_new_rows():
    predictor, test = fit(TASK, topical(90, noise=0.6)), topical(600, seed=1, noise=0.6)
    estimate, measured = predictor.training["estimate"], accuracy(predictor, test)
    assert 0.5 < estimate["low"] < measured < estimate["high"] < 1
    assert probabilities(predictor, test).max(axis=1).mean() == pytest.approx(measured, abs=0.08)


@pytest.mark.parametrize(
    "names", [[0, 1, 2], ["label_1", "label_2", "label_3"], ["体", "é", "ü"], ["food", "number", "pet"]]
)
def test_names_may_say_nothing_or_mislead(names):
    def renamed(rows):
        return [Example(row.fields, names[list(TOPICS).index(row.label)]) for row in rows]

    assert accuracy(fit(new_task(names), renamed(topical(36))), renamed(topical(60, seed=1))) > 0.9


@pytest.mark.parametrize("counts", [(20, 2, 20), (20, 1, 8), (1, 1, 1)])
def test_a_rare_label_is_still_predicted(counts):
    rows = [row for label, count in zip(TOPICS, counts, strict=True) for row in topical(count, labels=[label])]
    predictor = fit(TASK, rows)
    assert accuracy(predictor, topical(40, seed=1, labels=[list(TOPICS)[1]])) > 0.4
    assert (predictor.training["estimate"] is None) == (max(counts) == 1)


def test_more_rows_help_past_the_pilot_and_the_exact_regression(monkeypatch):
    monkeypatch.setattr(learning, "_PILOT_ROWS", 60)
    monkeypatch.setattr(ridge, "MOST_CENTRES", 100)
    test = topical(300, seed=1, noise=0.6)
    few, many = (fit(TASK, topical(count, noise=0.6)) for count in (12, 700))
    assert accuracy(many, test) > accuracy(few, test) + 0.05
    assert many.training["estimate"]["rows"] > 650


def test_held_out_scores_are_those_of_a_kernel_ridge_without_the_fold():
    from sklearn.kernel_ridge import KernelRidge

    folds = Folds.stratified(TASK, topical(30))
    feature = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
    term, held_out, _ = ridge.fit_ridge(Windowed.whole(feature), folds, is_embedding=True)
    inputs, targets, fold = term.scaled(feature), folds.targets.toarray() - 1 / 3, folds.numbers == 0
    reference = KernelRidge(alpha=0.1, kernel="rbf", gamma=1)
    assert held_out[fold] == pytest.approx(reference.fit(inputs[~fold], targets[~fold]).predict(inputs[fold]), abs=0.01)
    assert term.scores(Windowed.whole(feature)) == pytest.approx(
        reference.fit(inputs, targets).predict(inputs), abs=0.01
    )


def test_many_labels_leave_out_the_language_model(tiny):
    names = [f"{first} {second}" for first in TOPICS["pet"] + TOPICS["food"] for second in TOPICS["number"]]
    rows = [Example({"text": f"{name} {ending}"}, name) for name in names for ending in ("so", "and", "or")]
    assert str(tiny("flan")) not in models_of(fit(new_task(names), rows))


def test_unlabeled_rows_teach_an_encoder_where_that_helps():
    rows, unlabeled = topical(12, noise=0.3), [Example(row.fields) for row in topical(400, seed=2, noise=0.3)]
    plain, taught = (fit(TASK, rows + extra, auto=AutoOptions(fast=True)) for extra in ([], unlabeled))
    test = topical(300, seed=1, noise=0.3)
    assert "self-trained on" in str(taught.training["chose"])
    assert taught.evaluate(test).loss < plain.evaluate(test).loss


def test_multi_label(tmp_path):
    def rows(count, seed):
        halves = zip(topical(count, seed), random.Random(seed).sample(topical(count, seed + 9), count), strict=True)
        return [
            Example(
                {"text": f"{a.fields['text']} {b.fields['text']}"}, tuple(t for t in TOPICS if t in (a.label, b.label))
            )
            for a, b in halves
        ]

    predictor = fit(new_task(list(TOPICS), is_multi=True), rows(90, 0))
    assert predictor.evaluate(rows(60, 1)).metrics["micro_f1"] > 0.9
    assert {len(each.label) for each in predictor.predict(rows(60, 1))} >= {1, 2}
    estimate = predictor.training["estimate"]
    assert (estimate["metric"], estimate["low"] <= estimate["value"] <= estimate["high"]) == ("micro_f1", True)


def test_pairs():
    def rows(count, seed):
        halves = zip(topical(count, seed), random.Random(seed).sample(topical(count, seed + 9), count), strict=True)
        return [Example({"first": a.fields["text"], "second": b.fields["text"]}, a.label == b.label) for a, b in halves]

    assert accuracy(fit(new_task([False, True], is_pair=True), rows(90, 0)), rows(90, 1)) > 0.85


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("sst5", "rte", "stsb", "copa", "wsc") else pytest.mark.slow)
        for name in builtin_tasks()
    ],
)
def test_every_task_runs(cli, write, tmp_path, name):
    rows = write(f"train.{OFFICIAL[name][0]}", OFFICIAL[name][1])
    assert "chose " in cli("train", "--task", name, "--train", rows, "--out", tmp_path / "run").out
    evaluation = json.loads(cli("evaluate", "--run", tmp_path / "run", "--data", rows, "--json").out)
    assert list(evaluation["metrics"]) == list(load_task(name).metrics)


def test_rows_of_a_held_out_label_fit_none():
    known = list(TOPICS)[:2]
    predictor = fit(new_task(known), topical(60, labels=known))
    flagged = [
        np.mean(
            [each.doubt == "fits none" for each in predictor.predict([row.fields for row in topical(100, 1, labels)])]
        )
        for labels in (known, list(TOPICS)[2:])
    ]
    assert flagged[0] < 0.08 < 0.8 < flagged[1]


@pytest.mark.parametrize("rows", [12, 24, 48, 500])
def test_about_three_rows_in_a_hundred_that_do_fit_are_flagged(rows):
    generator, flagged = np.random.default_rng(0), []
    for _ in range(300):
        held_out, new = (-generator.gamma(4, size=count) for count in (rows, 200))
        head = Head({}, np.zeros(2), ood_weights=np.ones(1), held_out_ood_scores=np.sort(held_out) + 100)
        scores = np.stack([new + 100, -new - 100], axis=1)  # whose top score's margin is `new + 100`
        flagged.append(np.mean(head.p_values({}, scores) < DoubtOptions().min_fit))
    assert 0.015 < np.mean(flagged) < 0.045


def test_written_patterns():
    def written(labels, column="label", **descriptions):
        task = with_columns(new_task(labels), [], [column]).described(descriptions)
        return written_pvps(task, InputForm(instruction=True))

    [pvp] = written(["card_lost", "topUpFailed", "{mask}"])
    assert pvp.pattern.endswith("Options: card lost, top up failed, {{mask}} {mask}")
    [pvp] = written(["ham", "spam"], ham="normal message", spam="an advert that nobody asked for")
    assert pvp.verbalizer == {"ham": "normal message", "spam": "spam"}
    assert "spam (an advert that nobody asked for)" in pvp.pattern
    assert written([0, 1]) == written(["A", "B"]) == written(["class 1", "class 2"]) == []
    [pvp] = written([0, 1], "is_spam")
    assert ("Is this spam?" in pvp.pattern, pvp.verbalizer) == (True, {"0": "no", "1": "yes"})


def test_with_no_examples_the_names_decide(tiny):
    predictor = from_labels(new_task(["cat", "food", "three"]), auto=AutoOptions(fast=True))
    assert [each.label for each in predictor.predict(["food", "three", "cat"])] == ["food", "three", "cat"]
    several = from_labels(new_task([*TOPICS["number"], "cat", "food"], is_multi=True), auto=AutoOptions(fast=True))
    assert several.predict(["cat"])[0].label == ("cat",)
    with pytest.raises(FlagpromptError, match="--describe"):
        from_labels(new_task([0, 1]))


def test_rows_to_label_are_the_close_calls():
    rows = topical(30)
    predictor = fit(TASK, rows)
    clear = [Example(row.fields) for row in topical(60, seed=1)]
    mixed = [Example({"text": f"{a.fields['text']} {b.fields['text']}"}) for a, b in pairwise(clear[:10])]
    picked = [row for row, _ in rows_to_label(predictor, [*rows, *clear, *mixed, *mixed], count=5)]
    assert len({row.digest() for row in picked}) == 5
    assert sum(row in mixed for row in picked) >= 4


def test_the_spreadsheet_commands(cli, tiny, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("train.csv", as_csv(topical(36, labels=["pet", "food"])) + "the cat food,\n")
    write("inbox.csv", "id,message,label\n1,cat dog dog cat,old\n2,one two three four five,old\n")
    out = cli("train", "--train", "train.csv", "--out", "run").out
    assert "chose " in out
    assert "estimated accuracy: " in out
    cli("predict", "--run", "run", "--data", "inbox.csv", "--out", "sorted.csv", "--abstain")
    found = list(csv.DictReader((tmp_path / "sorted.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["id"], row["prediction"], row["doubt"]) for row in found] == [("1", "pet", ""), ("2", "", "fits none")]
    lines = cli("predict", "--labels", "pet, food,other", "--data", "inbox.csv").out.splitlines()
    assert [list(json.loads(line)["probabilities"]) for line in lines] == [["pet", "food", "other"]] * 2
    assert (
        cli("suggest", "--run", "run", "--data", "train.csv").out.splitlines()[1].startswith("line 38,the cat food,,")
    )
    assert "unknown label 'old'" in cli("evaluate", "--run", "run", "--data", "inbox.csv", fails=True).err
    assert "other settings" in cli("train", "--train", "train.csv", "--out", "run", "--fast", fails=True).err
    cli(
        "train",
        "--train",
        "train.csv",
        "--out",
        "run",
        "--method",
        "finetune",
        "--model",
        tiny("roberta"),
        "--steps",
        1,
        "--overwrite",
    )
    assert not list(tmp_path.glob("run/head-*"))


def test_an_evaluation_can_be_acted_on(cli, write, tmp_path):
    fit(TASK, topical(36)).save(tmp_path / "run")
    rows = write("test.csv", "text,label\ncat dog cat,pet\nfood rain,food\ndog dog cat dog,food\n")
    command = ["evaluate", "--run", tmp_path / "run", "--data", rows]
    result = json.loads(cli(*command, "--json", "--confusion", tmp_path / "a.png").out)
    assert result["confusion"] == [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert result["classes"][0] == {"label": "pet", "rows": 1, "precision": 0.5, "recall": 1.0, "f1": 2 / 3}
    assert [(each["place"][-6:], each["predicted"]) for each in result["mistakes"]] == [("line 4", "pet")]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    out = cli(*command).out
    assert "food       2       1.00    0.50  0.67" in out
    assert "line 4: food, predicted pet" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --train rows.csv --out run --lr 1e-4 --steps 5", "no use for --steps, --lr; try --method finetune"),
        ("train --train rows.csv --out run --model-parallel-size 2", "--method finetune"),
        ("train --train rows.csv --out run --method finetune --fast", "no use for --fast; try --method auto"),
        ("train --train rows.csv --out run --describe fish=swims", "'fish'"),
        ("train --train rows.csv --out run --describe pet", "LABEL=WORDS"),
        ("predict --data rows.csv --labels pet", "at least two"),
        ("predict --data rows.csv --labels 0,1", "--describe"),
        ("predict --data rows.csv", "give --run"),
        ("evaluate --data rows.csv --labels pet,food,number --confusion a.doc", "picture type"),
    ],
)
def test_errors_come_early(cli, write, tmp_path, monkeypatch, no_weights, command, message):
    monkeypatch.chdir(tmp_path)
    write("rows.csv", as_csv(topical(9)))
    assert message in cli(*command.split(), fails=True).err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_the_command_refuses_a_launcher(cli, write, tmp_path, monkeypatch, no_weights):
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    words = ["train", "--train", write("rows.csv", as_csv(topical(9))), "--out", tmp_path / "run"]
    assert "a launcher; try --method finetune" in cli(*words, fails=True).err


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embeddings_are_a_plain_pass_pooled(tiny, tmp_path, pooling):
    folder = tmp_path / "encoder"
    network, tokenizer = (
        transformers.AutoModel.from_pretrained(tiny("bert")),
        transformers.AutoTokenizer.from_pretrained(tiny("bert")),
    )
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": pooling == "cls"}))
    (folder / "modules.json").write_text("[]")
    fit(TASK, topical(9), model=folder).save(tmp_path / "run")
    [part] = load_run(tmp_path / "run").parts
    with torch.no_grad():
        found = part.model(part.strategy([Example({"text": "the cat"}), *topical(1)])).states[0]
        states = network(**tokenizer("the cat", return_tensors="pt")).last_hidden_state[0]
    expected = states[0] if pooling == "cls" else states.mean(0)
    assert found == pytest.approx(expected / expected.norm(), abs=1e-5)


@pytest.mark.real_models
@pytest.mark.usefixtures("all_threads")
def test_the_real_models_sort_tickets_and_flag_a_held_out_label():
    task, rows = read_labelled(TICKETS / "train.csv")
    test = task.read(TICKETS / "test.csv")
    known = [label for label in task.labels if label != "praise"]
    predictor = fit(new_task(known), [row for row in rows if row.label in known])
    results = list(zip(test, predictor.predict([row.fields for row in test]), strict=True))
    assert np.mean([each.label == row.label for row, each in results if row.label in known]) > 0.85
    flagged = [
        np.mean([each.doubt == "fits none" for row, each in results if (row.label in known) == is_known])
        for is_known in (True, False)
    ]
    assert flagged[0] < 0.25 < 0.6 < flagged[1]
