"""A training that was stopped in format 1 goes on as it began, though the defaults have changed."""

import json

import pytest
from msgspec import structs

from flagprompt import PVP, ClozeModel, Trainer, collate_strategy
from samples import choice_rows, choice_task, reviews, sentiment


def as_stopped_in_format_1(folder):
    (folder / "flagprompt.json").unlink()
    [progress] = folder.glob("checkpoints/*/progress.json")
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"format": 1}))


def test_it_keeps_the_default_length_of_its_time(train, tmp_path):
    settings = {"rows": reviews(14), "batch_size": 2, "lr": 1e-5, "save_dir": tmp_path, "save_interval": 59}
    train(steps=60, **settings)
    as_stopped_in_format_1(tmp_path)
    assert train(steps=None, resume=True, **settings).training["kept_step"] == 60


def with_hinge(task):
    return structs.replace(task, pvps=(PVP(task.pvps[0].pattern, loss="hinge", shared_masks=True),))


@pytest.mark.parametrize(
    ("then", "now", "rows"),
    [
        (sentiment("{mask}: {text}"), sentiment("{mask}: {text}"), reviews()),
        (choice_task(), with_hinge(choice_task()), choice_rows()),
    ],
    ids=["a leading blank", "a PVP with new keys"],
)
def test_it_keeps_its_inputs(train, tiny, weights, tmp_path, then, now, rows):
    settings = {"steps": 4, "batch_size": 5, "lr": 1e-3, "precision": "fp32"}
    model = ClozeModel.from_pretrained(tiny("roberta"))
    model.use_legacy_frame()
    trainer = Trainer(save_dir=tmp_path, save_interval=3, **settings)
    unbroken = weights(trainer.train(model, rows, collate_fn=collate_strategy(then, model.tokenizer)))
    as_stopped_in_format_1(tmp_path)
    assert weights(train("roberta", now, rows, save_dir=tmp_path, resume=True, **settings)).equal(unbroken)
    assert not weights(train("roberta", now, rows, **settings)).equal(unbroken)
