"""What stepwise decoding costs, and free decoding against a plain loop. Stepwise scores are in test_parity.py."""

from dataclasses import replace

import pytest
import torch

from flagprompt import (
    Choice,
    ClozeModel,
    Example,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    export_onnx,
    fit,
    load_run,
    load_task,
    zero_shot,
)
from flagprompt.models.families.stepwise import name_the_same
from reference import Reference
from samples import MULTI, choice_rows, choice_task, probabilities, referent_rows, referent_task, sentiment
from tiny import MASKED

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")


def passes(folder, rows):
    """The input rows of each forward pass."""
    model, seen = ClozeModel.from_pretrained(folder), []
    model.network.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    zero_shot(choice_task(decoding="stepwise"), model, RAW, FP32).predict(rows)
    return seen


def test_all_rows_and_answers_advance_together_and_share_identical_inputs(tiny):
    choices = tuple(Choice(text, text) for text in ("cat", "dog", "wet cat", "dry dog", "very bad rain"))
    rows = [Example({"text": text}, choices=choices) for text in ("the film", "the food", "the film")]
    assert [len(each) for each in passes(tiny("bert"), rows)] == [2 * 3, 2 * 3, 2 * 1]


def test_many_answers_are_decoded_in_bounded_passes(tiny):
    words = ["cat", "dog", "wet", "dry", "good", "bad", "film", "food"]
    texts = [f"{first} {second} {third}" for first in words for second in words for third in words]
    seen = passes(tiny("bert"), [Example({"text": "rain " * 30}, choices=tuple(Choice(text, text) for text in texts))])
    assert max(each.numel() for each in seen) <= 1024
    assert len(seen[0]) == 1
    assert sum(map(len, seen)) <= 1 + 3 * 8 + 3 * 8 * 8  # of 3 * 512 with no sharing


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (" The Cup.", "the cup", True),
        ("Mr. Bond", "Bond", True),
        ("man", "a very rich old man", True),
        ("the cup", "the shelf", False),
        ("his father", "his son", False),
        ("the", "the cup", False),
        ("", "Ada", False),
        ("Émile", "mile", False),
    ],
)
def test_phrases_match_if_one_has_the_others_words(first, second, expected):
    assert name_the_same(first, second) == name_the_same(second, first) == expected


@pytest.fixture(scope="module")
def writer(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    settings = {"steps": 120, "lr": 3e-3, "precision": "fp32", "save_dir": folder}
    fit(referent_task(), referent_rows(), method="finetune", model=tiny("bert", False), **settings)
    return load_run(folder, FP32)


def test_a_model_learns_to_write_the_referent_from_true_rows_alone(writer):
    assert [each.label for each in writer.predict(referent_rows())] == [True, False] * 3


def test_free_decoding_judges_what_a_plain_loop_writes(writer):
    writer = replace(writer, temperature=None)
    reference, expected = Reference(writer.model.source.folder, MASKED), []
    for row in referent_rows():
        candidate = row.choices[0].text
        count = len(reference.tokenizer.tokenize(candidate)) + 1
        phrase, probability = reference.written(f"{row.fields['text']} It was", count, ".")
        share = (1 + probability if name_the_same(phrase, candidate) else 1 - probability) / 2
        expected += [1 - share, share]
    assert probabilities(writer, referent_rows()) == pytest.approx(expected, abs=1e-4)
    assert probabilities(writer, referent_rows()[2:3]) == pytest.approx(expected[4:6], abs=1e-4)


def test_other_families_rank_the_choices_whatever_the_decoding(tiny):
    free, ranked = (
        probabilities(zero_shot(referent_task(decoding=way), tiny("gpt2"), RAW, FP32), referent_rows())
        for way in ("free", "parallel")
    )
    assert free.tolist() == ranked.tolist()


def test_an_export_refuses_to_decode_in_steps(tiny, tmp_path, no_weights):
    for task in (sentiment(verbalizer=MULTI, decoding="stepwise"), referent_task()):
        with pytest.raises(FlagpromptError, match="only auto and single-token runs can be exported"):
            export_onnx(zero_shot(task, tiny("bert"), RAW), tmp_path)


def test_scores_that_are_not_finite_are_an_error(tiny):
    model = ClozeModel.from_pretrained(tiny("bert"))
    with torch.no_grad():
        model.network.get_output_embeddings().bias.fill_(torch.nan)
    for task, rows in [(choice_task(decoding="stepwise"), choice_rows()), (referent_task(), referent_rows())]:
        with pytest.raises(FlagpromptError, match="not finite"):
            zero_shot(task, model, RAW, FP32).predict(rows)


@pytest.mark.slow
def test_stepwise_decoding_keeps_its_lead_on_copa(data, all_threads):
    """These are the tuning rows. It has 64.0% on them, and parallel decoding has 59.5%."""
    rows = load_task("copa").read(data / "superglue/COPA/more.jsonl")
    predictor = zero_shot("copa", "FacebookAI/roberta-base", PromptOptions(pattern=(2,)), FP32)
    assert predictor.evaluate(rows).metrics["accuracy"] > 0.63
