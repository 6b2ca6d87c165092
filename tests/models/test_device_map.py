"""Scoring through a device map, with host memory and the disk as its devices."""

import logging
from dataclasses import replace

import pytest
import torch
from large_models import EXACT, ROWS, frozen, room_for, scores, slow, stored_in, tuned

from flagprompt import FlagpromptError, Trainer, collate_strategy, fit, load_run
from flagprompt.models.activations import layers_of
from samples import MULTI, SINGLE, sentiment
from tiny import build


def on_disk(model):
    return [all(each.is_meta for each in block.parameters()) for block in layers_of(model.network)]


def test_blocks_that_do_not_fit_are_read_from_the_checkpoint(tmp_path, caplog):
    folder = stored_in(torch.bfloat16, build("llama", tmp_path, num_hidden_layers=4), tmp_path / "half")
    for precision in ("fp32", "bf16"):
        whole = frozen(folder, precision=precision)
        expected, spread = scores(whole), frozen(folder, precision=precision, **room_for(1, whole.model))
        with caplog.at_level(logging.INFO, "flagprompt"):
            assert scores(spread) == pytest.approx(expected, abs=1e-6)
        assert on_disk(spread.model) == [False, True, True, True]
    assert "1 block on the CPU, 3 blocks on the disk" in caplog.text
    spread.save(tmp_path / "run")
    assert scores(load_run(tmp_path / "run", whole.options)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["roberta", *map(slow, ("albert", "gpt2", "t5", "glm", "gemma3-vision"))])
def test_every_family_scores_from_the_disk(tiny, name):
    for verbalizer in (SINGLE, MULTI):
        whole = frozen(tiny(name), verbalizer)
        expected, spread = scores(whole), frozen(tiny(name), verbalizer, **room_for(0, whole.model))
        assert scores(spread) == pytest.approx(expected, abs=1e-6)
        assert all(on_disk(spread.model))


def test_an_unsaved_adapter_scores_from_the_disk_and_can_still_be_saved(tiny, tmp_path):
    predictor = tuned(tiny("llama"))
    expected, predictor.options = scores(predictor), replace(EXACT, **room_for(0, predictor.model))
    assert scores(predictor) == pytest.approx(expected, abs=1e-6) and all(on_disk(predictor.model))
    predictor.save(tmp_path)
    assert scores(load_run(tmp_path, EXACT)) == pytest.approx(expected, abs=1e-6)


def test_a_model_that_fits_stays_whole(tiny):
    for options in ({}, {"quantization": "nf4"}):
        mapped = frozen(tiny("llama"), device_map="auto", **options)
        assert scores(mapped).tolist() == scores(frozen(tiny("llama"), **options)).tolist()
        assert not any(on_disk(mapped.model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": None, "max_memory": "cpu=1GB"}, "goes with a device_map"),
        ({"max_memory": "cpu=lots"}, "DEVICE=SIZE"),
        ({"max_memory": "disk=1GB"}, "DEVICE=SIZE"),
        ({"max_memory": ("cpu=1GB", "cpu=2GB")}, "twice"),
        ({"max_memory": "99=1GB"}, "no device 'cuda:99'"),
        ({"max_memory": "cpu=1KB"}, "embeddings and output layer stay on the CPU"),
        ({"max_memory": "cpu=45KB", "quantization": "nf4"}, "nf4 weights can't be offloaded"),
        ({"precision": "int8"}, "int8"),
    ],
)
def test_a_map_that_cannot_work_is_refused(tiny, options, message):
    with pytest.raises(FlagpromptError, match=message):
        scores(frozen(tiny("llama"), **{"device_map": "auto"} | options))


def test_a_map_does_not_train(tiny, no_weights):
    with pytest.raises(FlagpromptError, match="no use for --device-map"):
        fit(sentiment(), ROWS, method="finetune", model=tiny("llama"), device_map="auto")
    model = frozen(tiny("llama")).model
    with pytest.raises(FlagpromptError, match="only scores"):
        Trainer(device_map="auto").train(model, ROWS, collate_fn=collate_strategy(sentiment(), model.tokenizer))
