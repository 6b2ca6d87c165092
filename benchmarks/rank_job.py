"""The training that ranks.py starts in each process. It writes its figures to a file in the job's folder."""

import json
import os
import sys
from pathlib import Path

from benchmarks import ROOT
from benchmarks.measuring import logged_steps, megabytes
from flagprompt import ClozeModel, Trainer, collate_strategy, load_task

TICKETS = ROOT / "examples/tickets"
USUAL = {"precision": "fp32", "device": "cpu"}


def main() -> None:
    job = json.loads(sys.argv[-1])  # the launcher puts --local_rank before it
    task, model, folder = (
        load_task(TICKETS / "task.toml"),
        ClozeModel.from_pretrained(job["model"]),
        Path(job["folder"]),
    )
    if "RANK" in os.environ:
        import flagprompt.parallel.backend  # noqa: F401 (an idle rank has DeepSpeed loaded)
    idle = megabytes()
    usual = USUAL | {"save_dir": folder / "run", "log_interval": 1}
    strategy = collate_strategy(task, model.tokenizer, max_length=job["max_length"])
    with logged_steps() as steps:  # only rank 0 logs
        Trainer(**usual | job["options"]).train(model, task.read(TICKETS / "train.csv"), collate_fn=strategy)
    figures = {"idle_mb": idle, "peak_mb": megabytes(), "steps": steps}
    (folder / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
