"""Parameter-efficient fine-tuning with LoRA, IA3 or P-tuning. peft's modules are injected, with no wrapper model."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.models.activations import linear_layers_of
from flagprompt.models.adapter_files import adapted_layers
from flagprompt.models.quantization import dequantize_layer, is_quantized, peft
from flagprompt.options import Adapter

LEARNING_RATES = {"lora": 5e-4, "ia3": 5e-3, "p-tuning": 1e-3}

# IA3 scales attention's keys and values, and the input of each feed-forward's last matrix. Where one matrix gives the
# queries too, it scales all of its outputs, as peft does.
_KEYS_AND_VALUES = r"\.(key|value|[kv]|[kv]_proj|[kv]_lin|c_attn|Wqkv|qkv_proj|query_key_value)$"
_FEED_FORWARD = r"(\d\.output\.dense|ffn_output|lin2|\.wo|down_proj|mlp\.c_proj|mlp\.Wo|dense_4h_to_h|fc2)$"
_PROMPT_ENCODER_WIDTH = 128


def attach(
    adapter: Adapter, network: Any, weights: Mapping[str, Tensor], task_type: str | None, added: Collection[str]
) -> None:
    """Freeze a network and add an adapter, with these `weights` or else new ones.

    `task_type` is peft's name for the kind of network. With SEQ_CLS, the head is trained too. So are
    the modules that are named in `added`.
    """
    body = {id(each) for name, each in network.base_model.named_parameters() if "pooler" not in name}
    head = {name: each for name, each in network.named_parameters() if task_type == "SEQ_CLS" and id(each) not in body}
    for name in [name for name in head if is_quantized(head[name])]:  # a checkpoint in nf4 may have its pooler so
        dequantize_layer(network, name.removesuffix(".weight"), torch.float32)
    unfrozen = list(map(network.get_parameter, head))
    unfrozen += [parameter for name in added for parameter in network.get_submodule(name).parameters()]
    network.requires_grad_(False)
    if adapter.kind == "p-tuning":
        _add_soft_prompt(network, adapter.soft_tokens)
    else:
        config = _inject(network, adapter, adapted_layers(weights))
        # These two are set only now, for the saved config, since they would make peft wrap the head in a copy.
        config.task_type = task_type
        config.modules_to_save = sorted({re.sub(r"(.*pooler|[^.]*).*", r"\1", name, count=1) for name in head}) or None
    for parameter in unfrozen:
        parameter.requires_grad_(True)
    network.has_adapter = True
    for parameter in trained_parameters(network).values():
        parameter.data = parameter.data.float()  # a checkpoint in half precision would round them
    if weights:
        _set_weights(network, weights)


def trained_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """All that an adapter trains. A network with no adapter has none."""
    if not getattr(network, "has_adapter", False):
        return {}
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def peft_config(network: nn.Module) -> Any:
    return getattr(network, "peft_config", {}).get("default")


@torch.no_grad()
def merge(network: Any) -> None:
    """Fold LoRA or IA3 into plain layers. Each is computed in fp32, and rounded once to the checkpoint's dtype."""
    dtype = network.get_input_embeddings().weight.dtype
    for name, module in list(network.named_modules()):
        if hasattr(module, "base_layer"):
            if is_quantized(module.base_layer.weight):
                dequantize_layer(module, "base_layer", torch.float32)
            module.fan_in_fan_out = isinstance(module.base_layer, Conv1D)
            module.float().merge()
            network.set_submodule(name, module.base_layer.to(dtype))
    for name in [name for name, each in network.named_parameters() if is_quantized(each)]:
        dequantize_layer(network, name.removesuffix(".weight"), dtype)
    # transformers saves a network by what these say of it.
    for name in ("peft_config", "has_adapter", "hf_quantizer", "is_quantized", "quantization_method"):
        vars(network).pop(name, None)
    vars(network.config).pop("quantization_config", None)
    network.requires_grad_(True)


def _set_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    shapes = [{name: each.shape for name, each in named.items()} for named in (weights, trained_parameters(network))]
    if shapes[0] != shapes[1]:
        raise FlagpromptError("its adapter's files don't have the tensors that the adapter needs")
    for name, weight in weights.items():
        parent, _, attribute = name.rpartition(".")
        # A parameter is handed over as it is, since an optimizer may hold it.
        parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.float())
        network.get_submodule(parent).register_parameter(attribute, parameter)


def _inject(network: nn.Module, adapter: Adapter, saved: Collection[str]) -> Any:
    """Wrap the adapter's layers, and return its peft config. A saved adapter keeps the layers that it was given."""
    layers = {name: each for name, each in network.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    targets = [name for name in layers if name in saved] or _targets(adapter, list(linear_layers_of(network)))
    if not targets:
        raise FlagpromptError(f"{adapter.kind} finds none of its layers in a {type(network).__name__}")
    shared = {"fan_in_fan_out": isinstance(layers[targets[0]], Conv1D)}
    if adapter.kind == "lora":
        sizes = {"r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
        config = peft().LoraConfig(target_modules=_selector(targets, network), **sizes, **shared)
    else:
        feed_forward = [name for name in targets if re.search(_FEED_FORWARD, name)]
        config = peft().IA3Config(target_modules=_regex(targets), feedforward_modules=_regex(feed_forward), **shared)
    peft().inject_adapter_in_model(config, network)
    for name in targets:
        # Autocast settles the dtype. peft would widen each input to fp32, only for it to be narrowed again.
        network.get_submodule(name).cast_input_dtype_enabled = False  # type: ignore[assignment]
    return peft_config(network)


def _targets(adapter: Adapter, matrices: list[str]) -> list[str]:
    if adapter.kind == "ia3":
        feed_forward = [name for name in matrices if re.search(_FEED_FORWARD, name)]
        return feed_forward and feed_forward + [name for name in matrices if re.search(_KEYS_AND_VALUES, name)]
    for ending in adapter.targets:
        if not _ending_in([ending], matrices):
            raise unknown("LoRA target", ending, dict.fromkeys(re.split(r"\.\d+\.", name)[-1] for name in matrices))
    return _ending_in(adapter.targets, matrices) if adapter.targets else matrices


def _ending_in(endings: Collection[str], paths: Collection[str]) -> list[str]:
    return [path for path in paths if f".{path}".endswith(tuple(f".{ending}" for ending in endings))]


def _selector(targets: list[str], network: nn.Module) -> list[str] | str:
    """The layers' own names, as most programs expect, unless peft would match other modules with those too."""
    names = sorted({target.rpartition(".")[2] for target in targets})
    is_exact = set(_ending_in(names, [path for path, _ in network.named_modules()])) == set(targets)
    return names if is_exact else _regex(targets)


def _regex(paths: list[str]) -> str:
    return "|".join(map(re.escape, paths))


def _add_soft_prompt(network: Any, length: int) -> None:
    """P-tuning (Liu et al., 2021): a small network gives a soft prompt, which negative token ids look up."""
    words = network.get_input_embeddings().weight
    config = peft().PromptEncoderConfig(
        num_virtual_tokens=length,
        token_dim=words.shape[1],
        num_transformer_submodules=1,
        encoder_hidden_size=_PROMPT_ENCODER_WIDTH,
    )
    network.soft_prompt = peft().PromptEncoder(config)
    for table in list(network.modules()):
        if isinstance(table, nn.Embedding) and table.weight is words:
            table.forward = _WithSoftPrompt(table, network.soft_prompt, length)  # type: ignore[assignment]


class _WithSoftPrompt:
    """An embedding layer's `forward`, from [rows, columns] ids to [rows, columns, width]."""

    def __init__(self, table: nn.Embedding, encoder: Any, length: int) -> None:
        self.table, self.encoder, self.length = table, encoder, length

    def __call__(self, ids: Tensor) -> Tensor:
        words = type(self.table).forward(self.table, ids.clamp(min=0)).to(self.encoder.embedding.weight.dtype)
        prompt = self.encoder(torch.arange(self.length, device=ids.device)).to(words.dtype)
        return torch.where(ids[..., None] < 0, functional.embedding((-1 - ids).clamp(min=0), prompt), words)
