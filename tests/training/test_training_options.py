"""Every option is honoured or refused."""

import numpy as np
import pytest

from flagprompt import (
    ClozeModel,
    FlagpromptError,
    LabelLoss,
    PromptOptions,
    ScoringOptions,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
    zero_shot,
)
from samples import TEXTS, choice_rows, choice_task, reviews, sentiment, two_patterns


class Own(LabelLoss):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank_timeout": 5}, "rank_timeout needs a launcher"),
        ({"deepspeed_config": {}}, "needs a launcher"),
        ({"save_interval": 5}, "save_interval needs a save_dir"),
        ({"keep_checkpoints": 5}, "keep_checkpoints needs a save_dir"),
        ({"eval_interval": 2}, "eval_interval needs dev rows"),
        ({"metrics": {"mine": len}}, "metrics needs dev rows"),
        ({"metrics": {"loss": len}}, "names other than loss"),
        ({"objective": len}, "instance of an Objective"),
        ({"objective": Own(), "balance": True}, "balance weighs only the usual loss"),
        ({"options": {"steps": 2}}, "expected TrainingOptions"),
        ({"drop_last": "false"}, "drop_last must be True or False, not 'false'"),
        ({"overwrite": "no"}, "overwrite must be True or False"),
        ({"steps": True}, "steps must be a whole number"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"seed": None}, "seed must be a whole number"),
        ({"adam_betas": "0.9"}, "adam_betas must be a list, each item a number"),
        ({"device": 0}, "device must be text"),
        ({"save_dir": 7}, "save_dir must be text or a path"),
    ],
)
def test_the_trainer_refuses_what_it_would_ignore_or_misread(tiny, no_weights, settings, message):
    model = ClozeModel.from_pretrained(tiny("bert"))
    with pytest.raises(FlagpromptError, match=message):
        Trainer(**settings).train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))


def test_numpys_values_are_options_too():
    options = TrainingOptions(
        steps=np.int64(3), lr=np.float32(0.5), drop_last=np.True_, adam_betas=[0.5, 0.5], epochs=None
    )
    assert (options.steps, options.lr, options.drop_last) == (3, 0.5, True)
    assert PromptOptions(pattern=np.arange(2)).pattern == (0, 1)


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("finetune", {"options": TrainingOptions(eval_interval=2)}, "eval_interval needs dev rows"),
        ("pet", {"options": TrainingOptions(best_metric="loss"), "unlabeled": reviews()}, "best_metric needs dev"),
        ("zero-shot", {"options": TrainingOptions(rank_timeout=9)}, "rank_timeout needs a launcher"),
        ("zero-shot", {"prompt": PromptOptions(calibrate=False), "unlabeled": reviews()}, "only to calibrate"),
        ("zero-shot", {"options": TrainingOptions(seed=3)}, "no use for --seed"),
        ("finetune", {"prompt": TrainingOptions()}, "expected PromptOptions"),
    ],
)
def test_a_method_refuses_what_it_would_ignore(tiny, no_weights, method, given, message):
    with pytest.raises(FlagpromptError, match=message):
        fit(two_patterns(), reviews(), method=method, model=tiny("bert"), **given)


@pytest.mark.parametrize("balance", [True, False])
def test_balance_is_refused_where_there_are_no_labels_to_weigh(tiny, no_weights, balance):
    with pytest.raises(FlagpromptError, match="this is a choice task"):
        fit(
            choice_task(),
            choice_rows(),
            method="finetune",
            model=tiny("bert"),
            options=TrainingOptions(balance=balance),
        )


def test_scoring_refuses_a_rank_timeout_with_no_launcher(tiny, no_weights):
    with pytest.raises(FlagpromptError, match="rank_timeout needs a launcher"):
        zero_shot(sentiment(), tiny("bert"), options=ScoringOptions(rank_timeout=9)).predict(TEXTS)
