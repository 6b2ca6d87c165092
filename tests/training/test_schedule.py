"""The number of steps, and the rows of each."""

import signal

import pytest

from flagprompt import Callback, FlagpromptError, LabelLoss, TrainingOptions
from flagprompt.training.schedule import Schedule
from flagprompt.training.stopping import Stopped


def test_the_schedule():
    def plan(rows, **settings):
        return Schedule.plan(TrainingOptions(**settings), rows, 1.0)

    assert [plan(rows).steps for rows in (32, 96, 600, 1600)] == [60, 120, 300, 600]
    assert [plan(10, epochs=2, batch_size=4).steps, plan(3, epochs=0.1).steps] == [6, 1]
    keeping, dropping = plan(10, batch_size=4), plan(10, batch_size=4, drop_last=True)
    assert sorted(index for step in (1, 2, 3) for index in keeping.indices(step)) == list(range(10))
    assert [len(dropping.indices(step)) for step in (1, 2, 3)] == [4, 4, 4]
    assert keeping.indices(1) != keeping.indices(4)
    with pytest.raises(FlagpromptError, match="drop_last leaves nothing"):
        plan(3, drop_last=True)


FITTING = {"steps": None, "batch_size": 12, "lr": 2e-2, "dropout": False, "log_interval": 1}


def losses(predictor):
    return [entry["loss"] for entry in predictor.training["history"]]


def test_training_ends_once_the_rows_are_fitted_unless_its_length_is_given(train):
    ended, whole = losses(train(**FITTING)), losses(train(**FITTING | {"steps": 60}))
    assert len(ended) < len(whole) == 60
    assert ended == whole[: len(ended)]
    assert max(ended[-8:]) < 0.02 <= ended[-9]


def test_a_small_loss_of_the_users_own_ends_nothing(train):
    class Small(LabelLoss):
        def forward(self, model, batch):
            return super().forward(model, batch)[0] / 1000, len(batch)

    assert len(losses(train(**FITTING, objective=Small()))) == 60


def test_a_resumed_training_ends_at_the_same_step(train, weights, tmp_path):
    unbroken = train(**FITTING)

    class Terminate(Callback):
        def on_step_end(self, state, loss):
            if state.step == len(losses(unbroken)) - 3:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped):
        train(**FITTING, save_dir=tmp_path, callbacks=[Terminate()])
    assert weights(train(**FITTING, save_dir=tmp_path, resume=True)).equal(weights(unbroken))
