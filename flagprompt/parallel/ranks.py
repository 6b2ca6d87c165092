"""The job's ranks, their process groups, and the collective calls by which they agree."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, distributed as dist

from flagprompt.errors import FlagpromptError
from flagprompt.models import Hardware
from flagprompt.options import ScoringOptions
from flagprompt.parallel.watchdog import watching_ranks
from flagprompt.utils.launch import Launch, alone_unless_asked, current_launch, has_failed


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. Every rank must make each call; in a job of one, nothing is communicated."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)

    @classmethod
    def join(cls, options: ScoringOptions) -> Self:
        """Connect to the other ranks if this call is part of a launched job, and else stand alone."""
        with alone_unless_asked(options):
            launch = current_launch()
            if launch is None:
                return cls()
            device = Hardware.choose(options).device
            if not dist.is_initialized():
                _connect(launch, device, options.rank_timeout)
        return cls(launch.rank, launch.size, device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """All-gather a picklable value: every rank's, in order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def any(self, flag: bool, group: Any = None) -> bool:
        """Whether the flag is set on any rank, of the job or of a process group. It is also a barrier."""
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag), device=self.device)
        dist.all_reduce(votes, group=group)
        return bool(votes)

    def share(self, tensor: Tensor | None, owner: int) -> Tensor:
        """Broadcast the owner's tensor. The other ranks may pass None, and needn't know its shape."""
        if self.size > 1:
            shape, dtype = self.gather(None if tensor is None else (tensor.shape, tensor.dtype))[owner] or ((), None)
            tensor = torch.empty(shape, dtype=dtype, device=self.device) if tensor is None else tensor.to(self.device)
            dist.broadcast(tensor, owner)
        assert tensor is not None
        return tensor

    def everywhere[T](self, work: Callable[[], T]) -> list[T]:
        """Do the work on every rank, and gather the results. An error on one is raised on all, so that none hangs."""
        if self.size == 1:
            return [work()]
        outcome: tuple[Any, str | None]
        try:
            outcome = work(), None
        except (FlagpromptError, OSError) as error:
            outcome = None, str(error)
        results, errors = zip(*self.gather(outcome), strict=True)
        for message in filter(None, errors):
            raise FlagpromptError(message)
        return list(results)

    def on_main[T](self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        result: Any = self.everywhere(work if self.is_main else lambda: None)[0]
        return result

    @contextmanager
    def main_holds[T](self, manager: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """Rank 0 enters a context for all. It leaves it only once every rank has reached the block's end."""
        with ExitStack() as stack:
            yield self.on_main(lambda: stack.enter_context(manager()))
            self.any(False)  # a barrier
            self.on_main(stack.close)


@dataclass(frozen=True)
class Group:
    """A torch process group, with this rank's index in it."""

    rank: int
    size: int
    handle: Any  # None in a dry run, where nothing is sent


@dataclass(frozen=True)
class Topology:
    """This rank's two groups: the neighbours that share its copy of the model, and its peers in the other copies."""

    tensor: Group
    data: Group


@cache
def topology(tensor_size: int, timeout: float) -> Topology:
    grid = torch.arange(dist.get_world_size()).view(-1, tensor_size)  # [copies, ranks in a copy]

    def group(members: Tensor) -> Group:
        handle, _ = dist.new_subgroups_by_enumeration(members.tolist(), timeout=timedelta(seconds=timeout))
        assert isinstance(handle, dist.ProcessGroup)  # every rank is in one of the groups
        return Group(dist.get_rank(handle), members.shape[1], handle)

    return Topology(group(grid), group(grid.T))


def _connect(launch: Launch, device: torch.device, timeout: float) -> None:
    if "MASTER_ADDR" not in os.environ:
        raise FlagpromptError(
            f"this process is rank {launch.rank} of {launch.size}, but can't find the others: "
            "set MASTER_ADDR to the first node's name"
        )
    os.environ.setdefault("MASTER_PORT", "29500")
    # DeepSpeed reads these, and a scheduler has other names for them.
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size), LOCAL_RANK=str(launch.local_rank))
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)
        torch.cuda.set_device(device)
    else:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    with watching_ranks():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    atexit.register(_disconnect)


def _disconnect() -> None:
    topology.cache_clear()
    if not dist.is_initialized():
        return
    if has_failed():
        # NCCL's orderly shutdown waits for the other ranks, and they are waiting for this one.
        dist.distributed_c10d._abort_process_group()
    else:
        dist.destroy_process_group()
