"""T-Few: its losses, and its defaults."""

import pytest
import torch
from fitting import EXACT, ROWS, accuracy, train

from flagprompt import ClozeModel, FlagpromptError, TrainingOptions, collate_strategy, fit, load_run, load_task
from flagprompt.methods.t_few import TFewLoss, with_papers_defaults
from flagprompt.tasks.sampling import sample_rows
from reference import Reference
from samples import MULTI, SINGLE, choice_rows, choice_task, probabilities, sentiment
from tiny import SPECS


def papers_loss(reference, left, answers, right, after="."):
    """From each answer's token log-probabilities, with plain transformers."""
    tokens, following = zip(*(reference.token_scores(left, answer, after) for answer in answers), strict=True)
    wrong = torch.cat([each for index, each in enumerate(tokens) if index != right])
    language_model = -tokens[right].mean()
    unlikelihood = -(1 - wrong.exp()).log().sum() / len(wrong)
    betas = torch.stack([each.mean() + text for each, text in zip(tokens, following, strict=True)])
    return float(language_model + unlikelihood - betas.softmax(0)[right].log())


@pytest.mark.parametrize("name", ["t5", "gpt2", "roberta"])
@pytest.mark.parametrize(("verbalizer", "after"), [(SINGLE, "."), (MULTI | {"neutral": "okay"}, " and wet")])
def test_the_loss_is_the_sum_of_the_papers_three(tiny, name, verbalizer, after):
    model, reference = ClozeModel.from_pretrained(tiny(name)), Reference(tiny(name), SPECS[name][0])
    batch = collate_strategy(sentiment("{text} It was {mask}" + after, verbalizer), model.tokenizer)(ROWS[:4])
    expected = [
        papers_loss(reference, f"{row.fields['text']} It was", list(verbalizer.values()), index % 2, after)
        for index, row in enumerate(ROWS[:4])
    ]
    loss, count = TFewLoss()(model, batch)
    assert (loss.item(), count) == (pytest.approx(sum(expected), abs=1e-4), 4)
    weighted, _ = TFewLoss([3.0, 1.0, 1.0][: len(verbalizer)])(model, batch)
    assert weighted.item() == pytest.approx(3 * sum(expected[::2]) + sum(expected[1::2]), abs=1e-3)


def test_rows_may_have_different_numbers_of_choices_and_are_ranked_by_the_mean(tiny):
    rows, reference = choice_rows()[:2], Reference(tiny("t5", False), SPECS["t5"][0])
    expected = [
        papers_loss(reference, f"{row.fields['text']} because", [each.text for each in row.choices], 0) for row in rows
    ]
    predictor = train(tiny("t5", False), "t-few", choice_task(score="sum"), rows, steps=1)
    assert predictor.training["history"][0]["loss"] == pytest.approx(sum(expected) / 2, abs=1e-4)
    assert predictor.strategy.pvp.score == "mean"


def test_it_trains_only_ia3_and_its_run_loads(tiny, tmp_path):
    predictor = train(tiny("flan", False), "t-few", steps=10, batch_size=12, log_interval=1, save_dir=tmp_path)
    losses = [entry["loss"] for entry in predictor.training["history"]]
    assert losses[-1] < losses[0]
    assert {"ia3" in name for name, each in predictor.model.named_parameters() if each.requires_grad} == {True}
    assert probabilities(load_run(tmp_path, EXACT), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-6)


PAPERS = {"peft": "ia3", "steps": 1000, "batch_size": 8, "lr": 3e-3, "warmup": 0.06, "weight_decay": 0}
CONFIG = {"train_batch_size": 16, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-4}}}


@pytest.mark.parametrize(
    ("given", "rows", "differences"),
    [
        ({}, 32, {}),
        ({}, 16_000, {"steps": 2000}),
        ({"epochs": 2, "lr": 0.1, "warmup": 0}, 32, {"steps": None, "lr": 0.1, "warmup": 0}),
        ({"peft": "lora"}, 32, {"peft": "lora", "lr": None}),
        ({"deepspeed_config": CONFIG}, 32, {"batch_size": None, "lr": None, "warmup": None}),
    ],
)
def test_the_papers_settings_fill_only_what_is_left_open(given, rows, differences):
    options = with_papers_defaults(TrainingOptions(**given), rows)
    assert {name: getattr(options, name) for name in PAPERS} == PAPERS | differences


def test_no_labelled_rows_is_an_error(tiny, no_weights):
    with pytest.raises(FlagpromptError, match="no labelled rows"):
        train(tiny("t5"), "t-few", rows=[])


@pytest.mark.slow
def test_flan_t5_small_learns_sst2(data, all_threads):
    task = load_task("sst2")
    rows = task.read(data / "lm-bff/SST-2/16-13/train.tsv")
    predictor = fit(task, rows, method="t-few", model="google/flan-t5-small", steps=300, precision="fp32")
    held_out = sample_rows(task.read(data / "glue/SST-2/dev.tsv"), 300)
    assert accuracy(predictor, held_out) > 0.85  # measured: 0.887, and 0.817 zero-shot
