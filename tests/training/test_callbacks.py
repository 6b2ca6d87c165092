"""Callbacks see every step and may end a training, and the trackers' offline stores get its figures."""

import os
import signal

import pytest
from accelerate import PartialState

from flagprompt import Callback, FlagpromptError, load_run
from flagprompt.training.stopping import Stopped
from samples import reviews


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_train_begin(self, state):
        self.calls.append(("begin", state.step, state.steps))

    def on_step_end(self, state, loss):
        self.calls.append(("step", state.step, loss))

    def on_evaluate(self, state, evaluation):
        self.calls.append(("dev", state.step, evaluation.examples))

    def on_train_end(self, state):
        self.calls.append(("end", state.step, state.is_main))


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def should_stop(self, state):
        return state.step >= self.step


class Terminate(Callback):
    def on_step_end(self, state, loss):
        if state.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_callback_sees_each_step_and_changes_nothing(train, weights):
    settings = {"steps": 3, "dev": reviews(19)[12:], "eval_interval": 2, "log_interval": 1}
    predictor = train(callbacks=[recorder := Recorder()], **settings)
    one, two, three = (entry["loss"] for entry in predictor.training["history"] if "loss" in entry)
    steps = [("step", 1, one), ("step", 2, two), ("dev", 2, 7), ("step", 3, three), ("dev", 3, 7)]
    assert recorder.calls == [("begin", 0, 3), *steps, ("end", 3, True)]
    assert weights(predictor).equal(weights(train(**settings)))


@pytest.mark.parametrize(("step", "evaluated"), [(3, [2, 3]), (4, [2, 4])])
def test_the_step_that_a_callback_ends_on_is_logged_and_evaluated_once(train, tmp_path, step, evaluated):
    train(callbacks=[StopAt(step)], dev=reviews(7), eval_interval=2, log_interval=2, save_dir=tmp_path)
    history = load_run(tmp_path).training["history"]
    assert [[entry["step"] for entry in history if key in entry] for key in ("loss", "dev")] == [evaluated] * 2


def test_resuming_compares_only_callbacks_that_may_stop(train, weights, tmp_path):
    with pytest.raises(Stopped):
        train(callbacks=[Terminate(), StopAt(4)], save_dir=tmp_path)
    for others in ([], [StopAt(5)]):
        with pytest.raises(FlagpromptError, match="stopping_callback"):
            train(callbacks=others, save_dir=tmp_path, resume=True)
    resumed = train(callbacks=[recorder := Recorder(), StopAt(4)], save_dir=tmp_path, resume=True)
    assert [call[:2] for call in recorder.calls] == [("begin", 2), ("step", 3), ("step", 4), ("end", 4)]
    assert weights(resumed).equal(weights(train(callbacks=[StopAt(4)])))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"callbacks": [Recorder]}, "an instance of a Callback class"), ({"report_to": "wand"}, "did you mean 'wandb'")],
)
def test_a_wrong_callback_or_tracker_is_refused(train, no_weights, settings, message):
    with pytest.raises(FlagpromptError, match=message):
        train(**settings)


def test_both_services_get_the_figures_and_leave_the_callers_runs_open(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    import mlflow
    import wandb

    with mlflow.start_run() as callers, wandb.init(settings={"console": "off"}) as open_run:
        predictor = train(
            report_to=["wandb", "mlflow"], dev=reviews(7), eval_interval=6, log_interval=3, save_dir="tickets-run"
        )
        assert mlflow.active_run().info.run_id == callers.info.run_id
        assert wandb.run is open_run
    wandb.teardown()
    assert not PartialState._shared_state
    assert not capsys.readouterr().out

    losses = [(entry["step"], entry["loss"]) for entry in predictor.training["history"] if "loss" in entry]
    [run] = mlflow.search_runs(experiment_names=["flagprompt"], output_format="list")
    charted = mlflow.MlflowClient().get_metric_history(run.info.run_id, "train/loss")
    assert [(each.step, each.value) for each in charted] == losses
    assert (run.info.run_name, run.info.status, run.data.params["lr"]) == ("tickets-run", "FINISHED", "0.001")
    assert "dev/accuracy" in run.data.metrics

    [stored] = [
        log for path in tmp_path.glob("wandb/offline-*/*.wandb") if b"tickets-run" in (log := path.read_bytes())
    ]
    assert all(str(word).encode() in stored for word in ("dev/accuracy", "warmup_steps", losses[0][1], losses[1][1]))
    assert reviews()[0].fields["text"].encode() not in stored


def test_a_store_that_cant_be_opened_is_an_error_before_weights_load(train, no_weights, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    with pytest.raises(FlagpromptError, match="can't log to mlflow"):
        train(report_to="mlflow")
