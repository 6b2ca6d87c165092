import json
from functools import cache

import pytest
from hypothesis import given, strategies as st

from flagprompt import (
    Choice,
    ClozeModel,
    Example,
    FlagpromptError,
    PromptOptions,
    collate_strategy,
    load_run,
    zero_shot,
)
from flagprompt.cloze.truncation import share_out
from samples import MULTI, SINGLE, choice_task, sentiment


@pytest.fixture(scope="module")
def model(tiny):
    return cache(lambda name: ClozeModel.from_pretrained(tiny(name)))


@pytest.fixture(scope="module")
def tokenizer(model):
    return lambda name: model(name).tokenizer


def encode(adapter, task, max_length=None, **fields):
    return collate_strategy(task, adapter, max_length=max_length).encode([Example(fields or {"text": "okay"})])[0]


@pytest.mark.parametrize(
    ("name", "pattern", "last_before", "answer", "first_after"),
    [
        ("roberta", "{text} Answer: {mask}.", ":", ["ĠYes"], "."),
        ("roberta", "{mask}, {text}", "<s>", ["ĠYes"], ","),
        ("albert", "{mask}, {text}", "<s>", ["▁Yes"], ","),
        ("bart", "{mask}, {text}", "<s>", ["Yes"], ","),
        ("roberta", "{text} ({mask})", "(", ["Yes"], ")"),
        ("roberta", "{text}\n{mask} so", "Ċ", ["Yes"], "Ġso"),
        ("roberta", "{text}{sep}{mask}.", "</s>", ["Yes"], "."),
        ("roberta", "{text}{sep} {mask}.", "</s>", ["ĠYes"], "."),
        ("albert", "{text} Answer: {mask}.", ":", ["▁Yes"], "."),
        ("albert", "{text}\n{mask} so", "▁okay", ["▁Yes"], "▁so"),
        ("albert", "{text} ({mask})", "(", ["Y", "e", "s"], ")"),
        ("bert-bare", "{text} It was {mask}, so", "▁was", ["▁Yes"], ","),
        ("bert", "{text} ({mask})", "(", ["yes"], ")"),
    ],
)
def test_an_answer_is_tokenized_as_it_stands(tokenizer, name, pattern, last_before, answer, first_after):
    adapter = tokenizer(name)
    record = encode(adapter, sentiment(pattern, {"a": "Yes", "b": "No"}), text="okay  ")
    assert adapter.tokens([record.before[-1], *record.answers[0], record.after[0]]) == [
        last_before,
        *answer,
        first_after,
    ]


def test_a_run_of_format_1_keeps_its_opening_label_word_without_a_space(tiny, tmp_path):
    task, answers = sentiment("{mask}, {text}", {"a": "Yes", "b": "No"}), []
    zero_shot(task, tiny("roberta"), PromptOptions(calibrate=False)).save(tmp_path / "run")
    manifest = tmp_path / "run" / "flagprompt.json"
    for stored_format in (2, 1):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": stored_format}))
        load_run(tmp_path / "run").save(tmp_path / "copy", overwrite=True)
        for folder in ("run", "copy"):
            strategy = load_run(tmp_path / folder).strategy
            answers += strategy.tokenizer.tokens(strategy.encode([Example({"text": "so"})])[0].answers[0])
    assert answers == ["ĠYes", "ĠYes", "Yes", "Yes"]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("roberta", {}, False),
        ("roberta", {"pattern": "{mask}: {text}"}, True),
        ("bert", {"pattern": "{mask}: {text}"}, False),
        ("gpt2", {"pattern": "{mask}: {text}"}, False),
        ("gpt2", {"demonstrations": [{"fields": {"text": "bad"}, "answer": "terrible"}]}, False),
        ("bert", {"demonstrations": [{"fields": {"text": "bad"}, "answer": "terrible"}]}, True),
    ],
)
def test_a_strategy_knows_whether_format_1_was_trained_on_other_tokens(tokenizer, name, settings, expected):
    assert collate_strategy(sentiment(**settings), tokenizer(name)).departs_from_format_1 == expected


def test_the_answers_choose_the_strategy(tokenizer):
    def name(model, task):
        return collate_strategy(task, tokenizer(model)).name

    assert name("roberta", sentiment(verbalizer=SINGLE)) == name("gpt2", sentiment()) == "single-token"
    assert name("roberta", sentiment(verbalizer=MULTI)) == name("roberta", choice_task()) == "multi-token"
    assert name("gpt2", sentiment("It was {mask}. {text}")) == "multi-token"


def test_chinese_labels_need_no_spaces(tokenizer):
    for name in ("bert", "albert"):
        adapter = tokenizer(name)
        record = encode(adapter, sentiment("这是一则{mask}新闻：{text}", {"a": "体育", "b": "财经"}), text="今天比赛")
        assert [adapter.tokens(answer) for answer in record.answers] == [["体", "育"], ["财", "经"]]
        assert adapter.tokens(record.after[:2]) == ["新", "闻"]


def test_labels_with_the_same_tokens_are_named(tokenizer):
    with pytest.raises(FlagpromptError, match="'up' and 'down' get the same tokens"):
        collate_strategy(sentiment(verbalizer={"up": "Yes", "down": "yes"}), tokenizer("bert"))


def test_an_answer_that_becomes_unknown_is_named(tokenizer):
    with pytest.raises(FlagpromptError, match="can't spell the answer '猫'"):
        collate_strategy(sentiment(verbalizer={"a": "good", "b": "猫"}), tokenizer("bert"))


@pytest.mark.parametrize(("options", "message"), [(["猫", "dog"], "can't spell"), (["Dog", "dog"], "the same tokens")])
def test_a_row_that_cannot_be_decided_is_named(tokenizer, options, message):
    row = Example({"text": "so"}, choices=tuple(Choice(text, text) for text in options), place="rows.jsonl, line 4")
    with pytest.raises(FlagpromptError, match=f"line 4: .*{message}"):
        collate_strategy(choice_task(), tokenizer("bert")).encode([row])


def test_the_longest_field_is_cut_first_and_the_pattern_survives(tokenizer):
    adapter, task = tokenizer("bert"), sentiment("{a} or {b}? It was {mask}.", fields=("a", "b"))
    record = encode(adapter, task, 20, a="cat " * 50, b="dog dog dog")
    assert adapter.tokens(record.before) == ["[CLS]", *["cat"] * 9, "or", "dog", "dog", "dog", "?", "it", "was"]
    assert adapter.tokens(record.after) == [".", "[SEP]"]
    assert record.cut == (("a", 41),)


def test_a_kept_field_is_never_cut(tokenizer):
    adapter, task = tokenizer("bert"), sentiment("{a} {b|keep} {mask}", fields=("a", "b"))
    record = encode(adapter, task, 12, a="cat " * 5, b="dog " * 8)
    assert adapter.tokens(record.before) == ["[CLS]", "cat", *["dog"] * 8]
    with pytest.raises(FlagpromptError, match="no room for the text within max_length 10"):
        encode(adapter, task, 10, a="cat", b="dog " * 8)


def test_a_huge_cell_is_not_tokenized_whole(tokenizer, monkeypatch):
    adapter, seen = tokenizer("roberta"), []
    plain = adapter.vocabulary.encode
    monkeypatch.setattr(adapter.vocabulary, "encode", lambda texts: seen.extend(map(len, texts)) or plain(texts))
    record = encode(adapter, sentiment(), 64, text="good " * 2_000_000)
    assert record.cut
    assert sum(seen) < 10_000


def test_max_length_above_the_models_limit_is_an_error(tokenizer):
    assert collate_strategy(sentiment(), tokenizer("roberta")).max_length == 512
    with pytest.raises(FlagpromptError, match="513 is above the model's limit of 512"):
        collate_strategy(sentiment(), tokenizer("roberta"), max_length=513)
    with pytest.raises(FlagpromptError, match="at least 1, not 0"):
        collate_strategy(sentiment(), tokenizer("roberta"), max_length=0)


def test_filters(tokenizer):
    adapter, task = tokenizer("roberta"), sentiment("{{{text|lower_first|drop_punctuation}}} {mask}")
    shown = [adapter.decode(encode(adapter, task, text=text).before[1:]) for text in ("It is?! ", "I am.", "NASA")]
    assert shown == ["{it is}", "{I am}", "{NASA}"]


def test_a_row_may_bring_the_spaces_around_its_blank(tokenizer):
    adapter, task = tokenizer("roberta"), choice_task("so {text}{mask}")
    rows = [Example({"text": text}, choices=(Choice("Yes", 0), Choice("No", 1))) for text in ("it is ", "it is (", "")]
    records = collate_strategy(task, adapter).encode(rows)
    assert [adapter.decode([*record.before[1:], *record.answers[0]]) for record in records] == [
        "so it is Yes",
        "so it is (Yes",
        "so Yes",
    ]
    assert all(len(record.answers[0]) == 1 for record in records)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(0, 100))
def test_sharing_out_equals_cutting_the_longest_one_token_at_a_time(lengths, room):
    expected = list(lengths)
    while sum(expected) > room:
        expected[expected.index(max(expected))] -= 1
    assert sorted(share_out(lengths, room)) == sorted(expected)
