import pytest
import torch

from flagprompt import ClozeModel, Trainer, collate_strategy
from samples import reviews, sentiment


@pytest.fixture
def train(tiny):
    def run(name="bert", task=None, rows=None, dev=None, dropout=True, **settings):
        model = ClozeModel.from_pretrained(tiny(name, dropout))
        trainer = Trainer(**{"steps": 6, "batch_size": 5, "lr": 1e-3, "precision": "fp32", **settings})
        strategy = collate_strategy(task or sentiment(), model.tokenizer)
        return trainer.train(model, rows or reviews(), dev, collate_fn=strategy)

    return run


@pytest.fixture
def weights():
    """`weights(predictor)` is all of its model's parameters as one vector."""
    return lambda predictor: torch.cat([each.detach().flatten() for each in predictor.model.network.parameters()])
