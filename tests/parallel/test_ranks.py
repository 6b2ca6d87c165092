"""Real DeepSpeed on CPU ranks gives what one process gives, in depth. test_two_ranks.py has the quick cases."""

import json
import math
import shutil
import sys

import pytest
import torch
from rank_checks import SPLIT, assert_same, check_method, check_training, losses, zero

import rank_cases
import tiny as tiny_models
from flagprompt import PromptOptions, ScoringOptions, load_run, load_task, run_experiment, zero_shot
from launching import ROOT, deepspeed, run_cases, torchrun
from samples import OFFICIAL, as_csv, probabilities, reviews

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")]

SHIPPED = str(ROOT / "deepspeed.json")
PLANNED = "mistral qwen2 qwen3 gpt2 flan roberta xlm-roberta albert distilbert modernbert gemma3-vision phi3".split()  # noqa: SIM905
BY_TOKENS = {"objective": {"by_tokens": True}, "max_grad_norm": 0.05}

# name: the model, what is learnt, and how it is spread over the ranks
TWO_RANKS = {
    **{f"offload-{stage}": ("roberta", {}, zero(stage, "optimizer") | {"micro_batch_size": 1}) for stage in (1, 2)},
    "offload-3": ("roberta", {}, zero(3, "optimizer", "param") | {"micro_batch_size": 1}),
    **{
        f"zero-3-{name}": (name, {"task": "choice"}, zero(3) | {"checkpoint_activations": True})
        for name in ("glm", "gpt2", "t5", "albert")
    },
    **{f"zero-3-{task}": ("bert", {"task": task, "dev": True}, zero(3)) for task in ("hinge", "free")},
    "zero-3-head": ("bert", {"task": "head"}, zero(3)),
    **{f"objective-{stage}": ("bert", BY_TOKENS, zero(stage)) for stage in (0, 2, 3)},
    **{f"split-{name}": (name, {}, SPLIT) for name in PLANNED},
    "split-head": ("roberta", {"task": "head", "dev": True}, SPLIT),
    "split-offload": ("gpt2", {"task": "single"}, SPLIT | zero(2, "optimizer") | {"checkpoint_activations": True}),
}
FOUR_RANKS = {
    "2x2-zero-0": ("t5", {"task": "choice"}, SPLIT | zero(0)),
    "2x2-zero-1": ("glm", {"dev": True}, SPLIT | zero(1)),
    "2x2-zero-2": ("gpt2", {}, SPLIT | zero(2)),
    "2x2-zero-3": ("qwen3", {"dev": True}, SPLIT | zero(3)),
}
PET = {"student_steps": 3}
METHODS = {
    "adapet-zero-3": ("roberta", {"name": "adapet"}, zero(3)),
    "pet-zero-2": ("bert", {"name": "pet", "alpha": 0.1, **PET}, zero(2)),
    "ipet-split": ("gpt2", {"name": "ipet", "generations": 2, "student": "cloze", **PET}, SPLIT),
    "soft-verbalizer-zero-3": ("roberta", {"name": "soft-verbalizer"}, zero(3)),
    "soft-verbalizer-split": ("llama", {"name": "soft-verbalizer", "peft": "lora"}, SPLIT),
    "t-few-zero-3": ("flan", {"name": "t-few"}, zero(3)),
    "demonstrations": ("llama", {"name": "finetune", "demonstrations": 1}, zero(1)),
    "demonstrations-after": ("bert", {"name": "finetune", "demonstrations": 1}, zero(3)),
    **{
        f"lora-split-{name}": (name, {"name": "finetune", "peft": "lora"}, SPLIT)
        for name in ("bert", "gpt2", "t5", "glm")
    },
    "lora-zero-3": ("llama", {"name": "finetune", "peft": "lora"}, zero(3)),
    "ia3-zero-2": ("t5", {"name": "finetune", "peft": "ia3"}, zero(2)),
    "p-tuning-split": ("roberta", {"name": "finetune", "peft": "p-tuning"}, SPLIT),
    "p-tuning-zero-3": ("gpt2", {"name": "finetune", "peft": "p-tuning"}, zero(3)),
}
SCORING = {
    "score-rows": ("gpt2", {"task": "choice"}, {}),
    "score-split": ("t5", {"task": "multi"}, SPLIT),
    "score-zero-3": ("glm", {"task": "choice"}, zero(3) | {"batch_size": 2}),
    "score-zero-3-stepwise": ("bert", {"task": "stepwise"}, zero(3) | {"batch_size": 4}),
}
# name: the model, how it is spread, and how often four turns of bf16 and fp32 load it
SWITCHING = {"switch-rows": ("gpt2", {}, 2), "switch-split": ("llama", SPLIT, 2), "switch-zero-3": ("gpt2", zero(3), 4)}
FP16_STAGE_3 = {"zero_optimization": {"stage": 3}, "fp16": {"initial_scale_power": 8}}
GRID = """
models = [{model}]
methods = ["zero-shot", "finetune"]
options = {{ steps = 3, lr = 1e-3, precision = "fp32", model_parallel_size = 2 }}
tasks = [{{ task = "sst2", train = "few.csv", evaluation = "more.csv" }}]
"""
RESUMABLE = {"dev": True, "eval_interval": 2, "save_interval": 3, "resume": True}
BREAK = {"objective": {"fault": "interrupt", "fault_step": 8}}
RESUMED = {"zero-1": zero(1), "zero-3": zero(3), "split": SPLIT, "bf16": zero(2) | {"precision": "bf16"}}
LARGE_BATCHES = {
    "train_micro_batch_size_per_gpu": 456,
    "gradient_accumulation_steps": 100,
    "steps_per_print": 100,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 5e6, "cpu_offload": True},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-4, "warmup_num_steps": 2000}},
    "fp16": {"enabled": True, "loss_scale": 0, "hysteresis": 2},
    "optimizer": {"type": "Adam", "params": {"lr": 4e-4, "weight_decay": 0.02, "betas": [0.9, 0.98], "eps": 1e-6}},
    "activation_checkpointing": {"partition_activations": True},
}
ALL_AUTO = {
    **dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
}
FAULTS = {
    "misspelt": ("bert", {"deepspeed_config": {"zero_optimisation": {}}}, "unknown key 'zero_optimisation'"),
    "misspelt-inside": ("bert", {"deepspeed_config": {"zero_optimization": {"stgae": 3}}}, "unknown key 'stgae'"),
    "no-plan": ("bloom", SPLIT, "no tensor-parallel plan; use ZeRO stage 3"),
    "fp16": ("bert", {"precision": "fp16"}, "fp16 needs a GPU"),
    "three-of-two": ("bert", {"model_parallel_size": 3}, "doesn't divide the number of ranks"),
    "no-folder": ("bert", {"save_dir": None}, "needs a save_dir"),
    "memory": ("bert", {"objective": {"fault": "memory", "fault_step": 2}}, "lower micro_batch_size"),
    "nan": ("bert", {"objective": {"fault": "nan", "fault_step": 2}}, "not finite at step 2"),
}
SCRIPTED = [(name, flags) for name in ("qqp", "copa", "wsc", "record") for flags in ([], ["--checkpoint-activations"])]


@pytest.fixture(scope="module")
def launch_of_two(case, out, tmp_path_factory):
    cases = {
        name: case("train", model, name, **learnt, **spread) for name, (model, learnt, spread) in TWO_RANKS.items()
    }
    cases |= {name: case("score", model, name, **what, **spread) for name, (model, what, spread) in SCORING.items()}
    cases |= {name: case("train", model, name, **settings) for name, (model, settings, _) in FAULTS.items()}
    cases |= {name: case("switch_precision", model, name, **spread) for name, (model, spread, _) in SWITCHING.items()}
    for name, spread in RESUMED.items():
        cases[f"whole-{name}"] = case("train", "glm", f"whole-{name}", True, **RESUMABLE, **spread)
        cases[f"broken-{name}"] = case("train", "glm", f"broken-{name}", True, **RESUMABLE, **spread, **BREAK)
        cases[f"resumed-{name}"] = case("train", "glm", f"broken-{name}", True, **RESUMABLE, **spread)
    for name, (model, learnt, spread) in METHODS.items():
        cases[name] = case("method", model, name, **spread) | learnt
    cases["to-move"] = case("train", "gpt2", "to-move", **RESUMABLE, **SPLIT, **BREAK)
    rank_cases.run_case(**case("train", "gpt2", "from-one", **RESUMABLE, **BREAK))
    cases["from-one"] = case("train", "gpt2", "from-one", **RESUMABLE, **zero(3))
    for name, spread in {"0": zero(0), "3": zero(3), "split": SPLIT}.items():
        cases[f"bf16-{name}"] = case("train", "llama", f"bf16-{name}", precision="bf16", **spread)
    for name, extra in {"fp16-whole": {}, "fp16-broken": BREAK, "fp16-resumed": {}}.items():
        config = {"zero_optimization": {"stage": 2}, "fp16": {"initial_scale_power": 19, "hysteresis": 1}}
        folder = name.replace("resumed", "broken")
        cases[name] = case("train_in_fp16", "glm", folder, steps=20, deepspeed_config=config, **RESUMABLE, **extra)
    left_open = {"batch_size": None, "lr": None, "deepspeed_config": LARGE_BATCHES}
    cases["large"] = case("train", "bert", "large", steps=None, epochs=2, warmup=0.1, **left_open)
    cases["scheduled"] = case("train", "bert", "scheduled", steps=5, **left_open)
    cases["fp16-zero-3"] = case("train_in_fp16", "glm", "fp16-zero-3", deepspeed_config=FP16_STAGE_3)
    cases["auto"] = case("train", "roberta", "auto", deepspeed_config=ALL_AUTO)

    big = tiny_models.build_glm(tmp_path_factory.mktemp("big"), width=512, layers=8)
    for name, spread in {"split": SPLIT, "zero-3": zero(3)}.items():
        cases[f"load-{name}"] = {"kind": "load", "folder": big, "out": None, **spread}

    for name in ("qqp", "copa", "wsc", "record"):
        (out / f"{name}.{OFFICIAL[name][0]}").write_text(OFFICIAL[name][1])
    spread = ["--model", "{model}", "--model-parallel-size", "2", "--deepspeed-config", SHIPPED]
    for number, (name, flags) in enumerate(SCRIPTED):
        rows = str(out / f"{name}.{OFFICIAL[name][0]}")
        words = ["--task", name, "--train", rows, "--dev", rows, "--out", "{out}", *spread, *flags]
        script = ROOT / "examples/train_superglue.py"
        cases[f"script-{number}"] = case("command", "glm", f"script-{number}", True, words=words, script=script)
    rows = str(out / "qqp.tsv")
    training = ["--method", "finetune", "--task", "qqp", "--train", rows, "--steps", "2", "--out", "{out}", *spread]
    for name, chosen in {"few": reviews(12), "more": reviews(20)[12:]}.items():
        (out / f"{name}.csv").write_text(as_csv(chosen))
    (out / "grid.toml").write_text(GRID.format(model=json.dumps(str(case("command", "glm", "")["folder"]))))
    cases["experiment"] = case("command", "glm", "grid", words=["experiment", str(out / "grid.toml"), "--out", "{out}"])
    for name, words in {
        "cli-train": ["train", *training],
        "cli-evaluate": ["evaluate", "--run", "{out}", "--data", rows, "--json", *spread[2:]],
        "cli-predict": ["predict", "--run", "{out}", "--data", rows, "--out", "{out}.jsonl"],
    }.items():
        cases[name] = case("command", "glm", "cli", words=words)
    return run_cases(deepspeed(2), cases, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def two(launch_of_two):
    return launch_of_two[0]


@pytest.fixture(scope="module")
def four(two, case, out, tmp_path_factory):
    cases = {
        name: case("train", model, name, **learnt, **spread) for name, (model, learnt, spread) in FOUR_RANKS.items()
    }
    shutil.copytree(out / "to-move", out / "on-four")
    cases["on-four"] = case("train", "gpt2", "on-four", **RESUMABLE, **zero(2))
    cases["indivisible"] = case("train", "llama", "indivisible", model_parallel_size=4)
    cases["score"] = case("score", "gpt2", "score", task="choice", **zero(3))
    return run_cases(torchrun(4), cases, tmp_path_factory.mktemp("four"))[0]


@pytest.mark.parametrize("name", METHODS)
def test_every_method_matches_one_process(two, alone, out, name):
    check_method(two[name], alone("method", *METHODS[name][:2]), out / name)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_match_one_process(two, alone, tiny, out, name):
    check_training(two[name], alone, tiny, out / name, *TWO_RANKS[name])


@pytest.mark.parametrize("name", FOUR_RANKS)
def test_tensor_with_data_parallelism_matches_one_process(four, alone, tiny, out, name):
    assert len(four[name]) == 4
    check_training(four[name], alone, tiny, out / name, *FOUR_RANKS[name])


@pytest.mark.parametrize("name", SCORING)
def test_each_row_is_scored_once_and_in_order(two, alone, name):
    model, what, spread = SCORING[name]
    expected = alone("score", model, what)
    assert_same(two[name], expected)
    assert all((result["parameters"] < expected["parameters"]) == bool(spread) for result in two[name])


@pytest.mark.parametrize("name", SWITCHING)
def test_shards_in_fp32_serve_bf16_too_with_the_same_results(two, name):
    for result in two[name]:
        bf16, fp32, bf16_again, fp32_again = result["probabilities"]
        assert bf16 == bf16_again != fp32 == fp32_again
        assert result["loads"] == SWITCHING[name][2]


def test_scoring_with_more_ranks_than_rows(four, alone):
    assert_same(four["score"], alone("score", "gpt2", {"task": "choice"}))


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_is_exact_even_with_dropout(two, out, launch_of_two, name):
    assert two[f"broken-{name}"] == [{"error": ""}] * 2
    assert launch_of_two[1].count("resuming after step 6") == len(RESUMED) + 2
    assert two[f"resumed-{name}"][0]["training"] == two[f"whole-{name}"][0]["training"]
    resumed, whole = (load_run(out / f"{kind}-{name}").model.network.state_dict() for kind in ("broken", "whole"))
    assert all(torch.equal(resumed[key], whole[key]) for key in whole)
    checkpoints = sorted((out / f"broken-{name}/checkpoints").iterdir())
    assert [path.name for path in checkpoints] == ["step-00000006", "step-00000009"]
    assert {path.name[:6] for path in checkpoints[-1].glob("*.safetensors")} == {"rank-0", "rank-1"}


def test_resuming_on_another_number_of_ranks(two, four, alone, case, out, caplog):
    expected = alone("train", "gpt2", {"dev": True, "eval_interval": 2})
    shutil.copytree(out / "to-move", out / "on-one")
    on_one = rank_cases.run_case(**case("train", "gpt2", "on-one", **RESUMABLE))
    assert "resuming after step 6" in caplog.text
    for ranks in ([on_one], two["from-one"], four["on-four"]):
        assert_same(ranks, expected)
        assert losses(ranks[0]) == pytest.approx(losses(expected), abs=1e-3)


@pytest.mark.parametrize("name", ["0", "3", "split"])
def test_bf16_stays_near_fp32_and_saves_fp32_weights(two, alone, out, name):
    assert_same(two[f"bf16-{name}"], alone("train", "llama", {}), tolerance=0.03)
    weight = load_run(out / f"bf16-{name}", ScoringOptions(precision="fp32")).model.network.lm_head.weight
    assert not weight.bfloat16().float().equal(weight)


def test_an_experiment_under_a_launcher(two, out, tmp_path):
    assert [rank["status"] for rank in two["experiment"]] == [0, 0]
    alone = out / "alone.toml"
    alone.write_text((out / "grid.toml").read_text().replace(", model_parallel_size = 2", ""))
    launched = json.loads((out / "grid/results.json").read_text())
    assert [row["metrics"] for row in launched] == [row["metrics"] for row in run_experiment(alone, tmp_path)]
    assert not list(out.glob("grid/**/*.safetensors"))


def test_fp16_scores_under_stage_3(two, alone):
    assert_same(two["fp16-zero-3"], alone("train", "glm", {}), tolerance=0.03)


def test_fp16_skips_steps_that_overflow_learns_and_resumes_with_its_scale(two):
    whole, resumed = two["fp16-whole"][0], two["fp16-resumed"][0]
    assert 0 < whole["training"]["skipped_steps"] < 10
    dev = [entry["dev"]["loss"] for entry in whole["training"]["history"] if "dev" in entry]
    assert dev[-1] < dev[0]
    assert resumed["training"] == whole["training"]


def test_a_config_with_large_batches_of_its_own_still_trains(two, alone, launch_of_two):
    settings = {"lr": 3e-4, "weight_decay": 0.02, "adam_betas": [0.9, 0.98], "adam_epsilon": 1e-6, "max_grad_norm": 0.5}
    assert_same(two["large"], alone("train", "bert", {"steps": 2, "batch_size": 13, **settings}))
    assert launch_of_two[1].count("is overridden: precision fp32 in place of fp16, log_interval 1 in place of 100") == 2
    assert launch_of_two[1].count("warmup 0.1 in place of the scheduler") == 1


def test_the_ranks_follow_the_configs_scheduler(two):
    rates = [entry["lr"] for entry in two["scheduled"][0]["training"]["history"]]
    assert rates == pytest.approx([3e-4 * math.log(count) / math.log(2000) for count in (1, 1, 2, 3, 4)])


def test_a_config_of_auto_values(two, alone):
    assert_same(two["auto"], alone("train", "roberta", {}))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_an_error_on_every_rank(two, out, name):
    assert all(FAULTS[name][2] in result["error"] for result in two[name])
    assert not (out / name).exists()


def test_heads_that_do_not_divide_are_an_error(four):
    assert all("num_key_value_heads, 2, doesn't divide among 4" in result["error"] for result in four["indivisible"])
    assert "ZeRO stage 3" in four["indivisible"][0]["error"]


@pytest.mark.parametrize("name", ["split", "zero-3"])
def test_no_rank_holds_the_whole_model_while_loading(two, name):
    whole = 4 * 12 * 512**2 * 8
    assert all(0.1 * whole < result["peak"] < 0.85 * whole for result in two[f"load-{name}"])


@pytest.mark.parametrize("number", range(len(SCRIPTED)))
def test_the_example_script_trains_glm_on_two_ranks(two, out, tiny, number):
    name = SCRIPTED[number][0]
    assert [result["status"] for result in two[f"script-{number}"]] == [0, 0]
    rows = load_task(name).read(out / f"{name}.{OFFICIAL[name][0]}")
    run = load_run(out / f"script-{number}")
    assert run.training["settings"]["steps"] == 2 * len(rows)
    assert run.evaluate(rows).loss == pytest.approx(run.training["dev"]["loss"], abs=0.02)
    untrained = zero_shot(name, tiny("glm"), PromptOptions(pattern=(0,), calibrate=False))
    assert probabilities(run, rows).tolist() != probabilities(untrained, rows).tolist()


def test_only_rank_0_logs_and_writes_results(two, out, launch_of_two, cli):
    assert all(result["status"] == 0 for name in two if name.startswith("cli-") for result in two[name])
    assert launch_of_two[1].count(f"saved the run in {out / 'cli'}\n") == 1
    first, second = two["cli-evaluate"]
    assert (json.loads(first["printed"])["examples"], second["printed"]) == (2, "")
    expected = cli("predict", "--run", out / "cli", "--data", out / "qqp.tsv").out.splitlines()
    for line, own in zip((out / "cli.jsonl").read_text().splitlines(), expected, strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(json.loads(own)["probabilities"], abs=0.02)
