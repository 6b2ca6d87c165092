"""Parameter-efficient fine-tuning with LoRA, IA3 or P-tuning. peft's modules are injected, with no wrapper model."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError
from flagprompt.models.activations import layers_of
from flagprompt.options import Adapter

ADAPTER_FILE = "adapter.safetensors"
LEARNING_RATES = {"lora": 5e-4, "ia3": 5e-3, "p-tuning": 1e-3}

# IA3 scales attention's keys and values, and the input of each feed-forward's last matrix.
_KEYS_AND_VALUES = r"\.(key|value|[kv]|[kv]_proj|[kv]_lin|c_attn|Wqkv|query_key_value)$"
_FEED_FORWARD = r"(\d\.output\.dense|ffn_output|lin2|\.wo|down_proj|mlp\.c_proj|mlp\.Wo|dense_4h_to_h|fc2)$"
_PROMPT_ENCODER_WIDTH = 128


def attach(adapter: Adapter, network: Any, saved: Path | None, trains_head: bool) -> None:
    """Freeze a network and add an adapter, new or from the file `saved`. `trains_head` unfreezes its head."""
    body = {id(each) for name, each in network.base_model.named_parameters() if "pooler" not in name}
    head = [each for each in network.parameters() if trains_head and id(each) not in body]
    if hasattr(network, "label_vectors"):  # a soft verbalizer's, which are trained under any adapter
        head += network.label_vectors.parameters()
    network.requires_grad_(False)
    if adapter.kind == "p-tuning":
        _add_soft_prompt(network, adapter.soft_tokens)
    else:
        _inject(network, adapter)
    for parameter in head:
        parameter.requires_grad_(True)
    for parameter in _trained(network).values():
        parameter.data = parameter.data.float()  # a checkpoint in half precision would round them
    if saved is not None:
        _load(network, saved)


def save_trained(network: nn.Module, path: Path) -> None:
    """Write only the trainable tensors."""
    path.parent.mkdir()
    save_file({name: each.detach().cpu().contiguous() for name, each in _trained(network).items()}, path)


def _trained(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def _load(network: nn.Module, path: Path) -> None:
    trained = _trained(network)
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        raise FlagpromptError(f"{path} is missing or damaged") from None
    if {name: each.shape for name, each in tensors.items()} != {name: each.shape for name, each in trained.items()}:
        raise FlagpromptError(f"{path} doesn't have the tensors that its adapter needs")
    for name, parameter in trained.items():
        parameter.data = tensors[name].clone()


def _inject(network: nn.Module, adapter: Adapter) -> None:
    import peft

    inside = {id(module) for layer in layers_of(network) for module in layer.modules()}
    matrices = {
        name: module
        for name, module in network.named_modules()
        if id(module) in inside and isinstance(module, nn.Linear | Conv1D)
    }
    feed_forward = [name for name in matrices if re.search(_FEED_FORWARD, name)]
    targets = (
        list(matrices)
        if adapter.kind == "lora"
        else feed_forward and feed_forward + [n for n in matrices if re.search(_KEYS_AND_VALUES, n)]
    )
    if not targets:
        raise FlagpromptError(f"{adapter.kind} finds none of its layers in a {type(network).__name__}")
    # A regular expression of whole paths, since peft matches the names in a list as suffixes.
    shared: dict[str, Any] = {
        "target_modules": "|".join(map(re.escape, targets)),
        "fan_in_fan_out": isinstance(matrices[targets[0]], Conv1D),
    }
    if adapter.kind == "lora":
        config: Any = peft.LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, **shared)  # type: ignore[arg-type]
    else:
        config = peft.IA3Config(feedforward_modules="|".join(map(re.escape, feed_forward)), **shared)
    peft.inject_adapter_in_model(config, network)


def _add_soft_prompt(network: Any, length: int) -> None:
    """P-tuning (Liu et al., 2021): a small network gives a soft prompt, which negative token ids look up."""
    import peft

    words = network.get_input_embeddings().weight
    config = peft.PromptEncoderConfig(
        num_virtual_tokens=length,
        token_dim=words.shape[1],
        num_transformer_submodules=1,
        encoder_hidden_size=_PROMPT_ENCODER_WIDTH,
    )
    network.soft_prompt = peft.PromptEncoder(config)
    for table in list(network.modules()):
        if isinstance(table, nn.Embedding) and table.weight is words:
            table.forward = _WithSoftPrompt(table, network.soft_prompt, length)  # type: ignore[assignment]


class _WithSoftPrompt:
    """An embedding layer's `forward`, from [rows, columns] ids to [rows, columns, width]."""

    def __init__(self, table: nn.Embedding, encoder: nn.Module, length: int) -> None:
        self.table, self.encoder, self.length = table, encoder, length

    def __call__(self, ids: Tensor) -> Tensor:
        words = type(self.table).forward(self.table, ids.clamp(min=0))
        prompt = self.encoder(torch.arange(self.length, device=ids.device)).to(words.dtype)
        return torch.where(ids[..., None] < 0, functional.embedding((-1 - ids).clamp(min=0), prompt), words)
