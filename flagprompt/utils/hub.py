"""Finds a model's files in a folder, in the hub's cache or on the hub. A complete cache is used with no request."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flagprompt.errors import FlagpromptError, first_line, located
from flagprompt.utils.dry_run import is_dry_run
from flagprompt.utils.encoder_config import MODULES_FILE, list_modules, network_folder

# In order of preference: the single file, then the index of its shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.spm")
_SECONDS_TO_ANSWER, _MOST_SECONDS = 10, 86_400


class Source(NamedTuple):
    """Where a model came from, and where its files are."""

    name: str
    revision: str | None  # the hub's commit; None for a folder
    folder: Path


def split_revision(name: str | Path, revision: str | None = None) -> tuple[str, str | None]:
    """A model's name and its revision, which is given apart or written as NAME@REVISION. No hub name has that sign."""
    bare, sign, written = str(name).partition("@")
    if not sign or Path(name).expanduser().is_dir():
        bare = str(name)
    elif revision in (None, written):
        revision = written
    else:
        raise FlagpromptError(f"it names the revision {written}, and the option names {revision}; give only one")
    # The cache takes it as a path.
    if revision is not None and (not re.fullmatch(r"[^\s/\\:]+(/[^\s/\\:]+)*", revision) or ".." in revision):
        raise FlagpromptError(f"{revision!r} is no revision; give a branch, a tag or a commit")
    return bare, revision


def pinned(name: str | Path | None, revision: str | None) -> str | Path | None:
    """The name with its revision written in, so that all that loads it by name gets that revision."""
    if revision is None:
        return name
    if name is None:
        raise FlagpromptError("--revision goes with --model; to pin another model, name it as NAME@REVISION")
    with located(name):
        return "@".join(map(str, split_revision(name, revision)))


def fetch(name: str | Path, revision: str | None = None, weights: bool = True, modules: bool = False) -> Source:
    """Locate a model, and download what is missing.

    Without `weights`, its config and tokenizer are enough. `modules` asks for sentence-transformers' files too, which
    plain transformers leaves out of the cache.
    """
    name, revision = split_revision(name, revision)
    path = Path(name).expanduser()
    folder = None if path.is_dir() and revision is None else _cached(name, revision)
    if folder is None and path.is_dir():
        if revision is not None:
            raise FlagpromptError(f"it is a folder, which has no revision {revision}")
        return Source(name, None, path.resolve())
    weights = weights and not is_dry_run()
    if folder is None or not _is_complete(network_folder(folder), weights):
        folder = _download(name, revision, weights, "it is not a folder, is not in the cache, and")
    elif modules and not _has_modules(folder):
        lack = f"the cache lacks its {MODULES_FILE} or its modules, which say how it pools a text, and they"
        folder = _download(name, folder.name, weights, lack)
    return Source(name, folder.name, folder)


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights. Shards may be missing."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            if not name.endswith(".json"):
                return [folder / name]
            try:
                shards = json.loads((folder / name).read_bytes())["weight_map"].values()
                return [folder / shard for shard in sorted(set(shards))]
            except ValueError, LookupError, TypeError, AttributeError:
                raise FlagpromptError(f"its {name} is damaged") from None
    return []


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        found = [try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", MODULES_FILE)]
    except HFValidationError:
        if Path(name).expanduser().is_dir():
            return None
        raise FlagpromptError("there is no such folder") from None
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def _is_complete(folder: Path, weights: bool) -> bool:
    files = weight_files(folder)
    has_weights = bool(files) and all(file.is_file() for file in files)
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES) and (has_weights or not weights)


def _has_modules(snapshot: Path) -> bool:
    if not (snapshot / MODULES_FILE).is_file():
        return _absence_mark(snapshot).is_file()
    return all(
        (snapshot / module.path / "config.json").is_file()
        and (not module.has_weights or weight_files(snapshot / module.path))
        for module in list_modules(snapshot)
        if module.has_weights or module.kind == "Pooling"
    )


def _absence_mark(snapshot: Path) -> Path:
    """Where the hub's cache notes that a commit has no `modules.json`, so that nobody has to ask again."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / MODULES_FILE


def bound_timeout() -> None:
    """Some mirrors have users set HF_HUB_ETAG_TIMEOUT to decades, which overflows as the hub's client connects."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MOST_SECONDS)


def _download(name: str, revision: str | None, weights: bool, lack: str) -> Path:
    """Download only the files that are needed. `lack` opens the error message if that fails."""
    from huggingface_hub import HfApi, snapshot_download

    bound_timeout()
    try:
        listed = HfApi().model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER).siblings or []
        files = [file.rfilename for file in listed]
        folder = Path(str(snapshot_download(name, revision=revision, allow_patterns=_wanted(files, "", weights))))
        subfolders = [module.path for module in list_modules(folder) if module.path]
        if wanted := [file for subfolder in subfolders for file in _wanted(files, subfolder, weights)]:
            snapshot_download(name, revision=folder.name, allow_patterns=wanted)
    except FlagpromptError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise FlagpromptError(_explained(name, error, lack)) from None
    if MODULES_FILE not in files:
        with suppress(OSError):  # a shared cache may be read-only
            _absence_mark(folder).parent.mkdir(parents=True, exist_ok=True)
            _absence_mark(folder).touch()
    return folder


def _wanted(files: Collection[str], subfolder: str, weights: bool) -> list[str]:
    """A subfolder's small files, and its weights in one format, safetensors if it has them."""
    names = {file: PurePosixPath(file).name for file in files if PurePosixPath(file).parent == PurePosixPath(subfolder)}
    patterns = list(_SMALL_FILES)
    if weights:
        is_safe = any(fnmatch(name, "model*.safetensors") for name in names.values())
        patterns.append("model*.safetensors" if is_safe else "pytorch_model*.bin")
    return [file for file, name in names.items() if any(fnmatch(name, pattern) for pattern in patterns)]


def _explained(name: str, error: Exception, lack: str) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"it is gated: accept its terms at https://huggingface.co/{name}, then {log_in}"
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"the hub has no such revision of it; its branches and tags are at https://huggingface.co/{name}"
    message = f"{lack} can't be had from the hub"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return f"{message}, which shows no such model; check the name, or if it is private, {log_in}"
    if any(getattr(getattr(cause, "response", None), "status_code", None) in (401, 403) for cause in causes):
        return f"{message} ({first_line(error)}); if it is gated, accept its terms on its page, then {log_in}"
    return f"{message} ({first_line(error)})"
