import json
import shutil

import pytest
import torch

import rank_cases
from flagprompt import (
    ClozeModel,
    Example,
    FlagpromptError,
    LabelLoss,
    Objective,
    PromptOptions,
    ScoringOptions,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.predictors.runs.save import locked
from flagprompt.training.engine import StepResult
from flagprompt.training.local_engine import LocalEngine
from flagprompt.training.schedule import Schedule
from samples import MULTI, SINGLE, TEXTS, choice_rows, choice_task, probabilities, reviews, sentiment


@pytest.fixture
def train(tiny):
    def run(name="bert", task=None, rows=None, dev=None, dropout=True, **settings):
        model = ClozeModel.from_pretrained(tiny(name, dropout))
        trainer = Trainer(**{"steps": 6, "batch_size": 5, "lr": 1e-3, "precision": "fp32", **settings})
        strategy = collate_strategy(task or sentiment(), model.tokenizer)
        return trainer.train(model, rows or reviews(), dev, collate_fn=strategy)

    return run


def weights(predictor):
    return torch.cat([parameter.detach().flatten() for parameter in predictor.model.network.parameters()])


class Interrupted(LabelLoss):
    """Raises KeyboardInterrupt after `calls` forward calls. A step is one call on these small rows."""

    def __init__(self, calls=None):
        super().__init__()
        self.calls = calls
        self.offset = torch.nn.Parameter(torch.ones(1))

    def __getstate__(self):
        """Where it breaks off is no part of the loss."""
        return {name: value for name, value in vars(self).items() if name not in ("calls", "_made_with")}

    def forward(self, model, batch):
        if self.calls == 0 and self.training:
            raise KeyboardInterrupt
        self.calls = self.calls and self.calls - 1
        loss, count = super().forward(model, batch)
        return loss * self.offset.sum(), count


@pytest.mark.parametrize("name", ["roberta", "gpt2", "t5", "flan", "glm"])
@pytest.mark.parametrize(
    ("task", "rows"),
    [(sentiment(), reviews()), (sentiment(verbalizer=MULTI), reviews()), (choice_task(), choice_rows())],
    ids=["single", "multi", "choice"],
)
def test_each_family_learns_its_rows(train, name, task, rows):
    predictor = train(name, task, rows, dropout=False, steps=50, batch_size=12, lr=5e-3)
    assert predictor.evaluate(rows).metrics["accuracy"] == 1


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("task", "rows"), [(sentiment(), reviews()), (choice_task(), choice_rows())], ids=["labels", "choice"]
)
def test_supervised_learns_its_rows_and_reloads(tiny, tmp_path, name, task, rows):
    options = TrainingOptions(steps=50, batch_size=12, lr=5e-3, save_dir=tmp_path)
    predictor = fit(task, rows, method="supervised", model=tiny(name, dropout=False), options=options)
    assert predictor.evaluate(rows).metrics["accuracy"] == 1
    assert probabilities(load_run(tmp_path), rows) == pytest.approx(probabilities(predictor, rows), abs=1e-6)


def test_steps_equal_a_plain_pytorch_loop(train, tiny):
    predictor = train(dropout=False, steps=4, batch_size=12, warmup=0.5, max_grad_norm=0.5, weight_decay=0.1)
    plain = ClozeModel.from_pretrained(tiny("bert", dropout=False))
    network, tokenizer = plain.network, plain.tokenizer.vocabulary.tokenizer
    encoded = tokenizer(
        [f"{row.fields['text']} It was [MASK]." for row in reviews()], padding=True, return_tensors="pt"
    )
    groups = [
        {"params": [p for p in network.parameters() if (p.dim() > 1) == is_matrix], "weight_decay": 0.1 * is_matrix}
        for is_matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups)
    for lr in (5e-4, 1e-3, 1e-3, 5e-4):
        logits = network(**encoded).logits[encoded["input_ids"] == tokenizer.mask_token_id]
        scores = logits[:, tokenizer.convert_tokens_to_ids(list(SINGLE.values()))]
        torch.nn.functional.cross_entropy(scores, torch.arange(12) % 2).backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    expected = zero_shot(sentiment(), plain, PromptOptions(calibrate=False), ScoringOptions(precision="fp32"))
    assert probabilities(predictor, TEXTS) == pytest.approx(probabilities(expected, TEXTS), abs=1e-4)


def test_accumulation_changes_nothing(train):
    whole, split = (
        train(task=choice_task(), rows=choice_rows(), dropout=False, micro_batch_size=size) for size in (None, 1)
    )
    assert probabilities(whole, choice_rows()) == pytest.approx(probabilities(split, choice_rows()), abs=1e-4)


@pytest.mark.parametrize("name", ["bert", "albert", "gpt2", "t5", "glm"])
def test_activation_checkpointing_keeps_less_and_learns_the_same(train, name):
    def run(enabled):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t
        ):
            return weights(train(name, sentiment(verbalizer=MULTI), steps=2, checkpoint_activations=enabled)), sum(kept)

    (plain, plain_kept), (recomputed, recomputed_kept) = run(False), run(True)
    assert plain.equal(recomputed)
    assert recomputed_kept < 0.7 * plain_kept


def test_bf16_trains_fp32_weights_and_reloads_the_same(train, tmp_path):
    predictor = train(dropout=False, steps=30, lr=5e-3, precision="bf16", dev=reviews(), save_dir=tmp_path)
    assert weights(predictor).dtype == torch.float32
    reloaded = load_run(tmp_path, ScoringOptions(precision="bf16")).evaluate(reviews())
    assert reloaded.metrics == {"accuracy": 1}
    assert reloaded.loss == pytest.approx(predictor.training["dev"]["loss"], abs=1e-6)


def test_the_seed_decides_the_result(train):
    first, other, again = (weights(train(seed=seed)) for seed in (1, 2, 1))
    assert first.equal(again)
    assert not first.equal(other)


def test_the_schedule():
    def plan(rows, **settings):
        return Schedule.plan(TrainingOptions(**settings), rows, 1.0)

    assert [plan(32).steps, plan(600).steps, plan(10, epochs=2, batch_size=4).steps, plan(3, epochs=0.1).steps] == [
        60,
        225,
        6,
        1,
    ]
    keeping, dropping = plan(10, batch_size=4), plan(10, batch_size=4, drop_last=True)
    assert sorted(index for step in (1, 2, 3) for index in keeping.indices(step)) == list(range(10))
    assert [len(dropping.indices(step)) for step in (1, 2, 3)] == [4, 4, 4]
    assert keeping.indices(1) != keeping.indices(4)
    with pytest.raises(FlagpromptError, match="drop_last leaves nothing"):
        plan(3, drop_last=True)


def test_drop_last_leaves_evaluation_whole(train):
    assert train(drop_last=True, dev=reviews(7)).training["dev"]["examples"] == 7


def test_a_rare_label_is_not_swamped(train):
    """The texts say nothing, so all that can be learnt is the prior."""
    rows = [Example({"text": "okay"}, label) for label in ["positive"] * 20 + ["negative"] * 2]
    balanced, plain = (
        train(rows=rows, dropout=False, steps=60, batch_size=22, lr=5e-3, balance=b) for b in (True, False)
    )
    assert probabilities(balanced, ["okay"])[0] == pytest.approx(0.48, abs=0.04)
    assert probabilities(plain, ["okay"])[0] == pytest.approx(2 / 22, abs=0.04)


def test_one_class_is_an_error(train, no_weights):
    with pytest.raises(FlagpromptError, match="has the label 'negative'; training needs at least two"):
        train(rows=reviews()[::2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stesp": 3}, "did you mean 'steps'"),
        ({"epochs": 2}, "steps or epochs"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"lr": float("nan")}, "must be a number"),
        ({"precision": "fp8"}, "unknown precision"),
        ({"best_metric": "f2", "dev": reviews()}, "unknown best_metric"),
        ({"resume": True}, "needs a save_dir"),
    ],
)
def test_bad_options_fail_before_any_weights_load(train, no_weights, settings, message):
    with pytest.raises(FlagpromptError, match=message):
        train(**settings)


def test_intervals_and_the_users_metric_pick_the_best_step(train, tmp_path):
    seen = []

    def peak_at_second(predictions, examples):
        seen.append([each.probabilities["positive"] for each in predictions])
        return float(len(seen) == 2)

    predictor = train(
        steps=7,
        dev=reviews(4),
        metrics={"peak": peak_at_second},
        best_metric="peak",
        eval_interval=2,
        log_interval=3,
        save_interval=2,
        save_dir=tmp_path,
    )
    history = predictor.training["history"]
    assert [entry["step"] for entry in history if "dev" in entry] == [2, 4, 6, 7]
    assert [entry["step"] for entry in history if "loss" in entry] == [3, 6, 7]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000004", "step-00000006"]
    assert predictor.training["kept_step"] == 4
    assert probabilities(load_run(tmp_path, predictor.options), reviews(4))[1::2] == pytest.approx(seen[1], abs=1e-6)
    assert seen[1] != pytest.approx(seen[3], abs=1e-4)


def test_the_users_objective_is_weighted_by_its_own_count(train):
    class Tripled(Objective):
        def forward(self, model, batch):
            loss, count = LabelLoss()(model, batch)
            return 3 * loss, torch.tensor(3 * count)

    own, usual = (train(dropout=False, objective=objective, micro_batch_size=2) for objective in (Tripled(), None))
    assert own.training["history"][0]["loss"] == pytest.approx(usual.training["history"][0]["loss"], abs=1e-4)
    assert probabilities(own, TEXTS) == pytest.approx(probabilities(usual, TEXTS), abs=1e-4)


def test_resuming_gives_the_unbroken_run(train, tmp_path):
    settings = {"steps": 9, "save_interval": 2, "eval_interval": 3, "dev": reviews(4), "log_interval": 3}
    whole_objective, last_objective = Interrupted(), Interrupted(5)
    unbroken = train(objective=whole_objective, save_dir=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(objective=Interrupted(5), save_dir=tmp_path, resume=True, **settings)
    with pytest.raises(FlagpromptError, match="didn't finish"):
        load_run(tmp_path)
    with pytest.raises(FlagpromptError, match="stopped after step 4; go on with --resume"):
        train(objective=Interrupted(), save_dir=tmp_path, **settings)
    with pytest.raises(FlagpromptError, match=r"other settings \(lr\)"):
        train(objective=Interrupted(), save_dir=tmp_path, resume=True, lr=1, **settings)

    resumed = train(objective=last_objective, save_dir=tmp_path, resume=True, **settings)
    assert weights(resumed).equal(weights(unbroken))
    assert last_objective.offset.equal(whole_objective.offset)
    assert last_objective.offset != 1
    assert resumed.training["history"] == unbroken.training["history"]
    finished = train(objective=Interrupted(0), save_dir=tmp_path, resume=True, **settings)
    assert weights(finished).equal(weights(unbroken))


def test_a_damaged_checkpoint_is_an_error(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(objective=Interrupted(3), save_dir=tmp_path, save_interval=1)
    next(tmp_path.glob("checkpoints/step-00000003/*.safetensors")).write_bytes(b"half")
    with pytest.raises(FlagpromptError, match="step-00000003 is damaged"):
        train(objective=Interrupted(), save_dir=tmp_path, resume=True)


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path):
    class Diverging(Interrupted):
        def forward(self, model, batch):
            loss, count = super().forward(model, batch)
            return loss * (float("nan") if self.calls == 0 else 1), count

    with pytest.raises(FlagpromptError, match="not finite at step 3"):
        train(objective=Diverging(3), save_dir=tmp_path, save_interval=1)
    assert max(path.name for path in (tmp_path / "checkpoints").iterdir()) == "step-00000002"
    assert not (tmp_path / "flagprompt.json").exists()


def test_skipped_steps_are_counted_until_they_are_too_many(train, monkeypatch):
    skips = iter([True, False, True, False, False, False] + [True] * 100)
    monkeypatch.setattr(LocalEngine, "step", lambda *_: StepResult(1.0, next(skips)))
    assert train().training["skipped_steps"] == 2
    for steps in (3, 60):
        with pytest.raises(FlagpromptError, match="fp16 overflowed"):
            train(steps=steps)


def test_fp16_with_loss_scaling_stays_near_fp32(tiny):
    where = {"folder": tiny("bert", False), "out": None}
    half, full, barely = (
        rank_cases.train_in_fp16(**where),
        rank_cases.train(**where),
        rank_cases.train(**where, lr=1e-9),
    )
    assert half["training"]["hardware"].endswith("fp16")
    assert half["probabilities"] == pytest.approx(full["probabilities"], abs=0.03)
    assert half["probabilities"] != pytest.approx(barely["probabilities"], abs=0.03)


def test_a_step_that_does_not_fit_is_split(train):
    class Cramped(LabelLoss):
        def forward(self, model, batch):
            if len(batch) > 2:
                raise torch.OutOfMemoryError
            return super().forward(model, batch)

    split, whole = (train(dropout=False, objective=objective) for objective in (Cramped(), LabelLoss()))
    assert probabilities(split, TEXTS) == pytest.approx(probabilities(whole, TEXTS), abs=1e-4)


def test_another_run_is_replaced_only_when_told(train, tmp_path):
    train(save_dir=tmp_path, save_interval=3)
    for name in ("notes.txt", "checkpoints/mine.txt"):
        (tmp_path / name).write_text("mine")
    for change, name in [
        ({"seed": 1}, "seed"),
        ({"rows": reviews(13)}, "training_rows"),
        ({"name": "roberta"}, "model"),
    ]:
        with pytest.raises(FlagpromptError, match=rf"other settings \(.*{name}"):
            train(save_dir=tmp_path, **change)
    replaced = train(save_dir=tmp_path, seed=1, overwrite=True)
    assert weights(load_run(tmp_path)).equal(weights(replaced))
    assert len(list(tmp_path.glob("model-*"))) == 1
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["mine.txt"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("failing", ["flagprompt.models.base.Model.save", "flagprompt.predictors.runs.save.save_file"])
def test_a_full_disk_leaves_the_previous_run(train, tmp_path, monkeypatch, failing):
    previous = train(save_dir=tmp_path)
    files = sorted(tmp_path.iterdir())

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(failing, fail)
    with pytest.raises(FlagpromptError, match="No space left"):
        train(save_dir=tmp_path, seed=1, overwrite=True)
    assert weights(load_run(tmp_path)).equal(weights(previous))
    assert sorted(tmp_path.iterdir()) == files


def test_two_jobs_cannot_share_a_folder(train, tmp_path):
    with locked(tmp_path), pytest.raises(FlagpromptError, match="another job"):
        train(save_dir=tmp_path)


def test_a_moved_run_loads_whole_and_holds_no_pickle(tiny, tmp_path):
    base = shutil.copytree(tiny("roberta"), tmp_path / "base")
    options = TrainingOptions(steps=2, save_interval=1, save_dir=tmp_path / "run")
    prompt = PromptOptions(calibrate=True, max_length=12)
    predictor = fit(sentiment(), reviews(), method="finetune", model=base, prompt=prompt, options=options)
    expected = probabilities(predictor, TEXTS)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(base)
    loaded = load_run(moved)
    assert (loaded.task, loaded.calibration) == (predictor.task, predictor.calibration)
    assert probabilities(loaded, TEXTS) == pytest.approx(expected, abs=1e-6)
    assert {path.suffix for path in moved.rglob("*.*") if path.name != ".lock"} == {".json", ".safetensors"}


def test_a_frozen_model_is_stored_by_name_and_revision(tmp_path):
    predictor = zero_shot("sst2", "distilbert/distilgpt2")
    predictor.save(tmp_path)
    [stored] = json.loads((tmp_path / "flagprompt.json").read_text())["models"]
    assert (stored["name"], len(stored["revision"]), stored["folder"]) == ("distilbert/distilgpt2", 40, None)
    assert probabilities(load_run(tmp_path), TEXTS[:2]) == pytest.approx(probabilities(predictor, TEXTS[:2]), abs=1e-6)


def test_flan_t5_reloads_as_it_was_trained(tmp_path, all_threads):
    """Its output matrix is untied and unscaled, which its config says only indirectly."""
    options = TrainingOptions(steps=1, precision="fp32", save_dir=tmp_path)
    predictor = fit(sentiment(), reviews(4), method="finetune", model="google/flan-t5-small", options=options)
    reloaded = load_run(tmp_path, predictor.options)
    assert probabilities(reloaded, TEXTS) == pytest.approx(probabilities(predictor, TEXTS), abs=1e-5)


def test_saving_after_bf16_scoring_keeps_every_digit(tiny, tmp_path):
    predictor = zero_shot(sentiment(), tiny("bert"), options=ScoringOptions(precision="bf16"))
    predictor.save(tmp_path)
    assert weights(load_run(tmp_path)).equal(
        weights(zero_shot(sentiment(), tiny("bert"), PromptOptions(calibrate=False)))
    )


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "flagprompt.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(next(folder.glob("model-*"))), "are missing"),
        (lambda folder: (folder / "flagprompt.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "flagprompt.json").unlink(), "not a run"),
        (edit_manifest(format=99), "has format 99"),
        (edit_manifest(trained_rows="../other.safetensors"), "damaged"),
    ],
)
def test_a_damaged_run_is_an_error(train, tmp_path, damage, message):
    train(save_dir=tmp_path, steps=1)
    damage(tmp_path)
    with pytest.raises(FlagpromptError, match=message):
        load_run(tmp_path)
