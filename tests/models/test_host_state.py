"""Loading, fitting and exporting inside another program leave that program's state alone."""

import logging
import random

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from flagprompt import ClozeModel, HeadModel, TokenizerAdapter, collate_strategy, fit, load_run
from flagprompt.options import Adapter, AutoOptions
from flagprompt.predictors.onnx.export import export_onnx
from samples import TEXTS, reviews, sentiment


def generators():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def test_the_callers_tokenizer_is_unchanged(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("bert"))
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(7)
    backend.enable_padding(length=9)
    before = backend.to_str(), backend.encode("a [MASK]").ids
    collate_strategy(sentiment(), TokenizerAdapter(tokenizer))(reviews())
    assert (backend.to_str(), backend.encode("a [MASK]").ids) == before


@pytest.mark.parametrize("adapter", [None, Adapter("lora", 2, 4), Adapter("p-tuning", soft_tokens=2)])
def test_new_weights_follow_the_seed_and_leave_the_generators(tiny, adapter):
    def new_weights(seed):
        model = HeadModel.from_pretrained(tiny("bert"), sentiment())
        if adapter:
            model.adapt(adapter)
        torch.manual_seed(seed)
        before, network = generators(), model.network
        assert generators() == before
        return torch.cat([each.flatten() for each in network.parameters()])

    assert new_weights(1).equal(new_weights(1))
    assert not new_weights(1).equal(new_weights(2))


def test_auto_and_its_export_leave_the_generators_and_the_loggers(tiny, tmp_path, monkeypatch):
    folder, loggers = tiny("bert"), [logging.getLogger(name) for name in ("transformers", "torch.onnx")]
    import torch.onnx  # noqa: F401  (sets its logger's level)

    for logger in loggers:
        monkeypatch.setattr(logger, "level", logging.NOTSET)
    before = generators()
    fit(sentiment(), reviews(), auto=AutoOptions(embedding_model=(str(folder),))).save(tmp_path / "run")
    export_onnx(load_run(tmp_path / "run"), tmp_path / "export").predict(TEXTS)
    assert generators() == before
    assert [logger.level for logger in loggers] == [logging.NOTSET] * 2


def test_the_hubs_progress_bars_stay_off(tiny, monkeypatch):
    folder = tiny("gpt2")
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    disable_progress_bars()
    assert ClozeModel.from_pretrained(folder).network is not None
    assert are_progress_bars_disabled()
    assert transformers.logging.is_progress_bar_enabled()
