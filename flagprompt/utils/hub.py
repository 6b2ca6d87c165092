"""Finds a model's files: in a folder, in the cache with no wait for the network, or on the hub."""

import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from flagprompt.errors import FlagpromptError, first_line

# In order of preference: the single file, then the index of its shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.spm")
POOLING_FILE = "1_Pooling/config.json"  # where sentence-transformers says how states become an embedding
_SECONDS_TO_ANSWER = 10


class Source(NamedTuple):
    name: str
    revision: str | None  # the hub's commit; None for a folder
    folder: Path


def fetch(name: str | Path, revision: str | None = None, weights: bool = True) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        return Source(str(name), None, path.resolve())

    from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(str(name), "config.json", revision=revision)
    except HFValidationError:
        raise FlagpromptError("there is no such folder") from None
    folder = Path(config).parent if isinstance(config, str) else None
    if folder is None or not _is_complete(folder, weights):
        try:
            listed = HfApi().model_info(str(name), revision=revision, timeout=_SECONDS_TO_ANSWER).siblings or []
            wanted = _wanted([file.rfilename for file in listed], weights)
            folder = Path(str(snapshot_download(str(name), revision=revision, allow_patterns=wanted)))
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            raise FlagpromptError(
                f"it is not a folder, is not in the cache, and can't be had from the hub ({first_line(error)})"
            ) from None
    return Source(str(name), folder.name, folder)


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights. Shards may be missing."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            if not name.endswith(".json"):
                return [folder / name]
            try:
                shards = json.loads((folder / name).read_bytes())["weight_map"].values()
                return [folder / shard for shard in sorted(set(shards))]
            except (ValueError, LookupError, TypeError, AttributeError):
                raise FlagpromptError(f"its {name} is damaged") from None
    return []


def _is_complete(folder: Path, weights: bool) -> bool:
    files = weight_files(folder)
    has_weights = bool(files) and all(file.is_file() for file in files)
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES) and (has_weights or not weights)


def _wanted(files: Collection[str], weights: bool) -> list[str]:
    patterns = list(_SMALL_FILES)
    if weights:
        is_safe = any(fnmatch(file, "model*.safetensors") for file in files)
        patterns.append("model*.safetensors" if is_safe else "pytorch_model*.bin")
    top = [file for file in files if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns)]
    return top + [POOLING_FILE] * (POOLING_FILE in files)
