"""Where a model runs, and in which precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch

from flagprompt.errors import FlagpromptError
from flagprompt.options import ScoringOptions

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str  # never "auto"

    @classmethod
    def choose(cls, options: ScoringOptions) -> Self:
        device = _find_device(options.device)
        if options.precision == "fp16" and device.type == "cpu":
            raise FlagpromptError("fp16 needs a GPU; on a CPU use the precision bf16, fp32 or auto")
        if options.precision != "auto":
            return cls(device, options.precision)
        return cls(device, "bf16" if has_bf16(device) else "fp32")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        """Matrix products run in the lower precision. Residual sums and norms stay in fp32."""
        if self.precision == "fp32":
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
    if (device.index or 0) >= count:
        raise FlagpromptError(f"there is no device {name!r}: this machine has {count} of type {device.type}")
    return torch.device(device.type, device.index or 0)
