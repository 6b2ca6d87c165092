"""Packed rows give a padded batch's scores and gradients. test_cuda.py checks their replay."""

import random

import pytest
import torch

import rank_cases
from flagprompt import ClozeModel, FlagpromptError, HeadModel, collate_strategy, fit
from flagprompt.cloze import head_strategy
from flagprompt.models.fastpaths import GRAPHS_SWITCH
from flagprompt.models.fastpaths.packed_rows import PackedRows
from flagprompt.models.fastpaths.replayed_body import ReplayedBody

CASES = [(name, task) for name in ("bert", "roberta", "gpt2", "llama") for task in ("single", "multi", "head")]


@pytest.mark.parametrize(("name", "task"), [*CASES, ("qwen3", "choice"), ("mistral", "multi")])
def test_packing_changes_no_score_or_gradient(tiny, name, task):
    definition, rows = rank_cases.TASKS[task]
    folder, is_head = tiny(name, False), task == "head"
    model = HeadModel.from_pretrained(folder, definition) if is_head else ClozeModel.from_pretrained(folder)
    batch = (head_strategy if is_head else collate_strategy)(definition, model.tokenizer)(rows)
    assert ReplayedBody.suits(model.network)

    def scores_and_gradients():
        model.zero_grad()
        output = model(batch)
        output.scores[output.valid].sin().sum().backward()
        return [output.scores, *(each.grad for each in model.parameters())]

    expected = scores_and_gradients()
    with ReplayedBody(model.network).patched():
        torch.testing.assert_close(scores_and_gradients(), expected, atol=1e-4, rtol=1e-3)
    assert "forward" not in vars(model.network.base_model)


def test_batches_come_back_whole_from_a_few_shapes():
    generator, shapes = random.Random(0), set()
    for _ in range(100):
        lengths = [generator.randint(20, 200) for _ in range(16)]
        values = torch.arange(16 * 200).view(16, 200)
        is_real = torch.arange(200) < torch.tensor(lengths)[:, None]
        packed = PackedRows.plan(lengths, 200, torch.device("cpu"))
        assert torch.equal(packed.unpack(packed.pack(values)[..., None])[..., 0][is_real], values[is_real])
        shapes.add(packed.rows.shape)
    assert len(shapes) <= 6


@pytest.mark.parametrize(
    ("name", "settings", "obstacle"),
    [
        ("t5", {}, "this type of model"),
        ("bert", {"checkpoint_activations": True}, "checkpoint_"),
        ("bert", {}, "device cpu"),
    ],
)
def test_graphs_that_are_asked_for_and_cannot_be_used_are_refused(tiny, monkeypatch, name, settings, obstacle):
    monkeypatch.setenv(GRAPHS_SWITCH, "1")
    with pytest.raises(FlagpromptError, match=f"{obstacle}.*; unset {GRAPHS_SWITCH}"):
        fit(*rank_cases.TASKS["single"], method="finetune", model=tiny(name), device="cpu", **settings)
