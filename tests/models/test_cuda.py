"""A GPU gives a CPU's results. These tests are skipped where there is none."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import launching
import rank_cases
from flagprompt import ClozeModel, PromptOptions, ScoringOptions, TrainingOptions, fit, load_run, zero_shot
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, probabilities, topical

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
FAMILIES = ["roberta", "albert", "modernbert", "gpt2", "llama", "t5", "flan", "bart", "glm"]


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("task", ["single", "multi", "choice"])
@pytest.mark.parametrize("name", FAMILIES)
def test_scores(tiny, name, task):
    definition, rows = rank_cases.TASKS[task]

    def scores(device, precision):
        options = ScoringOptions(device=device, precision=precision)
        return probabilities(zero_shot(definition, tiny(name), PromptOptions(calibrate=False), options), rows)

    expected = scores("cpu", "fp32")
    assert_close(scores("cuda", "fp32"), expected, 1e-4)
    for precision in ("auto", "fp16"):
        assert_close(scores("cuda", precision), expected, 0.03)


@pytest.mark.parametrize(
    ("name", "task"), [*((name, "multi") for name in FAMILIES), ("bert", "single"), ("bert", "head")]
)
def test_training(tiny, name, task):
    on_cpu, on_gpu = (rank_cases.train(tiny(name, False), None, task, device=device) for device in ("cpu", "cuda"))
    assert_close(on_gpu["probabilities"], on_cpu["probabilities"], 1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_run_from_half_precision_learns_and_opens_on_a_cpu(tiny, tmp_path, precision):
    result = rank_cases.train(tiny("roberta"), tmp_path, "single", precision=precision, steps=150, lr=3e-3)
    predictor, rows = load_run(tmp_path, ScoringOptions(device="cpu", precision="fp32")), rank_cases.TASKS["single"][1]
    assert predictor.evaluate(rows).metrics["accuracy"] == 1
    assert_close(probabilities(predictor, rows), result["probabilities"], 0.03)


@pytest.mark.usefixtures("tiny_defaults")
def test_auto():
    options, rows = TrainingOptions(precision="fp32"), topical(30, seed=1, noise=0.4)
    on_cpu, on_gpu = (
        fit(new_task(list(TOPICS)), topical(36, noise=0.4), options=replace(options, device=device))
        for device in ("cpu", "cuda")
    )
    assert_close(probabilities(on_gpu, rows), probabilities(on_cpu, rows), 1e-3)


def test_a_batch_that_is_too_large_is_split(tiny, caplog):
    definition, rows = rank_cases.TASKS["multi"]
    predictor = zero_shot(
        definition, ClozeModel.from_pretrained(tiny("roberta")), options=ScoringOptions(precision="fp32")
    )
    expected = probabilities(predictor, rows)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / torch.cuda.mem_get_info()[1])
    try:
        found = probabilities(predictor, rows * 80)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
    assert_close(found[: len(expected)], expected, 1e-4)


def test_deepspeed_on_one_rank(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(launching.ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setitem(launching.ENVIRONMENT, "DS_ACCELERATOR", "cuda")
    folder = tiny("glm", False)

    def case(name, precision, stage, **settings):
        config = {"zero_optimization": {"stage": stage}}
        where = {"kind": "train", "folder": folder, "out": tmp_path / name}
        return where | {"precision": precision, "deepspeed_config": config, "steps": 40, **settings}

    cases = {f"{p}-{stage}": case(f"{p}-{stage}", p, stage) for p in ("fp32", "bf16", "fp16") for stage in range(4)}
    broken = {"objective": {"fault": "interrupt", "fault_step": 25}, "save_interval": 10}
    cases |= {"broken": case("again", "fp16", 2, **broken), "resumed": case("again", "fp16", 2, resume=True)}
    results, _ = launching.run_cases(launching.torchrun(1), cases, tmp_path)
    expected = rank_cases.train(folder, None, steps=40, device="cpu")["probabilities"]
    assert "error" in results.pop("broken")[0]
    for name, [result] in results.items():
        assert "error" not in result, (name, result)
        assert "cuda" in result["training"]["hardware"]
        assert_close(result["probabilities"], expected, 1e-3 if name.startswith("fp32") else 0.1)
    assert_close(results["resumed"][0]["probabilities"], results["fp16-2"][0]["probabilities"], 1e-3)
