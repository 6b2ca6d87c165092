"""Inside another program, its random generators and its own job are left alone."""

import random

import numpy as np
import pytest
import torch
from torch import distributed as dist

from flagprompt import ClozeClassifier, ClozeModel, Trainer, TrainingOptions, collate_strategy, fit, load_run, zero_shot
from samples import TEXTS, probabilities, reviews, sentiment


def draws_after(work):
    random.seed(5)
    np.random.seed(5)
    torch.manual_seed(5)
    work()
    return random.random(), np.random.random(), torch.rand(()).item()


def test_the_global_random_generators_stay_as_they_were(tiny, tmp_path):
    def work():
        model = ClozeModel.from_pretrained(tiny("bert"))
        trainer = Trainer(steps=2, peft="lora", save_dir=tmp_path)
        trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))
        load_run(tmp_path).predict(TEXTS)
        fit(sentiment(), reviews(), method="supervised", model=tiny("bert"), options=TrainingOptions(steps=1))

    tiny("bert")
    assert draws_after(work) == draws_after(lambda: None)


@pytest.mark.parametrize("has_group", [False, True])
def test_calls_on_one_rank_of_a_hosts_job_work_alone(tiny, tiny_defaults, tmp_path, monkeypatch, has_group):
    texts, labels = [row.fields["text"] for row in reviews()], [row.label for row in reviews()]

    def results(folder):
        fit(sentiment(), reviews(), options=TrainingOptions(save_dir=folder / "auto"))
        zero_shot(sentiment(), tiny("bert")).save(folder / "zero-shot")
        ClozeClassifier(method="finetune", model=tiny("bert"), steps=2).fit(texts, labels).save(folder / "finetune")
        return [probabilities(load_run(folder / name), TEXTS).tolist() for name in ("auto", "zero-shot", "finetune")]

    expected = results(tmp_path / "plain")
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dist, "is_initialized", lambda: has_group)
    monkeypatch.setattr(dist, "get_rank", lambda *_: 1)
    for name in ("init_process_group", "new_subgroups_by_enumeration", "all_gather_object", "all_reduce", "barrier"):
        monkeypatch.setattr(dist, name, lambda *_, **__: pytest.fail("it took part in the host's job"))
    assert results(tmp_path / "hosted") == expected
