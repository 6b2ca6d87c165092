"""Whether a launcher or a scheduler started this process as one rank of a job."""

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from flagprompt.errors import FlagpromptError

# The variables with the rank, the number of ranks and the rank on its node.
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_SCHEDULERS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int


def current_launch() -> Launch | None:
    for names in (_LAUNCHER, *_SCHEDULERS):
        rank, size, local_rank = (os.environ.get(name, "") for name in names)
        # A scheduler also sets its variables for an ordinary job of one task.
        if rank.isdigit() and size.isdigit() and (names is _LAUNCHER or int(size) > 1):
            return Launch(int(rank), int(size), int(local_rank or 0))
    return None


def is_main_rank() -> bool:
    launch = current_launch()
    return launch is None or launch.rank == 0


def check_launch(model_parallel_size: int, has_config: bool) -> None:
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
