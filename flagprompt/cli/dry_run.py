"""`flagprompt train --dry-run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flagprompt.cli.flags import refuse
from flagprompt.cli.headings import DRY_RUN
from flagprompt.errors import FlagpromptError
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import aligned, as_flag

if TYPE_CHECKING:
    from flagprompt.training.memory_estimate import MemoryEstimate


def _flag(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=DRY_RUN, **settings)


@dataclass(frozen=True, kw_only=True)
class DryRun:
    dry_run: Annotated[
        bool, _flag("--dry-run", help="Print the memory that each device will need, and load and write nothing.")
    ] = False
    ranks: Annotated[
        int | None, _flag(help="The processes to plan for. Default: the launcher's, or else --model-parallel-size.")
    ] = None
    device_memory: Annotated[
        float | None, _flag(metavar="GB", help="The memory of each device. Default: that of this machine's.")
    ] = None

    def check(self, out: Path | None) -> None:
        if not self.dry_run:
            refuse(
                [name for name in ("ranks", "device_memory") if getattr(self, name) is not None], "this is no --dry-run"
            )
            if out is None:
                raise FlagpromptError("give --out, the run folder to write")

    def print_estimate(self, task: Task, rows: Sequence[Example], arguments: Mapping[str, Any]) -> None:
        from flagprompt.methods.dry_run import estimate_memory

        found = estimate_memory(task, rows, ranks=self.ranks, device_memory=self.device_memory, **arguments)
        where = f"each of {found.ranks} {found.device} ranks" if found.ranks > 1 else found.device
        print(f"peak memory on {where}, in {found.precision}:")
        sizes = {**found.parts, "total": found.total}
        print(aligned([("", name, _gigabytes(size)) for name, size in sizes.items()], right_from=2))
        if found.on_host:
            print(f"each process also keeps {_gigabytes(found.on_host)} in host memory")
        print(_verdict(found))


def _verdict(found: MemoryEstimate) -> str:
    room = f"{_gigabytes(found.capacity)}, with a tenth kept free"
    if found.fits:
        return f"it fits in {room}"
    if found.suggestion is None or found.suggested is None:
        return f"it doesn't fit in {room}, under any setting; use more devices, a smaller model or a lower --max-length"
    changes = dict(found.suggestion)
    config = changes.pop("deepspeed_config", None)
    flags = " ".join(as_flag(name) + f" {value}" * (value is not True) for name, value in changes.items())
    stage = config and f"ZeRO stage {config['zero_optimization']['stage']} in the --deepspeed-config"
    setting = " and ".join(filter(None, [flags, stage]))
    return f"it doesn't fit in {room}\nit would need {_gigabytes(found.suggested.total)} with {setting}"


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
