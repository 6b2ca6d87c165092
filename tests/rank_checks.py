"""Compares what `rank_cases` gives on ranks with what it gives in one process."""

import numpy as np
import pytest

import rank_cases
from flagprompt import ClozeModel, ScoringOptions, load_run
from samples import probabilities

SPLIT = {"model_parallel_size": 2}


def zero(stage, *offloaded):
    return {
        "deepspeed_config": {
            "zero_optimization": {"stage": stage, **{f"offload_{o}": {"device": "cpu"} for o in offloaded}}
        }
    }


def assert_same(ranks, expected, tolerance=1e-4):
    for result in ranks:
        assert "error" not in result, result
        np.testing.assert_allclose(result["probabilities"], expected["probabilities"], atol=tolerance, rtol=0)


def losses(result):
    return [entry["loss"] for entry in result["training"]["history"] if "loss" in entry]


def check_training(ranks, alone, tiny, folder, model, learnt, spread):
    expected = alone("train", model, learnt)
    assert_same(ranks, expected)
    assert losses(ranks[0]) == pytest.approx(losses(expected), abs=1e-3)
    assert ranks[0]["scale"] == pytest.approx(expected["scale"], abs=1e-5)
    assert ranks[0]["training"]["kept_step"] == expected["training"]["kept_step"]

    # The run is whole, loads here without DeepSpeed, and differs from where it began.
    rows = rank_cases.TASKS[learnt.get("task", "multi")][1]
    run = load_run(folder, ScoringOptions(precision="fp32"))
    assert_same([{"probabilities": probabilities(run, rows)}], expected)
    network = ClozeModel.from_pretrained(tiny(model, False)).network
    trained, start = (dict(each.base_model.named_parameters()) for each in (run.model.network, network))
    start = {name: weight for name, weight in start.items() if weight.dim() == 2 and weight.requires_grad}
    assert all(not trained[name].equal(weight) for name, weight in start.items())

    stage = spread.get("deepspeed_config", {"zero_optimization": {"stage": 0}})["zero_optimization"]["stage"]
    sharing = spread.get("model_parallel_size", 1)
    copies = len(ranks) // sharing
    layers = sum(weight.numel() for name, weight in start.items() if any(map(str.isdigit, name)))
    words = {network.get_input_embeddings().weight}
    words |= set() if learnt.get("task") == "head" else {network.get_output_embeddings().weight}
    shard = expected["parameters"] - (layers + sum(weight.numel() for weight in words)) * (1 - 1 / sharing)
    for result in ranks:
        assert result["parameters"] <= 1.02 * shard / (copies if stage == 3 else 1)
        assert 0 < result["moments"] <= 1.02 * shard / (copies if stage else 1)


def check_method(ranks, expected, folder):
    assert_same(ranks, expected)
    run = load_run(folder, ScoringOptions(precision="fp32"))
    assert_same([{"probabilities": probabilities(run, rank_cases.TASKS["multi"][1])}], expected)
