"""Nothing that is loaded gets to run code. Each trap here would only create a file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flagprompt import FlagpromptError, TrainingOptions, fit, load_run, load_task, zero_shot
from samples import TASK, TEXTS, probabilities, reviews, sentiment


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def sprung(tmp_path):
    yield tmp_path / "sprung"
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("gpt2"), tmp_path / "model")


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def scores(model):
    return probabilities(zero_shot(sentiment(), model), TEXTS)


def test_a_pickled_checkpoint_may_hold_only_tensors(tiny, folder, sprung, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert scores(folder) == pytest.approx(scores(tiny("gpt2")))
    torch.save(tensors | {"extra": Trap(sprung)}, folder / "pytorch_model.bin")
    with pytest.raises(FlagpromptError, match="its weights can't be loaded"):
        scores(folder)


def test_a_models_own_code_is_never_imported(tiny, folder, sprung):
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(sprung)!r}, 'w')")
    change(folder / "config.json", auto_map=dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Class"))
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Class", "own.Class"]})
    assert scores(folder) == pytest.approx(scores(tiny("gpt2")))
    change(folder / "config.json", model_type="own")
    with pytest.raises(FlagpromptError, match=r"config\.json can't be loaded"):
        scores(folder)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(folder, monkeypatch, key):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    change(folder / "config.json", **{key: "someone/some-kernel"})
    assert zero_shot(sentiment(), folder).model.network.config._attn_implementation == "sdpa"


def test_what_would_load_other_code_is_refused(folder, no_weights):
    change(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(FlagpromptError, match="it is quantized"):
        scores(folder)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "megatron_core": "own"}')
    with pytest.raises(FlagpromptError, match="holds a peft adapter"):
        scores(folder)


def test_a_chat_template_cannot_reach_python(tiny, tmp_path, sprung):
    folder = shutil.copytree(tiny("chat"), tmp_path / "chat")
    reach = f"cycler.__init__.__globals__.__builtins__.open({str(sprung)!r}, 'w')"
    (folder / "chat_template.jinja").write_text("{{ " + reach + " }}")
    with pytest.raises(FlagpromptError, match="its chat template"):
        scores(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{text}", "{text.__class__}", "unknown field"),
        ("{text}", "{text[0]}", "unknown field"),
        ("{text}", "{text!r:>999999999}", "unknown field"),
        ("{text}", "{text|os.system}", "unknown filter"),
        ("fields", 'reader = "os.system"\nfields', "unknown reader"),
        ("fields", 'metrics = ["os:system"]\nfields', "unknown metric"),
        ("fields", 'extends = "../../other"\nfields', "unknown task"),
        ("fields", 'hub = { path = "pandas" }\nfields', "OWNER/NAME"),
    ],
)
def test_a_task_file_names_nothing_to_evaluate_or_import(write, old, new, message):
    with pytest.raises(FlagpromptError, match=message):
        load_task(write("task.toml", TASK.replace(old, new)))


def test_a_run_and_a_checkpoint_are_never_unpickled(tiny, tmp_path, sprung):
    def train():
        options = TrainingOptions(steps=2, save_interval=1, save_dir=tmp_path / "run", resume=True)
        return fit(sentiment(), reviews(), method="finetune", model=tiny("bert"), options=options)

    train()
    for path in list((tmp_path / "run").rglob("*.safetensors")):
        torch.save(Trap(sprung), path.with_suffix(""))
        path.with_suffix("").replace(path)
    with pytest.raises(FlagpromptError, match="damaged"):
        load_run(tmp_path / "run").predict(TEXTS)
    (tmp_path / "run/flagprompt.json").unlink()
    with pytest.raises(FlagpromptError, match="damaged"):
        train()
