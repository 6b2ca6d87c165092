"""The run folder that a training writes loads whole, and replaces another only when told."""

import json
import shutil

import pytest

from flagprompt import FlagpromptError, PromptOptions, ScoringOptions, TrainingOptions, fit, load_run, zero_shot
from flagprompt.utils.storage import locked
from samples import TEXTS, probabilities, reviews, sentiment


def test_another_run_is_replaced_only_when_told(train, weights, tmp_path):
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
def test_a_full_disk_leaves_the_previous_run(train, weights, tmp_path, monkeypatch, failing):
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


@pytest.mark.slow
def test_flan_t5_reloads_as_it_was_trained(tmp_path, all_threads):
    """Its output matrix is untied and unscaled, which its config says only indirectly."""
    options = TrainingOptions(steps=1, precision="fp32", save_dir=tmp_path)
    predictor = fit(sentiment(), reviews(4), method="finetune", model="google/flan-t5-small", options=options)
    reloaded = load_run(tmp_path, predictor.options)
    assert probabilities(reloaded, TEXTS) == pytest.approx(probabilities(predictor, TEXTS), abs=1e-5)


def test_saving_after_bf16_scoring_keeps_every_digit(tiny, weights, tmp_path):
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
