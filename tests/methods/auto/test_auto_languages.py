"""Which models auto picks for a language, and what becomes of a row that they can't read."""

import json

import pytest

from flagprompt import AutoOptions, ClozeClassifier, Example, fit, from_labels, load_run, read_labelled, rows_to_label
from flagprompt.cloze import TokenizerAdapter
from flagprompt.methods.auto.languages import is_multilingual
from flagprompt.predictors.onnx.graph import check_exportable
from flagprompt.tasks.data.infer_task import new_task
from samples import TICKETS, TOPICS, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK = new_task(list(TOPICS))
GERMAN = "Ich kann mich seit gestern nicht mehr anmelden, bitte helfen Sie mir."
RUSSIAN = "Я не могу войти в свой аккаунт"
SWAHILI = "Kifurushi changu hakijafika mpaka sasa, tafadhali nisaidie"


def models_of(predictor):
    return [part.model.source.name for part in predictor.parts]


def unlabeled(text):
    return [Example({"text": text})]


def in_russian(labels):
    return [Example({"text": f"{RUSSIAN} {number} дней"}, label) for number, label in enumerate(labels * 3)]


def test_other_languages_get_models_that_read_them(tiny):
    assert str(tiny("roberta")) not in models_of(fit(TASK, topical(9)))  # jumbled English is English
    assert models_of(fit(TASK, topical(9) + unlabeled(GERMAN))) == [str(tiny("flan")), str(tiny("roberta"))]
    russian = fit(TASK, in_russian(list(TOPICS)))
    assert models_of(russian) == [str(tiny("deberta")), str(tiny("roberta"))]
    assert models_of(from_labels(TASK, sample=in_russian([None]))) == [str(tiny("roberta"))]
    assert [each.doubt == "other language" for each in russian.predict([RUSSIAN, GERMAN, SWAHILI])] == [0, 0, 1]


@pytest.mark.parametrize(("labels", "has_words"), [(["very good", "bad"], True), (["very good", "very bad"], False)])
def test_the_multilingual_cloze_can_be_exported(labels, has_words):
    cloze, _ = fit(new_task(labels), in_russian(labels)).parts
    check_exportable(cloze.model, cloze.strategy)
    assert bool(cloze.strategy.pvp.verbalizer) == has_words


@pytest.mark.parametrize("names", [["請求", "配送", "不具合"], ["Rechnung", "Lieferung", "Störung"]])
def test_the_labels_names_show_the_language(tiny, names):
    classifier = ClozeClassifier().fit_labels(names)
    assert set(models_of(classifier.predictor_)) - {str(tiny("flan"))} == {str(tiny("roberta"))}
    assert all(each.label for each in classifier.predictions(["荷物が届きません", GERMAN]))


def test_borrowed_names_do_not_outweigh_english_rows(tiny):
    names = dict(zip(TOPICS, ["facture", "livraison", "panne"], strict=True))
    task, rows = new_task(list(names.values())), [Example(row.fields, names[row.label]) for row in topical(9)]
    assert models_of(fit(task, rows, fast=True)) == [str(tiny("xlm-roberta"))]
    assert models_of(from_labels(task, auto=AutoOptions(fast=True))) == [str(tiny("roberta"))]


def test_a_row_that_no_model_reads_gets_no_label(cli, write, tmp_path):
    predictor = fit(TASK, topical(12), save_dir=tmp_path / "run")
    rows = write("rows.csv", f'text,label\ncat dog cat,pet\n"{GERMAN}",pet\n{RUSSIAN},pet\n')
    result = cli("predict", "--run", tmp_path / "run", "--data", rows)
    first, *others = map(json.loads, result.out.splitlines())
    assert (first["label"], others) == ("pet", [{"label": None, "doubt": "other language"}] * 2)
    assert "2 of 3 rows got no label, for being in a language that the models can't read (de 1, ru 1)" in result.err
    out = cli("evaluate", "--run", tmp_path / "run", "--data", rows).out
    assert "accuracy: 0.3333" in out
    assert "predicted no label" in out
    assert ClozeClassifier.load(tmp_path / "run").predict([RUSSIAN])[0] in TOPICS
    assert [each.label for _, each in rows_to_label(predictor, [RUSSIAN])] == [None]


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_row_that_the_language_model_cannot_read_goes_to_the_encoder_alone(tiny, tmp_path, has_rows):
    def built(fast):
        if has_rows:
            return fit(TASK, topical(12) + unlabeled(GERMAN), fast=fast)
        return ClozeClassifier(fast=fast).fit_labels(list(TOPICS), unlabeled=["cat dog", GERMAN]).predictor_

    built(fast=False).save(tmp_path / "run")
    both, encoder = (each.predict([RUSSIAN, GERMAN, "cat dog"]) for each in (load_run(tmp_path / "run"), built(True)))
    pairs = zip(both, encoder, strict=True)
    assert [own.probabilities == pytest.approx(other.probabilities, abs=1e-4) for own, other in pairs] == [1, 0, 0]
    assert all(each.label for each in both)


def test_a_named_model_reads_the_training_rows_languages_if_it_can_spell_them(tiny, caplog):
    predictor = fit(TASK, topical(9) + unlabeled(GERMAN) + unlabeled(RUSSIAN), model=tiny("flan"))
    assert [each.label is None for each in predictor.predict([GERMAN, RUSSIAN, SWAHILI])] == [False, True, True]
    assert "no model that was named can spell ru" in caplog.text


@pytest.mark.slow
def test_real_vocabularies_show_whether_they_are_multilingual():
    expected = {
        "FacebookAI/xlm-roberta-base": True,
        "google-bert/bert-base-multilingual-cased": True,
        "FacebookAI/roberta-base": False,
        "google/flan-t5-base": False,
        "intfloat/e5-small-v2": False,
    }
    assert {name: is_multilingual(TokenizerAdapter.from_pretrained(name)) for name in expected} == expected


@pytest.mark.slow
@pytest.mark.real_models
def test_the_real_models_read_other_languages():
    texts = {
        "billing": [
            "Die Rechnung ist viel zu hoch.",
            "料金が二重に請求されました。",
            "Верните мне деньги за подписку.",
        ],
        "delivery": ["Mein Paket ist noch nicht da.", "荷物がまだ届きません。", "Курьер так и не приехал."],
        "bug": ["Die App stürzt ständig ab.", "アプリを開くとエラーが出ます。", "Сайт выдаёт ошибку при входе."],
    }
    task, rows = read_labelled(TICKETS / "train.csv")
    test = [Example({"text": text}, label) for label in texts for text in texts[label]]
    assert fit(task, rows + unlabeled(GERMAN)).evaluate(test).metrics["accuracy"] > 0.85
    names = ["請求", "配送", "不具合"]
    japanese = from_labels(new_task(names)).predict([own[1] for own in texts.values()])
    assert sum(each.label == name for each, name in zip(japanese, names, strict=True)) >= 2
