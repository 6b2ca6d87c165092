"""Pooling and the modules after it, which turn token states into a text's embedding as in sentence-transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import load_state_dict

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.utils.encoder_config import Module, Pooling, read_json
from flagprompt.utils.hub import weight_files


def pool(states: Tensor, mask: Tensor, modes: Sequence[Pooling]) -> Tensor:
    """[rows, columns, width] to [rows, modes * width], over the tokens in `mask`. Padding is on the right."""
    return torch.cat([_pooled(states.float(), mask[..., None].float(), mode) for mode in modes], dim=1)


def _pooled(states: Tensor, mask: Tensor, mode: Pooling) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    if mode == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    total = mask.sum(1).clamp(min=1e-9)
    return (states * mask).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Settings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseSettings(_Settings):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LayerNormSettings(_Settings):
    dimension: int


# Each layer's attributes have the names that its tensors are stored under.
class _Dense(nn.Module):
    def __init__(self, settings: _DenseSettings) -> None:
        super().__init__()
        widths = settings.in_features, settings.out_features
        self.linear, self.use_residual = nn.Linear(*widths, bias=settings.bias), settings.use_residual
        self.activation_function = _activation(settings.activation_function)
        is_projected = settings.use_residual and widths[0] != widths[1]
        self.residual = nn.Linear(*widths, bias=False) if is_projected else nn.Identity()

    def forward(self, embeddings: Tensor) -> Tensor:
        result = self.activation_function(self.linear(embeddings))
        return result + self.residual(embeddings) if self.use_residual else result


class _LayerNorm(nn.Module):
    def __init__(self, settings: _LayerNormSettings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.dimension)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.norm(embeddings)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings, dim=1)


def _activation(path: str) -> nn.Module:
    """Look the class up among torch's own activations, so that a config can't cause an import."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise FlagpromptError(f"its Dense module's activation_function, {path}, is not supported")
    return getattr(nn, name)()


def load_layers(folder: Path, modules: Sequence[Module], width: int | None) -> nn.Sequential:
    """The modules that follow the pooling, frozen and in fp32. `width` is that of their input, if it is known."""
    layers = nn.Sequential().eval()
    for module in modules:
        try:
            layers.append(_load_layer(folder, module).float().requires_grad_(False).eval())
            if width is not None:
                layers(torch.zeros(1, width))
        except FlagpromptError:
            raise
        except Exception as error:  # safetensors, pickle and torch each raise their own
            cause = first_line(error)
            raise FlagpromptError(f"its {module.kind} module in {module.path} can't be used: {cause}") from None
    return layers


def _load_layer(folder: Path, module: Module) -> nn.Module:
    config_file = str(Path(module.path, "config.json"))
    if not module.has_weights:
        if module.path and (folder / config_file).is_file():
            read_json(folder, config_file, _Settings)
        return _Normalize()
    with torch.device("meta"):
        if module.kind == "Dense":
            layer: nn.Module = _Dense(read_json(folder, config_file, _DenseSettings))
        else:
            layer = _LayerNorm(read_json(folder, config_file, _LayerNormSettings))
    if not (files := weight_files(folder / module.path)):
        raise FlagpromptError(f"the weights of its {module.kind} module, in {module.path}, are missing")
    layer.load_state_dict({name: each.clone() for name, each in load_state_dict(files[0]).items()}, assign=True)
    return layer
