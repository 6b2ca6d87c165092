"""A dry run foretells what a job allocates, and needs no weights to do so."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import accumulate

import pytest
import torch
from large_models import slow
from rank_checks import zero

import tiny as tiny_models
from flagprompt import FlagpromptError, estimate_memory, fit
from flagprompt.methods.catalog import METHODS
from flagprompt.models.fastpaths import GRAPHS_SWITCH
from launching import ROOT
from samples import MULTI, as_csv, reviews, sentiment

WORKSPACES = 2**26
GPU = {"device": "cuda", "device_memory": 80}
# The published shape of Llama 3 8B, with fewer layers.
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
WIDE |= {"head_dim": 128, "vocab_size": 128256, "num_hidden_layers": 2, "dtype": "bfloat16"}
WORDS, LAYERS = 2 * 128256 * 4096, 2 * (3 * 14336 + 2 * 4096 + 2 * 1024) * 4096
WHOLE = WORDS + LAYERS


@pytest.fixture(scope="module")
def config_only(tiny, tmp_path_factory):
    """A model's folder with no weights, and with changes to its config."""

    @cache
    def folder(name, **changes):
        copy = tmp_path_factory.mktemp("config") / name
        shutil.copytree(tiny(name), copy, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
        config = copy / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return copy

    return folder


def longer(rows, words):
    return [replace(row, fields={"text": "one " * words + row.fields["text"]}) for row in rows]


def allocated(work):
    """The most that torch's allocator holds at once, with the files that it has mapped."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("name", "words", "options"),
    [
        ("llama", 0, {}),
        slow("roberta", 60, {"micro_batch_size": 4}),
        slow("gemma2", 100, {"peft": "lora"}),
        slow("llama", 100, {"checkpoint_activations": True}),
        slow("t5", 60, {}),
    ],
)
def test_the_estimate_is_what_a_training_allocates(tmp_path, name, words, options):
    sizes = {"d_model": 128, "d_ff": 512} if name == "t5" else {"hidden_size": 128, "intermediate_size": 512}
    folder = tiny_models.build(name, tmp_path, **sizes)
    task, rows = sentiment(verbalizer=MULTI), longer(reviews(8), words)
    job = {"method": "finetune", "model": folder, "steps": 2, "precision": "fp32", "device": "cpu", **options}
    estimate = estimate_memory(task, rows, **job)
    peak = allocated(lambda: fit(task, rows, **job))
    assert estimate.total - WORKSPACES == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(
    "method", [name if name in ("zero-shot", "t-few", "pet") else slow(name) for name in METHODS if name != "auto"]
)
def test_every_method_but_auto_is_estimated_with_no_weights(config_only, no_weights, method):
    rest = {"unlabeled": longer(reviews(), 50)} if method in ("pet", "ipet") else {}
    parts = estimate_memory(sentiment(), reviews(), method=method, model=config_only("bert"), **GPU, **rest).parts
    trained = parts.get("optimizer", 0) / 2 / parts["weights"]
    assert trained == pytest.approx({"zero-shot": 0, "t-few": 0.01}.get(method, 1), abs=0.01)
    assert parts["activations"] > (8 if rest else 0.5) * parts["weights"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        slow({}, {"weights": 4 * WHOLE}),
        slow({"peft": "lora"}, {"weights": 2 * WHOLE}),
        ({"peft": "lora", "quantization": "nf4"}, {"weights": 2 * WORDS + 0.5625 * LAYERS}),
        ({"model_parallel_size": 4}, {"weights": 2 * WHOLE / 4}),
        slow({"ranks": 8, **zero(3)}, {"weights": 2 * WHOLE / 8, "optimizer": 12 * WHOLE / 8}),
    ],
)
def test_each_way_of_holding_the_weights(config_only, options, expected):
    parts = estimate_memory(sentiment(), reviews(), model=config_only("llama", **WIDE), **GPU, **options).parts
    assert {name: parts[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_only_cuda_graphs_hold_all_the_gradients_beside_all_the_activations(config_only, monkeypatch):
    def parts(graphs):
        monkeypatch.setenv(GRAPHS_SWITCH, graphs)
        return estimate_memory(sentiment(), longer(reviews(8), 60), model=config_only("llama"), **GPU).parts

    usual, replayed = parts("0"), parts("1")
    assert usual["activations"] == replayed["activations"]
    assert usual.get("gradients", 0) < replayed["gradients"] == replayed["optimizer"] / 2


def test_offloading_moves_the_optimizer_to_the_host(config_only):
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    estimate = estimate_memory(
        sentiment(), reviews(), model=config_only("llama", **WIDE), deepspeed_config=config, **GPU
    )
    assert "optimizer" not in estimate.parts
    assert estimate.on_host == pytest.approx(16 * WHOLE, rel=0.01)


@pytest.mark.parametrize(
    ("words", "given", "suggestion"),
    [
        slow(0, {"device_memory": 16}, {"peft": "lora"}),
        slow(0, {"device_memory": 3.2}, {"peft": "lora", "quantization": "nf4"}),
        slow(400, {"device_memory": 5, "peft": "lora"}, {"checkpoint_activations": True}),
        slow(400, {"device_memory": 4.2, "peft": "lora"}, {"checkpoint_activations": True, "micro_batch_size": 4}),
        slow(0, {"device_memory": 1}, None),
    ],
)
def test_the_first_setting_that_fits(config_only, words, given, suggestion):
    job = {"model": config_only("llama", **WIDE), "device": "cuda", **given}
    rows = longer(reviews(), words)
    estimate = estimate_memory(sentiment(), rows, **job)
    assert (estimate.fits, estimate.suggestion) == (False, suggestion)
    if suggestion:
        assert estimate.suggested.fits
        assert estimate_memory(sentiment(), rows, **job | suggestion) == estimate.suggested


def test_the_command_writes_nothing_and_names_a_stage(config_only, cli, write, tmp_path):
    rows, model = (
        write("rows.csv", as_csv(reviews())),
        config_only("llama", **WIDE | {"vocab_size": 512, "num_hidden_layers": 6}),
    )
    words = ["train", "--dry-run", "--method", "finetune", "--train", rows, "--model", model, "--device", "cuda"]
    out = cli(
        *words, "--out", tmp_path / "run", "--tensorboard", tmp_path / "logs", "--ranks", 8, "--device-memory", 7.2
    ).out
    assert out.startswith("peak memory on each of 8 cuda ranks, in bf16:\n")
    assert "it doesn't fit in 7.20 GB" in out
    assert out.endswith("with ZeRO stage 2 in the --deepspeed-config\n")
    words[words.index(model)] = config_only("llama", num_hidden_layers=1)
    assert "\nit fits in 80.00 GB" in cli(*words, "--device-memory", 80, "--steps", 1).out
    assert list(tmp_path.iterdir()) == [rows]


@pytest.mark.slow
def test_the_manual_shows_what_the_command_prints(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/distributed.md").read_text("utf-8")
    command, output = re.search(r"flagprompt (train --dry-run .*?)```\s+```text\n(.*?)```", page, re.DOTALL).groups()
    assert cli(*command.replace("\\", "").split()).out == output


def test_a_hub_models_weights_are_not_fetched(config_only, monkeypatch):
    asked = []
    monkeypatch.setattr("flagprompt.utils.hub._cached", lambda *_: None)
    monkeypatch.setattr("flagprompt.utils.hub._download", lambda *call: asked.append(call[2]) or config_only("llama"))
    assert estimate_memory(sentiment(), reviews(), model="owner/name").total > WORKSPACES
    assert asked == [False]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"method": "auto"}, "can't estimate auto"),
        ("llama", {"ranks": 0}, "ranks must be a whole number"),
        ("llama", {"device_memory": -1}, "device_memory must be"),
        ("llama", {"ranks": 3, "model_parallel_size": 2}, "doesn't divide the number of ranks"),
        ("llama", {"model_parallel_size": 4}, "num_key_value_heads, 2, doesn't divide"),
        ("llama", {"quantization": "nf4"}, "can't be trained"),
        ("llama", {"quantization": "nf4", "peft": "lora", "model_parallel_size": 2}, "can't be sharded"),
        ("llama", {"precision": "int8"}, "int8"),
        ("llama", {"method": "zero-shot", "max_memory": "cpu=1GB", **GPU}, "device_map"),
        ("llama", {"method": "pet"}, "learns from unlabeled rows"),
        ("llama", {"method": "supervised", "pattern": 1}, "no use for --pattern"),
        ("bloom", {"model_parallel_size": 2}, "no tensor-parallel plan"),
    ],
)
def test_what_the_job_would_refuse_is_refused(config_only, name, options, message):
    with pytest.raises(FlagpromptError, match=message):
        estimate_memory(sentiment(), reviews(), model=config_only(name), **options)


def test_the_dry_runs_flags_need_it_and_a_real_run_needs_its_folder(cli, write):
    words = ["train", "--train", write("rows.csv", as_csv(reviews()))]
    assert "leave out --ranks" in cli(*words, "--out", "run", "--ranks", 2, fails=True).err
    assert "give --out" in cli(*words, fails=True).err
