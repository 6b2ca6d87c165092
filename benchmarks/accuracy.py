"""Accuracy at the default settings. Name the cases to run, or give none for all."""

from statistics import fmean

from common import parser, print_machine, report
from flagprompt import PromptOptions, TrainingOptions, fit, load_task, sample_shots, zero_shot

SEEDS = (0, 1, 2)


def sst2_zero_shot(data):
    task = load_task("sst2")
    predictor = zero_shot(task, "FacebookAI/roberta-large", PromptOptions(pattern=(0,), calibrate=False))
    accuracy = predictor.evaluate(task.read(data / "glue/SST-2/dev.tsv")).metrics["accuracy"]
    report("SST-2 dev, roberta-large, zero-shot", f"{accuracy:.1%}", "83.6 ± 0.3", abs(accuracy - 0.836) <= 0.003)


def over_seeds(name, task, draw, test, target):
    accuracies = []
    for seed in SEEDS:
        predictor = fit(task, draw(seed), method="finetune", options=TrainingOptions(seed=seed))
        accuracies.append(predictor.evaluate(test).metrics["accuracy"])
        report(f"{name}, seed {seed}", f"{accuracies[-1]:.1%}")
    report(f"{name}, mean", f"{fmean(accuracies):.1%}", f"{target:.0%}", fmean(accuracies) >= target)


def cb(data):
    task = load_task("cb")
    train, test = (task.read(data / f"superglue/CB/{split}.jsonl") for split in ("train", "val"))
    over_seeds("CB val, finetune", task, lambda seed: train, test, 0.82)


def sst2(data):
    task = load_task("sst2")
    train, test = (task.read(data / f"glue/SST-2/{split}.tsv") for split in ("train", "dev"))
    over_seeds("SST-2 dev, finetune", task, lambda seed: sample_shots(task, train, 16, seed), test, 0.88)


def learns_its_rows(name, steps=None, max_length=None):
    def case(data):
        task = load_task(name)
        train, dev = (task.read(data / f"superglue/{name}/{split}.jsonl") for split in ("train", "dev32"))
        metric = task.metric_names[-1]
        prompt = PromptOptions(pattern=(0,), max_length=max_length)
        before = zero_shot(task, prompt=prompt).evaluate(train).metrics[metric]
        predictor = fit(task, train, method="finetune", prompt=prompt, options=TrainingOptions(steps=steps))
        after = predictor.evaluate(train).metrics[metric]
        report(f"{name} training rows, {metric} before and after", f"{before:.1%}, {after:.1%}", "95%", after >= 0.95)
        report(f"{name} dev32, {metric}", f"{predictor.evaluate(dev).metrics[metric]:.1%}")
        if task.labels:
            share = fmean(each.label == task.labels[1] for each in predictor.predict(dev))
            report(f"{name} dev32, rows predicted {task.labels[1]}", f"{share:.1%}")

    return case


CASES = {"sst2-zero-shot": sst2_zero_shot, "cb": cb, "sst2": sst2}
CASES |= {"copa": learns_its_rows("COPA"), "wsc": learns_its_rows("WSC")}
# A ReCoRD row takes a pass for each length of entity, so the defaults need well over an hour on a small CPU.
CASES |= {"record": learns_its_rows("ReCoRD", steps=24, max_length=128)}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="*", help=", ".join(CASES))
    options = arguments.parse_args()
    print_machine()
    for run_case in [CASES[name] for name in options.cases or CASES]:
        run_case(options.data)
