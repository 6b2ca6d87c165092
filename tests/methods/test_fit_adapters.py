"""Parameter-efficient training: LoRA, IA3 and P-tuning."""

import shutil

import pytest
from fitting import EXACT, ROWS, train
from safetensors.numpy import load_file

from flagprompt import (
    ClozeModel,
    FlagpromptError,
    load_run,
)
from samples import (
    probabilities,
)


@pytest.mark.parametrize("peft", ["lora", "ia3", "p-tuning"])
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "finetune") for name in ("roberta", "albert", "gpt2", "t5", "glm")), ("bert", "supervised")],
)
def test_an_adapter_learns_and_is_all_that_is_saved(tiny, tmp_path, name, method, peft):
    folder = tiny(name, False)
    predictor = train(folder, method, steps=16, batch_size=12, log_interval=1, peft=peft, lr=1e-2, save_dir=tmp_path)
    losses = [entry["loss"] for entry in predictor.training["history"]]
    assert losses[-1] < losses[0]
    [file] = tmp_path.glob("model-*/*.safetensors")
    frozen = dict(ClozeModel.from_pretrained(folder).network.base_model.named_parameters())
    for key, weight in predictor.model.network.base_model.named_parameters():
        assert weight.requires_grad or weight.equal(frozen[key.replace(".base_layer", "")])
    assert all(
        any(mark in key for mark in ("lora", "ia3", "soft_prompt", "classifier", "pooler")) for key in load_file(file)
    )
    assert probabilities(load_run(tmp_path, EXACT), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-6)


def test_an_adapter_resumes_and_knows_its_model(tiny, tmp_path):
    base = shutil.copytree(tiny("bert"), tmp_path / "base")
    whole = train(base, "finetune", steps=6, peft="lora", save_interval=4, save_dir=tmp_path / "run")
    (tmp_path / "run/flagprompt.json").unlink()
    resumed = train(base, "finetune", steps=6, peft="lora", save_interval=4, save_dir=tmp_path / "run", resume=True)
    assert probabilities(resumed, ROWS).tolist() == probabilities(whole, ROWS).tolist()
    shutil.copy(tiny("bert", False) / "config.json", base)
    with pytest.raises(FlagpromptError, match="trained on other weights"):
        load_run(tmp_path / "run")
