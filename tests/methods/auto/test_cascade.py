"""auto's student, its early exit, and the cascade that they are the first stage of."""

import json
import logging
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import samples
from flagprompt import (
    ClozeClassifier,
    ClozeModel,
    Example,
    FlagpromptError,
    ScoringOptions,
    collate_strategy,
    export_onnx,
    fit,
    load_run,
)
from flagprompt.methods.auto import candidates, first_stage, student
from flagprompt.methods.auto.threshold import pick_threshold, regrets
from flagprompt.methods.distillation import Distillation
from flagprompt.predictors import cascade, single
from flagprompt.predictors.cascade import Cascade
from flagprompt.predictors.onnx import export
from flagprompt.predictors.onnx.runtime import OnnxScorer
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, as_csv, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
KNOWN = list(TOPICS)[:2]
TASK, EXACT = new_task(KNOWN), ScoringOptions(precision="fp32")
TRAIN, TEST = topical(24, labels=KNOWN, noise=0.4), topical(120, seed=1, labels=KNOWN, noise=0.4)
UNLABELED = [Example(row.fields) for row in topical(600, seed=2, labels=KNOWN, noise=0.4)]
STORED_MODEL = Path(__file__).parents[2] / "stored/format-3/model"
LONG, RUSSIAN = "cat dog cat dog cat dog. rain food. " * 70, "Я не могу войти в свой аккаунт"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A run with a student."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_stage, "_early_exit", lambda *_: None)  # on rows this easy, a student gains nothing on it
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
def few(monkeypatch):
    """A few unlabeled rows, which are enough for a student in this test."""
    monkeypatch.setattr(first_stage, "_FEWEST_TO_TEACH", 120)
    return UNLABELED[:130]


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
    stage, [taught] = run.training["first_stage"], run.first.parts
    frozen = run.second.parts[-1]
    assert (stage["taught_on"], stage["checked_on"]) == pytest.approx((500, 125), abs=15)
    weights = (each.model.network.state_dict() for each in (taught, frozen))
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
    assert (run.passes_on(rows[:2]), run.passes_on([])) == ([True, True], [])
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


def test_a_row_is_explained_by_the_stage_that_answered_it(run):
    passed = run.passes_on(TEST[:8])
    assert 0 < sum(passed) < 8
    for own, first, second, is_passed in zip(
        *(each.explain(TEST[:8]) for each in (run, *run.stages)), passed, strict=True
    ):
        answering = second if is_passed else first
        assert {word.start: word.effect for word in own.words} == pytest.approx(
            {word.start: word.effect for word in answering.words}, abs=1e-3
        )
        notes = (
            ["first stage; passed the row on", None, None]
            if is_passed
            else ["first stage; answered", *["not needed"] * 2]
        )
        assert [each.note for each in own.opinions] == notes
        assert own.opinions[0].probability == pytest.approx(first.prediction.confidence, abs=1e-4)
        assert own.neighbours == second.neighbours


def test_a_loaded_run_can_be_saved_over_itself(folder, tmp_path):
    expected = probabilities(load_run(folder, EXACT), [*TEST[:9], LONG])
    run = load_run(folder.copy(tmp_path / "run"), EXACT)
    run.save(tmp_path / "run", overwrite=True)
    for each in (run, load_run(tmp_path / "run", EXACT)):
        assert probabilities(each, [*TEST[:9], LONG]) == pytest.approx(expected, abs=1e-5)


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


def test_a_first_stage_that_knows_nothing_is_left_out(few, monkeypatch, caplog):
    monkeypatch.setattr(
        first_stage,
        "pick_threshold",
        lambda task, own, *others, **kind: pick_threshold(task, 1e-3 * own[::-1], *others, **kind),
    )
    with caplog.at_level("INFO", "flagprompt"):
        run = fit(TASK, TRAIN, unlabeled=few)
    assert not isinstance(run, Cascade)
    assert "first_stage" not in run.training
    assert "the student is left out, since it would pass on" in caplog.text


def test_fast_is_the_student_alone_unless_it_is_skipped(cli, tiny, few, write, tmp_path):
    rows = write("rows.csv", as_csv(TRAIN) + "".join(f"{row.fields['text']},\n" for row in few))
    result = cli("train", "--train", rows, "--fast", "--out", tmp_path / "taught")
    assert f"chose {tiny('flan')}" in result.out
    assert "answers alone: expect" in result.out
    assert "--no-distil skips this" in result.err
    run = load_run(tmp_path / "taught")
    assert [part.model.source.folder.parent for part in run.parts] == [tmp_path / "taught"]
    assert accuracy(run) > 0.75
    [explanation] = run.explain([TRAIN[5]])
    assert [each.model for each in explanation.opinions] == [str(tiny("xlm-roberta"))]
    assert explanation.neighbours[0] == ("rows.csv, line 7", TRAIN[5].label, pytest.approx(1, abs=0.01))
    result = cli("train", "--train", rows, "--fast", "--no-distil", "--out", tmp_path / "plain")
    assert "a student" not in result.out + result.err
    assert str(tiny("flan")) not in result.out


@pytest.mark.parametrize(
    "options", [pytest.param({"quantization": "nf4"}, marks=pytest.mark.slow), {"device_map": "auto"}], ids=str
)
def test_a_student_is_held_as_the_other_models_are(few, tmp_path, options):
    run = fit(TASK, TRAIN, unlabeled=few, fast=True, precision="fp32", save_dir=tmp_path / "run", **options)
    loaded = load_run(tmp_path / "run", replace(EXACT, device_map=options.get("device_map")))
    assert probabilities(loaded, TEST[:9]) == pytest.approx(probabilities(run, TEST[:9]), abs=1e-4)
    assert run.training["first_stage"]["taught_on"]
    assert run.parts[0].model.hardware.rebuilds_network


@pytest.mark.usefixtures("few")
def test_a_student_follows_the_heavier_rows(monkeypatch):
    weights, loss = set(), Distillation.forward

    def recording(self, model, batch):
        weights.update(record.weight for record in batch.records)
        return loss(self, model, batch)

    monkeypatch.setattr(Distillation, "forward", recording)
    wrong = [Example(row.fields, KNOWN[KNOWN.index(row.label) - 1]) for row in topical(90, seed=4, labels=KNOWN)]
    rows = topical(40, seed=5, labels=KNOWN) + wrong
    texts, labels = [row.fields["text"] for row in rows], [row.label for row in rows]
    classifier = ClozeClassifier(fast=True).fit(texts, labels, [100] * 40 + [1] * 90)
    run = pickle.loads(pickle.dumps(classifier)).predictor_
    assert max(weights) / min(weights) == pytest.approx(100)
    assert run.evaluate(topical(40, seed=6, labels=KNOWN)).loss < 0.3


def test_in_distillation_a_row_of_weight_three_is_three_rows(tiny):
    model = ClozeModel.from_pretrained(tiny("roberta"))
    strategy = collate_strategy(samples.sentiment(), model.tokenizer)
    first, second = (replace(row, soft_label=(0.2, 0.8)) for row in samples.reviews(2))
    weighted, repeated = (
        Distillation(2)(model, strategy(rows))[0].item()
        for rows in ([replace(first, weight=3.0), second], [*[first] * 3, second])
    )
    assert weighted == pytest.approx(repeated, rel=1e-4)


def test_unlabeled_rows_that_all_fit_no_label_leave_the_student_without_a_detector(few, monkeypatch):
    monkeypatch.setattr(student.ScoredRows, "fits_none", property(lambda self: np.ones(len(self.rows), dtype=bool)))
    assert fit(TASK, TRAIN, unlabeled=few, fast=True).predict(TEST[:1])[0].fit is None


@pytest.mark.usefixtures("few")
def test_a_student_learns_several_labels_from_labelled_rows():
    def rows(count, seed):
        halves = zip(topical(count, seed), random.Random(seed).sample(topical(count, seed + 9), count), strict=True)
        return [
            Example({"text": f"{a.fields['text']} {b.fields['text']}"}, tuple(sorted({a.label, b.label})))
            for a, b in halves
        ]

    run = fit(new_task(sorted(TOPICS), is_multi=True), rows(200, 0), fast=True)
    assert run.training["first_stage"]["taught_on"] > 150
    assert run.evaluate(rows(60, 1)).metrics["micro_f1"] > 0.9


def test_a_long_prediction_says_how_to_get_a_student(cli, write, folder, tmp_path, monkeypatch):
    lacking = cli(
        "train", "--train", write("train.csv", as_csv(TRAIN[:9]) + "cat dog dog,\n"), "--out", tmp_path / "run"
    )
    assert "no student is taught: it needs a sample of 500 rows, mostly short ones, and this one has 10" in lacking.err
    fit(TASK, TRAIN[:9], distil=False, save_dir=tmp_path / "skipped")
    monkeypatch.setattr("flagprompt.cli.predict._ROWS_TO_HINT", 20)
    long, short = write("long.csv", as_csv(TEST[:20])), write("short.csv", as_csv(TEST[:19]))
    cases = [(tmp_path / "run", long), (tmp_path / "run", short), (folder, long), (tmp_path / "skipped", long)]
    logs = [cli("predict", "--run", run, "--data", rows).err for run, rows in cases]
    assert ["as --unlabeled" in log for log in logs] == [True, False, False, True]
    assert ["without --no-distil" in log for log in logs] == [False, False, False, True]


def test_no_student_is_suggested_for_rows_that_it_could_not_read_whole():
    rows = [Example({"text": f"{row.fields['text']}. " * 90}, row.label) for row in TRAIN[:4]]
    assert "could_have_student" not in fit(TASK, rows).training


def test_the_threshold_keeps_the_loss_small_on_new_rows():
    generator = np.random.default_rng(0)

    def draw(rows):
        teacher = 3 * generator.normal(size=(rows, 2))
        return teacher + 1.5 * generator.normal(size=(rows, 2)), teacher

    picked = [pick_threshold(TASK, *draw(200), np.zeros(200, dtype=bool)) for _ in range(30)]
    own, teacher = draw(20_000)
    lost, sureness = regrets(TASK, own, teacher), cascade.margins(TASK, own)
    assert 0.003 < np.mean([(lost * (sureness >= each.value)).mean() for each in picked]) < 0.009 < lost.mean() / 5
    shares = [(sureness < each.value).mean() - each.passed_on for each in picked]
    assert np.mean(shares) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    ("noise", "shares", "losses"),
    [(0.3, (0, 0.09), (0, 0.005)), (0.8, (0.1, 0.1), (0.005, 0.03)), (6, (0.3, 1), (0.028, 0.03))],
)
def test_a_student_gives_up_a_little_more_to_pass_on_only_a_tenth(noise, shares, losses):
    generator = np.random.default_rng(0)
    teacher = 3 * generator.normal(size=(1000, 2))
    own = teacher + noise * generator.normal(size=teacher.shape)
    picked = pick_threshold(TASK, own, teacher, np.arange(1000) < 30, for_speed=True)
    assert shares[0] <= picked.passed_on <= shares[1]
    assert losses[0] < picked.loss <= losses[1]


def test_few_rows_that_all_agree_do_not_clear_an_unsure_row():
    scores = np.array([[1.0, 0.0], [0.0, 5.0]] * 8)
    assert pick_threshold(TASK, scores, scores, np.zeros(16, dtype=bool)).passed_on == 0.5


@pytest.mark.parametrize(("max_length", "count"), [(None, 2), (200, 1)])
def test_a_smaller_student_is_tried_too_and_loses_if_it_learns_less(few, monkeypatch, max_length, count):
    monkeypatch.setattr(candidates, "STUDENT_ENCODER", str(STORED_MODEL))  # it reads 32 tokens, and knows few words
    taught = []
    monkeypatch.setattr(first_stage, "regrets", lambda *_: taught.append(1) or np.array([0.1 * len(taught) ** 3]))
    run = fit(TASK, TRAIN, unlabeled=few, fast=True, max_length=max_length)
    assert (len(taught), run.training["first_stage"]["model"]) == (count, candidates.SMALL_ENCODER)


def test_of_two_students_that_do_as_well_fast_keeps_the_cheaper(few, monkeypatch):
    monkeypatch.setattr(candidates, "STUDENT_ENCODER", str(STORED_MODEL))
    monkeypatch.setattr(first_stage, "regrets", lambda *_: np.array([0.1]))
    assert fit(TASK, TRAIN, unlabeled=few, fast=True).training["first_stage"]["model"] == str(STORED_MODEL)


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


@pytest.mark.slow
def test_a_graph_whose_embeddings_are_off_is_refused(run, tmp_path, monkeypatch):
    def quantize_badly(path):
        read = OnnxScorer._run
        monkeypatch.setattr(
            OnnxScorer,
            "_run",
            lambda *given: [own._replace(states={"states": own.states["states"] + 0.09}) for own in read(*given)],
        )

    monkeypatch.setattr(export, "quantize_graph", quantize_badly)
    with pytest.raises(FlagpromptError, match="doesn't give the model's own scores"):
        export_onnx(run.first, tmp_path / "export", int8=True)


@pytest.mark.slow
def test_an_int8_export_has_both_stages(cli, folder, tmp_path):
    cli("export", "--run", folder, "--out", tmp_path / "export", "--int8")
    assert len(graphs := list(tmp_path.glob("export/*/model.onnx"))) == 3
    assert all(b"MatMulNBits" in graph.read_bytes() for graph in graphs)
    exported, exact = (probabilities(each, TEST) for each in (load_run(tmp_path / "export"), load_run(folder, EXACT)))
    assert np.abs(exported - exact).mean() < 0.02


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
