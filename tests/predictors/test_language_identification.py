"""Telling a row's language from those that a run reads."""

import pytest

from flagprompt import Example, load_task
from flagprompt.predictors.languages import ENGLISH, legacy_languages, other_language

FLAN, MPNET, E5 = "google/flan-t5-base", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"


def language(text, known=ENGLISH):
    return other_language(Example({"text": text}), known)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ok",
        "👍👍👍",
        "12 345",
        "pakage nevr arived",
        "dis app iz trash ngl fr fr",
        "hahahahaha",
        "ＷＨＥＲＥ ＩＳ ＭＹ ＯＲＤＥＲ",
        "for (int i = 0; i < n; i++) { sum += a[i]; }",
        "https://example.com/de/konto/einstellungen?id=9f8e7d",
        "jan.kowalski@firma.pl",
        "Flight from São Paulo to Rio de Janeiro delayed",
        "Meeting with Jürgen Müller and Søren Kjærgaard",
        "Escherichia coli and Staphylococcus aureus",
        "My name is 王伟 and my parcel is late",
        "half a surrogate: \ud83d",
    ],
)
def test_odd_english_is_english(text):
    assert language(text) is None


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("Meine Rechnung stimmt nicht.", "de"),
        ("MEINE RECHNUNG STIMMT NICHT", "de"),
        ("Le colis n'est jamais arrivé.", "fr"),
        ("Paket ist weg", "de"),
        ("Paczka nie dotarła.", "pl"),
        ("荷物が届きません", "ja"),
        ("App闪退", "zh"),
        ("Заказ 48213 так и не пришёл", "ru"),
        ("From: support\n" * 12 + "Leider ist meine Bestellung bis heute nicht angekommen. " * 12, "de"),
    ],
)
def test_another_language_is_named_unless_it_is_known(text, code):
    assert language(text) == code
    assert language(text, ENGLISH | {code}) is None


def test_a_single_character_of_another_script_is_enough():
    assert language("好") is not None


def test_english_rows_keep_their_label(data):
    task = load_task("examples/tickets/task.toml")
    for name in ("cr", "trec", "sst5"):
        rows = task.read(data / f"fewshot/{name}/unlabeled.csv", with_labels=False)
        assert sum(other_language(row) is not None for row in rows) <= 0.005 * len(rows)


@pytest.mark.parametrize(
    ("models", "settings", "expected"),
    [
        ([FLAN, MPNET], {"model": ["a", "b", "c"]}, ENGLISH),
        ([FLAN], {"model": ["a", "b", "c"]}, ENGLISH),
        ([E5], {"model": ["c"], "fast": True}, ENGLISH),
        ([FLAN, MPNET], None, ENGLISH),
        ([FLAN], {"model": ["a", "a"]}, None),
        ([FLAN, E5], {"model": ["a", "c"], "embedding_model": [E5]}, None),
        ([FLAN, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"], {"model": ["a", "d"]}, None),
    ],
)
def test_a_format_1_run_is_held_to_english_only_if_it_picked_english_models(models, settings, expected):
    assert legacy_languages(models, settings and {"settings": settings}) == expected
