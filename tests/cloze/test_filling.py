"""A template keeps a format for each spacing of its fields, and no row gets another's."""

import pytest

import tiny as tiny_models
from flagprompt import Choice, Example, TokenizerAdapter
from flagprompt.cloze import InputForm
from flagprompt.cloze.filling import Template
from flagprompt.tasks.pattern import parse_pattern


def template(pattern, lists_choices=False, **form):
    tokenizer = TokenizerAdapter(tiny_models.gpt2_bpe(), InputForm(**form))
    return Template(parse_pattern(pattern, "ab"), [], tokenizer, lists_choices)


def test_rows_with_empty_fields_and_braces_share_a_template():
    filler = template("{{{a}}} {b|drop_punctuation} so {mask} {a}")
    for a, b, expected in 2 * [
        (" one ", "two.", ["{one} two so", " one"]),
        ("one", "...", ["{one} so", " one"]),
        ("", "two", ["{} two so", ""]),
        ("{0}", "{", ["{{0}} { so", " {0}"]),
    ]:
        row = Example({"a": a, "b": b})
        assert filler.texts(row) == filler.fill(row).texts == expected


@pytest.mark.parametrize(("choices", "smiley"), [((), " :)."), ((Choice("x", 0),), "")])
def test_a_left_to_right_model_skips_closing_punctuation_but_not_a_text_to_classify(choices, smiley):
    filler = template("{a} {mask} {b}.", left_to_right=True)
    after = [filler.texts(Example({"a": "so", "b": b}, choices=choices))[1] for b in ("good", ":)", "")]
    assert after == [" good.", smiley, ""]


def test_an_instruction_lists_each_rows_own_choices_in_order():
    filler = template("{a} {mask}", lists_choices=True, instruction=True)
    rows = [Example({"a": "so"}, choices=tuple(Choice(text, text) for text in texts)) for texts in ("yx", "{z")]
    assert [filler.texts(row)[0] for row in rows] == ["so\nOPTIONS:\n- x\n- y", "so\nOPTIONS:\n- z\n- {"]
    assert filler.fill(rows[0], with_options=False).texts[0] == "so"
