"""A GPU gives a CPU's results. These tests are skipped where there is none."""

import gc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import launching
import rank_cases
from flagprompt import (
    Callback,
    ClozeModel,
    PromptOptions,
    ScoringOptions,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.models.fastpaths import GRAPHS_SWITCH
from flagprompt.tasks.data.infer_task import new_task
from samples import OFFICIAL, TOPICS, probabilities, topical

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
FAMILIES = ["roberta", "albert", "modernbert", "gpt2", "llama", "t5", "flan", "bart", "glm"]


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@contextmanager
def little_memory(spare_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + spare_bytes) / torch.cuda.mem_get_info()[1]
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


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


@pytest.fixture
def replays(monkeypatch):
    """Turns CUDA graphs on, and lists those that have been replayed."""
    monkeypatch.setenv(GRAPHS_SWITCH, "1")
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph)))
    return seen


def fitted(folder, task="multi", **settings):
    definition, rows = rank_cases.TASKS[task]
    usual = {"method": "finetune", "steps": 12, "batch_size": 4, "lr": 1e-3, "precision": "fp32", "device": "cuda"}
    predictor = fit(definition, rows, model=folder, **usual | settings)
    predictor.temperature = None
    return probabilities(predictor, rows)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("bert", "roberta", "xlm-roberta", "gpt2", "llama", "mistral", "qwen2", "qwen3")),
        *(("llama", {"peft": kind}) for kind in ("lora", "ia3")),
        *(("roberta", {"method": method}) for method in ("supervised", "adapet", "soft-verbalizer")),
        ("roberta", {"micro_batch_size": 1}),
    ],
    ids=str,
)
def test_replayed_steps_train_as_a_cpu_does(tiny, replays, monkeypatch, name, settings):
    on_gpu = fitted(tiny(name, False), **settings)
    monkeypatch.delenv(GRAPHS_SWITCH)
    on_cpu = fitted(tiny(name, False), device="cpu", **settings)
    assert_close(on_gpu, on_cpu, 2e-3)
    assert replays or name == "mistral"  # whose window is shorter than these rows


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_replay_draws_the_dropout_that_an_ordinary_pass_does(tiny, replays, monkeypatch, precision):
    """A resumed job records its graphs at other steps than an unbroken one does."""
    replayed = fitted(tiny("roberta"), precision=precision)
    assert replays
    monkeypatch.setattr("flagprompt.models.fastpaths.replayed_body.CudaGraphs", lambda _, run: run)
    assert_close(replayed, fitted(tiny("roberta"), precision=precision), 1e-4 if precision == "fp32" else 0.01)


def test_a_layer_that_a_callback_freezes_stays_as_it_is(tiny, replays):
    class Freeze(Callback):
        def on_step_end(self, state, loss):
            if state.step == 5:
                self.frozen = weight.requires_grad_(False).clone()

    (definition, rows), model = rank_cases.TASKS["single"], ClozeModel.from_pretrained(tiny("bert"))
    weight, freeze = model.network.base_model.encoder.layer[0].output.dense.weight, Freeze()
    Trainer(steps=10, lr=1e-3, callbacks=[freeze]).train(
        model, rows, collate_fn=collate_strategy(definition, model.tokenizer)
    )
    assert replays
    assert torch.equal(weight, freeze.frozen)


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_training_that_runs_out_of_memory_goes_on_in_smaller_passes(tiny, caplog, monkeypatch, graphs):
    monkeypatch.setenv(GRAPHS_SWITCH, graphs)
    definition, rows = rank_cases.TASKS["multi"]

    def scores():
        options = {"method": "finetune", "steps": 4, "batch_size": 520, "lr": 1e-3, "precision": "fp32"}
        return probabilities(fit(definition, rows * 40, model=tiny("roberta", False), **options), rows)

    expected = scores()
    with little_memory(2**25):
        assert_close(scores(), expected, 1e-3)
    assert "out of memory" in caplog.text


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
    with little_memory(2**23):
        found = probabilities(predictor, rows * 80)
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


def test_the_examples_fp16_job_on_one_rank(tiny, write, tmp_path):
    rows, out = write("qqp.tsv", OFFICIAL["qqp"][1]), tmp_path / "run"
    words = [launching.ROOT / "examples/train_superglue.py", "--train", rows, "--dev", rows, "--out", out]
    words += ["--model", tiny("glm"), "--precision", "fp16", "--epochs", 20, "--checkpoint-activations"]
    words += ["--deepspeed-config", launching.ROOT / "deepspeed.json"]
    on_gpu = {"CUDA_VISIBLE_DEVICES": "0", "DS_ACCELERATOR": "cuda"}
    with launching.started([*launching.torchrun(1), *words], tmp_path / "log", env=on_gpu) as job:
        assert job.wait() == 0, job.output
    assert load_run(out).training["hardware"] == "1 x cuda, fp16"
