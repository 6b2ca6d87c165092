"""Rows need not be Examples."""

import pandas as pd
import pytest

from flagprompt import ClozeModel, PromptOptions, Trainer, TrainingOptions, collate_strategy, fit
from samples import reviews, sentiment


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("table", [list, pd.DataFrame, as_dataset])
def test_a_table_trains_as_its_examples_do(tiny, table):
    def trainings(rows, dev, unlabeled):
        model, options = ClozeModel.from_pretrained(tiny("bert")), TrainingOptions(steps=2)
        strategy, prompt = collate_strategy(sentiment(), model.tokenizer), PromptOptions(calibrate=True)
        given = {"dev": dev, "unlabeled": unlabeled, "prompt": prompt, "options": options}
        predictors = [
            Trainer(options).train(model, rows, dev, collate_fn=strategy, calibration_dataset=unlabeled),
            fit(sentiment(), rows, method="finetune", model=tiny("bert"), **given),
        ]
        return [(each.training["history"], each.calibration) for each in predictors]

    rows = reviews(20)
    cells = [{**row.fields, "label": row.label} for row in rows]
    found = trainings(table(cells[:12]), table(cells[12:16]), table([dict(row.fields) for row in rows[16:]]))
    assert found == trainings(rows[:12], rows[12:16], rows[16:])
