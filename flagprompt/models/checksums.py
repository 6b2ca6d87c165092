"""Hashes a checkpoint's files, so that a stored result is never reused with another model."""

from functools import lru_cache
from hashlib import file_digest, sha256
from pathlib import Path

from flagprompt.utils.encoder_config import POOLING_FILE, SETTINGS_FILES, list_modules
from flagprompt.utils.hub import weight_files

# The files that affect the scores are listed by name, since a model's folder may also hold notes and results.
_HASHED_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab*", "merges.txt", "tekken.json", "chat_template.*", "*.model", "*.spm", "*.codes"),
    *SETTINGS_FILES,
)
# Only hashes of files this large are cached. Hashing one outlasts a clock tick, so a later write changes its mtime.
_FEWEST_CACHED_BYTES = 2**26


def files_of(folder: Path) -> list[Path]:
    """All that decides what a checkpoint computes: its weights, config, tokenizer and sentence-transformers modules."""
    folders = {folder, (folder / POOLING_FILE).parent, *(folder / module.path for module in list_modules(folder))}
    found = {path for each in folders for pattern in _HASHED_FILES for path in each.glob(pattern)}
    return sorted(path for path in found.union(*map(weight_files, folders)) if path.is_file())


def fingerprint(path: Path) -> str:
    """A hash of every byte of one file, or of a checkpoint folder's `files_of`."""
    named = {"": path} if path.is_file() else {each.relative_to(path).as_posix(): each for each in files_of(path)}
    return sha256(repr([(name, _content(file)) for name, file in named.items()]).encode()).hexdigest()[:16]


def sampled_fingerprint(folder: Path) -> str:
    """A hash of the config and of samples of the weights, as runs and checkpoints of format 1 stored it."""
    digest = sha256((folder / "config.json").read_bytes())
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _content(path: Path) -> str:
    status = path.stat()
    read = _hashed if status.st_size >= _FEWEST_CACHED_BYTES else _hashed.__wrapped__
    return read(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=256)
def _hashed(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
