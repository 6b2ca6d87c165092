"""Cache keys: hashes of all that decides a result. In their parts, None stands for what can't be known."""

import inspect
import platform
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flagprompt.errors import FlagpromptError
from flagprompt.methods import Method
from flagprompt.methods.auto import candidates
from flagprompt.models import Hardware
from flagprompt.models.checksums import fingerprint
from flagprompt.options import ScoringOptions
from flagprompt.tasks import Example
from flagprompt.training.settings import digest
from flagprompt.utils.hub import fetch
from flagprompt.utils.identity import identity
from flagprompt.utils.launch import current_launch

_LIBRARIES = (
    "bitsandbytes deepspeed numpy peft py3langid scikit-learn scipy sentencepiece tokenizers torch transformers"
)
_REPORTING = ("experiments/reports.py", "experiments/summary.py", "experiments/markup.py", "*/plots.py", "cli/*.py")


class Key(NamedTuple):
    """A cache key in two parts, so that a shard knows another's cells even if their machines differ."""

    work: str  # a hash of the code, models, rows and options
    machine: str  # a hash of the hardware, or a random one if anything can't be known, so that nothing is reused

    @classmethod
    def of(cls, work: Any, hardware: Any, is_certain: bool = True) -> Key:
        return cls(digest(work), digest(hardware)[:8] if is_certain else secrets.token_hex(4))

    def __str__(self) -> str:
        return self.work + self.machine


@cache
def own_code() -> str:
    """A hash of this package's code, less its commands and reports, and of Python's and the libraries' versions."""
    root = Path(__file__).parents[1]
    files = sorted(path for path in root.rglob("*.py") if not any(map(path.match, _REPORTING)))
    return digest([platform.python_version(), [*map(_version, _LIBRARIES.split())], [*map(fingerprint, files)]])


def method_hash(method: Method) -> str | None:
    """A hash of a user's method, all that it refers to, and its file, whose other lines may patch libraries."""
    function: Any = method.func if isinstance(method, partial) else method
    source = None
    with suppress(OSError, TypeError):  # code typed into a prompt has no file
        source = sha256(Path(inspect.getfile(function)).read_bytes()).hexdigest()
    return (known := identity(method, may_read=False)) and digest([known, source])


def rows_hash(rows: Sequence[Example] | None) -> str:
    return digest([(dict(row.fields), row.label, row.choices, row.group) for row in rows or []])


def weights_of(name: str) -> str | None:
    """A model's revision on the hub, found with no download of weights, or a hash of its folder."""
    try:
        source = fetch(name, weights=False)
        return source.revision or fingerprint(source.folder)
    except FlagpromptError, OSError:
        return None


def default_auto_models() -> list[str]:
    """The models among which auto picks when none is named."""
    english = [candidates.LANGUAGE_MODEL, candidates.ENCODER, candidates.SMALL_ENCODER, candidates.STUDENT_ENCODER]
    return [*english, candidates.MULTILINGUAL_ENCODER, candidates.MULTILINGUAL_LANGUAGE_MODEL]


def hardware_of(options: ScoringOptions) -> str | None:
    """What the options come to here: the kind of device, the precision and the number of ranks."""
    try:
        hardware = Hardware.choose(options)
    except FlagpromptError:  # a dry run may be made away from the machines that are meant
        return None
    device, launch = hardware.device, current_launch()
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"
    return f"{launch.size if launch else 1} x {kind}, {hardware.precision}"


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
