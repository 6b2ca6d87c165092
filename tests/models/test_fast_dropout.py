"""The dropout of a BERT that trains in bf16 on a CPU."""

import pytest
import torch
from torch.nn import functional

from flagprompt import ClozeModel, Trainer, collate_strategy
from flagprompt.models.fastpaths import dropout
from samples import reviews, sentiment


def test_values_are_dropped_at_the_rate_and_the_rest_are_scaled():
    torch.manual_seed(0)
    first, second = (dropout._dropout(torch.ones(401, 499), 0.1) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize("is_additive", [False, True])
def test_attention_is_torch_s_on_average(is_additive):
    torch.manual_seed(0)
    inputs = [each.expand(20000, 2, 3, 4) for each in torch.randn(3, 1, 2, 3, 4)]
    mask = torch.tensor([[True, True, False]])
    mask = torch.where(mask, 0, -torch.inf) if is_additive else mask
    expected = functional.scaled_dot_product_attention(*inputs, mask, scale=0.7)
    found = dropout._attention(*inputs, mask, 0.2, scale=0.7)
    assert found.std(0).min() > 0
    torch.testing.assert_close(found.mean(0), expected[0], atol=0.02, rtol=0)


def test_only_bf16_uses_it_and_checkpointed_layers_draw_the_same_masks(tiny, monkeypatch):
    def weights(**settings):
        model = ClozeModel.from_pretrained(tiny("roberta", True))
        trainer = Trainer(steps=2, lr=1e-3, device="cpu", **settings)
        trainer.train(model, reviews(), collate_fn=collate_strategy(sentiment(), model.tokenizer))
        return torch.cat([each.detach().flatten() for each in model.network.parameters()])

    dimensions, kept = set(), dropout._kept
    monkeypatch.setattr(dropout, "_kept", lambda like, rate: dimensions.add(like.dim()) or kept(like, rate))
    weights(precision="fp32")
    assert not dimensions
    assert torch.equal(weights(precision="bf16"), weights(precision="bf16", checkpoint_activations=True))
    assert dimensions == {3, 4}  # states, and attention weights
