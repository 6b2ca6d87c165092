"""Tensor parallelism in depth: each decoder's plan, and the vocabulary's split."""

import math
import shutil
import sys

import numpy as np
import pytest
from rank_checks import SPLIT, assert_same, check_method, check_training, zero

import rank_cases
from launching import run_cases, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")]

DECODERS = ("gemma2", "gemma3", "gemma3-vision", "phi3", "mistral3")
# Tied and untied, with and without a bias, and with command tokens that the tokenizer lacked.
VOCABULARIES = ("gemma2", "mistral3", "gpt2", "t5", "flan", "roberta", "bert-gpt2-tokenizer", "bert-bare")
TRAINED = {
    **{name: (name, {}, SPLIT) for name in (*DECODERS, "bert-gpt2-tokenizer")},
    "single-tied": ("gemma2", {"task": "single"}, SPLIT | {"checkpoint_activations": True}),
    "single-untied": ("mistral3", {"task": "single", "dev": True}, SPLIT),
    "single-bias": ("bert-gpt2-tokenizer", {"task": "single"}, SPLIT),
    "head": ("gemma3-vision", {"task": "head"}, SPLIT),
    "zero-3-vision": ("mistral3", {}, zero(3)),
}
METHODS = {
    **{f"lora-{name}": (name, {"name": "finetune", "peft": "lora"}) for name in DECODERS},
    "p-tuning": ("gemma3", {"name": "finetune", "peft": "p-tuning"}),
    "soft-verbalizer": ("gemma2", {"name": "soft-verbalizer"}),
    "adapet": ("bert-gpt2-tokenizer", {"name": "adapet"}),
    "demonstrations": ("phi3", {"name": "finetune", "demonstrations": 1}),
}
ON_FOUR = {
    "2x2-zero-3": ("gemma3-vision", {"task": "single"}, SPLIT | zero(3)),
    "2x2-zero-2": ("phi3", {}, SPLIT | zero(2)),
    "split-in-4": ("bert-gpt2-tokenizer", {}, {"model_parallel_size": 4}),
}
MOVED, LEARNT = "bert-gpt2-tokenizer", {"dev": True, "eval_interval": 2}
RESUMABLE = LEARNT | {"save_interval": 3, "resume": True}


@pytest.fixture(scope="module")
def two(case, tmp_path_factory):
    cases = {name: case("train", model, name, **learnt, **spread) for name, (model, learnt, spread) in TRAINED.items()}
    cases |= {name: case("method", model, name, **SPLIT) | learnt for name, (model, learnt) in METHODS.items()}
    cases |= {f"logits-{name}": case("logits", name, "", **SPLIT) for name in VOCABULARIES}
    cases["unpatched"] = case("unpatched", "gemma2", "unpatched", then="train", task="single", **SPLIT)
    cases["to-move"] = case(
        "train", MOVED, "to-move", **RESUMABLE, **SPLIT, objective={"fault": "interrupt", "fault_step": 8}
    )
    return run_cases(torchrun(2), cases, tmp_path_factory.mktemp("two"))[0]


@pytest.fixture(scope="module")
def four(two, case, out, tmp_path_factory):
    cases = {name: case("train", model, name, **learnt, **spread) for name, (model, learnt, spread) in ON_FOUR.items()}
    shutil.copytree(out / "to-move", out / "on-four")
    cases["on-four"] = case("train", MOVED, "on-four", **RESUMABLE, model_parallel_size=4)
    results, log = run_cases(torchrun(4), cases, tmp_path_factory.mktemp("four"))
    assert "resuming after step 6" in log
    return results


@pytest.mark.parametrize("name", TRAINED)
def test_two_ranks_match_one_process(two, alone, tiny, out, name):
    check_training(two[name], alone, tiny, out / name, *TRAINED[name])


@pytest.mark.parametrize("name", METHODS)
def test_adapters_and_methods_match_one_process(two, alone, out, name):
    check_method(two[name], alone("method", *METHODS[name]), out / name)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_each_rank_has_half_the_words_and_all_the_logits(two, alone, name):
    expected = alone("logits", name, {})
    for result in two[f"logits-{name}"]:
        assert result["rows"] == math.ceil(expected["rows"] / 2)
        for key in ("logits", "scores", "states"):
            np.testing.assert_allclose(result[key], expected[key], atol=1e-4, rtol=0)


def test_some_of_these_vocabularies_do_not_divide(alone):
    assert {alone("logits", name, {})["rows"] % 2 for name in VOCABULARIES} == {0, 1}
    assert alone("logits", MOVED, {})["rows"] % 4


def test_with_the_fast_paths_off(two, alone):
    assert_same(two["unpatched"], alone("train", "gemma2", {"task": "single"}))


@pytest.mark.parametrize("name", ON_FOUR)
def test_four_ranks_match_one_process(four, alone, tiny, out, name):
    check_training(four[name], alone, tiny, out / name, *ON_FOUR[name])


def test_a_split_vocabulary_resumes_on_another_number_of_ranks(four, alone, case, out, caplog):
    shutil.copytree(out / "to-move", out / "on-one")
    on_one = rank_cases.run_case(**case("train", MOVED, "on-one", **RESUMABLE))
    assert "resuming after step 6" in caplog.text
    assert_same([on_one, *four["on-four"]], alone("train", MOVED, LEARNT))
