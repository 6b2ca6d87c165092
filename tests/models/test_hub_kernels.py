"""No model brings a kernel from the hub with it, whether it is loaded or only built for a dry run."""

import pytest
import transformers
from large_models import ROWS, frozen, scores
from transformers.integrations import hub_kernels

from flagprompt import estimate_memory
from published import change
from samples import sentiment
from tiny import build


@pytest.fixture
def asked(monkeypatch):
    names = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: names.append(name), raising=False)
    return names


def test_rwkv_does_without_the_one_that_it_asks_for_on_a_gpu(tmp_path, monkeypatch, asked):
    size = transformers.AutoConfig.from_pretrained(build("gpt2", tmp_path)).vocab_size
    config = transformers.RwkvConfig(vocab_size=size, hidden_size=8, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    for check in ("is_torch_cuda_available", "is_ninja_available"):
        monkeypatch.setattr(transformers.models.rwkv.modeling_rwkv, check, lambda: True)
    scores(frozen(tmp_path))
    estimate_memory(sentiment(), ROWS[:1], method="zero-shot", model=tmp_path)
    assert not asked
    transformers.RwkvForCausalLM(config)
    assert "kernels-community/rwkv" in asked


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_multimodal_models_parts_cannot_name_one(tmp_path, asked, key):
    config = transformers.AutoConfig.from_pretrained(build("gemma3-vision", tmp_path)).to_dict()
    change(tmp_path / "config.json", **{part: config[part] | {key: "a/b"} for part in ("text_config", "vision_config")})
    config = frozen(tmp_path).model.network.config
    assert config.text_config._attn_implementation == config.vision_config._attn_implementation == "sdpa"
    assert not asked
