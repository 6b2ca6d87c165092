"""One process's steps equal plain PyTorch's, however they are split and in any precision."""

import pytest
import torch

import rank_cases
from flagprompt import ClozeModel, LabelLoss, Objective, PromptOptions, ScoringOptions, load_run, zero_shot
from samples import MULTI, SINGLE, TEXTS, choice_rows, choice_task, probabilities, reviews, sentiment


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
def test_activation_checkpointing_keeps_less_and_learns_the_same(train, weights, name):
    def run(enabled):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t
        ):
            return weights(train(name, sentiment(verbalizer=MULTI), steps=2, checkpoint_activations=enabled)), sum(kept)

    (plain, plain_kept), (recomputed, recomputed_kept) = run(False), run(True)
    assert plain.equal(recomputed)
    assert recomputed_kept < 0.7 * plain_kept


def test_bf16_trains_fp32_weights_and_reloads_the_same(train, weights, tmp_path):
    predictor = train(dropout=False, steps=30, lr=5e-3, precision="bf16", dev=reviews(), save_dir=tmp_path)
    assert weights(predictor).dtype == torch.float32
    reloaded = load_run(tmp_path, ScoringOptions(precision="bf16")).evaluate(reviews())
    assert reloaded.metrics == {"accuracy": 1}
    assert reloaded.loss == pytest.approx(predictor.training["dev"]["loss"], abs=1e-6)


def test_steps_keep_their_precision_after_an_evaluation_in_another(train, monkeypatch):
    """A left-to-right model scores the text after the blank in fp32, even where `auto` trains in bf16."""
    precisions = []

    class Noting(LabelLoss):
        def forward(self, model, batch):
            precisions.append(model.hardware.precision)
            return super().forward(model, batch)

    monkeypatch.setattr("flagprompt.models.hardware.has_bf16", lambda device: True)
    train("gpt2", dev=reviews(4), objective=Noting(), precision="auto", steps=3, eval_interval=1)
    assert precisions == ["bf16"] * 3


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


def test_the_users_objective_is_weighted_by_its_own_count(train):
    class Tripled(Objective):
        def forward(self, model, batch):
            loss, count = LabelLoss()(model, batch)
            return 3 * loss, torch.tensor(3 * count)

    own, usual = (train(dropout=False, objective=objective, micro_batch_size=2) for objective in (Tripled(), None))
    assert own.training["history"][0]["loss"] == pytest.approx(usual.training["history"][0]["loss"], abs=1e-4)
    assert probabilities(own, TEXTS) == pytest.approx(probabilities(usual, TEXTS), abs=1e-4)
