"""The words that `explain` finds, where the right ones are known."""

import pytest
from keyword_predictor import KeywordPredictor

from flagprompt import Example, Task
from flagprompt.predictors.explaining.words import WordsOfRow
from flagprompt.tasks.data.infer_task import new_task
from samples import choice_rows, choice_task

TASK = new_task(["billing", "delivery", "bug"])
KEYWORDS = {"refund": (0, 5), "invoice": (0, 3), "parcel": (1, 2), "crash": (2, 4)}


def filler(count, **at):
    """So many words, with the keywords at these places."""
    words = [f"w{number}" for number in range(count)]
    for keyword, place in at.items():
        words[place] = keyword
    return " ".join(words)


def explained(row, task=TASK, keywords=KEYWORDS, **settings):
    predictor = KeywordPredictor(task=task, keywords=keywords, **settings)
    [explanation] = predictor.explain([row])
    return explanation, predictor.read


def effects(explanation):
    return {word.text: pytest.approx(word.effect) for word in explanation.words}


def test_a_words_effect_is_on_the_log_odds_and_a_word_for_another_label_is_not_listed():
    explanation, _ = explained(text := "My parcel's invoice is wrong: refund it!")
    assert (explanation.prediction.label, explanation.runner_up) == ("billing", "delivery")
    assert list(effects(explanation).items()) == [("refund", 5), ("invoice", 3)]
    assert [text[word.start : word.end] for word in explanation.words] == ["refund", "invoice"]


@pytest.mark.parametrize(("length", "most_versions"), [(15, 24), (40, 30), (128, 50), (1000, 80), (8000, 100)])
def test_the_words_are_found_wherever_they_stand_at_a_bounded_cost(length, most_versions):
    explanation, read = explained(filler(length, invoice=1, parcel=length // 2, refund=length - 1))
    assert effects(explanation) == {"refund": 5, "invoice": 3}
    assert len(read) <= most_versions
    assert sum(len(text.split()) for text in read) <= 3 * length + 50 * 128


def test_a_word_that_was_cut_off_did_not_matter():
    explanation, _ = explained(filler(5000, invoice=40, crash=100, refund=3000), most_words=100)
    assert explanation.prediction.cut
    assert effects(explanation) == {"invoice": 3}


def test_a_short_field_is_not_lost_beside_a_long_one():
    explanation, _ = explained(["an invoice", filler(900, refund=700)], new_task(TASK.labels, is_pair=True))
    assert [(word.field, word.text) for word in explanation.words] == [("second", "refund"), ("first", "invoice")]


def test_each_of_several_labels_gets_its_own_words():
    task = new_task(TASK.labels, is_multi=True, allow_empty=True)
    explanation, _ = explained(filler(600, refund=3, crash=500), task)
    assert [(word.text, word.label) for word in explanation.words] == [("refund", "billing"), ("crash", "bug")]
    assert explanation.runner_up == "delivery"

    none, _ = explained("a parcel and thanks", task, {"parcel": (1, 2), "thanks": (1, -1.5)})
    assert (none.prediction.label, none.runner_up, effects(none)) == ((), "delivery", {"thanks": 1.5})


def test_a_value_is_explained_by_the_words_that_raise_it_and_those_that_lower_it():
    task = Task(name="t", fields=("text",), kind="regression", range=(0, 10))
    explanation, _ = explained(filler(300, awful=10, nice=200), task, {"awful": (0, 2), "nice": (1, 1)})
    assert [(word.text, word.effect > 0) for word in explanation.words] == [("awful", False), ("nice", True)]
    assert explanation.runner_up is None


def test_a_choice_is_explained_by_the_rows_text():
    row = Example({"text": "the road is wet"}, choices=choice_rows()[0].choices)
    explanation, _ = explained(row, choice_task(), {"wet": (1, 2)})
    assert (explanation.prediction.label, effects(explanation)) == (row.choices[1].label, {"wet": 2})


def test_rows_with_no_words_keep_their_places():
    predictor = KeywordPredictor(task=TASK, keywords=KEYWORDS)
    texts = ["", "crash", "?!", *["the parcel"] * 20, " ", "a refund"]
    explanations = predictor.explain(texts)
    assert [each.prediction for each in explanations] == predictor.predict(texts)
    found = [" ".join(word.text for word in each.words) for each in explanations]
    assert found == ["", "crash", "", *["parcel"] * 20, "", "refund"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I don't re-order: 5€ 👍🏽", ["I", "don't", "re-order", "5", "👍🏽"]),
        ("请退款，iPhone坏了", ["请", "退", "款", "iPhone", "坏", "了"]),
        ("アプリがクラッシュします", ["アプリ", "が", "クラッシュ", "します"]),
        ("मुझे पैसे चाहिए", ["मुझे", "पैसे", "चाहिए"]),
        ("ขอคืนเงิน", ["ขอคื", "นเงิ", "น"]),
    ],
)
def test_words_in_any_script(text, words):
    assert [text[start:end] for _, start, end in WordsOfRow(Example({"text": text})).spans] == words


@pytest.mark.parametrize(
    ("kept", "text"),
    [
        ([0, 1, 2, 3], "Slow, very slow (again)."),
        ([0, 2, 3], "Slow, slow (again)."),
        ([0, 1, 2], "Slow, very slow ()."),
        ([0, 3], "Slow, (again)."),
        ([3], "(again)."),
    ],
)
def test_deleting_words_leaves_no_gap(kept, text):
    assert WordsOfRow(Example({"text": "Slow, very slow (again)."})).keeping(kept).fields == {"text": text}
