"""Whether a launcher or a scheduler started this process as one rank of a job, and whether a call takes part in it.

The job may be another program's, whose other ranks never make the same call. So a call works alone unless it is
inside `joining`, as commands, experiments and the Trainer are, or its options ask for ranks.
"""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from flagprompt.errors import FlagpromptError
from flagprompt.options import ScoringOptions

# The variables with the rank, the number of ranks and the rank on its node.
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_SCHEDULERS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)

_takes_part: ContextVar[bool | None] = ContextVar("takes_part", default=None)  # None until a call decides
_failures: set[type[BaseException]] = set()


class Launch(NamedTuple):
    """This process's rank in the job, the number of ranks, and its rank on its node."""

    rank: int
    size: int
    local_rank: int


def current_launch() -> Launch | None:
    """Read the launcher's environment variables. None if there is no launcher, or this call works alone."""
    if _takes_part.get() is False:
        return None
    for names in (_LAUNCHER, *_SCHEDULERS):
        rank, size, local_rank = (os.environ.get(name, "") for name in names)
        # A scheduler also sets its variables for an ordinary job of one task.
        if rank.isdigit() and size.isdigit() and (names is _LAUNCHER or int(size) > 1):
            return Launch(int(rank), int(size), int(local_rank or 0))
    return None


def is_main_rank() -> bool:
    launch = current_launch()
    return launch is None or launch.rank == 0


@contextmanager
def joining() -> Iterator[None]:
    """Calls inside are made by every rank together, unless a caller further out works alone."""
    with _deciding(_takes_part.get() is not False):
        yield


def alone() -> AbstractContextManager[None]:
    """Calls inside run as they would with no launcher."""
    return _deciding(False)


def alone_unless_asked(options: ScoringOptions) -> AbstractContextManager[None]:
    """`joining` if the caller has joined several ranks or the options ask for ranks, and else `alone`."""
    launch = current_launch()
    if launch is None and options.rank_timeout != ScoringOptions.rank_timeout:
        raise FlagpromptError("rank_timeout needs a launcher, as one process has no other ranks to wait for")
    has_joined = launch is not None and launch.size > 1 and _takes_part.get()
    return joining() if has_joined or options.asks_for_ranks else alone()


@contextmanager
def _deciding(takes_part: bool) -> Iterator[None]:
    token = _takes_part.set(takes_part)
    try:
        yield
    except BaseException as error:
        if takes_part and not (isinstance(error, SystemExit) and not error.code):
            _failures.add(type(error))
        raise
    finally:
        _takes_part.reset(token)


def has_failed() -> bool:
    """Whether this rank broke off a call that the others may still be in, or its program ends with a traceback."""
    return bool(_failures) or hasattr(sys, "last_value")


def check_launch(model_parallel_size: int, has_config: bool) -> None:
    """Raise an error if the options need other ranks than the job has. It gives the command that would start them."""
    launch = current_launch()
    if launch is None and model_parallel_size == 1 and not has_config:
        return
    if launch is not None and launch.size % model_parallel_size == 0:
        return
    program, *arguments = (word for word in sys.argv if not word.startswith("--local_rank"))
    is_command = Path(program).name == "flagprompt" or Path(program).match("flagprompt/__main__.py")
    target = ["--module", "flagprompt"] if is_command else [program]
    words = ["deepspeed", "--num_gpus", str(model_parallel_size), *target]
    if launch is not None:
        cause = f"model_parallel_size {model_parallel_size} doesn't divide the number of ranks, {launch.size}"
    else:
        cause = f"{'model parallelism' if model_parallel_size > 1 else 'a DeepSpeed config'} needs a launcher"
    raise FlagpromptError(f"{cause}. Start the job with:\n  {shlex.join(words + arguments)}")
