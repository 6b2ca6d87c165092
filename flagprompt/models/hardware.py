"""Where a model runs, and in which precision."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError
from flagprompt.models.fastpaths.onednn import has_onednn
from flagprompt.options import ScoringOptions
from flagprompt.utils.launch import alone_unless_asked, check_launch, current_launch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}


@dataclass(frozen=True)
class Hardware:
    """A device and a precision that are known to work together."""

    device: torch.device
    precision: str  # never "auto"

    @classmethod
    def choose(cls, options: ScoringOptions) -> Self:
        """Resolve `auto` in the options, and refuse what this machine can't run."""
        with alone_unless_asked(options):
            check_launch(options.model_parallel_size or 1, options.deepspeed_config is not None)
            device, is_rank = _find_device(options.device), current_launch() is not None
        if options.precision == "fp16" and device.type == "cpu":
            raise FlagpromptError("fp16 needs a GPU; on a CPU, set the precision option to fp32 or bf16")
        if options.precision == "int8" and (not has_onednn(device) or is_rank):
            raise FlagpromptError("int8 runs in one process, on an x86 CPU; set the device to cpu, or use bf16")
        if options.precision != "auto":
            return cls(device, options.precision)
        return cls(device, "bf16" if has_bf16(device) else "fp32")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype for autocast. It is fp32 for int8, where activations are quantized inside each linear layer."""
        return _DTYPES[self.precision]

    def place(self, network: Any, narrow: bool) -> None:
        """Move a network here in fp32, but with its layers' matrices in this precision if `narrow`.

        Autocast would give the same numbers from fp32 matrices, but cast them on every call.
        """
        output_layer = network.get_output_embeddings()
        for module in network.modules():
            is_matrix = isinstance(module, torch.nn.Linear | Conv1D) and module is not output_layer
            dtype = self.dtype if narrow and is_matrix else torch.float32
            for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                tensor.data = tensor.data.to(self.device, dtype if tensor.is_floating_point() else None)

    def autocast(self) -> AbstractContextManager[Any]:
        """Matrix products run in the lower precision. Residual sums and norms stay in fp32."""
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise FlagpromptError(f"unknown device {name!r}; expected cpu, cuda, cuda:N or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (launch := current_launch()) is not None and launch.size > 1:
        if device.index is not None:
            raise FlagpromptError(f"each rank takes its own device, so give {device.type}, not {name}")
        # A scheduler may show each rank only its own GPU.
        is_bound = count == 1 and "LOCAL_WORLD_SIZE" not in os.environ and "LOCAL_SIZE" not in os.environ
        device = torch.device(device.type, 0 if is_bound else launch.local_rank)
    if (device.index or 0) >= count:
        raise FlagpromptError(f"there is no device {str(device)!r}: this machine has {count} of type {device.type}")
    return torch.device(device.type, device.index or 0)
