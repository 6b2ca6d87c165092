"""An objective's own parameters may shape the loss. If it classifies with them, that is an error."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from flagprompt import ClozeModel, FlagpromptError, LabelLoss, Objective, Trainer, collate_strategy
from samples import reviews, sentiment


@pytest.fixture
def train(tiny, tmp_path):
    def run(objective, steps=40):
        model = ClozeModel.from_pretrained(tiny("bert", False))
        trainer = Trainer(objective=objective, steps=steps, batch_size=12, lr=5e-3, precision="fp32", save_dir=tmp_path)
        return trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))

    return run


def summed(scores, batch):
    return cross_entropy(scores, batch.targets(scores.device), reduction="sum"), len(batch)


class Probe(Objective):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(torch.eye(8, 2))

    def forward(self, model, batch):
        return summed(model(batch, states=True).states[:, :8] @ self.head, batch)


class Remapped(Objective):
    def __init__(self):
        super().__init__()
        self.mixing = torch.nn.Parameter(1 - torch.eye(2))

    def forward(self, model, batch):
        return summed(batch.label_scores(model(batch).scores) @ self.mixing, batch)


class Tempered(Objective):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        return summed(batch.label_scores(model(batch).scores) / self.temperature, batch)


class Reweighted(LabelLoss):
    def __init__(self):
        super().__init__([1.0, 9.0])
        self.log_variance = torch.nn.Parameter(torch.zeros(()))

    def forward(self, model, batch):
        loss, count = super().forward(model, batch)
        return loss * (-self.log_variance).exp() + count * self.log_variance, count


class WithAuxiliaryHead(Probe):
    def forward(self, model, batch):
        return super().forward(model, batch)[0] + LabelLoss()(model, batch)[0], len(batch)


def test_a_head_of_its_own_is_an_error_before_the_first_step(train, tmp_path):
    with pytest.raises(FlagpromptError, match=r"Probe classifies with parameters of its own \(head\)"):
        train(Probe(), steps=10**6)
    assert not (tmp_path / "flagprompt.json").exists()


def test_a_map_of_the_scores_is_an_error_and_no_run(train, tmp_path):
    with pytest.raises(FlagpromptError, match="it gets 12 of 12 training rows right, and the scores 0"):
        train(Remapped())
    assert not (tmp_path / "flagprompt.json").exists()


@pytest.mark.parametrize("kind", [Tempered, Reweighted, WithAuxiliaryHead])
def test_parameters_that_shape_the_loss_are_trained(train, kind):
    objective = kind()
    assert train(objective).evaluate(reviews()).metrics["accuracy"] == 1
    assert not next(objective.parameters()).equal(next(kind().parameters()))


@pytest.mark.parametrize("kind", [Tempered, Reweighted])
def test_a_model_that_has_learnt_little_is_no_error(train, kind):
    assert train(kind(), steps=1).evaluate(reviews()).metrics["accuracy"] < 1


def test_an_objective_may_say_that_its_parameters_are_to_be_dropped(train, tmp_path):
    class Pretraining(Probe):
        only_shapes_loss = True

    train(Pretraining(), steps=1)
    assert (tmp_path / "flagprompt.json").exists()
