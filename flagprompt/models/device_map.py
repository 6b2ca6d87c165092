"""Spreads a frozen network over the GPUs, host memory and the disk, with transformers' `device_map`.

transformers plans the map, and accelerate's hooks carry it out, as in `from_pretrained`. Here that happens after
loading, when the weights are only memory-mapped, so that the hooks wrap the fast paths and any adapter. The blocks that
are mapped to the disk are read from the checkpoint's own files, so nothing is written.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from flagprompt.errors import FlagpromptError, listing
from flagprompt.models.activations import layers_of
from flagprompt.models.adapters import trained_parameters
from flagprompt.models.frozen_weights import convert, quantize
from flagprompt.models.loading import quietly
from flagprompt.models.mapped_pages import MappedPages
from flagprompt.models.quantization import NF4_BYTES, is_quantized, quantizable
from flagprompt.utils.reporting import counted, log

Place = int | str  # a GPU's number, "cpu" or "disk"
Limits = tuple[tuple[Place, int], ...]  # the bytes of weights that each device may hold

_SHARE_FOR_WEIGHTS = 0.9  # of a device's free memory; the rest is for activations


def read_limits(entries: Sequence[str]) -> Limits:
    """Entries such as `0=20GiB` and `cpu=60GB`, with the GPUs first."""
    from accelerate.utils import convert_file_size_to_int

    limits: dict[Place, int] = {}
    for entry in entries:
        name, _, size = map(str.strip, entry.partition("="))
        try:
            place: Place = name if name == "cpu" else int(name.removeprefix("cuda:"))
            size_in_bytes = convert_file_size_to_int(size)
        except ValueError:
            raise FlagpromptError(
                f"write each max_memory as DEVICE=SIZE, such as 0=20GiB or cpu=60GiB, not {entry!r}"
            ) from None
        if place in limits:
            raise FlagpromptError(f"max_memory gives the device {name} twice")
        limits[place] = size_in_bytes
    return tuple(sorted(limits.items(), key=lambda pair: math.inf if pair[0] == "cpu" else int(pair[0])))


def spread(
    network: Any, dtypes: dict[Tensor, torch.dtype], in_nf4: bool, main: torch.device, strategy: str, limits: Limits
) -> None:
    """Place each block by the map, and all else on the `main` device, where the scores are read."""
    from accelerate import dispatch_model

    inside = set(layers_of(network))
    blocks = {name: module for name, module in network.named_modules() if module in inside}
    home: Place = "cpu" if main.type == "cpu" else main.index
    places = _plan(network, blocks, _sizes(network, dtypes, in_nf4), home, strategy, dict(limits) or _free(main))
    shares = Counter(places.values()).items()
    log.info("device map: %s", listing(f"{counted(n, 'block')} on {_shown(place)}" for place, n in shares))
    offloaded = {name for name, place in places.items() if place in ("cpu", "disk") and place != home}
    if in_nf4 and offloaded:
        raise FlagpromptError(
            f"in nf4, {len(offloaded)} of its {len(blocks)} blocks don't fit, and nf4 weights can't be offloaded; "
            "raise max_memory, or leave out the quantization"
        )
    trained = trained_parameters(network)

    def device_of(path: str) -> torch.device | None:
        place = next((place for name, place in places.items() if f"{path}.".startswith(f"{name}.")), home)
        if place == "disk":
            return torch.device("cpu") if path in trained or path not in stored else None
        return torch.device("cpu") if place == "cpu" else torch.device(main.type, int(place))

    stored = {path: each for name in offloaded for path, each in blocks[name].named_parameters(name)}
    if in_nf4:
        quantize(network, device_of)
    convert(network, dtypes, device_of)
    if set(places.values()) <= {home}:
        return
    weights = _Offloaded({path: each.data for path, each in stored.items()})
    for path, parameter in stored.items():
        if device_of(path) is None:  # accelerate gives what it reads the dtype of the parameter that it replaces
            parameter.data = _stand_in(parameter.shape, dtypes.get(parameter, torch.float32))
    dispatch_model(
        network,
        dict.fromkeys(_outside(network, blocks), home) | places,
        main_device=home,
        state_dict=weights,
        offload_index={},
        skip_keys=network._skip_keys_device_placement,
        # A whole block is read at once, since a layer may use its children's weights without calling them.
        preload_module_classes=sorted({type(block).__name__ for block in inside}),
    )


def _free(main: torch.device) -> dict[Place, int]:
    from accelerate.utils import get_max_memory

    gpus = {place: int(size) for place, size in get_max_memory().items() if main.type == "cuda" and place != "cpu"}
    free: dict[Place, int] = gpus | {"cpu": psutil.virtual_memory().available}
    return {place: int(_SHARE_FOR_WEIGHTS * size) for place, size in free.items()}


def _sizes(network: Any, dtypes: dict[Tensor, torch.dtype], in_nf4: bool) -> dict[Tensor, int]:
    """The bytes that each parameter will take."""
    sizes = {each: each.numel() * dtypes.get(each, torch.float32).itemsize for each in network.parameters()}
    if saved := [each for each in sizes if is_quantized(each)]:
        return sizes | {each: int(2 * each.nbytes * NF4_BYTES) for each in saved}
    matrices = [network.get_submodule(name).weight for name in quantizable(network)] if in_nf4 else []
    return sizes | {each: int(each.numel() * NF4_BYTES) for each in matrices}


def _plan(
    network: Any,
    blocks: Mapping[str, nn.Module],
    sizes: Mapping[Tensor, int],
    home: Place,
    strategy: str,
    limits: dict[Place, int],
) -> dict[str, Place]:
    """Each block's place. transformers plans for an outline of the network, whose blocks have their final sizes."""
    from transformers.integrations.accelerate import _get_device_map

    if not blocks:
        raise FlagpromptError(f"a {type(network).__name__} has no blocks that a device map could spread")
    block_sizes = [sum(sizes[each] for each in block.parameters()) for block in blocks.values()]
    rest = sum(sizes.values()) - sum(block_sizes)
    if rest > limits[home]:
        raise FlagpromptError(
            f"its embeddings and output layer stay on {_shown(home)}, and need {math.ceil(rest / 2**20):,} MiB there; "
            "raise max_memory"
        )
    with quietly():
        planned = _get_device_map(_Outline(block_sizes), strategy, limits | {home: limits[home] - rest}, None)
    return {name: planned.get(str(index), planned.get("")) for index, name in enumerate(blocks)}


class _Outline(nn.Module):
    _no_split_modules = ("ParameterList",)
    _no_placement_params = None

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.all_tied_weights_keys: dict[str, str] = {}
        for index, size in enumerate(sizes):
            weights = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
            self.add_module(str(index), nn.ParameterList([weights]))


def _outside(module: nn.Module, blocks: Mapping[str, nn.Module], path: str = "") -> Iterator[str]:
    """The paths of the largest parts of a network that hold no block."""
    yield from (
        f"{path}{name}" for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers("", False)]
    )
    for name, child in module.named_children():
        if any(block.startswith(f"{path}{name}.") for block in blocks):
            yield from _outside(child, blocks, f"{path}{name}.")
        elif f"{path}{name}" not in blocks:
            yield f"{path}{name}"


def _stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype).expand(shape)


def _shown(place: Place) -> str:
    return {"cpu": "the CPU", "disk": "the disk"}.get(str(place), f"GPU {place}")


class _Offloaded(Mapping[str, Tensor]):
    """The offloaded weights. One that lies in a file takes memory only while its block runs."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self._pages = tensors, MappedPages()

    def __getitem__(self, path: str) -> Tensor:
        stored = self._tensors[path]
        if not self._pages.holds(stored):
            return stored
        copy = stored.clone()
        self._pages.release(stored)
        return copy

    def __contains__(self, path: object) -> bool:
        return path in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
