"""Saving a run replaces only a run's own files."""

import pytest

from flagprompt import FlagpromptError, ScoringOptions, fit, load_run, zero_shot
from samples import TEXTS, probabilities, reviews, sentiment


@pytest.fixture
def predictor(tiny):
    return zero_shot(sentiment(), tiny("bert"))


def test_a_users_files_stay_even_if_they_are_named_like_a_runs(predictor, tmp_path):
    (tmp_path / "model-202401011200").mkdir()
    own = [tmp_path / "model-202401011200/notes.txt", tmp_path / "head-202401011200.safetensors"]
    for path in own:
        path.write_text("mine")
    predictor.save(tmp_path)
    predictor.save(tmp_path, overwrite=True)
    assert [path.read_text() for path in own] == ["mine", "mine"]
    assert len(list(tmp_path.glob("model-*"))) == 2


def test_what_a_stopped_save_left_goes_with_the_next(predictor, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    predictor.save(tmp_path)
    predictor.trained_rows = frozenset({1})
    with monkeypatch.context() as patch:
        patch.setattr("flagprompt.predictors.runs.save.save_file", stop)
        with pytest.raises(KeyboardInterrupt):
            predictor.save(tmp_path, overwrite=True)
    assert len(load_run(tmp_path).predict(TEXTS)) == len(TEXTS)
    predictor.save(tmp_path, overwrite=True)
    assert sorted(path.name[:5] for path in tmp_path.iterdir() if path.name != ".lock") == ["flagp", "model", "rows-"]


def test_a_run_is_not_saved_inside_anothers_weights(predictor, tmp_path):
    predictor.save(tmp_path)
    with pytest.raises(FlagpromptError, match="a run's own file"):
        predictor.save(*tmp_path.glob("model-*"))


@pytest.mark.parametrize("peft", [None, "lora"])
def test_a_predictor_outlives_the_copy_that_it_saved(predictor, tiny, tmp_path, peft):
    fit(sentiment(), reviews(), method="finetune", model=tiny("bert"), steps=1, peft=peft, save_dir=tmp_path / "run")
    loaded = load_run(tmp_path / "run", ScoringOptions(precision="bf16"))  # to save, it reads the fp32 weights again
    expected = probabilities(loaded, TEXTS).tolist()
    for each in (loaded, predictor, loaded):
        each.save(tmp_path / "copy", overwrite=True)
    for _ in range(2):  # over the files that it reads from
        loaded.save(tmp_path / "run", overwrite=True)
    for name in ("copy", "run"):
        assert probabilities(load_run(tmp_path / name, loaded.options), TEXTS).tolist() == expected
