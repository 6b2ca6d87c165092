"""Training's figures, for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from flagprompt.utils.launch import is_main_rank

Chart = Callable[[int, Mapping[str, float]], None]  # is given a step and its figures


@contextmanager
def charting(folder: str | Path | None, steps_done: int) -> Iterator[Chart]:
    if folder is None or not is_main_rank():
        yield lambda step, figures: None
        return

    from torch.utils.tensorboard import SummaryWriter

    # A resumed run takes some steps again, and their earlier figures are hidden.
    with SummaryWriter(str(folder), purge_step=steps_done + 1) as writer:

        def chart(step: int, figures: Mapping[str, float]) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        yield chart
