"""auto's student, its early exit, and the cascade that they are the first stage of."""

import json
import logging
import random
from dataclasses import replace

import numpy as np
import pytest

import samples
from flagprompt import Example, ScoringOptions, export_onnx, fit, load_run
from flagprompt.methods.auto import candidates, speeding
from flagprompt.methods.auto.threshold import regrets, set_gate
from flagprompt.predictors import cascade, single
from flagprompt.predictors.cascade import Cascade
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, as_csv, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
KNOWN = list(TOPICS)[:2]
TASK, EXACT = new_task(KNOWN), ScoringOptions(precision="fp32")
TRAIN, TEST = topical(24, labels=KNOWN, noise=0.4), topical(120, seed=1, labels=KNOWN, noise=0.4)
UNLABELED = [Example(row.fields) for row in topical(600, seed=2, labels=KNOWN, noise=0.4)]
LONG, RUSSIAN = "cat dog cat dog cat dog. rain food. " * 70, "Я не могу войти в свой аккаунт"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A run with a student."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speeding, "_early_exit", lambda *_: None)  # on rows this easy, a student gains nothing on it
        folder, models = tmp_path_factory.mktemp("cascade") / "run", {"embedding_model": tiny("xlm-roberta")}
        fitted = fit(TASK, TRAIN, unlabeled=UNLABELED, model=tiny("flan"), precision="fp32", save_dir=folder, **models)
    assert load_run(folder, EXACT).predict(TEST) == fitted.predict(TEST)
    return folder


@pytest.fixture
def run(folder):
    """That run, with a threshold that passes on half of the rows."""
    run = load_run(folder, EXACT)
    margins = np.sort(cascade.margins(TASK, np.log(probabilities(run.first, TEST))))
    return replace(run, threshold=margins[59:61].mean())


@pytest.fixture
def rows_read(monkeypatch):
    """For each pass, its kind of model and how many rows it had."""
    passes, read = [], single.read_states

    def recording(model, records, *others):
        passes.append((model.kind, len(records)))
        return read(model, records, *others)

    monkeypatch.setattr(single, "read_states", recording)
    return passes


def probabilities(predictor, rows):
    return samples.probabilities(predictor, rows).reshape(len(rows), -1)


def accuracy(predictor, rows=TEST):
    return predictor.evaluate(rows).metrics["accuracy"]


def test_the_student_is_fine_tuned_and_does_as_its_record_says(folder):
    run = load_run(folder, EXACT)
    stage, [student] = run.training["first_stage"], run.first.parts
    frozen = run.second.parts[-1]
    assert (stage["taught_on"], stage["checked_on"]) == pytest.approx((500, 125), abs=15)
    weights = (each.model.network.state_dict() for each in (student, frozen))
    assert any(not own.equal(other) for own, other in zip(*(each.values() for each in weights), strict=True))
    assert np.mean(run.passes_on(TEST)) == pytest.approx(stage["passed_on"], abs=0.15)
    assert accuracy(run) > accuracy(run.second) - 0.03 > 0.7


def test_each_row_gets_one_stages_answer_and_only_unsure_ones_reach_the_second(run, rows_read):
    found = probabilities(run, TEST)
    passes, is_passed = list(rows_read), np.array(run.passes_on(TEST))
    assert 60 <= is_passed.sum() < 75
    assert passes == [("encoder", 120), ("cloze", is_passed.sum()), ("encoder", is_passed.sum())]
    first, second = (probabilities(stage, TEST) for stage in run.stages)
    assert found == pytest.approx(np.where(is_passed[:, None], second, first), abs=1e-4)


def test_a_row_does_not_depend_on_the_others(run):
    alone = np.concatenate([probabilities(run, [row]) for row in TEST[:12]])
    assert alone == pytest.approx(probabilities(run, TEST[::-1])[::-1][:12], abs=1e-4)


def test_doubts_are_the_second_stages_however_sure_the_first_is(run):
    run = replace(run, threshold=0)
    rows = [LONG, RUSSIAN, *(row.fields["text"] for row in topical(40, seed=3, labels=["number"]))]
    own, second = run.predict(rows), run.second.predict(rows)
    assert run.passes_on([Example({"text": text}) for text in rows[:2]]) == [True, True]
    assert own[0].probabilities == pytest.approx(second[0].probabilities, abs=1e-4)
    assert (own[1].label, own[1].doubt) == (None, "other language")
    flagged = [{index for index, each in enumerate(found) if each.doubt == "fits none"} for found in (own, second)]
    assert flagged[0] <= flagged[1]
    assert len(flagged[0]) > 0.7 * len(flagged[1]) > 10


def test_the_commands_take_a_cascade(cli, write, folder):
    words = ["predict", "--run", folder, "--data", write("rows.csv", as_csv([Example({"text": LONG}, "pet")]))]
    assert "had to be cut" not in cli(*words, "--abstain", "--min-fit", 0.1).err
    assert "had to be cut" in cli(*words, "--max-length", 40).err
    assert "settled when it is trained" in cli(*words, "--calibrate", fails=True).err


def test_progress_ends_at_its_total(run):
    steps = []
    run.score(run.encode(TEST), EXACT, steps.append)
    assert (sum(steps), min(steps) >= 0) == (len(TEST) * len(run.parts), True)


def test_an_early_exit_shares_its_encoder_with_the_second_stage(tiny, tmp_path, rows_read):
    models = {"model": tiny("flan"), "embedding_model": tiny("xlm-roberta")}
    fitted = fit(TASK, topical(150, labels=KNOWN, noise=0.4), precision="fp32", save_dir=tmp_path / "run", **models)
    run = replace(load_run(tmp_path / "run", EXACT), threshold=0.95)
    assert (fitted.training["first_stage"]["taught_on"], len(run.parts)) == (0, 2)
    rows_read.clear()
    found = probabilities(run, TEST)
    passes, is_passed = list(rows_read), np.array(run.passes_on(TEST))
    assert passes == [("encoder", 120), ("cloze", is_passed.sum())]
    assert found[is_passed] == pytest.approx(probabilities(fitted.second, TEST)[is_passed], abs=1e-4)


def test_a_first_stage_that_knows_nothing_is_left_out(tiny, monkeypatch, caplog):
    monkeypatch.setattr(speeding, "set_gate", lambda task, own, *others: set_gate(task, 1e-3 * own[::-1], *others))
    with caplog.at_level("INFO", "flagprompt"):
        run = fit(TASK, TRAIN, unlabeled=UNLABELED)
    assert not isinstance(run, Cascade)
    assert "first_stage" not in run.training
    assert "the student is left out, since it would pass on" in caplog.text


def test_fast_is_the_student_alone_unless_it_is_skipped(cli, tiny, write, tmp_path):
    rows = write("rows.csv", as_csv(TRAIN) + "".join(f"{row.fields['text']},\n" for row in UNLABELED))
    result = cli("train", "--train", rows, "--fast", "--out", tmp_path / "taught")
    assert f"chose {tiny('flan')}" in result.out
    assert "answers alone: expect" in result.out
    assert "--no-distil skips this" in result.err
    run = load_run(tmp_path / "taught")
    assert [part.model.source.folder.parent for part in run.parts] == [tmp_path / "taught"]
    assert accuracy(run) > 0.75
    result = cli("train", "--train", rows, "--fast", "--no-distil", "--out", tmp_path / "plain")
    assert "student" not in result.out + result.err
    assert str(tiny("flan")) not in result.out


def test_a_student_learns_several_labels_from_labelled_rows():
    def rows(count, seed):
        halves = zip(topical(count, seed), random.Random(seed).sample(topical(count, seed + 9), count), strict=True)
        return [
            Example({"text": f"{a.fields['text']} {b.fields['text']}"}, tuple(sorted({a.label, b.label})))
            for a, b in halves
        ]

    run = fit(new_task(sorted(TOPICS), is_multi=True), rows(520, 0), fast=True)
    assert run.training["first_stage"]["taught_on"] > 400
    assert run.evaluate(rows(60, 1)).metrics["micro_f1"] > 0.9


def test_a_long_prediction_says_how_to_get_a_student(cli, write, folder, tmp_path, monkeypatch):
    fit(TASK, TRAIN, save_dir=tmp_path / "run")
    monkeypatch.setattr(cascade, "_ROWS_TO_HINT", 20)
    long, short = write("long.csv", as_csv(TEST[:20])), write("short.csv", as_csv(TEST[:19]))
    cases = [(tmp_path / "run", long), (tmp_path / "run", short), (folder, long)]
    hints = ["as --unlabeled" in cli("predict", "--run", run, "--data", rows).err for run, rows in cases]
    assert hints == [True, False, False]


def test_the_threshold_keeps_the_loss_small_on_new_rows():
    generator = np.random.default_rng(0)

    def draw(rows):
        teacher = 3 * generator.normal(size=(rows, 2))
        return teacher + 1.5 * generator.normal(size=(rows, 2)), teacher

    gates = [set_gate(TASK, *draw(200), np.zeros(200, dtype=bool)) for _ in range(30)]
    own, teacher = draw(20_000)
    lost, sureness = regrets(TASK, own, teacher), cascade.margins(TASK, own)
    assert 0.003 < np.mean([(lost * (sureness >= gate.threshold)).mean() for gate in gates]) < 0.009 < lost.mean() / 5
    shares = [(sureness < gate.threshold).mean() - gate.passed_on for gate in gates]
    assert np.mean(shares) == pytest.approx(0, abs=0.02)


def test_few_rows_that_all_agree_do_not_clear_an_unsure_row():
    scores = np.array([[1.0, 0.0], [0.0, 5.0]] * 8)
    assert set_gate(TASK, scores, scores, np.zeros(16, dtype=bool)).passed_on == 0.5


def test_thorough_also_tries_the_larger_model():
    record = fit(TASK, TRAIN, thorough=True).training
    tried = {each["model"] for each in record["chose"]} | set(record["left_out"])
    assert tried >= {candidates.LANGUAGE_MODEL, candidates.LARGE_LANGUAGE_MODEL}


@pytest.mark.slow
def test_an_export_has_both_stages(run, tmp_path):
    export_onnx(run, tmp_path / "export")
    exported = load_run(tmp_path / "export")
    assert exported.passes_on(TEST) == run.passes_on(TEST)
    assert probabilities(exported, TEST) == pytest.approx(probabilities(run, TEST), abs=1e-3)


def test_an_int8_export_is_close_and_a_row_does_not_depend_on_the_others(run, tmp_path):
    handlers = list(logging.getLogger().handlers)
    export_onnx(run.first, tmp_path / "export", int8=True)
    exported, exact = load_run(tmp_path / "export"), probabilities(run.first, TEST)
    found = probabilities(exported, TEST)
    assert 1e-5 < np.abs(found - exact).mean() < 0.02
    assert np.concatenate([probabilities(exported, [row]) for row in TEST[:9]]) == pytest.approx(found[:9], abs=2e-3)
    [model] = json.loads((tmp_path / "export/flagprompt.json").read_text())["models"]
    assert b"MatMulNBits" in (tmp_path / "export" / model["folder"] / "model.onnx").read_bytes()
    assert logging.getLogger().handlers == handlers
