"""Scoring and training on a GPU, at roberta-large's shape with random weights, as ratios within one run."""

import tempfile

import torch
import transformers

from common import StepClock, parser, report, seconds
from flagprompt import ClozeModel, PromptOptions, Trainer, collate_strategy, load_task, zero_shot
from loops import Careful, PetStyle

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
BATCH, WARM_STEPS, STEPS = 16, 20, 40


def timed(work):
    return seconds(lambda: (work(), torch.cuda.synchronize()))


def measure(folder, task, rows):
    model = ClozeModel.from_pretrained(folder)
    strategy = collate_strategy(task, model.tokenizer, max_length=256)
    predictor = zero_shot(task, model, PromptOptions(pattern=(0,), max_length=256, calibrate=False))
    predictor.predict(rows)
    many = rows * 30
    scoring = len(many) / timed(lambda: predictor.predict(many))
    clock = StepClock()
    trainer = Trainer(steps=WARM_STEPS + STEPS, batch_size=BATCH, log_interval=WARM_STEPS, drop_last=True)
    trainer.train(model, rows, collate_fn=strategy)
    training = BATCH * STEPS / (clock.times[-1] - clock.times[0])
    report("flagprompt, rows a second", f"scoring {scoring:.0f}, training {training:.0f}")

    everything = range(len(rows))
    batches = [everything[start : start + BATCH] for start in range(0, len(rows) - BATCH, BATCH)]
    for name, kind, target in (("PET-style loop", PetStyle, 10), ("careful loop in bf16", Careful, 2)):
        loop = kind(folder, strategy.encode(rows), "cuda")
        rates = []
        for work in (lambda each=loop: each.score(everything), lambda each=loop: [*map(each.step, batches)]):
            work()
            rates.append(1 / timed(work))
        rates = rates[0] * len(rows), rates[1] * BATCH * len(batches)
        report(f"{name}, rows a second", "scoring {:.0f}, training {:.0f}".format(*rates))
        for what, ratio in (("scoring", scoring / rates[0]), ("training", training / rates[1])):
            report(f"{what}, times the {name}", f"{ratio:.1f}x", f"{target}x", ratio >= target)


def main():
    arguments = parser(__doc__)
    arguments.add_argument(
        "--tokenizer", default="FacebookAI/roberta-base", help="only its config and tokenizer are read"
    )
    options = arguments.parse_args()
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, transformers {transformers.__version__}")
    task = load_task("rte")
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(options.tokenizer, **LARGE)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(folder)
        measure(folder, task, task.read(options.data / "superglue/RTE/val.jsonl"))


if __name__ == "__main__":
    main()
