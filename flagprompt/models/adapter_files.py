"""An adapter's folder, in peft's own layout. Its config is written for other programs, and is never read here."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from flagprompt.errors import FlagpromptError
from flagprompt.utils.hub import Source

PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# What peft has no place for: a prompt inside the input, and a soft verbalizer. Formats 1 and 2 have everything here.
OWN_FILE = "adapter.safetensors"

_PREFIX = "base_model.model."  # the path of a network inside a PeftModel
_ADAPTER_TENSOR = r"\.(lora_A|lora_B|ia3_l)"


def tensor_files(folder: Path) -> list[Path]:
    return [folder / name for name in (PEFT_FILE, OWN_FILE) if (folder / name).is_file()]


def write_adapter(
    folder: Path, tensors: Mapping[str, Tensor], config: Any, base: Source, added: Collection[str]
) -> None:
    """Write the trained tensors, which go by their names in the network.

    P-tuning has no peft `config`. `added` names the network's modules that peft doesn't know.
    """
    folder.mkdir()
    own = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
    if config is not None:
        known = {name: own.pop(name) for name in list(own) if name.partition(".")[0] not in added}
        renamed = {_PREFIX + re.sub(rf"{_ADAPTER_TENSOR}\.default", r".\1", name): known[name] for name in known}
        save_file(renamed, folder / PEFT_FILE, {"format": "pt"})
        settings = config.to_dict() | {"inference_mode": True, "revision": base.revision}
        settings["base_model_name_or_path"] = base.name if base.revision else str(base.folder)
        (folder / PEFT_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n")
    if own:
        save_file(own, folder / OWN_FILE)


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """The tensors that `write_adapter` was given."""
    tensors: dict[str, Tensor] = {}
    for path in tensor_files(folder) or [folder / PEFT_FILE]:
        try:
            found = load_file(path)
        except OSError, SafetensorError:
            raise FlagpromptError(f"{path} is missing or damaged") from None
        for name, tensor in found.items():
            own = re.sub(_ADAPTER_TENSOR, r".\1.default", name.removeprefix(_PREFIX))
            tensors[own if path.name == PEFT_FILE else name] = tensor.clone()
    return tensors


def adapted_layers(tensors: Mapping[str, Tensor]) -> set[str]:
    """The paths of the layers that these tensors adapt."""
    return {name[: found.start()] for name in tensors if (found := re.search(_ADAPTER_TENSOR, name))}
