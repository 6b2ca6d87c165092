"""Loads and saves transformers' configs and networks quietly, and reports what a checkpoint lacks."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import reduce
from logging import Logger
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers import modeling_utils
from transformers.integrations import hub_kernels
from transformers.utils import logging

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.models.activations import linear_layers_of
from flagprompt.models.adapter_files import PEFT_CONFIG
from flagprompt.models.quantization import is_saved_in_nf4
from flagprompt.utils.dry_run import is_dry_run
from flagprompt.utils.hub import weight_files


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings and progress bars. What matters in its load report is raised as an error."""
    # `disable_progress_bar` would also turn off the hub's bars, whose settings couldn't be restored.
    with errors_only(logging.get_logger("transformers")), _replaced(logging, "_tqdm_active", False):
        yield


@contextmanager
def errors_only(logger: Logger) -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def check_files(folder: Path) -> None:
    """Refuse a folder that is not a whole checkpoint, before any weights are read."""
    if (folder / PEFT_CONFIG).is_file():  # transformers would hand it to peft, which imports what it names
        raise FlagpromptError("the folder holds a peft adapter; merge that into its model, as `export --merge` does")
    if not (folder / "config.json").is_file():
        hint = "; a run folder goes after --run" if (folder / "flagprompt.json").is_file() else ""
        raise FlagpromptError(f"the folder has no config.json{hint}")
    for file in weight_files(folder) or [folder / "model.safetensors"]:
        if not (file.is_file() or is_dry_run()):
            raise FlagpromptError(f"its weights are missing: there is no {file.name}")


def load_config(folder: Path) -> Any:
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise FlagpromptError(f"its config.json can't be loaded: {first_line(error)}") from None
    # Nothing is generated, so a cache of keys and values would only take memory.
    config.get_text_config().use_cache = False
    return config


def load_network(network_class: Any, folder: Path, config: Any) -> tuple[Any, list[str]]:
    """The network, and the names of the tensors that the checkpoint didn't supply."""
    # A config may name a repository of kernels here, which would be fetched and run.
    config._attn_implementation = config._experts_implementation = None
    config.return_dict = True
    if is_dry_run():
        with quietly(), _no_hub_kernels():
            return _weightless(network_class, config), []
    # transformers would put nf4 weights on the first GPU.
    where = {"device_map": {"": "cpu"}} if is_saved_in_nf4(config) else {}

    def read(dtype: torch.dtype) -> tuple[Any, Any]:
        return network_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # these would be code fetched from the hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **where,
        )

    try:
        with quietly(), _no_hub_kernels():
            dtype, others = _stored_dtypes(folder)
            config = _sparing_plain_layers(network_class, folder, config) if where else config
            network, report = read(dtype)
            if not _restore(network, others, report["unexpected_keys"]):
                network, report = read(reduce(torch.promote_types, (each.dtype for each in others.values()), dtype))
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # safetensors, pickle and zip each raise their own
        raise FlagpromptError(f"its weights can't be loaded: {first_line(error)}") from None
    if where:
        _finish_nf4(network)
    return network, sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])


def _weightless(network_class: Any, config: Any) -> Any:
    """A network on the meta device, whose weights have their shapes and the config's dtype, and take no memory."""
    dtype = config.dtype or torch.float32
    with torch.device("meta"):
        if hasattr(network_class, "from_config"):  # one of the Auto classes
            return network_class.from_config(config, dtype=dtype, trust_remote_code=False)
        return network_class(config).to(dtype)


def _no_hub_kernels() -> AbstractContextManager[None]:
    """With a GPU at hand, RWKV and a few others fetch a kernel as they are built. If that fails, they do without."""

    def refuse(name: str, *_: Any, **__: Any) -> NoReturn:
        raise ImportError(f"{name} is code on the hub")

    return _replaced(hub_kernels, "get_kernel", refuse)


def _sparing_plain_layers(network_class: Any, folder: Path, config: Any) -> Any:
    """An nf4 checkpoint's config, with its new or plain heads listed. transformers would make those of nf4 layers."""
    names = [name for file in weight_files(folder) for name in modeling_utils.load_state_dict(file, "meta")]
    # transformers may rename the start of a path, so layers are known by its end.
    packed = {tuple(name.split(".")[-4:-2]) for name in names if name.endswith(".weight.absmax")}
    config = deepcopy(config)
    network = _weightless(network_class, deepcopy(config))
    inside = linear_layers_of(network)
    plain = [
        name
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear) and name not in inside and tuple(name.split(".")[-2:]) not in packed
    ]
    settings = getattr(config, "quantization_config", None) or config.get_text_config(decoder=True).quantization_config
    settings["llm_int8_skip_modules"] = [*(settings.get("llm_int8_skip_modules") or ()), *plain]
    return config


def _finish_nf4(network: Any) -> None:
    """Make a network from an nf4 checkpoint like one that is quantized after loading."""
    network._weight_conversions = None  # saving would try to reverse the step that read the nf4 tensors, and fail
    vars(network).pop("is_loaded_in_4bit", None)  # peft would pick layers of another kind


def check_none_missing(missing: list[str], cause: str = "its weights are partial") -> None:
    if missing:
        raise FlagpromptError(f"{cause} ({len(missing)} tensors are missing, such as {missing[0]})")


def save_network(network: Any, folder: Path) -> None:
    # No network here is wrapped. To check, transformers would import DeepSpeed, which prints to standard output.
    unwrapped = _replaced(modeling_utils, "unwrap_model", lambda model, *_, **__: model)
    # In a host program's process group, it would write nothing except on rank 0.
    on_any_rank = _replaced(network, "should_save_on_this_rank", lambda *_: True)
    with quietly(), unwrapped, on_any_rank:
        network.save_pretrained(folder)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module or an instance for the length of a block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        if before:
            own.update(before)
        else:
            own.pop(name, None)


def _stored_dtypes(folder: Path) -> tuple[torch.dtype, dict[str, Tensor]]:
    """The dtype of most of the weights, which configs misstate, and the tensors that it would round.

    Only in their stored dtype are tensors memory-mapped, and not copied.
    """
    stored = {
        (file, name): tensor
        for file in weight_files(folder)
        for name, tensor in modeling_utils.load_state_dict(file, "meta").items()
        if tensor.is_floating_point() and ".weight." not in name  # those are nf4's scales
    }
    counts = Counter[torch.dtype]()
    for tensor in stored.values():
        counts[tensor.dtype] += tensor.numel()
    [(dtype, _)] = counts.most_common(1)
    wider = [key for key, tensor in stored.items() if torch.promote_types(dtype, tensor.dtype) != dtype]
    files = {file: modeling_utils.load_state_dict(file) for file in {file for file, _ in wider}}
    return dtype, {name: files[file][name] for file, name in wider}


def _restore(network: Any, tensors: dict[str, Tensor], unused: Collection[str]) -> bool:
    """Put tensors back in their own dtype. It fails if transformers has renamed one, so that it can't be found."""
    own, prefix = dict([*network.named_parameters(), *network.named_buffers()]), f"{network.base_model_prefix}."
    for name, tensor in tensors.items():
        found = [own[each] for each in (name, prefix + name, name.removeprefix(prefix)) if each in own]
        if not (found or name in unused or name.endswith("inv_freq")):
            return False
        if found and found[0].shape == tensor.shape:
            found[0].data = tensor
    return True
