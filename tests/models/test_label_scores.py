"""How answers' scores become labels' probabilities: phrases, lengths, calibration and ensembles."""

import numpy as np
import pytest
from msgspec.structs import replace

from flagprompt import PVP, ClozeModel, FlagpromptError, PromptOptions, ScoringOptions, Task, zero_shot
from reference import softmax
from samples import MULTI, SINGLE, TEXTS, choice_task, probabilities, reviews, sentiment

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")


def test_a_label_gets_the_mean_of_its_phrases(tiny):
    words = ["bad", "terrible", "great"]
    each = np.log(
        probabilities(zero_shot(sentiment(verbalizer={w: w for w in words}), tiny("bert"), RAW, FP32), ["okay"])
    )
    merged = zero_shot(sentiment(verbalizer={"no": words[:2], "yes": "great"}), tiny("bert"), RAW, FP32)
    assert probabilities(merged, ["okay"]) == pytest.approx(softmax([each[:2].mean(), each[2]]), abs=1e-5)


def test_neither_label_wins_by_length_alone(tiny):
    """To a model that finds all tokens equally likely, a long answer is as good as a short one."""
    model = ClozeModel.from_pretrained(tiny("llama"))
    model.network.get_output_embeddings().weight.data.zero_()
    assert probabilities(zero_shot(sentiment(verbalizer=MULTI), model, RAW), ["okay"]) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("unlabeled", [(), reviews()])
def test_calibration_removes_a_liking_for_one_word(tiny, unlabeled):
    fair = probabilities(zero_shot(sentiment(), tiny("bert"), options=FP32, unlabeled=unlabeled), TEXTS)
    model = ClozeModel.from_pretrained(tiny("bert"))
    model.network.get_output_embeddings().bias.data[model.tokenizer.vocabulary.find("great")] += 20
    assert {each.label for each in zero_shot(sentiment(), model, RAW).predict(TEXTS)} == {"positive"}
    calibrated = zero_shot(sentiment(), model, options=FP32, unlabeled=unlabeled)
    assert probabilities(calibrated, TEXTS) == pytest.approx(fair, abs=1e-4)


def test_calibration_evens_out_the_rows_that_it_is_given(tiny):
    predictor = zero_shot(sentiment(), tiny("bert"), options=FP32, unlabeled=reviews())
    negative, positive = np.log(probabilities(predictor, reviews())).reshape(-1, 2).mean(0)
    assert negative == pytest.approx(positive, abs=1e-4)


def test_choice_tasks_have_no_calibration(tiny):
    assert zero_shot(choice_task(), tiny("bert")).calibration is None
    with pytest.raises(FlagpromptError, match="no label prior"):
        zero_shot(choice_task(), tiny("bert"), PromptOptions(calibrate=True))


def test_an_ensemble_averages_log_probabilities(tiny):
    task = replace(sentiment(), pvps=(PVP("{text} It was {mask}.", SINGLE), PVP("{mask}: {text}", MULTI)))
    each = [probabilities(zero_shot(task, tiny("bert"), PromptOptions(pattern=(i,)), FP32), ["okay"]) for i in (0, 1)]
    both = probabilities(zero_shot(task, tiny("bert"), options=FP32), ["okay"])
    assert both == pytest.approx(softmax(np.log(each).mean(0)), abs=1e-5)


def test_regression_lies_between_two_words(tiny):
    pvp = PVP("{text} It was {mask}.", {"low": "terrible", "high": "great"})
    stars = Task(name="stars", kind="regression", fields=("text",), range=(1, 5), pvps=(pvp,))
    high = probabilities(zero_shot(sentiment(), tiny("bert"), RAW, FP32), ["okay"])[1]
    assert zero_shot(stars, tiny("bert"), options=FP32).predict(["okay"])[0].label == pytest.approx(1 + 4 * high)
