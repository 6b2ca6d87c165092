"""Compare a loss of your own with the built-in method finetune, over two seeds.

To train with it just once, call fit(task, rows, method=focal, steps=30).
"""

import argparse
from pathlib import Path

from flagprompt import Objective, run_experiment

TICKETS = Path(__file__).with_name("tickets")


class Focal(Objective):
    """Focal loss (Lin et al., 2017): cross-entropy that gives little weight to rows that are already right."""

    def forward(self, model, batch):
        logs = batch.label_scores(model(batch).scores).log_softmax(-1)  # [examples, labels]
        return -(batch.targets(logs.device) * (1 - logs.exp()) ** 2 * logs).sum(), len(batch)


def focal(job):
    """A method is a function from a Job, which holds the task, rows and options, to a predictor."""
    model, strategy = job.one_cloze()
    return job.train_one(model, strategy, Focal())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("runs/own-loss"))
    arguments = parser.parse_known_args()[0]  # the deepspeed launcher adds --local_rank

    experiment = {
        "tasks": [{"task": TICKETS / "task.toml", "train": TICKETS / "train.csv", "evaluation": TICKETS / "test.csv"}],
        "models": [arguments.model],
        "methods": ["finetune", "focal"],
        "shots": [4],
        "seeds": [0, 1],
        "options": {"steps": arguments.steps},
    }
    run_experiment(experiment, arguments.out, methods={"focal": focal})
    print((arguments.out / "results.md").read_text(encoding="utf-8"))
