"""Scoring and training on a GPU, at roberta-large's shape with random weights. A smoke test also runs on a CPU."""

import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers

from benchmarks.baselines import MAX_LENGTH, TRAINING_BATCH, CarefulLoop, PetStyleLoop
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import logged_steps, seconds
from flagprompt import ClozeModel, PromptOptions, Trainer, collate_strategy, load_task, zero_shot

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run(context: Context) -> None:
    if DEVICE == "cuda":
        print(torch.cuda.get_device_name())
    elif not context.smoke:
        sys.exit("error: this case needs a CUDA GPU")
    task, folder = load_task("rte"), context.scratch / "model"
    config = transformers.AutoConfig.from_pretrained(context.model(ROBERTA), **context.size(LARGE, {}))
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(context.model(ROBERTA)).save_pretrained(folder)
    model, rows = ClozeModel.from_pretrained(folder), context.read(task, "superglue/RTE/val.jsonl")
    strategy = collate_strategy(task, model.tokenizer, max_length=MAX_LENGTH)
    copies, batch, interval = context.size((30, TRAINING_BATCH, 20), (1, 4, 1))

    predictor = zero_shot(task, model, PromptOptions(pattern=(0,), max_length=MAX_LENGTH, calibrate=False))
    scoring = _rate(copies * len(rows), partial(predictor.predict, rows * copies))
    with logged_steps() as steps:  # the first interval warms up, and the next two are timed
        trainer = Trainer(steps=3 * interval, batch_size=batch, log_interval=interval, drop_last=True)
        trainer.train(model, rows, collate_fn=strategy)
    training = 2 * interval * batch / (steps[-1].time - steps[0].time)
    context.report("flagprompt, rows a second", f"scoring {scoring:.0f}, training {training:.0f}")

    indices = range(len(rows))
    batches = [indices[start : start + batch] for start in range(0, len(rows) - batch, batch)]
    for name, kind, target in (("PET-style", PetStyleLoop, 10), ("careful", CarefulLoop, 2)):
        loop = kind(folder, strategy.encode(rows), DEVICE)
        their_scoring = _rate(len(rows), partial(loop.score, indices))
        their_training = _rate(batch * len(batches), lambda loop=loop: [*map(loop.step, batches)])
        context.compare(f"scoring: times the {name} loop", scoring / their_scoring, least=target)
        context.compare(f"training: times the {name} loop", training / their_training, least=target)


def _rate(rows: int, work: Callable[[], object]) -> float:
    """Rows a second on the second call, once the first has warmed the device up."""

    def finish() -> None:
        work()
        torch.get_device_module(DEVICE).synchronize()

    finish()
    return rows / seconds(finish)
