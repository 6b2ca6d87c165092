"""One launch of two CPU ranks: each ZeRO stage, tensor parallelism for each family, and a resumed job."""

import sys

import pytest
from rank_checks import SPLIT, check_training, zero

from launching import deepspeed, run_cases

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")

# name: the model, what is learnt, and how it is spread over the ranks
TRAINED = {
    **{f"zero-{stage}": ("roberta", {}, zero(stage) | {"micro_batch_size": 1}) for stage in range(4)},
    "zero-3-single": ("llama", {"task": "single", "dev": True}, zero(3)),
    **{f"split-{name}": (name, {}, SPLIT) for name in ("bert", "llama", "t5", "glm")},
}
RESUMABLE = {"dev": True, "eval_interval": 2, "save_interval": 3, "resume": True, **zero(2)}


@pytest.fixture(scope="module")
def launch(case, tmp_path_factory):
    cases = {name: case("train", model, name, **learnt, **spread) for name, (model, learnt, spread) in TRAINED.items()}
    cases["whole"] = case("train", "glm", "whole", True, **RESUMABLE)
    cases["broken"] = case(
        "train", "glm", "broken", True, **RESUMABLE, objective={"fault": "interrupt", "fault_step": 8}
    )
    cases["resumed"] = case("train", "glm", "broken", True, **RESUMABLE)
    return run_cases(deepspeed(2), cases, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("name", TRAINED)
def test_two_ranks_match_one_process(launch, alone, tiny, out, name):
    results, _ = launch
    check_training(results[name], alone, tiny, out / name, *TRAINED[name])


def test_a_resumed_job_gives_the_unbroken_result(launch):
    results, log = launch
    assert results["broken"] == [{"error": ""}] * 2
    assert log.count("resuming after step 6") == 1
    for key in ("training", "probabilities"):
        assert results["resumed"][0][key] == results["whole"][0][key]
