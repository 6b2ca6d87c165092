"""Where a model runs, and in which precision."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch

from flagprompt.errors import FlagpromptError
from flagprompt.models import frozen_weights
from flagprompt.models.device_map import Limits, read_limits, spread
from flagprompt.models.fastpaths.onednn import has_onednn
from flagprompt.models.quantization import bitsandbytes, is_quantized
from flagprompt.options import ScoringOptions
from flagprompt.utils.launch import alone_unless_asked, check_launch, current_launch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}


@dataclass(frozen=True)
class Hardware:
    """A device, a precision and a way to hold frozen weights, which are known to work together."""

    device: torch.device  # with a device map, the one that has the inputs and the scores
    precision: str  # never "auto"
    quantization: str | None = None  # "nf4" or "none". With None, the weights are used as they are stored
    device_map: str | None = None
    max_memory: Limits = ()

    @classmethod
    def choose(cls, options: ScoringOptions) -> Self:
        """Resolve `auto` in the options, and refuse what this machine can't run."""
        with alone_unless_asked(options):
            check_launch(options.model_parallel_size or 1, options.deepspeed_config is not None)
            device, is_rank = _find_device(options.device), current_launch() is not None
        limits = read_limits(options.max_memory)
        if options.device_map is not None:
            device = _first_mapped_device(options, device, limits, is_rank)
        elif limits:
            raise FlagpromptError("max_memory goes with a device_map")
        if options.precision == "fp16" and device.type == "cpu":
            raise FlagpromptError("fp16 needs a GPU; on a CPU, set the precision option to fp32 or bf16")
        if options.precision == "int8" and (not has_onednn(device) or is_rank):
            raise FlagpromptError("int8 runs in one process, on an x86 CPU; set the device to cpu, or use bf16")
        if options.precision == "int8" and (options.quantization == "nf4" or options.device_map):
            raise FlagpromptError("the precision int8 keeps the full weights in memory; leave it out, or use bf16")
        if options.quantization == "nf4":
            bitsandbytes()
        usual = "bf16" if has_bf16(device) else "fp32"
        precision = usual if options.precision == "auto" else options.precision
        return cls(device, precision, options.quantization, options.device_map, limits)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype for autocast. It is fp32 for int8, where activations are quantized inside each linear layer."""
        return _DTYPES[self.precision]

    @property
    def rebuilds_network(self) -> bool:
        """Whether `place` replaces or hooks modules, so that a network must come fresh from its files."""
        return self.quantization == "nf4" or self.device_map is not None

    def place(self, network: Any, narrow: bool) -> None:
        """Move a network here in fp32, or if `narrow`, with its frozen weights in this precision or in nf4."""
        dtypes = frozen_weights.narrow_dtypes(network, self.dtype) if narrow else {}
        if self.device_map is not None:
            spread(network, dtypes, self._is_in_nf4(network), self.device, self.device_map, self.max_memory)
            return
        self.quantize(network)
        frozen_weights.convert(network, dtypes, lambda _: self.device)

    def quantize(self, network: Any) -> None:
        """Put the matrices that are to be in nf4, if any, on this device."""
        if self._is_in_nf4(network):
            frozen_weights.quantize(network, lambda _: self.device)

    def _is_in_nf4(self, network: Any) -> bool:
        return self.quantization == "nf4" or any(map(is_quantized, network.parameters()))

    def autocast(self) -> AbstractContextManager[Any]:
        """Matrix products run in the lower precision. Residual sums and norms stay in fp32."""
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)


def _first_mapped_device(options: ScoringOptions, device: torch.device, limits: Limits, is_rank: bool) -> torch.device:
    if is_rank:
        raise FlagpromptError("a device_map is for one process; on ranks, use model_parallel_size or ZeRO stage 3")
    if options.device not in ("auto", "cpu", "cuda"):
        raise FlagpromptError("with a device_map, the device is cpu or cuda; name the GPUs to use in max_memory")
    named = [_find_device(f"cuda:{place}") for place, _ in limits if place != "cpu"]
    if limits and options.device == ("cpu" if named else "cuda"):
        raise FlagpromptError(f"max_memory names {'a' if named else 'no'} GPU, but the device is {options.device}")
    return named[0] if named else torch.device("cpu") if limits or device.type != "cuda" else device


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
