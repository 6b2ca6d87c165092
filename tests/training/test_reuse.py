"""What a folder holds is reused only when it is certain to be the same, and replaced only when told."""

import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch

from flagprompt import (
    ClozeModel,
    Example,
    FlagpromptError,
    HeadModel,
    LabelLoss,
    MethodOptions,
    Objective,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
)
from flagprompt.cloze import head_strategy
from flagprompt.training import workspace
from flagprompt.training.checkpoints import Checkpoints
from flagprompt.utils.storage import locked
from samples import TEXTS, probabilities, reviews, sentiment, two_patterns

USUAL = {"steps": 3, "batch_size": 4, "lr": 1e-3, "precision": "fp32"}


@pytest.fixture
def train(tiny, tmp_path):
    def run(rows=None, dev=None, model=None, **settings):
        model = model or ClozeModel.from_pretrained(tiny("bert"))
        trainer = Trainer(**USUAL | {"save_dir": tmp_path / "run", "save_interval": 2} | settings)
        return trainer.train(model, rows or reviews(), dev, collate_fn=collate_strategy(sentiment(), model.tokenizer))

    return run


def stop(run):
    """Leaves the folder as a kill after its last checkpoint would."""
    (run / "flagprompt.json").unlink()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Focal(Objective):
    def __init__(self, gamma, start=1.0):
        super().__init__()
        self.gamma, self.sharpness = gamma, torch.nn.Parameter(torch.tensor(start))
        self.unused = torch.nn.Linear(2, 2)  # starts from other values each time

    def forward(self, model, batch):
        logs = (self.sharpness * batch.label_scores(model(batch).scores)).log_softmax(-1)
        return -(batch.targets(logs.device) * (1 - logs.exp()) ** self.gamma * logs).sum(), len(batch)


def rewritten():
    class Focal(globals()["Focal"]):
        def forward(self, model, batch):
            return LabelLoss()(model, batch)

    return Focal(1)


def picking(label):
    def share(predictions, examples):
        return sum(each.probabilities[label] for each in predictions)

    return {"dev": reviews(16)[12:], "metrics": {"share": share}, "best_metric": "share"}


def grouped(size):
    return [replace(row, group=str(index // size)) for index, row in enumerate(reviews(16)[12:])]


def frozen(tiny):
    model = ClozeModel.from_pretrained(tiny("bert"))
    model.network.get_input_embeddings().requires_grad_(False)
    return model


CHANGES = {
    "attribute": ("objective", lambda _: {"objective": Focal(1)}, lambda _: {"objective": Focal(3)}),
    "start": ("objective", lambda _: {"objective": Focal(1)}, lambda _: {"objective": Focal(1, start=2.0)}),
    "code": ("objective", lambda _: {"objective": Focal(1)}, lambda _: {"objective": rewritten()}),
    "buffer": ("label_weights", *(lambda _, by=by: {"objective": LabelLoss([1.0, by])} for by in (2.0, 3.0))),
    "metric": ("own_metric", lambda _: picking("positive"), lambda _: picking("negative")),
    "groups": ("groups", lambda _: {"dev": grouped(1)}, lambda _: {"dev": grouped(2)}),
    "frozen": ("frozen_parameters", lambda _: {}, lambda tiny: {"model": frozen(tiny)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_resume_takes_neither_the_run_nor_the_checkpoint_of_another_training(train, tiny, tmp_path, caplog, change):
    name, first, second = CHANGES[change]
    train(**first(tiny))
    for expected in ("holds this run, finished", "resuming after step 2"):
        with pytest.raises(FlagpromptError, match=rf"other settings \({name}\)"):
            train(**second(tiny), resume=True)
        train(**first(tiny), resume=True)
        assert expected in caplog.text
        stop(tmp_path / "run")


def test_an_objective_that_cannot_be_compared_is_never_resumed(train, caplog):
    objective = Focal(1)
    objective.lock = threading.Lock()
    train(objective=objective)
    with pytest.raises(FlagpromptError, match="can't be compared with this one, whose objective"):
        train(objective=objective, resume=True)
    train(objective=objective, resume=True, overwrite=True)
    assert caplog.text.count("saved the run") == 2
    assert "resuming" not in caplog.text


def test_another_micro_batch_is_another_run_but_may_finish_a_stopped_one(train, tmp_path, caplog):
    train()
    with pytest.raises(FlagpromptError, match=r"other settings \(micro_batch_size\)"):
        train(micro_batch_size=1, resume=True)
    stop(tmp_path / "run")
    train(micro_batch_size=1, resume=True)
    assert "resuming after step 2" in caplog.text


def test_format_1_resumes_a_built_in_objective_and_not_the_users(train, tmp_path, caplog):
    def as_format_1(objective):
        stop(tmp_path / "run")
        [path] = tmp_path.glob("run/checkpoints/*/progress.json")
        stored = json.loads(path.read_text())
        for name in ("model_files", "label_weights", "encoded_rows", "micro_batch_size", "own_metric", "scheduler"):
            stored["settings"].pop(name, None)
        stored["settings"]["objective"] = repr(objective)
        path.write_text(json.dumps(stored | {"format": 1}))

    train(objective=LabelLoss([1.0, 2.0]), micro_batch_size=2)
    as_format_1(LabelLoss())
    train(objective=LabelLoss([1.0, 2.0]), micro_batch_size=2, resume=True)
    assert "resuming after step 2" in caplog.text
    train(objective=Focal(1), overwrite=True)
    as_format_1(Focal(1))
    with pytest.raises(FlagpromptError, match=r"other settings \(objective\)"):
        train(objective=Focal(1), resume=True)


@pytest.mark.parametrize("kind", ["whole", "loaded", "lora", "p-tuning", "head"])
def test_resuming_a_finished_run_gives_the_callers_model_its_weights(tiny, tmp_path, kind):
    def run():
        if kind == "head":
            model = HeadModel.from_pretrained(tiny("bert"), sentiment())
            strategy = head_strategy(sentiment(), model.tokenizer)
        else:
            model = ClozeModel.from_pretrained(tiny("bert"))
            strategy = collate_strategy(sentiment(), model.tokenizer)
        held = model.network if kind == "loaded" else None
        peft = kind if kind in ("lora", "p-tuning") else None
        trainer = Trainer(**USUAL, peft=peft, save_dir=tmp_path / "run", resume=True)
        predictor = trainer.train(model, reviews(), collate_fn=strategy, calibration_dataset=reviews())
        assert predictor.model is model
        return predictor, (held or model.network).state_dict()

    (trained, expected), (resumed, found) = run(), run()
    assert all(found[name].equal(weight) for name, weight in expected.items())
    assert probabilities(resumed, TEXTS) == pytest.approx(probabilities(trained, TEXTS), abs=1e-6)
    assert resumed.training == trained.training
    assert resumed.model.identity == trained.model.identity


@pytest.mark.parametrize("method", ["finetune", "zero-shot"])
def test_the_same_run_is_replaced_only_when_told(tiny, tmp_path, method):
    def run(**more):
        options = TrainingOptions(save_dir=tmp_path, **(USUAL if method == "finetune" else {}), **more)
        fit(sentiment(), reviews(), method=method, model=tiny("bert"), options=options)

    run()
    before = contents(tmp_path)
    with pytest.raises(FlagpromptError, match=r"already holds this run.*--overwrite"):
        run()
    assert contents(tmp_path) == before
    run(overwrite=True)
    assert contents(tmp_path) != before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_users_own_checkpoints_stay(train, tmp_path, caplog, overwrite):
    for step in (1, 2, 900):
        (folder := tmp_path / f"run/checkpoints/step-{step:08d}").mkdir(parents=True)
        (folder / "weights.pt").write_text("mine")
    before = contents(tmp_path / "run")
    train(overwrite=overwrite, keep_checkpoints=1)
    stop(tmp_path / "run")
    train(resume=True, keep_checkpoints=1)
    assert "resuming after step 2" in caplog.text
    assert before.items() <= contents(tmp_path / "run").items()


def test_pet_knows_its_micro_batch(tiny, tmp_path):
    def run(**more):
        options = TrainingOptions(**USUAL | {"steps": 1}, save_dir=tmp_path, **more)
        given = {"unlabeled": reviews(16)[12:], "settings": MethodOptions(student_steps=1), "options": options}
        fit(two_patterns(), reviews(), method="pet", model=tiny("bert"), **given)

    run()
    with pytest.raises(FlagpromptError, match=r"other settings \(micro_batch_size\)"):
        run(resume=True, micro_batch_size=1)


def test_a_requeued_job_waits_for_the_last_save(train, tmp_path, monkeypatch, caplog):
    """The checkpoint appears, and the lock goes, only while the new job waits."""
    expected = probabilities(train(save_dir=tmp_path / "whole"), TEXTS)
    old_job = locked(tmp_path / "run")
    old_job.__enter__()

    def finish_saving(seconds):
        shutil.copytree(tmp_path / "whole/checkpoints", tmp_path / "run/checkpoints")
        old_job.__exit__(None, None, None)

    monkeypatch.setattr(workspace.time, "sleep", finish_saving)
    assert probabilities(train(resume=True), TEXTS).tolist() == expected.tolist()
    assert "resuming after step 2" in caplog.text


def test_a_job_does_not_wait_for_one_that_trains_on(train, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace.time, "sleep", lambda _: Checkpoints(tmp_path / "run", 1).show_life())
    with locked(tmp_path / "run"), pytest.raises(FlagpromptError, match="another job"):
        train(resume=True)


def test_dev_rows_that_were_trained_on_do_not_pick_the_step(train, caplog):
    """The held-out rows are labelled the other way round, so they and the training rows want opposite steps."""
    other = {"positive": "negative", "negative": "positive"}
    seen = [Example({"text": f" {row.fields['text'].upper()}  "}, row.label) for row in reviews()]
    new = [Example({"text": f"{row.fields['text']} ."}, other[row.label]) for row in reviews(4)]
    settings = {
        "steps": 40,
        "lr": 5e-3,
        "batch_size": 12,
        "best_metric": "loss",
        "overwrite": True,
        "save_interval": 99,
    }
    mixed, clean = (train(dev=dev, **settings).training for dev in (seen * 9 + new, new))
    assert mixed["dev"]["trained_on"] == 108
    assert "trained on 108 of the 112 dev rows" in caplog.text
    assert mixed["kept_step"] == clean["kept_step"]
    on_all = {entry["step"]: entry["dev"]["loss"] for entry in mixed["history"] if "dev" in entry}
    assert mixed["kept_step"] != min(on_all, key=on_all.get)


def test_demonstrations_count_as_trained_on_whatever_their_case(tiny, caplog):
    dev = [Example({"text": row.fields["text"].upper()}, row.label) for row in reviews(4)]
    settings = MethodOptions(demonstrations=1)
    predictor = fit(sentiment(), reviews(4), method="zero-shot", model=tiny("bert"), dev=dev, settings=settings)
    assert predictor.training["dev"]["trained_on"] == 2
    assert "trained on 2 of the 4 dev rows" in caplog.text
