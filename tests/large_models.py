"""What the tests of frozen weights, nf4, device maps and adapters' files share."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flagprompt import ClozeModel, PromptOptions, ScoringOptions, collate_strategy, fit, zero_shot
from flagprompt.models.activations import layers_of
from flagprompt.models.quantization import bitsandbytes
from samples import MULTI, probabilities, reviews, sentiment

ROWS = reviews(8)
EXACT = ScoringOptions(precision="fp32", device="cpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stored_in(dtype, folder, copy, but=()):
    """A copy of a checkpoint in another dtype, except for the tensors that have one of `but` in their names."""
    tensors = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    cast = {
        name: each.clone() if any(word in name for word in but) else each.to(dtype) for name, each in tensors.items()
    }
    (copy / "model.safetensors").unlink()
    save_file(cast, copy / "model.safetensors", {"format": "pt"})
    return copy


def plain_network(folder, in_nf4=False, network_class=None, **of_nf4):
    """A checkpoint as transformers alone loads it."""
    settings = {}
    if in_nf4:
        bitsandbytes()
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **of_nf4)
        settings = {"quantization_config": config, "device_map": {"": "cpu"}}
    network_class = network_class or ClozeModel.from_pretrained(folder).family.network_class
    network = network_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **settings)
    for module in network.modules():
        vars(module).update(support_avx512bf16_for_cpu=False)  # or it would score in bf16 on some processors
    return network


def saved_in_nf4(folder, copy, **settings):
    (shutil.copytree(folder, copy) / "model.safetensors").unlink()
    plain_network(folder, in_nf4=True, **settings).save_pretrained(copy)
    return copy


def frozen(folder, verbalizer=MULTI, **options):
    options = ScoringOptions(**{"precision": "fp32", "device": "cpu"} | options)
    return zero_shot(sentiment(verbalizer=verbalizer), folder, PromptOptions(calibrate=False), options)


def tuned(folder, **options):
    usual = {"method": "finetune", "peft": "lora", "steps": 3, "lr": 0.02, "precision": "fp32", "device": "cpu"}
    return fit(sentiment(), ROWS, model=folder, **usual | options)


def scores(predictor):
    return probabilities(predictor, ROWS)


@torch.no_grad()
def own_logits(model):
    """The label words' logits for one row."""
    return model(collate_strategy(sentiment(), model.tokenizer)(ROWS[:1])).scores[0]


@torch.no_grad()
def plain_logits(network, model):
    """The same from any network, in a plain forward pass."""
    batch = collate_strategy(sentiment(), model.tokenizer)(ROWS[:1])
    layout = model.family.lay_out(batch, model.tokenizer)
    inputs = {name: tensor for name, tensor in layout.inputs.items() if name != "decoder_positions"}
    return network(**inputs).logits[layout.blanks[0]][[answer[0] for answer in batch.records[0].answers]]


def room_for(blocks, model):
    """Options under which host memory holds so many of a model's blocks, besides the one that is being read."""
    network = model.network
    sizes = [sum(each.nbytes for each in block.parameters()) for block in layers_of(network)]
    rest = sum(each.nbytes for each in network.parameters()) - sum(sizes)
    return {"device_map": "auto", "max_memory": f"cpu={(rest + max(sizes) * (blocks + 0.5 + bool(blocks))) / 1e3}KB"}
